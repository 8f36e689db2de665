"""Poisson noise for count data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy
from posterax.noise.custom import Custom
from posterax.utils import validation
from posterax.utils.pytree import is_traced

_MIN_STIRLING_COUNT = 16  # Stirling's series is accurate from this count
_MAX_SERIES_RATIO = 0.1  # above this the direct deviance has little cancellation
_SERIES_TERM_COUNT = 8  # reaches float64 precision at _MAX_SERIES_RATIO
_MIN_NORMAL_RATE = 1e4  # JAX's rejection sampler cancels badly above it in float32


class Poisson(Custom):
    """Independent Poisson counts whose means are the signal.

        log p(y | signal) = sum_k y_k log(signal_k) - signal_k - log(y_k!)

    It is evaluated in Loader's (2000) saddle-point form, which is accurate in float32 up to 1e7
    counts. NaN in y marks a missing channel. A negative signal gives NaN.

    Examples:
        >>> round(float(Poisson().log_density([0, float("nan"), 1e7], [2.5, 1.0, 1e7])), 3)
        -11.478
    """

    missing_data_rule = None  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(_compute_log_probability, _sample_counts)

    def __repr__(self) -> str:
        return "Poisson()"

    def check_data(self, y: ArrayLike) -> None:
        if not is_traced(y):
            validation.as_constrained(
                "y", y, _is_count, "a whole number of counts (or NaN where missing)"
            )

    def check_signal(self, signal: Array) -> None:
        validation.as_non_negative("the signal, which is the mean of Poisson counts,", signal)

    def _compute_nan_mask(self, y: Array) -> Array:
        return jnp.where(_is_count(y).all(), 0.0, jnp.nan)


def _is_count(y: ArrayOrNumPy) -> Any:
    return (y != y) | ((y >= 0) & (y == y.round()))


def _compute_log_probability(y: Array, rate: Array) -> Array:
    is_zero = y == 0
    count = jnp.where(is_zero, 1.0, y)
    is_finite = (rate > 0) & (rate < jnp.inf)
    deviance = _compute_deviance(count, jnp.where(is_zero | ~is_finite, count, rate))
    terms = jnp.where(is_finite, _compute_max_log_probability(count) - deviance, -jnp.inf)
    return jnp.where(rate >= 0, jnp.where(is_zero, -rate, terms), jnp.nan)


def _compute_deviance(count: Array, rate: Array) -> Array:
    """Compute count log(count / rate) + rate - count, by a series where the terms cancel."""
    difference = count - rate
    ratio = difference / (count + rate)
    series = jnp.zeros_like(ratio)
    for term in range(_SERIES_TERM_COUNT, 0, -1):
        series = (series + 1 / (2 * term + 1)) * ratio**2
    series_deviance = ratio * (difference + 2 * count * series)
    return jnp.where(
        abs(ratio) < _MAX_SERIES_RATIO, series_deviance, -count * jnp.log(rate / count) - difference
    )


def _compute_max_log_probability(count: Array) -> Array:
    """Compute log p(count | rate = count)."""
    inverse_square = 1 / count**2
    series = 1 / 12 - inverse_square * (
        1 / 360 - inverse_square * (1 / 1260 - inverse_square * (1 / 1680 - inverse_square / 1188))
    )
    stirling = -jnp.log(2 * math.pi * count) / 2 - series / count
    direct = count * jnp.log(count) - count - gammaln(count + 1)
    return jnp.where(count < _MIN_STIRLING_COUNT, direct, stirling)


def _sample_counts(key: Array, rate: Array) -> Array:
    """Sample counts. Large rates use the Cornish-Fisher expansion, with a CDF error below 1e-4."""
    small_key, large_key = jax.random.split(key)
    is_large = rate > _MIN_NORMAL_RATE
    z = jax.random.normal(large_key, rate.shape)
    large = jnp.round(rate + (jnp.sqrt(rate) * z + (z**2 - 1) / 6))
    small = jax.random.poisson(small_key, jnp.where(is_large, 0.0, rate), rate.shape)
    return jnp.where(rate >= 0, jnp.where(is_large, large, small.astype(float)), jnp.nan)
