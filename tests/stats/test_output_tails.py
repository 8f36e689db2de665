"""Standard errors of rare events and heavy-tailed outputs are calibrated, or infinite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import posterax as pax
from tests.inference.problems import KEY, SCALAR_PROBLEM, identity

POSTERIOR = stats.norm(0.5, 0.5**0.5)
KEYS = jax.random.split(KEY, 200)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.thorough
def test_rare_event_mcse_is_calibrated():
    threshold = POSTERIOR.isf(0.001)

    def compute_outputs(x):
        return x > threshold, jnp.where(x > threshold, 1.0, 0.0)

    posts = [pax.solve(SCALAR_PROBLEM, 1.0, key=key, f=compute_outputs) for key in KEYS]
    means, errors = (np.array([getattr(post, name) for post in posts]) for name in ("mean", "mcse"))
    z_scores = (means - 0.001) / errors
    assert (means == 0).any() and abs(z_scores).max() < 4
    assert all(0.8 < compute_rms(column) < 1.25 for column in z_scores.T)


def test_unobserved_event_mcse_is_inverse_ess():
    grid = np.linspace(-3, 3, 1001)
    post = pax.weigh(grid, grid > 5, SCALAR_PROBLEM.noise, 0.0)
    assert_allclose(post.mcse, 1 / post.ess, rtol=1e-5)
    assert_allclose(pax.Ensemble(grid > 5).mcse, 1 / 1001, rtol=1e-5)


@pytest.mark.thorough
def test_heavy_tail_widens_only_its_own_mcse():
    posts = [
        pax.solve(SCALAR_PROBLEM, 1.0, key=key, f=lambda x: (jnp.exp(5 * x), x)) for key in KEYS
    ]
    means, errors = (np.array([getattr(post, name) for post in posts]) for name in ("mean", "mcse"))
    z_scores = (means - [np.exp(8.75), 0.5]) / errors
    assert abs(z_scores[:, 0]).max() < 3 and 0.8 < compute_rms(z_scores[:, 1]) < 1.25


@pytest.mark.thorough
def test_unobserved_half_cauchy_has_infinite_mcse():
    prior = pax.priors.Joint(level=pax.priors.Normal(), scale=pax.priors.HalfCauchy(1))
    problem = pax.Problem(prior, lambda x: x["level"], SCALAR_PROBLEM.noise)
    posts = [pax.solve(problem, 1.0, key=key) for key in KEYS[:20]]
    posts.append(pax.importance(problem, 1.0, key=KEY))
    posts.append(pax.weigh(*problem.tabulate(KEY, 10**5), problem.noise, 1.0, keep=2000))
    for post in posts:
        assert post.mcse["scale"] == np.inf and "the mean and std of scale." in repr(post)
        assert abs(post.mean["level"] - 0.5) < 4 * post.mcse["level"] < 0.13
        assert abs(post.quantile(0.5)["scale"] - 1) < 0.2


@pytest.mark.thorough
def test_skewed_and_bimodal_outputs_have_finite_mcse():
    def compute_outputs(x):
        thresholds = POSTERIOR.isf([0.2, 0.05, 0.02, 0.005]).astype(np.float32)
        return jnp.append(0.001 * x + 4.0 * jnp.where(x > thresholds, 1.0, 0.0), jnp.exp(1.4 * x))

    is_infinite = [
        np.isinf(pax.solve(SCALAR_PROBLEM, 1.0, key=key, f=compute_outputs).mcse) for key in KEYS
    ]
    assert np.mean(is_infinite, axis=0).max() < 0.01


def test_extreme_quantiles_are_exact_or_raise():
    exact = pax.solve(SCALAR_PROBLEM, 1.0, key=KEY)
    assert_allclose(exact.interval(0.999999), POSTERIOR.interval(0.999999), rtol=1e-5)
    assert_allclose(exact.quantile([1e-9, 0.7]), POSTERIOR.ppf([1e-9, 0.7]), rtol=1e-5)
    post = pax.importance(SCALAR_PROBLEM, 1.0, key=KEY)
    for query in lambda: post.interval(0.999999), lambda: post.quantile([0.5, 1e-5]):
        with pytest.raises(ValueError, match="raise keep"):
            query()
    quantiles = jax.jit(lambda post: post.quantile([0.5, 1e-5]))(post)
    assert abs(quantiles[0] - 0.5) < 0.1 and np.isnan(quantiles[1])


def test_unresolved_batch_rows_are_nan():
    grid = np.linspace(-4, 4, 2001)
    post = pax.weigh(
        grid[:, None], grid, pax.noise.Gaussian([[1.0], [0.04]]), [[0.0]] * 2, keep=2000
    )
    with pytest.warns(pax.UnreliableWarning, match="1 of 2 rows are NaN.*raise keep"):
        low, high = post.interval(0.99)
    assert_allclose([low, high], [[-2.58, np.nan], [2.58, np.nan]], atol=0.3)


@pytest.mark.parametrize("dim", [1, 50])
@pytest.mark.thorough
def test_importance_fails_when_posterior_is_in_prior_tail(dim):
    problem = pax.Problem(
        pax.priors.Normal(size=dim), lambda x: x.sum() / dim**0.5, pax.noise.StudentT(4, 0.01)
    )
    for key in KEYS[:5]:
        post = pax.importance(problem, 6.0, key=key, throw=False)
        assert post.status == pax.Status.NOT_CONVERGED or post.status == pax.Status.COLLAPSED


@pytest.mark.parametrize("y", [2.0, 10.0, 1000.0])
@pytest.mark.thorough
def test_importance_is_calibrated_for_student_t_outliers(y):
    def integrate_power(power):
        return integrate.quad(
            lambda x: x**power * stats.norm.pdf(x) * stats.t.pdf((y - x) / 0.3, 4),
            -12,
            12,
            epsabs=0,
        )[0]

    problem = pax.Problem(pax.priors.Normal(), identity, pax.noise.StudentT(4, 0.3))
    posts = [pax.importance(problem, y, key=key, num_draws=2**14) for key in KEYS]
    expected = integrate_power(1) / integrate_power(0)
    assert 0.8 < compute_rms([(post.mean - expected) / post.mcse for post in posts]) < 1.25
