"""The uniform prior on a sphere."""

import jax.numpy as jnp
from jax import Array

from posterax.priors.base import Prior
from posterax.utils import validation


class UniformSphere(Prior):
    """A unit vector with a uniformly distributed direction.

        x = z / |z|

    Args:
        size: the length of the vector: 2 for a circle, 3 for an ordinary sphere.

    Examples:
        >>> UniformSphere(2)([0, -3]).round(4).tolist()
        [0.0, -1.0]
    """

    def __init__(self, size: int) -> None:
        self.dim = validation.as_count("size", size, minimum=2)

    def transform(self, z: Array) -> Array:
        return compute_direction(jnp.zeros_like(z), z)


def compute_direction(centre: Array, z: Array) -> Array:
    """Normalize `centre + z`. Zero, where searches start, is shifted to the first axis."""
    vector = centre + z
    is_zero = jnp.sum(vector**2) < jnp.finfo(z.dtype).eps ** 2
    vector += jnp.where(is_zero, jnp.eye(1, z.size, dtype=z.dtype)[0], 0.0)
    return vector / jnp.linalg.norm(vector)
