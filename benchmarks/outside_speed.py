"""Benchmark `solve` against NUTS at equal accuracy, on the unimodal cases of `outside_cases`.

python -m benchmarks.outside_speed DIRECTORY [--match PATTERN] [--skip PATTERN]
"""

import argparse
import re
from functools import partial
from pathlib import Path

import posterax as pax
from benchmarks import hard_posteriors, harness, outside_cases, solve

EXAMPLES = {
    "eight schools": outside_cases.load_eight_schools,
    "GP regression": outside_cases.build_gp_regression,
    "GP Poisson regression": lambda directory: hard_posteriors.build_poisson_process()[:2],
    "borehole AU-42, Cauchy": partial(
        outside_cases.load_borehole, log="AU-42", scale=0.005, alpha=1
    ),
    "sounding, Laplace": partial(outside_cases.load_sounding, noise_class=pax.noise.Laplace),
}


def build_solve(name, directory):
    return solve.build_solve(*EXAMPLES[name](directory))


def build_nuts(sampler, name, directory):
    problem, y = EXAMPLES[name](directory)
    return solve.build_sampler(sampler, problem, y, problem.log_density)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.outside_speed", description=__doc__)
    parser.add_argument("directory", type=Path, help="laid out as docs/benchmarks.md describes")
    parser.add_argument("--match", default="", help="run the cases whose names match this pattern")
    parser.add_argument(
        "--skip", default="^$", help="omit the baselines whose names match this pattern"
    )
    options = parser.parse_args()
    implementations = {harness.POSTERAX: build_solve}
    implementations |= {
        name: partial(build_nuts, sampler)
        for name, sampler in solve.NUTS.items()
        if not re.search(options.skip, name)
    }
    for name in filter(partial(re.search, options.match), EXAMPLES):
        settings = {"name": name, "directory": options.directory}
        case = harness.Case(
            name, settings, implementations, solve.compute_discrepancy, target_speedup=2
        )
        harness.print_result(harness.measure_case(case))


if __name__ == "__main__":
    main()
