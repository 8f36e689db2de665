"""Priors with independent entries, defined by quantile functions that are accurate in both tails.

Parameters broadcast against each other and against `size`, which gives the unknown's shape.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, erfinv
from numpy.typing import ArrayLike

from posterax.numerics.standard_normal import (
    compute_log_two_sided_tail,
    compute_tail_probability,
    log_cdf,
    lower_quantile,
)
from posterax.priors.base import Prior
from posterax.utils import validation
from posterax.utils.xla import sin_half_pi

_MIN_CAUCHY_TAIL = 1e-18  # keeps the half-Cauchy quantile and its square finite in float32
_MIN_STABLE_DIVISOR = 1e-30  # prevents division by zero in the tails of `Stable`
_MAX_LOG_RANGE = 0.8  # of the floating-point exponent: 7e30 in float32


class Independent(Prior):
    """Base class of priors with independent entries.

    A subclass passes its parameters to `_set_parameters`, and implements `compute_quantile`.
    """

    static = ("dim", "size")  # type: ignore[assignment]
    size: tuple[int, ...]

    def _set_parameters(
        self, size: int | Sequence[int], normals_per_entry: int = 1, **parameters: Array
    ) -> None:
        """Set `size`, `dim` and an attribute per parameter. Non-scalars are broadcast to `size`."""
        shapes = {name: value.shape for name, value in parameters.items()}
        requested_shape = validation.as_shape("size", size)
        try:
            self.size = np.broadcast_shapes(requested_shape, *shapes.values())
        except ValueError:
            raise ValueError(
                f"the shapes {shapes} and size={requested_shape} do not broadcast"
            ) from None
        self.dim = normals_per_entry * validation.as_count(
            "the size of the prior", math.prod(self.size)
        )
        for name, value in parameters.items():
            setattr(self, name, jnp.broadcast_to(value, self.size) if value.ndim else value)

    @abstractmethod
    def compute_quantile(self, z: Array) -> Array:
        """Return the quantiles at the probabilities Phi(z), elementwise."""

    def transform(self, z: Array) -> Array:
        return self.compute_quantile(z.reshape(self.size))


class LocationScaleFamily(Independent):
    """Base class of priors with the parameters `centre` and `scale`."""

    centre: Array
    scale: Array

    def __init__(
        self, centre: ArrayLike = 0.0, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        scale = validation.as_positive("scale", scale)
        self._set_parameters(size, centre=validation.as_finite("centre", centre), scale=scale)


class ScaleFamily(Independent):
    """Base class of priors with the single parameter `scale`."""

    scale: Array

    def __init__(self, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()) -> None:
        self._set_parameters(size, scale=validation.as_positive("scale", scale))


class Normal(LocationScaleFamily):
    """Independent normal entries, N(centre, scale^2).

    Args:
        centre: the mean.
        scale: the standard deviation.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> float(Normal(1, 2)([3]))
        7.0
    """

    def compute_quantile(self, z: Array) -> Array:
        return self.centre + self.scale * z

    def propagate_variance(self, variances: Array) -> Array:
        return self.scale**2 * variances.reshape(self.size)


class LogNormal(LocationScaleFamily):
    """Independent log-normal entries: log x ~ N(centre, scale^2).

    Args:
        centre: the mean of log x.
        scale: the standard deviation of log x.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> float(LogNormal(0, 2)([0]))
        1.0
    """

    def compute_quantile(self, z: Array) -> Array:
        return jnp.exp(self.centre + self.scale * z)


class Laplace(LocationScaleFamily):
    """Independent Laplace entries, with density exp(-|x - centre| / scale) / (2 scale).

    Args:
        centre: the mean.
        scale: the mean absolute deviation.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(Laplace(1, 2)([0])), 3)
        1.0
    """

    def compute_quantile(self, z: Array) -> Array:
        return self.centre + self.scale * compute_laplace_quantile(z)


class Uniform(Independent):
    """Independent entries, uniform on [low, high].

    Args:
        low: the lower bound.
        high: the upper bound, greater than `low`.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> Uniform([0, 10], 20)([0, 0]).tolist()
        [10.0, 15.0]
    """

    low: Array
    high: Array

    def __init__(
        self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        self._set_parameters(
            size, low=validation.as_finite("low", low), high=validation.as_finite("high", high)
        )
        self.width = validation.as_positive("high - low", self.high - self.low)

    def compute_quantile(self, z: Array) -> Array:
        distance_to_bound = self.width * compute_tail_probability(z)
        return jnp.where(z < 0, self.low + distance_to_bound, self.high - distance_to_bound)


class HalfNormal(ScaleFamily):
    """Independent half-normal entries: the absolute value of N(0, scale^2).

    Args:
        scale: the standard deviation of the underlying normal.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(HalfNormal()([0])), 2)
        0.67
    """

    def compute_quantile(self, z: Array) -> Array:
        upper_quantile = -lower_quantile(compute_log_two_sided_tail(z) - math.log(4))
        return self.scale * jnp.where(
            z < 0, math.sqrt(2) * erfinv(compute_tail_probability(z)), upper_quantile
        )


class HalfCauchy(ScaleFamily):
    """Independent half-Cauchy entries: the absolute value of a centred Cauchy variable.

    Args:
        scale: the median.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(HalfCauchy(5)([0])), 3)
        5.0
    """

    def compute_quantile(self, z: Array) -> Array:
        tail = jnp.maximum(compute_tail_probability(z), _MIN_CAUCHY_TAIL)
        sine, cosine = sin_half_pi(tail), sin_half_pi(1 - tail)
        return self.scale * jnp.where(z < 0, sine, cosine) / jnp.where(z < 0, cosine, sine)


class Stable(Independent):
    """Independent symmetric alpha-stable entries, with E exp(i t x) = exp(-|scale t|^alpha).

    Each entry consumes two standard normals, by the method of Chambers, Mallows and Stuck (1976).

    Args:
        alpha: the stability index, in (0, 2].
        scale: the scale parameter.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> Stable(1.5, size=3).dim
        6
    """

    alpha: Array
    scale: Array

    def __init__(
        self, alpha: ArrayLike, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        alpha = validation.as_constrained("alpha", alpha, lambda a: (a > 0) & (a <= 2), "in (0, 2]")
        self._set_parameters(size, 2, alpha=alpha, scale=validation.as_positive("scale", scale))

    def transform(self, z: Array) -> Array:
        return self.compute_quantile(z.reshape(*self.size, 2))

    def compute_quantile(self, z: Array) -> Array:
        alpha, angular, radial = self.alpha, z[..., 0], z[..., 1]
        # Angles are in units of pi / 2.
        complementary_angle = 2 * jnp.maximum(
            compute_tail_probability(angular), _MIN_STABLE_DIVISOR
        )
        alpha_offset, scaled_angle = abs(1 - alpha), alpha * erf(angular / math.sqrt(2))
        ratio = sin_half_pi(1 - alpha_offset + alpha_offset * complementary_angle) / jnp.maximum(
            -log_cdf(radial), _MIN_STABLE_DIVISOR
        )
        magnitude = jnp.exp(
            ((1 - alpha) * jnp.log(ratio) - jnp.log(sin_half_pi(complementary_angle))) / alpha
        )
        reflected_angle = jnp.sign(scaled_angle) * (2 - alpha + alpha * complementary_angle)
        return (
            self.scale
            * magnitude
            * sin_half_pi(jnp.where(abs(scaled_angle) < 1, scaled_angle, reflected_angle))
        )


def compute_laplace_quantile(z: Array) -> Array:
    """Return the standard Laplace quantile at the probability Phi(z)."""
    return jnp.where(z < 0, 1.0, -1.0) * compute_log_two_sided_tail(z)


def compute_bounded_exp(log_value: Array) -> Array:
    """Return exp(log_value), clipped to stay positive and finite under moderate scaling."""
    limit = _MAX_LOG_RANGE * math.log(jnp.finfo(log_value.dtype).max)
    return jnp.exp(log_value.clip(-limit, limit))
