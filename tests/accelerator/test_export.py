"""Lowering for GPUs and TPUs: precision, dtypes, host callbacks and memory sizing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from scipy import stats

import posterax as pax
from posterax import filtering
from posterax.inference.prior_sampling.schedule import Schedule
from posterax.runtime import platform
from posterax.runtime.executor import ThreadExecutor
from posterax.utils.pytree import ravel_tree
from tests.filtering.models import YS, LinearGaussianChain
from tests.inference import tables
from tests.inference.problems import KEY, MATRIX, NONLINEAR_Y, build_nonlinear_problem
from tests.noise.catalogue import COV, NOISES
from tests.priors.catalogue import PRIORS

PROBLEM, MODEL = build_nonlinear_problem(pax.noise.Gaussian(cov=COV)), LinearGaussianChain().model()
LINEAR = pax.Problem(PROBLEM.prior, MATRIX, PROBLEM.noise)
SIGNALS, VALUES = tables.make_table(3000)


def make_weigh_call(noise):
    return lambda y: pax.weigh(SIGNALS, VALUES, noise, jnp.stack([y] * 5), keep=3)


def evaluate_priors_and_noises(y):
    """Evaluate every prior and every noise model in the test catalogues."""
    noises = [row.build() for row in NOISES.values()]
    priors = [row.build(1.0) for name, row in PRIORS.items() if name != "karhunen-loeve"]
    return [noise.log_density(y, y / 2) for noise in noises], [
        ravel_tree(prior(jnp.full(prior.dim, y[0]))) for prior in priors
    ]


def make_large_call(prior, forward, **options):
    problem = pax.Problem(prior, forward, pax.noise.Gaussian(0.1))
    return lambda y: pax.solve(problem, jnp.tile(y, 100), key=KEY, **options)


ENTRY_POINTS = {
    "importance": lambda y: pax.importance(PROBLEM, y, key=KEY),
    "qmc": lambda y: pax.importance(PROBLEM, y, key=KEY, qmc=True),
    "weigh": make_weigh_call(PROBLEM.noise),
    "weigh-laplace": make_weigh_call(pax.noise.Laplace(1)),
    "weigh-sub-gaussian": make_weigh_call(pax.noise.SubGaussian(1.5, 1)),
    "many-channels": lambda y: [
        noise.log_density(jnp.tile(y, 22), jnp.zeros(66))
        for noise in (pax.noise.SubGaussian(1.5, 1), pax.noise.ScaleMixture(stats.lognorm(0.5), 1))
    ],
    "exact": lambda y: pax.solve(LINEAR, y, key=KEY),
    "solve": lambda y: pax.solve(PROBLEM, y, key=KEY),
    "cg": make_large_call(pax.priors.Normal(size=300), jnp.cumsum, method="cg"),
    "diagonal-hmc": make_large_call(pax.priors.Normal(size=40_000), lambda x: jnp.tanh(x[:300])),
    "laplace": lambda y: pax.laplace_approximation(PROBLEM, y, key=KEY),
    "filter": lambda y: pax.particle_filter(MODEL, YS + y[None], key=KEY),
    "smoother": lambda y: filtering.particle_smoother(MODEL, YS + y[None], key=KEY),
    "kalman": lambda y: filtering.kalman_smoother(MODEL, YS + y[None]),
    "ensemble": lambda y: filtering.ensemble_kalman_filter(MODEL, YS + y[None], key=KEY),
    "catalogue": evaluate_priors_and_noises,
}


def mark_entry_point(name):
    is_fast = name.startswith(("importance", "weigh-"))
    return pytest.param(name, marks=[] if is_fast else pytest.mark.thorough)


@pytest.mark.parametrize("name", [mark_entry_point(name) for name in ENTRY_POINTS])
def test_export_uses_highest_float32_precision_and_no_callback(name):
    """`export` rejects host callbacks. The catalogue has Fourier transforms, which are complex."""
    jitted = jax.jit(lambda y: jax.tree.leaves(ENTRY_POINTS[name](y)))
    for target in "cuda", "tpu":
        with platform.use_accelerator_forms():
            exported = export.export(jitted, platforms=[target])(jnp.asarray(NONLINEAR_Y, float))
        mlir = exported.mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", mlir)
        assert (products or name == "weigh-laplace") and not re.search(r"[x<](f64|bf16|f16)>", mlir)
        assert not [line for line in products if "HIGHEST" not in line]
        assert name == "catalogue" or "complex<" not in mlir


def test_export_from_cpu_host_has_no_complex_array():
    jitted = jax.jit(lambda y: ENTRY_POINTS["importance"](y).mean)
    assert "complex<" not in export.export(jitted, platforms=["tpu"])(NONLINEAR_Y).mlir_module()


@pytest.mark.thorough
def test_temporary_memory_is_independent_of_num_draws(accelerator_forms):
    def measure_temporary_bytes(num_draws):
        run = jax.jit(lambda y: pax.importance(PROBLEM, y, key=KEY, num_draws=num_draws).mean)
        return run.lower(NONLINEAR_Y).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(10**12) < 1.1 * measure_temporary_bytes(2**31)


@pytest.mark.parametrize("memory_bytes", [2**31, 16 * 2**30, 80 * 2**30])
def test_chunk_size_scales_with_device_memory_and_model_width(
    memory_bytes, accelerator_forms, monkeypatch
):
    monkeypatch.setattr(platform, "_get_memory_bytes", lambda: memory_bytes)
    widths = np.array([100, 10**4, 10**6])
    chunk_bytes = [
        4 * width * Schedule.from_sizes(10**9, int(width), None, 1, ThreadExecutor(None)).chunk_size
        for width in widths
    ]
    assert all(min(memory_bytes / 200, 2**26) < size < memory_bytes / 50 for size in chunk_bytes)
