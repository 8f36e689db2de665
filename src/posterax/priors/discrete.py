"""Categorical and integer priors. Their draws are int32, so they can index arrays.

An integer cannot be NaN, so a traced parameter that is invalid gives `INVALID_DRAW` instead.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from numpy.typing import ArrayLike

from posterax.numerics.standard_normal import compute_tail_probability
from posterax.priors.scalar import Independent
from posterax.utils import validation

INVALID_DRAW = np.iinfo(np.int32).min
_MAX_BOUND = 2**23  # float32 holds every integer up to twice this


class Categorical(Independent):
    """Independent categories 0, ..., K - 1, as int32.

        P(x = k) = probabilities[k] / sum(probabilities)

    A draw has no derivative with respect to `probabilities`.

    Args:
        probabilities: K non-negative weights on the last axis. Other axes index the entries.
        size: the shape of a draw, broadcast against the other axes of `probabilities`.

    Examples:
        >>> Categorical([0.2, 0.5, 0.3], size=3)([-2, 0, 2]).tolist()
        [0, 1, 2]
    """

    nan_mask: Array  # 0, or NaN where traced probabilities fail validation

    def __init__(self, probabilities: ArrayLike, *, size: int | Sequence[int] = ()) -> None:
        weights = validation.as_non_negative("probabilities", probabilities)
        if weights.ndim == 0:
            raise ValueError("probabilities has shape (): expected one value per category")
        total = validation.as_positive("the sum of probabilities", weights.sum(axis=-1))
        self._set_parameters(size, nan_mask=lax.stop_gradient(total) * 0)
        self.thresholds = _compute_thresholds(lax.stop_gradient(weights))

    def compute_quantile(self, z: Array) -> Array:
        thresholds = jnp.broadcast_to(self.thresholds, (*z.shape, self.thresholds.shape[-1]))
        categories = jnp.sum(z[..., None] > thresholds, axis=-1, dtype=jnp.int32)
        return jnp.where(jnp.isnan(self.nan_mask), INVALID_DRAW, categories)


class DiscreteUniform(Independent):
    """Independent integers, uniform on low, ..., high, as int32.

    Args:
        low: the smallest value.
        high: the largest value, which is included.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> DiscreteUniform(1, 5, size=3)([-3, 0, 3]).tolist()
        [1, 3, 5]
    """

    low: Array
    high: Array

    def __init__(self, low: ArrayLike, high: ArrayLike, *, size: int | Sequence[int] = ()) -> None:
        self._set_parameters(size, low=_as_bound("low", low), high=_as_bound("high", high))
        self.count = validation.as_non_negative("high - low", self.high - self.low) + 1

    def compute_quantile(self, z: Array) -> Array:
        distance_to_bound = jnp.floor(self.count * compute_tail_probability(z))
        values = jnp.where(z < 0, self.low + distance_to_bound, self.high - distance_to_bound)
        return jnp.where(jnp.isnan(values), INVALID_DRAW, values.astype(jnp.int32))


def _as_bound(name: str, value: ArrayLike) -> Array:
    def is_valid(x: Array) -> Array:
        return (x == x.round()) & (abs(x) <= _MAX_BOUND)

    requirement = f"an integer of magnitude at most {_MAX_BOUND:,}"
    return validation.as_constrained(name, value, is_valid, requirement)


@jax.jit
def _compute_thresholds(weights: Array) -> Array:
    """Compute the normal score of each cumulative probability, accurately in both tails."""
    axis = weights.ndim - 1
    probabilities = weights / weights.sum(axis=axis, keepdims=True)
    below = lax.cumsum(probabilities, axis)[..., :-1]
    above = lax.cumsum(probabilities, axis, reverse=True)[..., 1:]
    scores = jnp.where(below < above, 1.0, -1.0) * ndtri(jnp.minimum(below, above))
    # A category of probability zero has an empty interval, whatever the rounding.
    return lax.cummax(jnp.where(probabilities[..., :-1] > 0, scores, -jnp.inf), axis)
