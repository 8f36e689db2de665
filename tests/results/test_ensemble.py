"""`Ensemble` moments, quantiles, resampling and input validation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from posterax import Ensemble
from tests.references import compute_weighted_estimates

RNG = np.random.default_rng(0)
VALUES, LOG_WEIGHTS = RNG.normal(size=(500, 2)).astype("f4"), RNG.normal(size=500)
GRID = np.linspace(-8, 12, 20_001)


def test_pytree_moments_and_quantiles_match_numpy():
    ensemble = Ensemble({"a": VALUES, "b": VALUES[:, 0] * 1e20}, LOG_WEIGHTS - 1e9)
    expected, levels = compute_weighted_estimates(LOG_WEIGHTS, VALUES), [0, 0.05, 0.5, 0.77, 1]
    assert_allclose(ensemble.mean["a"], expected["mean"], atol=1e-6)
    assert_allclose(ensemble.std["b"], expected["std"][0] * 1e20, rtol=1e-5)
    assert_allclose(ensemble.ess, expected["ess"], rtol=1e-5)
    exact = np.quantile(VALUES, levels, axis=0, weights=np.exp(LOG_WEIGHTS), method="inverted_cdf")
    assert_array_equal(ensemble.quantile(levels)["a"], exact)


def test_statistics_match_scipy_distributions():
    ensemble = Ensemble(GRID, stats.norm(2, 1.5).logpdf(GRID))
    assert ensemble.expectation(lambda x: x**2) == pytest.approx(6.25, abs=1e-4)
    assert ensemble.probability(lambda x: x > 3) == pytest.approx(
        stats.norm(2, 1.5).sf(3), abs=1e-3
    )
    assert_allclose(ensemble.interval(0.9), stats.norm(2, 1.5).interval(0.9), atol=2e-3)
    assert (
        stats.kstest(ensemble.sample(jax.random.key(0), 4000)[:500], stats.norm(2, 1.5).cdf).pvalue
        > 0.01
    )
    skewed = Ensemble(GRID, stats.expon.logpdf(GRID))
    assert_allclose(skewed.interval(0.9, shortest=True), [0, np.log(10)], atol=3e-3)


def test_quantile_is_differentiable_in_log_weights():
    def compute_median(shift):
        return Ensemble(GRID, -((GRID - shift) ** 2) / 2).quantile(0.5)

    assert jax.grad(compute_median)(1.0) == pytest.approx(1, abs=0.01)


def test_nonfinite_draws_with_zero_weight_are_ignored():
    ensemble = Ensemble([1, np.nan, 3, np.inf], [0, -np.inf, 0, -np.inf])
    assert (ensemble.mean, ensemble.std, *ensemble.interval(1.0)) == (2, 1, 1, 3)
    assert set(ensemble.sample(jax.random.key(0), 10).tolist()) == {1, 3}


def test_batched_statistics_are_computed_per_row():
    ensemble = Ensemble([[0, 10], [4, 6]], np.log([[0.9, 0.1], [0.25, 0.75]]))
    assert_allclose(ensemble.mean, [1, 5.5], rtol=1e-6)
    assert_allclose(ensemble.probability(lambda x: x > 5), [0.1, 0.75], rtol=1e-6)
    assert_array_equal(ensemble.quantile([0.2, 0.95]), [[0, 10], [4, 6]])
    assert_array_equal(ensemble.interval(0.4), [[0, 6], [0, 6]])
    assert_allclose(ensemble.sample(jax.random.key(0), 100).mean(axis=1), [1, 5.5], atol=0.11)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Ensemble([1, 2], [0, 0, 0]), ValueError, "log_weights"),
        (lambda: Ensemble([]), ValueError, "at least one draw"),
        (lambda: Ensemble([1, 2], [0, np.nan]), ValueError, "log_weights must be"),
        (lambda: Ensemble([1, 2], [-np.inf] * 2), ValueError, "all -inf"),
        (lambda: Ensemble([1, 2]).quantile(95), ValueError, "q must be between"),
        (lambda: Ensemble([1.0, 2]).probability(jnp.exp), TypeError, "booleans"),
    ],
)
def test_ensemble_rejects_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("level_count", [5, 41])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_bisected_and_sorted_quantiles_match_numpy(level_count, transform):
    rng = np.random.default_rng(0)
    values = rng.standard_cauchy((997, 4)).astype(np.float32)
    values[:, 1], values[:, 2] = values[:, 1].round(), -abs(values[:, 2]) * 1e-20
    values[:20, 3], weights = np.inf, rng.integers(0, 2, 997)
    q = np.linspace(0, 1, level_count) ** 1.37
    with np.errstate(divide="ignore"):
        ensemble = Ensemble(np.where(weights[:, None], values, np.nan), np.log(weights))
    expected = np.quantile(values[weights > 0], q, axis=0, method="inverted_cdf")
    np.testing.assert_array_equal(transform(lambda e: e.quantile(q))(ensemble), expected)


def test_chunked_moments_match_numpy():
    rng = np.random.default_rng(0)
    values, weights = 100 + rng.normal(size=(1003, 301)), rng.exponential(size=1003)
    ensemble, mean = Ensemble(values, np.log(weights)), np.average(values, 0, weights)
    np.testing.assert_allclose(ensemble.mean, mean, 1e-6)
    np.testing.assert_allclose(ensemble.std**2, np.average((values - mean) ** 2, 0, weights), 1e-4)
    np.testing.assert_allclose(ensemble.ess, weights.sum() ** 2 / (weights @ weights), 1e-5)
