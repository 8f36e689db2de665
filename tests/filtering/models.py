"""Linear Gaussian state-space models, with float64 references from their joint Gaussian."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

import posterax as pax
from posterax.filtering import Transition
from tests import references

TRANSITION_MATRIX, OBSERVATION_MATRIX = (
    np.array([[0.9, 0.3], [-0.2, 0.7]]),
    np.array([[1.0, 0.5], [0.0, -0.8], [0.4, 0.4]]),
)
INITIAL_MEAN, TRANSITION_COV = np.array([1.0, -0.5]), 0.2 * references.make_covariance(2)


class LinearGaussianChain(NamedTuple):
    observation_matrix: np.ndarray = OBSERVATION_MATRIX
    initial_mean: np.ndarray = INITIAL_MEAN
    transition_matrix: np.ndarray = TRANSITION_MATRIX
    transition_cov: np.ndarray = TRANSITION_COV

    def model(self, transition=None):
        transition = transition or Transition(
            self.transition_matrix, pax.noise.Gaussian(cov=self.transition_cov)
        )
        initial = pax.priors.Gaussian(self.initial_mean, 1.0)
        return pax.StateSpaceModel(
            initial, transition, self.observation_matrix, pax.noise.Gaussian(0.8)
        )

    def compute_joint_moments(self, step_count):
        """Return the mean and covariance of all the states."""
        shift = np.kron(np.eye(step_count, k=-1), self.transition_matrix)
        propagator = np.linalg.inv(np.eye(2 * step_count) - shift)
        innovation_cov = linalg.block_diag(np.eye(2), *[self.transition_cov] * (step_count - 1))
        return propagator[:, :2] @ self.initial_mean, propagator @ innovation_cov @ propagator.T

    def compute_smoothed(self, ys):
        (mean, cov), is_observed = self.compute_joint_moments(len(ys)), ~np.isnan(ys).ravel()
        matrix, noise = (
            np.kron(np.eye(len(ys)), self.observation_matrix)[is_observed],
            0.64 * np.eye(is_observed.sum()),
        )
        reference = references.solve_linear_gaussian(
            matrix, ys.ravel()[is_observed], noise, cov, mean
        )
        return reference._replace(
            mean=reference.mean.reshape(-1, 2), std=reference.std.reshape(-1, 2)
        )

    def compute_filtered(self, ys):
        prefix_references = [self.compute_smoothed(ys[: t + 1]) for t in range(len(ys))]
        mean, std = (
            np.array([reference[i][-1] for reference in prefix_references]) for i in (0, 1)
        )
        return references.ReferencePosterior(mean, std, prefix_references[-1].log_evidence)


def simulate_observations(step_count=25, seed=0):
    rng, (mean, cov) = (
        np.random.default_rng(seed),
        LinearGaussianChain().compute_joint_moments(step_count),
    )
    ys = rng.multivariate_normal(mean, cov).reshape(
        -1, 2
    ) @ OBSERVATION_MATRIX.T + 0.8 * rng.normal(size=(step_count, 3))
    ys[3], ys[5, 1] = np.nan, np.nan
    return ys


YS = simulate_observations()
FILTERED, SMOOTHED = (
    LinearGaussianChain().compute_filtered(YS),
    LinearGaussianChain().compute_smoothed(YS),
)


def assert_matches_reference(post, expected, max_z_score=5.5):
    assert np.all(abs(post.mean - expected.mean) <= max_z_score * post.mcse)
    assert abs(post.log_evidence - expected.log_evidence) <= 4 * post.log_evidence_se
    np.testing.assert_allclose(post.std, expected.std, rtol=0.1)
