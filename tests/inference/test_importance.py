"""Accuracy of the estimates of `importance`, and calibration of their standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from tests import references
from tests.inference.problems import (
    KEY,
    MATRIX,
    NONLINEAR_Y,
    SCALAR_PROBLEM,
    build_nonlinear_problem,
    compute_nonlinear_reference,
)
from tests.noise.catalogue import NOISES, Logistic


def assert_matches_numpy_estimates(post, log_weights, values, rtol=1e-4):
    for name, expected in references.compute_weighted_estimates(log_weights, values).items():
        assert_allclose(getattr(post, name), expected, rtol=rtol, atol=rtol / 10, err_msg=name)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gaussian-cov", "laplace", "stable-1", "general"])
def test_standard_errors_are_calibrated_over_600_keys(name):
    problem, reference = (
        build_nonlinear_problem(NOISES[name].build()),
        compute_nonlinear_reference(NOISES[name]),
    )
    keys = jax.random.split(jax.random.key(1), 600)
    posts = jax.device_get(
        [pax.importance(problem, NONLINEAR_Y, key=k, num_draws=10_000) for k in keys]
    )
    z_scores = np.array(
        [
            [
                *(p.mean - reference.mean) / p.mcse,
                (p.log_evidence - reference.log_evidence) / p.log_evidence_se,
            ]
            for p in posts
        ]
    )
    assert np.all((z_scores.std(axis=0) > 0.85) & (z_scores.std(axis=0) < 1.15))
    assert np.all(abs(z_scores.mean(axis=0)) < 0.25)
    assert_allclose(np.mean([p.std for p in posts], axis=0), reference.std, rtol=3e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dim", "channel_count", "chunk_size"), [(2, 3, 7), (2, 3, None), (40, 50, None)]
)
def test_estimates_match_numpy_for_any_chunk_size(dim, channel_count, chunk_size):
    rng = np.random.default_rng(0)
    matrix, y = rng.normal(size=(channel_count, dim)) / dim, rng.normal(size=channel_count)
    y[1] = np.nan
    problem = pax.Problem(pax.priors.Gaussian(np.ones(dim), 1), matrix, pax.noise.Laplace(2))
    post = pax.importance(problem, y, key=KEY, num_draws=30_011, chunk_size=chunk_size)
    x = np.asarray(problem.prior.sample(KEY, 30_011), float)
    assert_matches_numpy_estimates(
        post, np.nansum(stats.laplace(0, 2).logpdf(y - x @ matrix.T), 1), x
    )
    assert post.num_draws == 30_011


@pytest.mark.thorough
def test_estimates_match_numpy_in_float64(float64):
    row = NOISES["stable-1-cov"]
    problem = pax.Problem(pax.priors.Gaussian([0, 0], 1), MATRIX, row.build())
    post = pax.importance(problem, NONLINEAR_Y, key=KEY, num_draws=20_000)
    x = np.asarray(problem.prior.sample(KEY, 20_000))
    assert post.mean.dtype == np.float64
    assert_matches_numpy_estimates(
        post, row.log_density(NONLINEAR_Y - x @ MATRIX.T, np.ones(3, bool)), x, 1e-8
    )


@pytest.mark.thorough
def test_kept_draws_have_the_posterior_distribution():
    post = pax.importance(SCALAR_PROBLEM, 2.0, key=KEY)
    distribution = stats.norm(1, 0.5**0.5)
    assert len(post.draws) == len(np.unique(post.draws.values)) == 2000
    assert_allclose(post.quantile([0.05, 0.5, 0.95]), distribution.ppf([0.05, 0.5, 0.95]), atol=0.1)
    assert_allclose(post.interval(0.8, shortest=True), distribution.interval(0.8), atol=0.15)
    assert post.probability(lambda x: x > 2) == pytest.approx(distribution.sf(2), abs=0.02)
    assert post.expectation(jnp.square) == pytest.approx(1.5, abs=0.12)
    assert stats.kstest(post.sample(KEY, 300), distribution.cdf).pvalue > 1e-3
    assert post.ess / 1e6 == pytest.approx(3**0.5 / 2 * np.exp(-4 / 6), rel=0.01)


def test_estimates_are_accurate_with_a_large_prior_mean():
    problem = pax.Problem(pax.priors.Gaussian(100, 1), SCALAR_PROBLEM.forward, SCALAR_PROBLEM.noise)
    reference = references.ReferencePosterior(100.5, 0.5**0.5, -1.515512)
    references.assert_within_errors(pax.importance(problem, 101, key=KEY), reference)


@pytest.mark.parametrize("unit", [1e-6, 1e-20, 1e20])
def test_estimates_are_scale_equivariant(unit):
    problem = pax.Problem(
        pax.priors.Gaussian(0, unit), SCALAR_PROBLEM.forward, pax.noise.Gaussian(unit)
    )
    post, unscaled = (
        pax.importance(problem, unit, key=KEY),
        pax.importance(SCALAR_PROBLEM, 1, key=KEY),
    )
    assert_allclose(
        np.array([post.mean, post.std, post.mcse]) / unit,
        np.array([unscaled.mean, unscaled.std, unscaled.mcse]),
        rtol=1e-4,
    )
    assert post.log_evidence + np.log(unit) == pytest.approx(float(unscaled.log_evidence), abs=1e-4)


def test_missing_channels_are_ignored():
    problem = pax.Problem(SCALAR_PROBLEM.prior, [[1], [1]], SCALAR_PROBLEM.noise)
    post = pax.importance(problem, [1, np.nan], key=KEY)
    references.assert_within_errors(post, references.ReferencePosterior(0.5, 0.5**0.5, -1.515512))
    assert pax.importance(problem, np.ma.masked_equal([1, -999], -999), key=KEY).mean == post.mean
    post = pax.importance(problem, [np.nan, np.nan], key=KEY)
    references.assert_within_errors(post, references.ReferencePosterior(0, 1, 0))
    assert (post.ess, post.pareto_k) == (10**6, -np.inf)


@pytest.mark.thorough
def test_indicator_likelihood_truncates_the_prior():
    class ThresholdNoise(Logistic):
        def log_density(self, y, signal):
            return jnp.where(signal > y, 0.0, -jnp.inf)

    post = pax.importance(
        pax.Problem(SCALAR_PROBLEM.prior, SCALAR_PROBLEM.forward, ThresholdNoise(1)), 1, key=KEY
    )
    reference = references.ReferencePosterior(1.525135, stats.truncnorm(1, np.inf).std(), -1.841022)
    references.assert_within_errors(post, reference)
    assert post.draws.values.min() > 1


@pytest.mark.thorough
def test_unknown_noise_scale_with_pytree_outputs():
    prior = pax.priors.Pushforward(lambda z: {"level": z[0], "sd": jnp.exp(z[1] / 2)}, 2)
    problem = pax.Problem(
        prior, lambda x: jnp.full((2, 2), x["level"]), lambda x: pax.noise.Gaussian(x["sd"])
    )
    y = np.array([[0.2, 1.9], [1.1, 0.6]])
    post = pax.importance(
        problem,
        y,
        key=KEY,
        num_draws=10**5,
        f=lambda x: (x["level"], 2 * jnp.log(x["sd"]), x["sd"] > 0),
    )
    reference = references.integrate_on_grid(
        lambda z: stats.norm(z[:, :1], np.exp(z[:, 1:] / 2)).logpdf(y.ravel()).sum(1)
    )
    flat = post._replace(
        **{name: np.array(getattr(post, name)[:2]) for name in ("mean", "std", "mcse")}
    )
    references.assert_within_errors(flat, reference)
    assert post.mean[2] == 1


def test_repr_shows_draw_count_mean_and_evidence():
    post = pax.importance(SCALAR_PROBLEM, 1.0, key=KEY)
    for text in (repr(post), post._repr_html_()):
        assert "1,000,000 draws" in text
        assert f"{post.mean:.6g}" in text
        assert f"log evidence {post.log_evidence:.4f}" in text
