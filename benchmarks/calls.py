"""Time every public call eagerly, under `jit` and under `vmap`, on a small and a large input.

First and warm calls are timed. The slowdown is the warm time divided by the minimum over all modes
and the reference (the bare arithmetic in NumPy, SciPy, statsmodels or plain JAX). The largest
slowdowns are listed last.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp

from benchmarks import public_calls, workflow_calls
from posterax.runtime import threads

BATCH_SIZE = 3  # under vmap; the reported time is per batch element
MIN_OVERHEAD_SECONDS = 1e-3  # smaller differences are omitted from the ranking


def time_call(function, argument):
    """Return the seconds of the first call, and the median seconds of later calls."""
    seconds = []
    while len(seconds) < 2 or (sum(seconds[1:]) < 0.2 and len(seconds) < 30):
        start_time = time.perf_counter()
        jax.block_until_ready(function(argument))
        seconds.append(time.perf_counter() - start_time)
    return seconds[0], statistics.median(seconds[1:])


def measure_call(call):
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * BATCH_SIZE), call.argument)
    modes = {
        "eager": (call.function, call.argument, 1),
        "jit": (jax.jit(call.function), call.argument, 1),
        "vmap": (jax.jit(jax.vmap(call.function)), batch, BATCH_SIZE),
    }
    timings = {}
    for mode in modes if call.is_traceable else ["eager"]:
        threads._compile.cache_clear()
        jax.clear_caches()
        first, warm = time_call(*modes[mode][:2])
        timings[mode] = first, warm / modes[mode][2]
    return timings, call.reference and time_call(call.reference, call.argument)[1]


def measure_import_seconds():
    code = "import time, jax; t = time.perf_counter(); import posterax as p; "
    code += "print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(5))
    return statistics.median(map(float, runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--match", default="", help="a pattern for the names, such as 'weigh.*large'"
    )
    pattern, slowdowns = parser.parse_args().match, []
    if re.search(pattern, "import"):
        print(f"import takes {measure_import_seconds():.3f} s beyond JAX's; the target is 0.3")
    titles = "".join(f"{title:>19}" for title in ("eager", "jit", "vmap"))
    print(f"{'warm ms (first call, s)':<32}{'reference':>10}{titles}")
    for name, build in (public_calls.CALLS | workflow_calls.CALLS).items():
        for size in "small", "large":
            if not re.search(pattern, title := f"{name}, {size}"):
                continue
            timings, reference = measure_call(build(size == "large"))
            cells = (f"{warm * 1e3:12.2f} ({first:4.1f})" for first, warm in timings.values())
            reference_text = f"{reference * 1e3:.2f}" if reference else ""
            print(f"{title:<32}{reference_text:>10}{''.join(cells)}", flush=True)
            min_seconds = min(reference or float("inf"), *(warm for _, warm in timings.values()))
            slowdowns += [
                (warm / min_seconds, f"{title}, {mode}")
                for mode, (_, warm) in timings.items()
                if warm - min_seconds > MIN_OVERHEAD_SECONDS
            ]
    print("\nLargest slowdowns")
    for slowdown, title in sorted(slowdowns, reverse=True)[:20]:
        print(f"{title:<40}{slowdown:8.1f}")


if __name__ == "__main__":
    main()
