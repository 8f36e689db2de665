"""Tests of the distances between posteriors against SciPy and closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from posterax import distances
from tests.inference.problems import KEY, SCALAR_PROBLEM


def assert_estimate_close(estimate, expected):
    assert np.all(abs(estimate.value - expected) < 4 * estimate.error + 1e-6)
    assert np.all(estimate.error < 0.1 * np.asarray(expected))


def test_wasserstein_and_setwise_match_scipy():
    rng = np.random.default_rng(0)
    a, b, weights = (
        rng.normal(size=300).round(1),
        rng.normal(1, 2, 200).round(1),
        rng.uniform(size=300),
    )
    actual = distances.wasserstein(pax.Ensemble({"x": a}, np.log(weights)), pax.Ensemble({"x": b}))
    assert_allclose(actual["x"], stats.wasserstein_distance(a, b, weights), rtol=1e-5)
    first, second = pax.Ensemble(a), pax.Ensemble(b)
    assert_allclose(distances.setwise(first, second), stats.ks_2samp(a, b).statistic, rtol=1e-5)
    difference = distances.setwise(first, second, lambda x: x > 0.55)
    assert_allclose(difference, np.mean(b > 0.55) - np.mean(a > 0.55), rtol=1e-5)


def test_stability_matches_gaussian_closed_form():
    """The posterior is N(y / 2, 1 / 2)."""
    perturbations = np.array([0.01, -0.5, 4.0])
    result = distances.stability(SCALAR_PROBLEM, 1.0, 1 + perturbations, key=KEY)
    shifts = abs(perturbations) / 2**0.5
    assert_estimate_close(result.total_variation, 2 * stats.norm.cdf(shifts / 2) - 1)
    assert_estimate_close(result.hellinger, np.sqrt(-np.expm1(-(shifts**2) / 8)))
    assert_allclose(result.lipschitz, 0.25, rtol=0.03)


def compute_hyperprior_cdf(scale):
    return np.expm1(-scale) / np.expm1(-8)


def transform_to_exponential(z):
    return jnp.stack([-jnp.log1p(ndtr(z[0]) * np.expm1(-8)), z[1]])


def transform_to_histogram(edges, cdf_values, z):
    return jnp.stack([jnp.interp(ndtr(z[0]), cdf_values, edges), z[1]])


def compute_log_prior_ratio(heights, x):
    bin_index = (x[0] / 8 * heights.size).astype(int)
    return jnp.log(heights[bin_index]) + x[0] + np.log(-np.expm1(-8))


@pytest.mark.sweep
@pytest.mark.parametrize(("bin_count", "expected"), [(16, 0.0624), (64, 0.0156), (256, 0.0039)])
def test_discretized_hyperprior_converges_in_total_variation(bin_count, expected):
    edges = np.linspace(0, 8, bin_count + 1)
    first, second = (
        (pax.Problem(pax.priors.Pushforward(fn, 2), jnp.prod, pax.noise.Gaussian(0.5)), 1.5)
        for fn in (
            transform_to_exponential,
            Partial(transform_to_histogram, edges, compute_hyperprior_cdf(edges)),
        )
    )
    ratio = Partial(
        compute_log_prior_ratio, jnp.asarray(np.diff(compute_hyperprior_cdf(edges)) * bin_count / 8)
    )
    result = distances.variation(first, second, key=KEY, log_prior_ratio=ratio, tol=0.01)
    assert_estimate_close(result.total_variation, expected)
    with pytest.raises(ValueError, match="no common density"):
        distances.variation(first, second, key=KEY)
