"""Stationary Gaussian noise on a periodic grid, whitened by FFT."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy, BoolScalar
from posterax.noise.gaussian import Gaussian
from posterax.noise.whitening import NonDiagonalWhitening, Operator, Whitener
from posterax.utils import validation
from posterax.utils.xla import any_across_vmap, matmul

_MAX_MISSING_CHANNELS = 256  # the static size of the dense system for the missing channels
_SYMMETRY_TOLERANCE = 1e-4  # relative rounding error allowed between opposite frequencies


class _MissingChannels(NamedTuple):
    indices: Array  # padded with an out-of-range index
    covariance: Array  # conditional on the observed channels
    log_det: Array  # the correction to the log-determinant of the complete grid


class Stationary(Gaussian):
    """Gaussian noise that is stationary on a periodic grid of one to three dimensions.

    The covariance is circulant, with eigenvalues `spectrum`. Up to 256 channels may be missing.

    Args:
        spectrum: the power at each frequency of `numpy.fft.fftfreq`, with the shape of a signal.
            For white noise it equals the variance at every frequency.

    Examples:
        >>> frequencies = np.fft.fftfreq(64)
        >>> noise = Stationary(0.01 / (1 + (frequencies / 0.1) ** 2))
        >>> round(float(noise.log_density(np.zeros(64), np.zeros(64))), 1)
        146.4
    """

    def __init__(self, spectrum: ArrayLike) -> None:
        spectrum = validation.as_positive("spectrum", spectrum)
        if not 1 <= spectrum.ndim <= 3 or spectrum.size == 0:
            raise ValueError(f"spectrum has shape {spectrum.shape}: expected one to three axes")
        mirrored = jnp.roll(jnp.flip(spectrum), 1, tuple(range(spectrum.ndim)))
        ratio = validation.as_constrained(
            "spectrum over its value at the opposite frequency",
            spectrum / mirrored,
            lambda ratio: abs(ratio - 1) < _SYMMETRY_TOLERANCE,
            "one (use the order of numpy.fft.fftfreq)",
        )
        self.whitening = CirculantWhitening(jnp.sqrt(spectrum * (1 + 1 / ratio) / 2))


class CirculantWhitening(NonDiagonalWhitening):
    """Divides by the amplitude spectrum in the Fourier domain."""

    missing_data_rule = f"at most {_MAX_MISSING_CHANNELS} channels may be missing"

    def __init__(self, amplitude: Array) -> None:
        self.amplitude = amplitude

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        return (~observed).sum() <= _MAX_MISSING_CHANNELS

    @property
    def workspace_size(self) -> int:
        return min(self.amplitude.size, _MAX_MISSING_CHANNELS) ** 2

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_same_shape(
            "the noise's spectrum", self.amplitude.shape, shape, "the signal"
        )

    def colour_noise(self, white: Array) -> Array:
        return self._apply_filter(white[None], 1)[0]

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        return self._apply_filter(rows, -1)

    def build_whitener(self, observed: Array) -> Whitener:
        """Build the whitener. Imputing the conditional mean gives the marginal's norm."""
        size, shape = observed.size, self.amplitude.shape
        capacity = min(size, _MAX_MISSING_CHANNELS)

        def factorize_missing() -> _MissingChannels:
            indices = jnp.nonzero(~observed, size=capacity, fill_value=size)[0].astype(jnp.int32)
            kernel = self._apply_filter(jnp.zeros((1, size)).at[0, 0].set(1), -2).reshape(shape)
            lags = tuple(axis[:, None] - axis[None] for axis in jnp.unravel_index(indices, shape))
            is_valid = (indices < size)[:, None] & (indices < size)[None]
            cholesky_factor = jnp.linalg.cholesky(
                jnp.where(is_valid, kernel[lags], jnp.eye(capacity))
            )
            covariance = jnp.where(
                is_valid, cho_solve((cholesky_factor, True), jnp.eye(capacity)), 0.0
            )
            return _MissingChannels(indices, covariance, jnp.log(cholesky_factor.diagonal()).sum())

        def build_placeholder() -> _MissingChannels:
            return _MissingChannels(
                jnp.full(capacity, size, jnp.int32), jnp.zeros((capacity, capacity)), jnp.zeros(())
            )

        has_missing = any_across_vmap(~observed)
        indices, covariance, log_det = lax.cond(has_missing, factorize_missing, build_placeholder)
        log_det = jnp.where(observed.any(), log_det + jnp.log(self.amplitude).sum(), 0.0)
        apply_fn = Partial(_impute_and_whiten, self, has_missing, indices, covariance)
        gain = jnp.sqrt(jnp.mean(self.amplitude**-2))
        operator = Operator(apply_fn, gain, jnp.full(size, observed.any()))
        return Whitener(
            observed, operator, jnp.where(self.can_marginalize(observed), log_det, np.nan)
        )

    def _apply_filter(self, rows: ArrayOrNumPy, power: int) -> Any:
        xp, shape = self.get_array_module(rows), self.amplitude.shape
        axes = tuple(range(1, len(shape) + 1))
        coefficients = xp.fft.rfftn(rows.reshape(-1, *shape), axes=axes)
        gain = xp.asarray(self.amplitude, float)[None, ..., : coefficients.shape[-1]] ** power
        return xp.fft.irfftn(coefficients * gain.astype(coefficients.dtype), shape, axes).reshape(
            rows.shape
        )


def _impute_and_whiten(
    whitening: CirculantWhitening,
    has_missing: Array,
    indices: Array,
    covariance: Array,
    rows: Array,
) -> Array:
    def whiten_imputed() -> Array:
        gradient = whitening._apply_filter(rows, -2).at[:, indices].get(mode="fill", fill_value=0)
        return whitening.whiten_rows(
            rows.at[:, indices].add(-matmul(gradient, covariance), mode="drop")
        ).ravel()

    # Flattening stops a consumer's transposed layout from reaching the CPU FFT, which rejects it.
    flat = lax.cond(
        any_across_vmap(has_missing), whiten_imputed, lambda: whitening.whiten_rows(rows).ravel()
    )
    return flat.reshape(rows.shape)
