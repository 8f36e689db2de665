"""Log-likelihood as a linear or piecewise linear function of the misfit, for use on every pair."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.noise.whitened import LinearProfile, WhitenedNoise
from posterax.runtime import platform
from posterax.utils.pytree import FrozenPyTree

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of float32
_MIN_EXPONENT, _OCTAVES = -12, 64  # the range of misfits that is tabulated
_SHIFT = 2.0**_MIN_EXPONENT  # maps a misfit of zero to the first knot
_MAX_TRUSTED_MISFIT = 2.0**20  # above this minimum misfit, truncating the range is not negligible
# An octave has 2^bits segments, and the interpolation error is channels / 2^(2 bits + 4).
_COARSE_BITS, _FINE_BITS, _MAX_COARSE_CHANNELS = 8, 11, 512


@dataclass(eq=False)
class LinearTileProfile(FrozenPyTree):
    """A log-likelihood proportional to the misfit."""

    static = ("slope",)

    slope: float

    def __call__(self, misfit: Array, observed_count: Array) -> Array:
        return self.slope * misfit

    def bound_error(self, misfit: Array, observed_count: Array, misfit_error: Array) -> Array:
        """The log-likelihood's error near `misfit`, if that is accurate to `misfit_error`."""
        return -self.slope * misfit_error


@dataclass(eq=False)
class PiecewiseLinearProfile(FrozenPyTree):
    """A lookup table indexed by the leading bits of the float32 misfit: no search or logarithm."""

    static = ("bits",)

    intercepts: Array
    slopes: Array
    starts: Array  # for each number of observed channels, the index of its first segment
    bits: int

    def __call__(self, misfit: Array, observed_count: Array) -> Array:
        shifted = abs(misfit) + _SHIFT  # rounding may have made a misfit negative
        bit_pattern = lax.bitcast_convert_type(lax.stop_gradient(shifted), jnp.uint32)
        first_index = (_MIN_EXPONENT + _EXPONENT_BIAS) << self.bits
        index = (bit_pattern >> _MANTISSA_BITS - self.bits) - first_index
        index = jnp.minimum(index, _OCTAVES << self.bits)
        if len(self.slopes) > 1 + (_OCTAVES << self.bits):
            index += jnp.broadcast_to(self.starts[observed_count], index.shape)
        intercept, slope = (
            table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for table in (self.intercepts, self.slopes)
        )
        return intercept + slope * shifted

    def bound_error(self, misfit: Array, observed_count: Array, misfit_error: Array) -> Array:
        """The log-likelihood's error near `misfit`, if that is accurate to `misfit_error`."""
        perturbed = misfit + misfit_error + _SHIFT / 2**self.bits
        decrease = self(misfit, observed_count) - self(perturbed, observed_count)
        return jnp.where(misfit < _MAX_TRUSTED_MISFIT, decrease, jnp.inf)


type TileProfile = LinearTileProfile | PiecewiseLinearProfile


@partial(jax.jit, static_argnums=(1, 3))
def build_tile_profile(
    noise: WhitenedNoise, channel_count: int, observed_counts: Array, max_distinct: int
) -> tuple[TileProfile, Array]:
    """The profile for `observed_counts` of channels, with at most `max_distinct` different values.

    Also returns, for each count up to `channel_count`, the log-density constant that it omits.
    """
    if noise.has_linear_profile:
        profile = noise.profile(channel_count, jnp.arange(channel_count + 1))
        assert isinstance(profile, LinearProfile)
        return LinearTileProfile(profile.slope), profile.intercept
    bits = _COARSE_BITS if channel_count <= _MAX_COARSE_CHANNELS else _FINE_BITS
    first_index = (_MIN_EXPONENT + _EXPONENT_BIAS) << bits
    leading_bits = np.arange(first_index, first_index + (_OCTAVES << bits) + 1, dtype=np.int32)
    knots = (leading_bits << _MANTISSA_BITS - bits).view(np.float32)

    def tabulate_segments(observed_count: Array) -> tuple[Array, Array]:
        profile = noise.profile(channel_count, observed_count)
        misfits = jnp.asarray(knots - np.float32(_SHIFT))
        values, steps = profile.log_density(misfits[:-1]), jnp.diff(misfits)
        slopes = profile.compute_difference(misfits[:-1], steps, misfits[1:]) / steps
        return jnp.append(values - slopes * knots[:-1], -jnp.inf), jnp.append(slopes, 0.0)

    counts = jnp.unique(observed_counts, size=max_distinct, fill_value=channel_count)
    indices = jnp.searchsorted(counts, jnp.arange(channel_count + 1, dtype=counts.dtype))
    starts = jnp.minimum(indices, max_distinct - 1).astype(jnp.uint32) * knots.size
    batch_size = None if platform.is_cpu() else max_distinct
    intercepts, slopes = map(jnp.ravel, lax.map(tabulate_segments, counts, batch_size=batch_size))
    return PiecewiseLinearProfile(intercepts, slopes, starts, bits), jnp.zeros(channel_count + 1)
