"""`importance` under `jit`, `vmap` and `grad`; its compilation count and memory use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import special

import posterax as pax
from posterax.runtime import platform
from tests.inference.problems import (
    KEY,
    MATRIX,
    NONLINEAR_Y,
    SCALAR_PROBLEM,
    build_nonlinear_problem,
)
from tests.noise.catalogue import NOISES


@pytest.mark.thorough
def test_jit_and_vmap_match_eager_execution():
    def run_importance(y):
        return pax.importance(
            build_nonlinear_problem(pax.noise.SubGaussian(1.5, 0.7)), y, key=KEY, num_draws=300_001
        )

    ys = np.stack([NONLINEAR_Y, [0.1, np.nan, -1]])
    batch = jax.jit(jax.vmap(run_importance))(ys).check()
    for i, y in enumerate(ys):
        post = run_importance(y)
        for name in ("mean", "std", "mcse", "ess", "log_evidence", "num_draws"):
            assert_allclose(getattr(batch, name)[i], getattr(post, name), rtol=1e-4)
        assert_allclose(batch.quantile(0.3)[i], post.quantile(0.3), atol=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gaussian-cov", "laplace", "stable-1"])
def test_gradients_match_finite_differences(name):
    row, observed = NOISES[name], np.array([True, False, True])
    z = np.asarray(pax.priors.Gaussian([0, 0], 1).sample(KEY, 5000), float)

    def compute_estimates(p):
        shift, prior_sd, gain, noise_scale = p
        problem = pax.Problem(
            pax.priors.Gaussian([0, 0], prior_sd),
            lambda x: gain * (MATRIX @ x),
            row.build(noise_scale),
        )
        post = pax.importance(
            problem,
            np.where(observed, NONLINEAR_Y, np.nan) + shift,
            key=KEY,
            num_draws=5000,
            keep=0,
        )
        return jnp.stack([post.log_evidence, post.mean[0], post.std[1]])

    def compute_numpy_estimates(p):
        shift, prior_sd, gain, noise_scale = p
        residuals = (NONLINEAR_Y + shift - gain * prior_sd * z @ MATRIX.T)[:, observed]
        log_weights = row.log_density(residuals / noise_scale, observed) - 2 * np.log(noise_scale)
        weights, x = special.softmax(log_weights), prior_sd * z
        return np.array(
            [
                special.logsumexp(log_weights),
                weights @ x[:, 0],
                np.cov(x[:, 1], aweights=weights, ddof=0) ** 0.5,
            ]
        )

    point = np.array([0.1, 1.2, 0.8, 1.1])
    expected = np.stack(
        [
            (compute_numpy_estimates(point + h) - compute_numpy_estimates(point - h)) / 2e-6
            for h in 1e-6 * np.eye(4)
        ],
        1,
    )
    assert_allclose(jax.jit(jax.jacrev(compute_estimates))(point), expected, atol=2e-4)


@pytest.mark.thorough
def test_eager_grad_differentiates_closed_over_values():
    def compute_log_evidence(gain):
        problem = pax.Problem(SCALAR_PROBLEM.prior, lambda x: gain * x, SCALAR_PROBLEM.noise)
        return pax.importance(problem, 2.0, key=KEY, num_draws=10**5, keep=0).log_evidence

    assert jax.grad(compute_log_evidence)(1.0) == pytest.approx(
        0.5, abs=0.03
    )  # of log N(2; 0, 1 + g^2)


def test_new_data_parameters_and_sizes_do_not_recompile(compilations):
    def run_importance(i):
        problem = pax.Problem(
            pax.priors.Gaussian(0, 1 + i), Partial(jnp.multiply, 1.0 + i), pax.noise.Gaussian(5 + i)
        )
        pax.importance(problem, i / 10, key=keys[i], num_draws=300_000 + i)

    keys = list(jax.random.split(KEY, 20))
    run_importance(0)
    assert compilations
    compilations.clear()
    for i in range(1, 20):
        run_importance(i)
    assert not compilations


@pytest.mark.thorough
def test_memory_is_independent_of_num_draws():
    def measure_temporary_bytes(num_draws):
        run_importance = jax.jit(
            lambda y: pax.importance(SCALAR_PROBLEM, y, key=KEY, num_draws=num_draws).mean
        )
        return run_importance.lower(1.0).compile().memory_analysis().temp_size_in_bytes

    baseline_draw_count, max_bytes = (
        (10**8, 2**25) if platform.is_cpu() else (2**31, 8 * platform.get_max_array_size())
    )
    assert (
        measure_temporary_bytes(10**12)
        < 1.2 * measure_temporary_bytes(baseline_draw_count)
        < max_bytes
    )
