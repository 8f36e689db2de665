"""`Problem.from_log_likelihood`, against SciPy's densities and a conjugate posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax

KEY, PRIOR = jax.random.key(0), pax.priors.LogNormal(0, 1)


def compute_terms(rate, y):
    return jnp.log(rate) - rate * y


@pytest.mark.parametrize(
    ("log_likelihood", "y"),
    [
        (compute_terms, [0.5, np.nan, 1.5]),
        (
            lambda rate, y: compute_terms(rate, y["a"]) + compute_terms(rate, y["b"][0]),
            {"b": [1.5], "a": 0.5},
        ),
        (
            lambda rate, y: {key: compute_terms(rate, y[key]) for key in y},
            {"b": [1.5, np.nan], "a": 0.5},
        ),
        (lambda rate, y: 2 * compute_terms(rate, 1.0), None),
    ],
    ids=["terms", "total of a dict", "dict of terms", "no data"],
)
def test_log_density_matches_scipy(log_likelihood, y):
    expected = stats.norm.logpdf(0.3) + stats.expon(scale=np.exp(-0.3)).logpdf([0.5, 1.5]).sum()
    problem = pax.Problem.from_log_likelihood(PRIOR, log_likelihood)
    assert_allclose(problem.log_density([0.3], y), expected, rtol=1e-6)


@pytest.mark.thorough
def test_importance_matches_the_conjugate_posterior():
    problem = pax.Problem.from_log_likelihood(pax.priors.Gamma(2, 1), compute_terms)
    post = pax.importance(problem, [0.5, 1.5], key=KEY, num_draws=10**5)
    assert abs(post.mean - 4 / 3) < 4 * post.mcse
    assert abs(post.log_evidence - np.log(6 / 3**4)) < 4 * post.log_evidence_se


def test_sample_defines_the_simulated_data_and_their_shape():
    problem = pax.Problem.from_log_likelihood(
        PRIOR, lambda rate, y: 0.0, sample=lambda key, rate: {"a": jnp.full(2, rate)}
    )
    rate, y = problem.simulate(KEY)
    assert_allclose(y["a"], [rate, rate])
    with pytest.raises(ValueError, match=r"y\['a'\] has shape \(3,\).*the result of sample"):
        problem.validate_data({"a": [1, 2, 3]})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda problem: problem.log_density([0], [1, np.nan]), ValueError, "one term for each"),
        (
            lambda problem: problem.log_density([0], np.ones((2, 3))),
            ValueError,
            "result of log_likelihood",
        ),
        (lambda problem: problem.simulate(KEY), TypeError, "requires the argument sample="),
        (lambda problem: problem.tabulate(KEY, 5), TypeError, "no signal"),
        (
            lambda _: pax.Problem(PRIOR, None, pax.noise.Gaussian(1)),
            TypeError,
            "from_log_likelihood",
        ),
    ],
)
def test_invalid_calls_raise(call, error, message):
    problem = pax.Problem.from_log_likelihood(PRIOR, lambda x, y: compute_terms(x, y).sum(axis=0))
    with pytest.raises(error, match=message):
        call(problem)
