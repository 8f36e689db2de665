"""`weigh` under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posterax as pax
from tests.inference import tables
from tests.inference.test_weigh import (
    EXPECTED,
    NOISE,
    NOISE_MODELS,
    SIGNALS,
    VALUES,
    YS,
    YS_WITH_MISSING,
)


@pytest.mark.thorough
def test_weigh_under_jit_and_vmap_matches_brute_force():
    tables.assert_estimates_close(jax.jit(pax.weigh)(SIGNALS, VALUES, NOISE, YS), EXPECTED, 1e-3)
    tables.assert_estimates_close(
        jax.jit(lambda: pax.weigh(SIGNALS, VALUES, NOISE, YS))(), EXPECTED, 1e-3
    )
    tables.assert_estimates_close(
        jax.vmap(lambda y: pax.weigh(SIGNALS, VALUES, NOISE, y))(YS), EXPECTED
    )


def test_non_finite_table_under_jit_has_invalid_input_status():
    signals = SIGNALS.copy()
    signals[7, 0] = np.nan
    posterior = jax.jit(pax.weigh)(signals, VALUES, NOISE, YS)
    assert (posterior.status == pax.Status.INVALID_INPUT.value).all()
    assert np.isnan(posterior.mean).all()


@pytest.mark.sweep
@pytest.mark.parametrize("name", NOISE_MODELS)
def test_gradients_match_finite_differences_of_brute_force(name):
    build_noise, log_density = NOISE_MODELS[name]
    rng = np.random.default_rng(3)
    point = SIGNALS, VALUES, np.full(3, 0.5), YS_WITH_MISSING[:5], VALUES[:, 1]
    tangents = [rng.normal(size=array.shape) for array in point]

    def compute_sum(signals, values, scale, ys, log_weights):
        posterior = pax.weigh(signals, values, build_noise(scale), ys, log_weights=log_weights)
        return posterior.log_evidence.sum() + posterior.mean.sum() + posterior.std.sum()

    def compute_reference(step):
        perturbed = (array + step * tangent for array, tangent in zip(point, tangents, strict=True))
        signals, values, scale, ys, log_weights = perturbed
        log_likelihoods = tables.compute_log_likelihoods(log_density, signals, ys, scale)
        result = tables.compute_estimates(log_likelihoods, values, log_weights)
        return sum(result[field].sum() for field in ("log_evidence", "mean", "std"))

    gradients = jax.grad(compute_sum, range(5))(*map(jnp.asarray, point))
    directional_derivative = sum(
        np.sum(np.asarray(g) * tangent) for g, tangent in zip(gradients, tangents, strict=True)
    )
    expected = (compute_reference(1e-6) - compute_reference(-1e-6)) / 2e-6
    np.testing.assert_allclose(directional_derivative, expected, rtol=5e-3)


@pytest.mark.thorough
def test_gradient_through_kept_draws_matches_gradient_of_mean():
    def compute_means(y):
        posterior = pax.weigh(SIGNALS, VALUES, NOISE, y, keep=5000)
        return posterior.expectation(lambda value: value), posterior.mean

    from_draws, exact = jax.jacfwd(compute_means)(jnp.asarray(YS[0]))
    np.testing.assert_allclose(from_draws, exact, atol=0.03)


@pytest.mark.thorough
def test_temporary_memory_does_not_scale_with_pair_count():
    shapes = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(10**6, 8), (10**6,), (10**4, 8)]
    ]
    compiled = jax.jit(lambda s, v, y: pax.weigh(s, v, NOISE, y).mean).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6  # the pairs would take 40 GB
