"""Benchmark `solve_batch` on simulated data: coverage, failure rate, and time against NUTS.

python -m benchmarks.solve_batch [--rows N] [--match PATTERN] [--skip PATTERN]
"""

import argparse
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

import posterax as pax
from benchmarks import solve
from posterax.runtime import platform, threads

TARGET_SPEEDUP, KEEP = 20, 256
PILOT_ROW_COUNT, PILOT_DRAW_COUNT = 8, 2000
MIN_COVERAGE, MAX_COVERAGE = 0.89, 0.91  # of the 90% credible intervals
MAX_FAILURE_RATE = 0.01


def build_deconvolution():
    problem, _ = solve.build_example("gaussian", 128, 100, 0.02)
    return problem, solve.build_log_density(problem, "gaussian", 0.02)


def build_sounding():
    """Three layers over a half-space, at twelve frequencies."""
    frequencies, depths = np.geomspace(0.1, 1e4, 12), [30, 300, 3000]
    problem, _ = pax.examples.magnetotelluric(frequencies, depths=depths, key=jax.random.key(0))
    return problem, problem.log_density


EXAMPLES = {"deconvolution": build_deconvolution, "sounding": build_sounding}


def measure_seconds(function):
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def time_nuts(sampler, problem, log_density, ys):
    """Return the seconds per row, with the faster of `vmap` and one thread per core.

    Every row gets the median draw count that the pilot rows need, which favours NUTS.
    """
    draw = partial(solve.sample_posterior, sampler, problem, log_density)
    run_pilot = jax.jit(partial(draw, PILOT_DRAW_COUNT))
    counts = [solve.estimate_draw_count(run_pilot(y, 0)) for y in ys[:PILOT_ROW_COUNT]]
    solve_row = jax.jit(lambda y: draw(int(np.median(counts)), y, 1).mean(axis=(0, 1)))
    solve_rows = jax.jit(jax.vmap(solve_row)).lower(ys).compile()
    seconds = [measure_seconds(partial(solve_rows, ys))[0]]
    if platform.is_cpu():
        solve_row(ys[0]).block_until_ready()
        with ThreadPoolExecutor(threads.get_worker_count()) as pool:
            run_rows = partial(pool.map, lambda y: np.asarray(solve_row(y)), ys)
            seconds.append(measure_seconds(lambda: list(run_rows()))[0])
    return min(seconds) / len(ys)


def run_example(name, row_count, baselines):
    problem, log_density = EXAMPLES[name]()
    xs, ys = jax.vmap(problem.simulate)(jax.random.split(jax.random.key(0), row_count))
    options = {"key": jax.random.key(1), "keep": KEEP, "throw": False, "progress": False}
    seconds, post = measure_seconds(partial(pax.solve_batch, problem, ys, **options))
    low, high = post.draws.interval(0.9)
    coverage = np.mean(((low < xs) & (xs < high))[post.reliable])
    failure_rate = 1 - np.mean(post.reliable)
    print(f"{name}: {repr(post).splitlines()[0]}\n  90% intervals cover {coverage:.2%}")
    print(
        f"  posterax {seconds / row_count * 1e3:.1f} ms per row, compilation included", flush=True
    )
    subset, baseline_seconds = ys[: 16 if platform.is_cpu() else 1024], []
    for baseline, sampler in baselines.items():
        baseline_seconds.append(time_nuts(sampler, problem, log_density, subset))
        print(f"  {baseline} {baseline_seconds[-1] * 1e3:.1f} ms per row, warm", flush=True)
    print(f"  speed-up {min(baseline_seconds) * row_count / seconds:.1f}, target {TARGET_SPEEDUP}")
    return MIN_COVERAGE <= coverage <= MAX_COVERAGE and failure_rate < MAX_FAILURE_RATE


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.solve_batch", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--match", default="", help="run the cases whose names match this pattern")
    parser.add_argument(
        "--skip", default="^$", help="omit the baselines whose names match this pattern"
    )
    options = parser.parse_args()
    baselines = {
        name: baseline for name, baseline in solve.NUTS.items() if not re.search(options.skip, name)
    }
    names = filter(partial(re.search, options.match), EXAMPLES)
    return not all([run_example(name, options.rows, baselines) for name in names])


if __name__ == "__main__":
    sys.exit(main())
