"""`Problem.approximate_forward`, on linear models whose posteriors are exact."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax

KEY, PRIOR, SCALE = jax.random.key(0), pax.priors.Normal(size=6), 0.05
FINE = np.cos(np.outer(np.linspace(0.2, 2.5, 8), np.arange(6))) / (1 + np.arange(6))
COARSE = FINE * (np.arange(6) < 3)  # a truncated series
FINE_PROBLEM = pax.Problem(PRIOR, FINE, pax.noise.Gaussian(SCALE))


def compute_coverage(problem, xs, ys):
    """Return how often the exact 90% interval of each entry contains it, for an affine problem."""
    signals = np.asarray(jax.vmap(problem.compute_signal)(np.eye(7, 6, -1)), float)
    factor = np.asarray(problem.noise.whitening.factor, float)
    matrix = np.linalg.solve(factor, (signals[1:] - signals[0]).T)
    cov = np.linalg.inv(np.eye(6) + matrix.T @ matrix)
    means = (cov @ matrix.T @ np.linalg.solve(factor, (ys - signals[0]).T)).T
    return np.mean(abs(means - xs) < stats.norm.ppf(0.95) * np.sqrt(cov.diagonal()), axis=0)


def test_approximation_error_restores_the_coverage_of_a_coarse_model():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(4000, 6))
    ys = xs @ FINE.T + SCALE * rng.normal(size=(4000, 8))
    uncorrected = pax.Problem(PRIOR, COARSE, pax.noise.Gaussian(cov=SCALE**2 * np.eye(8)))
    corrected = FINE_PROBLEM.approximate_forward(COARSE, key=KEY)
    assert (compute_coverage(uncorrected, xs, ys)[:3] < 0.6).all()
    assert_allclose(compute_coverage(corrected, xs, ys), 0.9, atol=0.03)


@pytest.mark.thorough
def test_joint_errors_have_the_mean_and_covariance_of_the_difference():
    def split_rows(matrix):
        return {"b": matrix[:5], "a": matrix[5:]}

    noise = {"b": pax.noise.Gaussian(SCALE), "a": pax.noise.Gaussian(cov=SCALE**2 * np.eye(3))}
    fine = pax.Problem(pax.priors.Normal(1.0, size=6), split_rows(FINE), noise)
    problem = fine.approximate_forward(split_rows(COARSE), key=KEY, num_draws=20_000)
    cov = SCALE**2 * np.eye(8) + (FINE - COARSE) @ (FINE - COARSE).T
    y = FINE @ np.array([1, 1, 1, 1.5, 0.5, 2])
    expected = stats.multivariate_normal(FINE.sum(axis=1), cov).logpdf(y) + 6 * stats.norm.logpdf(0)
    assert_allclose(problem.log_density(np.zeros(6), split_rows(y)), expected, atol=0.05)


@pytest.mark.parametrize(
    ("problem", "coarse", "error", "message"),
    [
        (FINE_PROBLEM, COARSE, ValueError, "num_draws=5 is too few"),
        (FINE_PROBLEM, COARSE[:3], ValueError, r"result of coarse has shape \(3,\)"),
        (pax.Problem(PRIOR, FINE, pax.noise.Laplace(1)), COARSE, TypeError, "Gaussian noise"),
    ],
)
def test_invalid_arguments_raise(problem, coarse, error, message):
    with pytest.raises(error, match=message):
        problem.approximate_forward(coarse, key=KEY, num_draws=5)
