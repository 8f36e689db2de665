"""Gaussian noise."""

import math

import jax
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.radial import RadialNoise, build_whitening
from posterax.noise.whitened import LinearProfile, Profile


class Gaussian(RadialNoise):
    """Gaussian noise, independent or correlated.

        log p(y | signal) = -r' C^-1 r / 2 - log det(2 pi C) / 2,    r = y - signal

    Args:
        scale: the standard deviation, a scalar or one value per channel.
        cov: the positive definite covariance C of the flattened channels. An alternative to
            `scale`.

    Examples:
        >>> round(float(Gaussian(1.0).log_density([1.0, float("nan")], [0.0, 5.0])), 4)
        -1.4189
    """

    def __init__(
        self, scale: ArrayLike | None = None, *, cov: ArrayLike | RadialNoise | None = None
    ) -> None:
        self.whitening = build_whitening(scale, cov)

    def standard_sample(self, key: Array, size: int) -> Array:
        return jax.random.normal(key, (size,))

    def profile(self, size: int, count: Array) -> Profile:
        return build_gaussian_profile(count)


def build_gaussian_profile(dimension: Array) -> Profile:
    return LinearProfile(-math.log(2 * math.pi) / 2 * dimension.astype(float), -0.5)
