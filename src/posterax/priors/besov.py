"""Besov priors: random series in a periodic Daubechies wavelet basis."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from posterax.numerics import quantile_table
from posterax.priors.base import Prior
from posterax.priors.scalar import compute_laplace_quantile
from posterax.utils import validation
from posterax.utils.pytree import is_traced
from posterax.utils.xla import ceil_divide

_MAX_VANISHING_MOMENTS = 10  # spectral factorization is ill-conditioned at high orders


class Besov(Prior):
    """A wavelet series on a grid of one or two dimensions, whose longest side has length 1.

        x = scale (xi + sum_jk 2^(-j (smoothness + d / 2 - d / p)) xi_jk psi_jk)

    The xi are independent, with density proportional to exp(-|xi|^p). With p = 1 the prior
    preserves edges at any resolution. Doubling the grid appends coordinates to the white noise.

    The series is periodic on a grid of shape n or (n, n), with n a power of two. Any other grid is
    cropped from the smallest such grid that contains it, and `dim` counts only the wavelets that
    are near it. There 2^-j stands for the spacing of the wavelets of level j, at most 1.

    Args:
        shape: the grid's shape.
        smoothness: the Besov index s. Draws have s - d / p derivatives.
        scale: a positive scalar that multiplies the series.
        p: the exponent, between 1 and 2. It must be static under `jit`.
        moments: the vanishing moments of the Daubechies wavelet psi, from 1 (Haar) to 10.

    Examples:
        >>> Besov((8, 8), 2.5)(np.ones(64)).shape
        (8, 8)
    """

    static = ("dim", "shape", "p", "moments")  # type: ignore[assignment]

    def __init__(
        self,
        shape: int | Sequence[int],
        smoothness: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        p: float = 1,
        moments: int = 1,
    ) -> None:
        self.shape = validation.as_shape("shape", shape)
        if len(self.shape) not in (1, 2):
            raise ValueError(f"shape must have one or two axes, got {shape}")
        if is_traced(p) or not 1 <= p <= 2:
            raise ValueError(f"p must be a static number between 1 and 2, got {p}")
        self.moments = validation.as_count("moments", moments)
        if self.moments > _MAX_VANISHING_MOMENTS:
            raise ValueError(f"moments must be at most {_MAX_VANISHING_MOMENTS}, got {moments}")
        self.p = float(p)
        subband_sizes = map(math.prod, self._compute_level_shapes()[:-1])
        self.dim = 1 + (2 ** len(self.shape) - 1) * sum(subband_sizes)
        self.smoothness = validation.as_scalar(
            "smoothness", validation.as_finite("smoothness", smoothness)
        )
        self.scale = validation.as_positive_scalar("scale", scale)

    def transform(self, z: Array) -> Array:
        ndim, xi = len(self.shape), self.scale * self._compute_coefficients(z)
        values, start = xi[:1].reshape((1,) * ndim), 1
        finer_shapes = self._compute_level_shapes()[1:]
        level_offset = len(finer_shapes) - math.log2(max(self.shape))
        for level, finer_shape in enumerate(finer_shapes):
            # Details are grid values, so 2^(level d / 2) times the wavelet coefficients.
            weight = 2 ** (-max(level - level_offset, 0) * (self.smoothness - ndim / self.p))
            end = start + (2**ndim - 1) * values.size
            details, start = weight * xi[start:end], end
            subbands = [values, *details.reshape(-1, *values.shape)]
            for axis in range(ndim):
                pairs = zip(subbands[::2], subbands[1::2], strict=True)
                subbands = [
                    _inverse_wavelet_step(*pair, _compute_daubechies_filter(self.moments), axis)
                    for pair in pairs
                ]
            margin = self._margin if level < len(finer_shapes) - 1 else 0
            values = _crop_periodic(subbands[0], finer_shape, margin)
        return values

    @property
    def _margin(self) -> int:
        """The number of wavelets before the origin that reach the grid, at most, at each level."""
        return 2 * (self.moments - 1)

    def _compute_level_shapes(self) -> list[tuple[int, ...]]:
        """Compute the shape of the coefficients at each level. The last shape is the grid's."""
        level_count = (max(self.shape) - 1).bit_length()
        return [
            tuple(
                min(2**level, ceil_divide(size, 2 ** (level_count - level)) + self._margin)
                for size in self.shape
            )
            for level in range(level_count)
        ] + [self.shape]

    def _compute_coefficients(self, z: Array) -> Array:
        if self.p == 1:
            return compute_laplace_quantile(z)
        if self.p == 2:
            return z / math.sqrt(2)
        return quantile_table.evaluate_cubic_table(
            jnp.asarray(_tabulate_quantiles(self.p), float), z
        )


def _crop_periodic(values: Array, shape: tuple[int, ...], margin: int) -> Array:
    """Crop to `shape`. Each axis keeps its leading entries and its last `margin` entries."""
    for axis, size in enumerate(shape):
        if size < values.shape[axis]:
            head, _, tail = jnp.split(values, [size - margin, values.shape[axis] - margin], axis)
            values = jnp.concatenate([head, tail], axis)
    return values


def _inverse_wavelet_step(
    approximation: Array, detail: Array, taps: tuple[float, ...], axis: int
) -> Array:
    """Apply one level of the periodic inverse wavelet transform along `axis`."""
    phases = [jnp.zeros_like(approximation)] * 2
    for shift, parity in itertools.product(range(len(taps) // 2), (0, 1)):
        k = 2 * shift + parity
        phases[parity] += jnp.roll(
            taps[k] * approximation + (-1) ** k * taps[-1 - k] * detail, shift, axis
        )
    shape = tuple(size * (1 + (i == axis)) for i, size in enumerate(approximation.shape))
    return jnp.stack(phases, axis + 1).reshape(shape)


@functools.cache
def _compute_daubechies_filter(moments: int) -> tuple[float, ...]:
    """Compute the minimum-phase filter by spectral factorization. Its taps sum to 2."""
    k = np.arange(moments)
    centres = 1 - 2 * np.roots(scipy.special.comb(moments - 1 + k, k)[::-1]).astype(complex)
    roots = centres + np.sqrt(centres**2 - 1)
    taps = np.poly(np.append(np.where(abs(roots) < 1, roots, 1 / roots), -np.ones(moments))).real
    return tuple((2 * taps / taps.sum()).tolist())


@functools.cache
def _tabulate_quantiles(p: float) -> np.ndarray:
    """Tabulate the quantiles of the generalized normal distribution with exponent `p`."""
    return quantile_table.build_cubic_table(
        lambda z: (
            np.sign(z)
            * scipy.special.gammainccinv(1 / p, 2 * scipy.special.ndtr(-abs(z))) ** (1 / p)
        )
    )
