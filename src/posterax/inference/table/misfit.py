"""Pairwise misfits between a tile's signals (rows) and a batch of observations (columns).

`y` and `inverse_scale` have shape (channels, observations). `inverse_scale` is the reciprocal of
the noise scale, and zero at a missing value; it has one column if the observations share it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.runtime import platform
from posterax.utils.xla import fast_matmul, materialize

type Penalty = Callable[[Array], Array]

_UNROLLED_CHANNELS = 16  # in one elementwise expression: the CPU vectorizes fewer badly
_ROW_PADDING = 16  # a power-of-two stride would map every channel to one cache set
_MAX_SERIAL_CHANNELS = 12  # XLA does not fuse two reductions of 16 elements or more
_MAX_REGISTER_CHANNELS = 48  # a thread that loops over rows holds its data and inverse scales
_CHANNELS_PER_PASS = 32
_VECTOR_LENGTH = 4  # of a GPU thread's loads
_CENTRE_SAMPLE_SIZE = 8  # rows that are averaged for a tile's centre, which need not be exact
_MAX_SQUARED_RADIUS = 1e30  # above it, the expansion may overflow float32


def group_channels(array: Array, padding: int = 0) -> Array:
    """Reshape (channels, n) to (groups, channels per group, n + padding), for `sum_unrolled`."""
    channel_count = len(array)
    group_size = channel_count if channel_count < 2 * _UNROLLED_CHANNELS else _UNROLLED_CHANNELS
    group_count = math.ceil(channel_count / group_size)
    array = jnp.pad(array, ((0, group_count * group_size - channel_count), (0, padding)))
    return array.reshape(group_count, group_size, -1)


def transpose_signals(signals: Array, runtime_scalar: Array) -> Array:
    """A tile's signals in the layout that `sum_unrolled` reads."""
    return materialize(
        lambda s: group_channels(s.T, _ROW_PADDING), signals, runtime_scalar=runtime_scalar
    )


def sum_unrolled(
    penalty: Penalty, transposed: Array, y: Array, inverse_scale: Array, runtime_scalar: Array
) -> Array:
    """Misfits by direct differences on a CPU. It never reduces over a broadcast axis."""
    row_count = transposed.shape[-1] - _ROW_PADDING

    def add_group(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        for signal, datum, factor in zip(*group, strict=True):
            total += penalty((signal[:row_count, None] - datum[None]) * factor[None])
        return total, None

    def add_groups(*arrays: Array) -> Array:
        return lax.scan(add_group, jnp.zeros((row_count, y.shape[1])), arrays)[0]

    operands = transposed, group_channels(y), group_channels(inverse_scale)
    return materialize(add_groups, *operands, runtime_scalar=runtime_scalar)


def sum_fusible(penalty: Penalty, signals: Array, y: Array, inverse_scale: Array) -> Array:
    """Misfits by direct differences on an accelerator, for `signals` of shape (..., channels).

    Short sums over channels become serial loops, which fuse into the caller's reduction over
    rows. Each group of channels is stored separately, for aligned vector loads.
    """
    *batch_shape, channel_count = signals.shape
    if channel_count > _MAX_REGISTER_CHANNELS:
        return _sum_in_passes(penalty, signals, y, inverse_scale)
    group_count = math.ceil(channel_count / _MAX_SERIAL_CHANNELS)
    group_size = _VECTOR_LENGTH * math.ceil(channel_count / group_count / _VECTOR_LENGTH)

    def sum_group(group: slice) -> Array:
        operands = lax.optimization_barrier((signals[..., group], y[group], inverse_scale[group]))
        data, factors = (jnp.expand_dims(array, range(len(batch_shape))) for array in operands[1:])
        return penalty((operands[0][..., None] - data) * factors).sum(axis=-2)

    groups = (slice(start, start + group_size) for start in range(0, channel_count, group_size))
    return functools.reduce(jnp.add, map(sum_group, groups))


def _sum_in_passes(penalty: Penalty, signals: Array, y: Array, inverse_scale: Array) -> Array:
    """Accumulate the misfits in memory, when the channels exceed a thread's registers."""
    *batch_shape, channel_count = signals.shape
    pass_count = math.ceil(channel_count / _CHANNELS_PER_PASS)

    def split_channels(array: Array) -> Array:
        array = jnp.pad(array, [(0, -channel_count % pass_count)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(pass_count, -1, *array.shape[1:])

    def add_pass(total: Array, operands: tuple[Array, ...]) -> tuple[Array, None]:
        return total + sum_fusible(penalty, *operands), None

    signals = jnp.moveaxis(split_channels(jnp.moveaxis(signals, -1, 0)), 1, -1)
    operands = signals, split_channels(y), split_channels(inverse_scale)
    return lax.scan(add_pass, jnp.zeros((*batch_shape, y.shape[1])), operands)[0]


class SquaredNormExpansion(NamedTuple):
    """|y - s|^2 as |y|^2 - 2 y.s + |s|^2 about the tile's centre: one matrix product."""

    signals: Array
    centre: Array
    max_inverse_scale: Array  # of each channel, over the observations

    @staticmethod
    def from_signals(signals: Array, inverse_scale: Array) -> "SquaredNormExpansion":
        stride = max(1, len(signals) // _CENTRE_SAMPLE_SIZE)
        centre = lax.stop_gradient(signals[::stride].mean(axis=0))
        return SquaredNormExpansion(signals, centre, lax.stop_gradient(inverse_scale.max(axis=1)))

    @property
    def deviations(self) -> Array:
        """Centred and scaled signals. Recomputed on each use, so an accelerator stores none."""
        return (self.signals - self.centre[None]) * self.max_inverse_scale[None]

    def estimate_cancellation(self, y: Array, inverse_scale: Array) -> Array:
        """For each observation, the magnitude of the squares that cancel in high-weight rows."""
        squares, (_, norms) = self.deviations**2, self._compute_residuals(y, inverse_scale)
        row_norms = fast_matmul(squares, jnp.ones(len(y))) if platform.is_cpu() else squares.sum(1)
        squared_radius = row_norms.max()
        is_in_range = squared_radius < _MAX_SQUARED_RADIUS
        cancellation = jnp.where(is_in_range, jnp.minimum(norms, squared_radius), jnp.inf)
        return lax.stop_gradient(cancellation)

    def build_operands(self, y: Array, inverse_scale: Array) -> tuple[Array, Array]:
        """The two matrices whose product is the misfit."""
        residuals, norms = self._compute_residuals(y, inverse_scale)
        maximum = self.max_inverse_scale
        ratios = inverse_scale / jnp.where(maximum > 0, maximum, 1.0)[:, None]
        if inverse_scale.shape[1] == 1:
            left, right = fast_matmul(self.deviations**2, ratios**2), jnp.ones((1, y.shape[1]))
        else:
            left, right = self.deviations**2, ratios**2
        return (
            jnp.concatenate([self.deviations, left, jnp.ones((len(self.signals), 1))], axis=1),
            jnp.concatenate([-2 * ratios * residuals, right, norms[None]]),
        )

    def _compute_residuals(self, y: Array, inverse_scale: Array) -> tuple[Array, Array]:
        """The whitened residuals of `y` from the centre, and their squared norms."""
        residuals = (y - self.centre[:, None]) * inverse_scale
        return residuals, fast_matmul(jnp.ones(len(y)), residuals**2)
