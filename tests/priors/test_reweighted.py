"""Tests of reweighted priors and Markov random fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from posterax import priors

KEY = jax.random.key(0)
IMAGE = np.random.default_rng(0).normal(size=(3, 4))
ROWS = np.diff(IMAGE, axis=0, append=IMAGE[-1:])
COLUMNS = np.diff(IMAGE, axis=1, append=IMAGE[:, -1:])
PRIOR = priors.Reweighted(priors.Normal(), lambda x: -1.5 * x**2)
PROBLEM = pax.Problem(PRIOR, lambda x: x, pax.noise.Gaussian(0.5))


@pytest.mark.parametrize(
    ("prior_type", "expected"),
    [
        (priors.LaplaceMRF, -np.sum(abs(ROWS) + abs(COLUMNS)) / 2),
        (priors.CauchyMRF, np.sum(stats.cauchy.logpdf([ROWS / 2, COLUMNS / 2]) + np.log(np.pi))),
        (priors.TotalVariationField, -2 * np.hypot(ROWS, COLUMNS).sum()),
    ],
)
def test_log_density_includes_the_factor(prior_type, expected):
    prior = prior_type(priors.Normal(size=(3, 4)), 2.0)
    problem = pax.Problem(prior, jnp.sum, pax.noise.Gaussian(1))
    expected += stats.norm.logpdf(IMAGE).sum() + stats.norm.logpdf(IMAGE.sum())
    assert_allclose(problem.log_density(IMAGE.ravel(), 0.0), expected, rtol=1e-5)


@pytest.mark.thorough
def test_gaussian_factor_gives_conjugate_posterior_and_unnormalized_evidence():
    post = pax.importance(PROBLEM, 1.0, key=KEY, num_draws=10**5)
    log_evidence = stats.norm.logpdf(1, 0, 0.5**0.5) + np.log(0.5)  # the prior is N(0, 1 / 4)
    assert abs(post.mean - 0.5) < 4 * post.mcse
    assert abs(post.log_evidence - log_evidence) < 4 * post.log_evidence_se


@pytest.mark.parametrize(
    "call",
    [
        lambda: PRIOR.sample(KEY, 1),
        lambda: PROBLEM.simulate(KEY),
        lambda: PROBLEM.tabulate(KEY, 1),
        lambda: priors.Joint(x=PRIOR),
        lambda: priors.Mapped(PRIOR, jnp.exp),
        lambda: pax.StateSpaceModel(PRIOR, lambda key, x, t: x, jnp.exp, PROBLEM.noise),
        lambda: pax.fit(lambda _: PROBLEM, 0.0, 1.0, key=KEY),
        lambda: pax.convergence(lambda level: PROBLEM, [1, 2, 4], 1.0, key=KEY),
    ],
)
def test_calls_that_would_drop_the_factor_raise(call):
    with pytest.raises(TypeError, match="Reweighted"):
        call()
