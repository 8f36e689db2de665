"""The log-likelihood restricted to the subspace of the mode search and the mixture."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posterax.inference.solver.target import Target, sanitize_gradient
from posterax.numerics.low_rank_gaussian import RANK, RANK_WITHOUT_GRADIENTS, Subspace
from posterax.stats.accumulator import mask_nan_log_weights

MAX_DENSE_DIM = 256
_DIFFERENCE_STEP = 2.0**-10  # prior sds


def get_rank(target: Target) -> int:
    if not target.use_gradients:
        return min(target.dim, RANK_WITHOUT_GRADIENTS)
    return target.dim if target.dim <= MAX_DENSE_DIM else RANK


def count_gradient_cost(target: Target) -> int:
    """Return the number of model evaluations for one gradient."""
    return 1 if target.use_gradients else 2 * get_rank(target) + 1


class Objective(NamedTuple):
    """A function of subspace coordinates, with zero in the complement."""

    target: Target
    subspace: Subspace

    def evaluate(self, points: Array) -> Array:
        return mask_nan_log_weights(self.target.compute_log_likelihood(self.subspace.embed(points)))

    def differentiate(self, points: Array) -> tuple[Array, Array]:
        """Values and gradients, by central differences if the model has no derivative."""
        if self.target.use_gradients:
            _, values, gradients = self.target.create_particles(self.subspace.embed(points))
            assert gradients is not None
            return values, self.subspace.project(gradients)
        rank = points.shape[1]
        steps = _DIFFERENCE_STEP * jnp.eye(rank)
        stencil = jnp.concatenate([steps, -steps, jnp.zeros((1, rank))])
        values = self.evaluate((points[:, None] + stencil[None]).reshape(-1, rank))
        above, below, centre = jnp.split(values.reshape(len(points), -1), [rank, 2 * rank], axis=1)
        return centre[:, 0], sanitize_gradient((above - below) / (2 * _DIFFERENCE_STEP))

    def centre_at(self, point: Array) -> "Objective":
        return self._replace(target=self.target.centre_at(self.subspace.embed(point[None])[0]))


def compute_potential(points: Array, log_likelihood: Array) -> Array:
    """Minus the log posterior density, up to a constant."""
    return jnp.sum(points**2, axis=-1) / 2 - log_likelihood
