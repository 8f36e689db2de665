"""Time posterax against baselines, check that the results agree, and write a JSON report."""

import argparse
import json
import platform as system
import re
import sys
from importlib import metadata
from pathlib import Path

import jax

from benchmarks import accelerator, filtering, harness, importance, solve, weigh
from posterax.runtime import platform, threads

SUITES = {"importance": importance, "weigh": weigh, "solve": solve, "filtering": filtering}
PACKAGES = {
    "posterax",
    "jax",
    "jaxlib",
    "numpy",
    "numpyro",
    "blackjax",
    "torch",
    "pykeops",
    "typhon",
    "smcx",
    "cuthbert",
    "particles",
}


def get_machine_info():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "processor": model[1] if model else system.processor(),
        "threads": threads.get_worker_count(),
        "device": jax.devices()[0].device_kind,
        "system": f"{system.system()} {system.machine()}",
        "python": system.python_version(),
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default all)")
    parser.add_argument("--match", default="", help="run the cases whose names match this pattern")
    parser.add_argument(
        "--skip", default="^$", help="omit the baselines whose names match this pattern"
    )
    parser.add_argument("--quick", action="store_true", help="smoke test with tiny sizes")
    parser.add_argument(
        "--accelerator", action="store_true", help="run the eight-minute accelerator suite"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark-results.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite: {', '.join(unknown)}")
    report = {"machine": get_machine_info(), "cases": []}
    print(report["machine"])

    def save_report():
        options.json.write_text(json.dumps(report, indent=1))

    has_failed = options.accelerator and accelerator.run_suite(
        report, options.quick or platform.is_cpu(), save_report
    )
    for suite in () if options.accelerator else options.suites or SUITES:
        for case in SUITES[suite].generate_cases(options.quick):
            if re.search(options.match, case.name):
                baselines = case.implementations.items()
                case.implementations = {
                    name: baseline
                    for name, baseline in baselines
                    if not re.search(options.skip, name)
                }
                report["cases"].append(harness.measure_case(case))
                harness.print_result(report["cases"][-1])
                save_report()
    return has_failed or not all(result["agree"] for result in report["cases"])


if __name__ == "__main__":
    sys.exit(main())
