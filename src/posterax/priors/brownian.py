"""The Brownian motion prior at arbitrary times."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.priors.base import Prior
from posterax.utils import validation
from posterax.utils.xla import fast_cumsum


class Brownian(Prior):
    """Brownian motion with x(0) = 0 and covariance scale^2 min(s, t).

    Args:
        times: a strictly increasing, non-negative vector.
        scale: the standard deviation at time 1.

    Examples:
        >>> Brownian([1, 5])([1, 1]).tolist()
        [1.0, 3.0]
    """

    def __init__(self, times: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self.steps = validation.as_time_steps("times", times)
        self.scale = validation.as_positive_scalar("scale", scale)
        self.dim = self.steps.size

    def transform(self, z: Array) -> Array:
        return fast_cumsum(self.scale * jnp.sqrt(self.steps) * z)

    def propagate_variance(self, variances: Array) -> Array:
        return fast_cumsum(self.scale**2 * self.steps * variances)
