"""Matern Gaussian random fields on regular grids, sampled by FFT or DCT."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from posterax.numerics import graded_hartley
from posterax.priors.base import Prior
from posterax.utils import validation
from posterax.utils.pytree import is_traced

BOUNDARIES = ("free", "periodic", "neumann")
_MIN_PADDING_LENGTHS = 2.999  # 3 correlation lengths, less a rounding tolerance


class Matern(Prior):
    """A Gaussian field on a grid of one to three dimensions, with the Matern covariance.

        scale^2 2^(1 - nu) / Gamma(nu) u^nu K_nu(u),    u = sqrt(2 nu) distance / length

    The Fourier or cosine series is truncated at the grid's resolution, so a rough field on a coarse
    grid has slightly less variance. Doubling the grid appends coordinates to the white noise.

    Args:
        shape: the grid's shape.
        length: the correlation length. It may be traced, as in a `Hierarchical` prior.
        scale: the standard deviation.
        smoothness: nu.
        extent: the size of the domain, a scalar or one value per axis.
        boundary: "free" is stationary: a subgrid of a larger periodic field. "periodic" has period
            `extent`. Both are evaluated at extent * (0, ..., n - 1) / n. "neumann" reflects at
            the boundary, where its variance doubles, and is evaluated at the cell centres.
        padding: for "free", the size of the periodic extension as a multiple of `extent`. If it
            spans less than three correlation lengths, the low frequencies are spaced more
            closely. That keeps the covariance and `dim`, but is slower than the FFT.

    Examples:
        >>> Matern((16, 16), length=0.2).dim
        1024
    """

    static = ("dim", "shape", "is_reflecting")  # type: ignore[assignment]
    axes: list[graded_hartley.GradedAxis] | None = None  # set if the padding may be too short

    def __init__(
        self,
        shape: int | Sequence[int],
        length: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        smoothness: ArrayLike = 1.5,
        extent: ArrayLike = 1.0,
        boundary: str = "free",
        padding: float = 1,
    ) -> None:
        self.shape = validation.as_shape("shape", shape)
        if not 1 <= len(self.shape) <= 3:
            raise ValueError(f"shape must have one to three axes, got {shape}")
        if boundary not in BOUNDARIES:
            raise ValueError(f"boundary must be one of {', '.join(BOUNDARIES)}, got {boundary!r}")
        original_length, original_extent = length, extent  # concrete values stay so under jit
        length, extent = (
            validation.as_positive_scalar("length", length),
            validation.as_positive("extent", extent),
        )
        validation.check_scalar_or_shape("extent", extent, (len(self.shape),), "one value per axis")
        nu, scale = (
            validation.as_positive_scalar("smoothness", smoothness),
            validation.as_positive_scalar("scale", scale),
        )
        grid_shape, is_graded = self.shape, False
        if boundary == "free":
            padding = float(validation.as_threshold("padding", padding))
            if padding == 0:
                raise ValueError("padding must be positive: raise it, or choose another boundary")
            grid_shape = tuple(math.ceil(size * (1 + padding)) for size in self.shape)
            is_graded = is_traced((original_length, original_extent)) or bool(
                padding * np.min(np.asarray(original_extent))
                <= _MIN_PADDING_LENGTHS * np.asarray(original_length)
            )
        self.is_reflecting, self.dim = boundary == "neumann", math.prod(grid_shape)
        noise_indices = _compute_noise_indices(grid_shape, self.is_reflecting)
        periods = extent * jnp.asarray(
            np.divide(grid_shape, self.shape) * (1 + self.is_reflecting), float
        )
        if is_graded:
            excess_lengths = jnp.maximum(length - padding * extent / _MIN_PADDING_LENGTHS, 0)
            stretches = 1 + 2 * _MIN_PADDING_LENGTHS * excess_lengths / periods
            self.axes = [
                graded_hartley.build_axis(grid_size, stretch, padding)
                for grid_size, stretch in zip(grid_shape, stretches, strict=True)
            ]
            self.noise_indices = jnp.asarray(graded_hartley.centre_frequencies(noise_indices))
            self.amplitudes = scale * _compute_graded_amplitudes(self.axes, periods / length, nu)
        else:
            self.noise_indices = jnp.asarray(noise_indices)
            self.amplitudes = scale * _compute_amplitudes(
                grid_shape, self.is_reflecting, periods / length, nu
            )

    def transform(self, z: Array) -> Array:
        if self.axes is not None:
            coefficients = self.amplitudes * z[self.noise_indices]
            return graded_hartley.evaluate_series(coefficients, self.axes, self.shape)
        if self.is_reflecting:
            values = self.amplitudes * z[self.noise_indices]
            for axis in range(values.ndim):
                values = _inverse_dct(values, axis)
            return values
        field = jnp.fft.irfftn(self._compute_spectrum(z, self.amplitudes), self.noise_indices.shape)
        return field[tuple(map(slice, self.shape))] * (self.dim / 2)

    def propagate_variance(self, variances: Array) -> Array:
        powers = self.amplitudes**2
        if self.is_reflecting:
            values = powers * variances[self.noise_indices]
            for axis in range(values.ndim):
                values = _sum_squared_cosines(values, axis)
            return values
        # (cos + sin)(a)^2 = 1 + sin(2 a), and the sine series is the odd part of a Hartley series.
        if self.axes is not None:
            powers *= variances[self.noise_indices]
            odd_part, doubled_shape = (powers - jnp.flip(powers)) / 2, [2 * n for n in self.shape]
            sines = graded_hartley.evaluate_series(odd_part, self.axes, doubled_shape)
            return powers.sum() + sines[(slice(None, None, 2),) * sines.ndim]
        spectrum, grid_shape = self._compute_spectrum(variances, powers), self.noise_indices.shape
        sines = jnp.fft.irfftn(lax.complex(jnp.zeros_like(powers), spectrum.imag), grid_shape)
        indices = (2 * np.arange(n) % size for n, size in zip(self.shape, grid_shape, strict=True))
        # The half spectrum stands for both signs of the last frequency, unless they coincide.
        is_paired = 2 * np.arange(powers.shape[-1]) % grid_shape[-1] > 0
        total = jnp.sum(spectrum.real * jnp.broadcast_to(is_paired / 2 + 0.5, powers.shape))
        return total + sines[np.ix_(*indices)] * (self.dim / 2)

    def _compute_spectrum(self, z: Array, amplitudes: Array) -> Array:
        """Convert the Hartley coefficients `amplitudes * z` to twice those of a real FFT."""
        # The Hartley basis, cos + sin, is real and needs one standard normal per frequency.
        negated_indices = jnp.roll(jnp.flip(self.noise_indices), 1, tuple(range(amplitudes.ndim)))
        positive, negative = (
            z[indices[..., : amplitudes.shape[-1]]] * amplitudes
            for indices in (self.noise_indices, negated_indices)
        )
        return lax.complex(positive + negative, negative - positive)


@functools.lru_cache(maxsize=8)
def _compute_noise_indices(grid_shape: tuple[int, ...], is_reflecting: bool) -> np.ndarray:
    """Compute each frequency's index into z. The frequencies of a coarser grid come first."""
    ranks = []
    for size in grid_shape:
        index = np.arange(size)
        ranks.append(index if is_reflecting else np.minimum(2 * index, 2 * (size - index) - 1))
    ranks = np.meshgrid(*ranks, indexing="ij")  # type: ignore[assignment]
    shell = np.max([rank / size for rank, size in zip(ranks, grid_shape, strict=True)], axis=0)
    noise_indices = np.empty(shell.size, np.int32)
    noise_indices[np.lexsort([part.ravel() for part in (*ranks, shell)])] = np.arange(shell.size)
    return noise_indices.reshape(grid_shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compute_amplitudes(
    grid_shape: tuple[int, ...], is_reflecting: bool, periods: Array, nu: Array
) -> Array:
    """Compute the root spectral measure of each frequency. `periods` is in correlation lengths."""
    wavenumbers = [jnp.arange(size, dtype=float) for size in grid_shape]
    if not is_reflecting:
        wavenumbers = [
            jnp.minimum(wavenumber, wavenumber.size - wavenumber) for wavenumber in wavenumbers
        ]
        wavenumbers[-1] = wavenumbers[-1][: grid_shape[-1] // 2 + 1]
    return _compute_root_spectrum(wavenumbers, periods, nu) * 2 ** (
        is_reflecting * len(grid_shape) / 2
    )


@jax.jit
def _compute_graded_amplitudes(
    axes: list[graded_hartley.GradedAxis], periods: Array, nu: Array
) -> Array:
    """Compute the root spectral measure of each frequency of `axes`, in centred order."""
    amplitudes = _compute_root_spectrum([axis.wavenumbers for axis in axes], periods, nu)
    for index, axis in enumerate(axes):
        other_indices = [other for other in range(len(axes)) if other != index]
        amplitudes *= jnp.expand_dims(jnp.sqrt(axis.spacings), other_indices)
        amplitudes = graded_hartley.mirror_frequencies(amplitudes, axis, index)
    return amplitudes


def _compute_root_spectrum(wavenumbers: list[Array], periods: Array, nu: Array) -> Array:
    """Compute the root spectral measure of a unit cell at each point of a grid of wavenumbers."""
    squared_frequency, ndim = jnp.zeros(()), len(wavenumbers)
    for wavenumber, period in zip(
        jnp.meshgrid(*wavenumbers, indexing="ij", sparse=True), periods, strict=True
    ):
        squared_frequency += (2 * math.pi * wavenumber / period) ** 2
    log_normalizer = gammaln(nu + ndim / 2) - gammaln(nu) + ndim / 2 * jnp.log(2 * math.pi / nu)
    log_spectral_density = log_normalizer - (nu + ndim / 2) * jnp.log1p(
        squared_frequency / (2 * nu)
    )
    return jnp.exp((log_spectral_density - jnp.log(periods).sum()) / 2)


def _inverse_dct(coefficients: Array, axis: int) -> Array:
    """Compute c_0 + sqrt(2) sum c_k cos(pi k t) at cell centres by one real FFT (Makhoul 1980)."""
    rows = jnp.moveaxis(coefficients, axis, -1)
    size, batch_axes = rows.shape[-1], tuple(range(rows.ndim - 1))
    k = np.arange(size // 2 + 1)
    twiddle_factors = size * np.where(k, 0.5**0.5, 1) * np.exp(0.5j * np.pi * k / size)
    mirrored = jnp.concatenate([jnp.zeros_like(rows[..., :1]), rows[..., ::-1]], axis=-1)
    spectrum = lax.complex(rows[..., : k.size], -mirrored[..., : k.size])
    permuted = jnp.fft.irfft(
        spectrum * jnp.expand_dims(jnp.asarray(twiddle_factors, spectrum.dtype), batch_axes), size
    )
    interleaved = jnp.stack([permuted, permuted[..., ::-1]], axis=-1)[..., : (size + 1) // 2, :]
    return jnp.moveaxis(interleaved.reshape(*rows.shape[:-1], -1)[..., :size], -1, axis)


def _sum_squared_cosines(weights: Array, axis: int) -> Array:
    """Compute w_0 + 2 sum w_k cos(pi k t)^2 at the cell centres."""
    rows = jnp.moveaxis(weights, axis, -1)
    k = np.arange(rows.shape[-1])
    twiddle_factors = (k > 0) * np.exp(1j * np.pi * k / k.size)
    spectrum = rows.astype(complex) * jnp.broadcast_to(twiddle_factors, rows.shape)
    sums = rows.sum(axis=-1, keepdims=True) + k.size * jnp.fft.ifft(spectrum).real
    return jnp.moveaxis(sums, -1, axis)
