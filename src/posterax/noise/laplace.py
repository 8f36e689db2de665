"""Laplace noise."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.bases import build_basis_whitening
from posterax.noise.product import ProductNoise
from posterax.numerics.kinks import mark_kink


class Laplace(ProductNoise):
    """Independent Laplace noise, which is robust to outliers in single channels.

        log p(y | signal) = -sum(|y - signal| / scale + log(2 scale))

    Args:
        scale: a scalar, or one value per channel. The standard deviation is sqrt(2) scale.
        basis: see `Decomposable`. "fourier" gives periodic Laplace noise.

    Examples:
        >>> round(float(Laplace(1.0).log_ratio([1e8], [0.3])), 4)
        0.3
    """

    log_peak = -math.log(2)

    def __init__(self, scale: ArrayLike, *, basis: ArrayLike | None = None) -> None:
        self.whitening = build_basis_whitening(scale, basis)

    def standard_sample(self, key: Array, size: int) -> Array:
        return jax.random.laplace(key, (size,))

    def penalty(self, residual: Array) -> Array:
        return mark_kink(abs(residual), residual)

    def compute_log_density_change(self, residual: Array, step: Array) -> Array:
        """Compute |residual| - |residual - step| without cancellation at an outlier."""
        sign = jnp.where(residual < 0, -1.0, 1.0)
        change = jnp.minimum(sign * step, 2 * abs(residual) - sign * step)
        return mark_kink(change, residual - step, -1)
