"""Reference posteriors in NumPy float64, and an assertion that compares results with them."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy import special, stats

CHECKPOINT_DIRECTORY = Path(__file__).with_name("checkpoints")  # files of each stored format


class ReferencePosterior(NamedTuple):
    mean: np.ndarray
    std: np.ndarray
    log_evidence: float


@contextmanager
def enable_float64():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def solve_linear_gaussian(matrix, y, noise_cov, prior_cov, prior_mean=0.0):
    """Return the exact posterior of a linear model with Gaussian prior and noise."""
    prior_mean = np.broadcast_to(prior_mean, len(prior_cov))
    marginal_cov = matrix @ prior_cov @ matrix.T + noise_cov
    gain = np.linalg.solve(marginal_cov, matrix @ prior_cov).T
    residual = y - matrix @ prior_mean
    return ReferencePosterior(
        prior_mean + gain @ residual,
        np.sqrt(np.diag(prior_cov - gain @ matrix @ prior_cov)),
        -(
            residual @ np.linalg.solve(marginal_cov, residual)
            + np.linalg.slogdet(2 * np.pi * marginal_cov)[1]
        )
        / 2,
    )


def compute_weighted_estimates(log_weights, values):
    """Return self-normalized estimates with delta-method errors, for draws along axis 0."""
    log_weights, values = np.asarray(log_weights, float), np.asarray(values, float)
    weights = special.softmax(log_weights)
    mean = weights @ values
    return {
        "mean": mean,
        "std": np.sqrt(weights @ (values - mean) ** 2),
        "mcse": np.sqrt(weights**2 @ (values - mean) ** 2),
        "ess": 1 / np.sum(weights**2),
        "log_evidence": special.logsumexp(log_weights) - np.log(weights.size),
        "log_evidence_se": np.sqrt(np.sum(weights**2) - 1 / weights.size),
    }


def integrate_on_grid(log_likelihood, dim=2, point_count=601, half_width=6.0):
    """Return the posterior under a standard normal prior, by quadrature on a regular grid.

    `log_likelihood` takes an array of shape (n, dim).
    """
    axes = np.meshgrid(*[np.linspace(-half_width, half_width, point_count)] * dim)
    z = np.stack([axis.ravel() for axis in axes], axis=1)
    result = compute_weighted_estimates(log_likelihood(z) + stats.norm.logpdf(z).sum(axis=1), z)
    volume = (2 * half_width * point_count / (point_count - 1)) ** dim
    return ReferencePosterior(
        result["mean"], result["std"], result["log_evidence"] + np.log(volume)
    )


def make_covariance(size, seed=0):
    """Return a random positive definite matrix."""
    root = np.random.default_rng(seed).normal(size=(size, size + 2))
    return root @ root.T / size + 0.1 * np.eye(size)


def assert_within_errors(posterior, expected, sigmas=4.5):
    """Assert that mean, std and log evidence are within `sigmas` standard errors of `expected`."""
    assert np.all(abs(posterior.mean - expected.mean) <= sigmas * posterior.mcse + 1e-6)
    assert (
        abs(posterior.log_evidence - expected.log_evidence)
        <= sigmas * posterior.log_evidence_se + 1e-5
    )
    np.testing.assert_allclose(
        posterior.std, expected.std, rtol=sigmas * 1.5 / np.sqrt(posterior.ess) + 1e-6
    )
