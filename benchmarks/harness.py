"""Benchmark harness: times several implementations of a case in interleaved rounds.

Each has its own process, so its first call is cold and its peak memory is measured in isolation.
"""

import multiprocessing
import os
import re
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

POSTERAX = "posterax"
MAX_DIFFERENCE = 5 * 2**0.5  # between two independent estimates, in standard errors of one
MIN_TIMING_SECONDS = 0.05  # shorter calls are repeated, to amortize the wake-up of the process
MAX_COOLDOWN_SECONDS = 0.2


@dataclass
class Case:
    """A benchmark case.

    Each of `implementations` is called with `settings` and returns the function to time, which
    maps a seed to a dict of arrays. `compute_discrepancy` compares posterax's dict with a
    baseline's, in units of the tolerance. `target_speedup` is relative to the fastest baseline.
    """

    name: str
    settings: dict
    implementations: dict[str, Callable]
    compute_discrepancy: Callable
    target_speedup: float | None = None
    excluded_from_target: tuple[str, ...] = ()  # reported, but not counted as baselines
    round_count: int = 5
    limits: dict[str, float] = field(default_factory=dict)  # upper bounds on posterax's metrics
    compute_metrics: Callable = lambda seconds: {}  # from posterax's warm time


class Measurement(NamedTuple):
    """One round of one implementation."""

    seconds: float
    output: dict[str, np.ndarray]
    peak_mb: float


def measure_case(case):
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        executors = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn))
            for name in case.implementations
        }
        missing_modules = {
            name: executor.submit(_initialize_worker, case.implementations[name], case.settings)
            for name, executor in executors.items()
        }
        missing_modules = {
            name: future.result() for name, future in missing_modules.items() if future.result()
        }
        executors = {
            name: executor for name, executor in executors.items() if name not in missing_modules
        }
        measurements = [
            {name: _run_round(executor, seed) for name, executor in executors.items()}
            for seed in range(case.round_count + 1)
        ]
    metrics, posterax_output = {}, measurements[-1][POSTERAX].output
    for name in executors:
        seconds, outputs, peaks = zip(
            *(measurement[name] for measurement in measurements), strict=True
        )
        metrics[name] = {
            "warm_s": statistics.median(seconds[1:]),
            "first_s": seconds[0],
            "peak_mb": peaks[-1],
            "disagreement": float(case.compute_discrepancy(posterax_output, outputs[-1])),
        }
    counts = {name: int(n) for name, n in posterax_output.items() if n.dtype.kind == "i"}
    return _summarize_case(case, metrics, missing_modules, counts)


def run_in_subprocess(function, arguments, timeout):
    """Call `function` in a new process, and kill its process group after `timeout` seconds."""
    if timeout <= 0:
        raise TimeoutError(f"timeout must be positive, got {timeout:.1f} s")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.setpgrp) as executor:
        process_group = executor.submit(os.getpid).result()
        try:
            return executor.submit(function, *arguments).result(timeout)
        except (TimeoutError, KeyboardInterrupt):
            os.killpg(process_group, signal.SIGKILL)
            raise


def _run_round(executor, seed):
    measurement = executor.submit(_time_call, seed).result()
    # The worker may still be freeing memory, or its threads may be busy-waiting.
    time.sleep(min(measurement.seconds / 2, MAX_COOLDOWN_SECONDS))
    return measurement


def _summarize_case(case, metrics, missing_modules, counts):
    baseline_seconds = [
        metrics[name]["warm_s"]
        for name in metrics
        if name not in (POSTERAX, *case.excluded_from_target)
    ]
    speedup = min(baseline_seconds) / metrics[POSTERAX]["warm_s"] if baseline_seconds else None
    return {
        "name": case.name,
        "settings": case.settings,
        "contenders": metrics,
        "not_installed": missing_modules,
        "speedup": speedup,
        "target": case.target_speedup,
        "derived": case.compute_metrics(metrics[POSTERAX]["warm_s"]) | counts,
        "agree": all(row["disagreement"] <= 1 for row in metrics.values()),
        "met": (case.target_speedup is None or (speedup or 0) >= case.target_speedup)
        and all(metrics[POSTERAX][name] <= limit for name, limit in case.limits.items()),
    }


def print_result(result):
    print(f"\n{result['name']}")
    for name, row in result["contenders"].items():
        print(
            f"  {name:<26}warm {row['warm_s'] * 1e3:10.2f} ms   first {row['first_s']:7.2f} s   "
            f"peak {row['peak_mb']:6.0f} MB{'' if row['disagreement'] <= 1 else '   DISAGREES'}"
        )
    for name, module in result["not_installed"].items():
        print(f"  {name:<26}skipped: {module} is not installed")
    if result["target"] and result["speedup"]:
        print(f"  speed-up {result['speedup']:.2f}, target {result['target']:.3g}")
    for name, value in result["derived"].items():
        print(f"  {name}: {value:.3g}")
    if not result["met"]:
        print("  TARGET MISSED")
    sys.stdout.flush()


_timed_function = None


def _initialize_worker(build_implementation, settings):
    global _timed_function
    try:
        _timed_function = build_implementation(**settings)
    except ModuleNotFoundError as error:
        return error.name


def _time_call(seed):
    """Time the worker's function. Seed 0 is the cold call, which is not repeated."""
    durations = []
    while not durations or (seed and sum(durations) < MIN_TIMING_SECONDS):
        start_time = time.perf_counter()
        output = {name: np.asarray(value) for name, value in _timed_function(seed).items()}
        durations.append(time.perf_counter() - start_time)
    return Measurement(statistics.median(durations), output, get_peak_memory_bytes() / 1e6)


def get_peak_memory_bytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, `getrusage` includes the peak of the parent process.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
