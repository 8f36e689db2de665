"""The accelerator suite: baselines, accuracy against float64, device limits and tile sweeps.

Each step runs in its own process, so a failure or a timeout affects only that step.
"""

import time
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks import filtering, harness, importance, weigh
from benchmarks.harness import POSTERAX, Case
from posterax.inference.table.plan import TablePlan, TileShape
from posterax.runtime import platform

TOTAL_TIMEOUT, STEP_TIMEOUT = 450, 120  # seconds
# Tolerances against float64: for means in posterior sds, and for the log evidence in nats.
MEAN_TOLERANCE, LOG_EVIDENCE_TOLERANCE = 0.002, 0.01
MAX_Z_SCORE = 5  # added to the tolerances of the Monte Carlo methods, in standard errors
KEY = np.zeros(2, np.uint32)  # a raw key, so importing this module initializes no backend


def build_method_calls():
    rng = np.random.default_rng(0)
    matrix, y = rng.normal(size=(3, 6)), rng.normal(size=3)
    prior = pax.priors.Normal(size=6)
    transition = pax.filtering.Transition(0.9 * np.eye(6), pax.noise.Gaussian(0.5))
    linear = pax.Problem(prior, matrix, pax.noise.Gaussian(1.5))
    model = pax.StateSpaceModel(prior, transition, matrix, linear.noise)
    ys = rng.normal(size=(20, 3))
    signals, values, scale, survey_ys = weigh.simulate_survey((20_000, 24, 100), False)
    return {
        "importance": lambda: pax.importance(linear, y, key=KEY),
        "qmc": lambda: pax.importance(linear, y, key=KEY, qmc=True),
        "exact": lambda: pax.solve(linear, y, key=KEY),
        "tempering": lambda: pax.solve(linear, y, key=KEY, method="tempering"),
        "kalman": lambda: pax.filtering.kalman_smoother(model, ys),
        "particle filter": lambda: pax.particle_filter(model, ys, key=KEY),
        **{
            f"weigh, {name}": partial(
                pax.weigh, signals, values, noise(scale), survey_ys, min_ess=0
            )
            for name, noise in weigh.NOISES.items()
        },
    }


def compute_estimates(use_float64):
    """Run every method. In float64, the closed form replaces the samplers of the linear problem."""
    jax.config.update("jax_enable_x64", use_float64)
    calls, names = build_method_calls(), ("mean", "std", "mcse", "log_evidence", "log_evidence_se")
    if use_float64:
        calls |= dict.fromkeys(["importance", "qmc", "tempering"], calls["exact"])
    posts = {name: call() for name, call in calls.items()}
    return {
        name: {field: np.asarray(getattr(post, field), float) for field in names}
        for name, post in posts.items()
    }


def compare_precisions(float32_estimates, float64_estimates):
    """Return the maximum error of each method, in units of its tolerance."""

    def compute_error(name, a, b):
        max_z_score = MAX_Z_SCORE * (not name.startswith("weigh"))
        mean_errors = abs(a["mean"] - b["mean"]) / (
            MEAN_TOLERANCE * b["std"] + max_z_score * np.hypot(a["mcse"], b["mcse"])
        )
        tolerance = LOG_EVIDENCE_TOLERANCE + max_z_score * np.hypot(
            a["log_evidence_se"], b["log_evidence_se"]
        )
        evidence_errors = abs(a["log_evidence"] - b["log_evidence"]) / tolerance
        return float(np.max([mean_errors.max(), np.max(evidence_errors)]))

    return {
        name: compute_error(name, float32_estimates[name], float64_estimates[name])
        for name in float32_estimates
    }


def measure_seconds(call):
    """Return the minimum time of two warm calls."""
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        jax.block_until_ready(call())
        durations.append(time.perf_counter() - start_time)
    return min(durations[1:])


def measure_device_limits():
    array = jnp.ones(2**24 if platform.is_cpu() else 2**28)
    host_array = np.asarray(array).copy()
    copy_seconds = measure_seconds(partial(jax.jit(jnp.negative), array))
    return {
        "copy_bytes_per_s": 2 * array.nbytes / copy_seconds,
        "transfer_bytes_per_s": array.nbytes / measure_seconds(partial(jnp.array, host_array)),
        "product_flops": weigh.measure_matmul_flops(),
    }


