"""`map_estimate`, `laplace_approximation` and `fit` against closed forms and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import posterax as pax
from tests import references
from tests.inference.problems import (
    KEY,
    NONLINEAR_Y,
    build_linear_problem,
    build_nonlinear_problem,
    nonlinear_forward,
)


@pytest.mark.thorough
def test_laplace_approximation_of_a_gaussian_is_exact():
    problem, y, compute_reference = build_linear_problem(9, 4, missing=[2])
    result, expected = pax.laplace_approximation(problem, y, key=KEY), compute_reference(y)
    assert np.all(abs(result.mode.x - expected.mean) < 0.01 * expected.std)
    np.testing.assert_allclose(result.log_evidence, expected.log_evidence, atol=0.01)
    np.testing.assert_allclose(result.draws.std, expected.std, rtol=0.07)


@pytest.mark.thorough
def test_low_rank_laplace_approximation_in_high_dimension():
    matrix, y = np.random.default_rng(0).normal(size=(5, 1100)), np.arange(5.0)
    problem = pax.Problem(pax.priors.Gaussian(np.zeros(1100), 1), matrix, pax.noise.Gaussian(1))
    result = pax.laplace_approximation(problem, y, key=KEY, f=problem.forward)
    expected = stats.multivariate_normal(cov=matrix @ matrix.T + np.eye(5)).logpdf(y)
    np.testing.assert_allclose(result.log_evidence, expected, atol=0.02)
    np.testing.assert_allclose(result.draws.std, 1, rtol=0.07)


def test_map_estimate_matches_scipy_and_raises_on_failure():
    problem = build_nonlinear_problem(pax.noise.Gaussian(0.1))
    mode = pax.map_estimate(problem, NONLINEAR_Y, start=[1, -0.3])
    expected = optimize.minimize(
        lambda z: np.sum((NONLINEAR_Y - nonlinear_forward(z, np)) ** 2) * 100 + z @ z, [1, -0.3]
    )
    np.testing.assert_allclose(mode.z, expected.x, atol=1e-3)
    with pytest.raises(pax.InferenceError, match="no mode"):
        pax.map_estimate(problem, NONLINEAR_Y, max_steps=1)
    with pytest.raises(ValueError, match="start has shape"):
        pax.map_estimate(problem, NONLINEAR_Y, start=[0])


def test_laplace_approximation_rejects_nondifferentiable_likelihood():
    problem = pax.Problem(pax.priors.Gaussian([0], 1), [[1]], pax.noise.Laplace(0.1))
    with pytest.raises(pax.InferenceError, match="kink"):
        pax.laplace_approximation(problem, [0.5], key=KEY)


MATRIX = np.random.default_rng(0).normal(size=(25, 6))
DATA = MATRIX @ np.array([3, -4, 1, 2.5, -2, 0.5]) + 0.2 * np.random.default_rng(1).normal(size=25)


def clipped_forward(x):
    """Linear on the range of interest, but not provably, so `fit` must sample."""
    return MATRIX @ jnp.clip(x, -1e3, 1e3)


@pytest.mark.thorough
@pytest.mark.parametrize("forward", [MATRIX, clipped_forward], ids=["exact", "sampled"])
def test_fit_maximizes_the_evidence(forward):
    def build_problem(log_scales):
        prior = pax.priors.Gaussian(np.zeros(6), jnp.exp(log_scales["prior"]))
        return pax.Problem(prior, forward, pax.noise.Gaussian(jnp.exp(log_scales["noise"])))

    def compute_log_evidence(prior, noise):
        covs = np.exp(2 * noise) * np.eye(25), np.exp(2 * prior) * np.eye(6)
        return references.solve_linear_gaussian(MATRIX, DATA, *covs).log_evidence

    result = pax.fit(build_problem, {"prior": 0, "noise": 0}, DATA, key=KEY)
    expected = -optimize.minimize(lambda log_scales: -compute_log_evidence(*log_scales), [0, 0]).fun
    assert (
        expected - compute_log_evidence(**{k: float(v) for k, v in result.parameters.items()})
        < 0.05
    )
    assert (
        abs(result.posterior.log_evidence - expected) < 0.05 + 4 * result.posterior.log_evidence_se
    )