def sweep_chunk_sizes(small):
    problem, y, _ = importance.build_example("gaussian", 128, 128)
    options = {
        "key": KEY,
        "num_draws": 10**4 if small else 2**24,
        "progress": False,
        "throw": False,
    }
    return {
        str(size or "default"): measure_seconds(
            partial(pax.importance, problem, y, chunk_size=size, **options)
        )
        for size in ((None, 512) if small else (None, 2**16, 2**20))
    }


def sweep_tile_sizes(small):
    run_timed = weigh.build_posterax(
        "gaussian", (5003, 8, 70) if small else (10**6, 24, 16384), False
    )
    timings = {"default": measure_seconds(partial(run_timed, 0))}
    for shape in [(512, 64)] if small else [(16384, 4096), (65536, 16384), (262144, 4096)]:
        with mock.patch.object(TablePlan, "get_tile_shape", return_value=TileShape(*shape)):
            timings["{} rows x {} observations".format(*shape)] = measure_seconds(
                partial(run_timed, 0)
            )
    return timings


def generate_cases(small):
    """Yield the cases. Each compares the eager call with `jit`; they should differ by under 20%."""
    jitted_name, round_count = "posterax under jit", 1 if small else 2

    def build_case(name, suite, settings, baselines, target_speedup, build_jitted=None, **options):
        build_jitted = build_jitted or partial(suite.build_posterax, wrap=jax.jit)
        implementations = (
            {POSTERAX: suite.build_posterax}
            | ({} if small else {jitted_name: build_jitted})
            | baselines
        )
        title = f"{name}: {settings}"
        options |= {"excluded_from_target": (jitted_name,), "round_count": round_count}
        return Case(
            title, settings, implementations, suite.compute_discrepancy, target_speedup, **options
        )

    for noise, observations, baseline_name, baseline, target_speedup in (
        ("gaussian", 16384, "attention", weigh.build_attention, 2),
        ("laplace", 1024, "cdist", weigh.build_cdist, 15),
    )[: 1 if small else 2]:
        sizes = (5003, 8, 70) if small else (10**6, 24, observations)
        settings = {"noise": noise, "sizes": sizes, "sharp": False}
        baselines = {baseline_name: baseline, "plain JAX": weigh.build_plain_jax}
        compute_metrics = partial(weigh.compute_throughput, sizes, False)
        yield build_case(
            "weigh", weigh, settings, baselines, target_speedup, compute_metrics=compute_metrics
        )
    # Plain JAX stores every draw, so these sizes fit the memory of a small GPU.
    for size, draws in [(16, 20_000)] if small else [(16, 4 * 10**7), (128, 5 * 10**6)]:
        settings = {"noise": "gaussian", "coefficients": size, "channels": size, "draws": draws}
        yield build_case(
            "importance", importance, settings, {"plain JAX": importance.build_plain_jax}, 2
        )
    settings = {"dim": 10, "size": 10**4 if small else 10**6}
    baselines = {"plain JAX": filtering.build_plain_jax}
    yield build_case("filter", filtering, settings, baselines, 2, filtering.build_posterax_jitted)


def measure_case_at(small, index):
    return harness.measure_case(list(generate_cases(small))[index])


def run_suite(report, small, save_report):
    """Fill in `report`, and return whether any step failed."""
    deadline = time.monotonic() + TOTAL_TIMEOUT

    def run_step(name, function, *arguments):
        try:
            return harness.run_in_subprocess(
                function, arguments, min(STEP_TIMEOUT, deadline - time.monotonic())
            )
        except Exception as error:
            report["timed_out" if isinstance(error, TimeoutError) else "errors"][name] = repr(error)
            print(f"{name}: {error!r}", flush=True)

    report |= {"errors": {}, "timed_out": {}}
    for index, case in enumerate(generate_cases(small)):
        if result := run_step(case.name, measure_case_at, small, index):
            report["cases"].append(result)
            harness.print_result(result)
        save_report()
    float32_estimates = run_step("float32", compute_estimates, False)
    float64_estimates = run_step("float64", compute_estimates, True)
    report["against_float64"] = (
        compare_precisions(float32_estimates, float64_estimates)
        if float32_estimates and float64_estimates
        else {}
    )
    for name, *call in (
        ("ceilings", measure_device_limits),
        ("chunks", sweep_chunk_sizes, small),
        ("tiles", sweep_tile_sizes, small),
    ):
        report[name] = run_step(name, *call)
        save_report()
    print({name: report[name] for name in ("against_float64", "ceilings", "chunks", "tiles")})
    errors = report["against_float64"].values()
    is_accurate = errors and all(error <= 1 for error in errors)
    return not is_accurate or bool(report["errors"])
