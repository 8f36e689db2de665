"""A tile's weighted moments as two matrix products, under the weights and under their squares."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.table.block import Tile
from posterax.inference.table.statistics import PartialStatistics
from posterax.runtime import platform
from posterax.stats.accumulator import Accumulator
from posterax.utils.xla import fast_exp, fast_matmul, materialize, matmul, reduce_max, reduce_min

_MAX_PRODUCT_LENGTH = 1024  # on an accelerator, whose products accumulate rounding row by row


class PowerSums(NamedTuple):
    """Weighted sums of powers of the values, with observations on the last axis."""

    min_misfit: Array
    max_log_weight: Array
    powers: Array  # (2, 1 + 2 outputs, observations)


def compute_centre(values: Array) -> Array:
    """The point nearest zero in the range of each row of `values`, which may span many decades."""
    values = lax.stop_gradient(values)
    return jnp.clip(0.0, values.min(axis=1), values.max(axis=1))[:, None]


def build_powers(values: Array) -> tuple[Array, Array]:
    """The centre, and the powers 0, 1 and 2 of the values about it."""
    centre = compute_centre(values)
    offsets = values - centre
    return centre, jnp.concatenate([jnp.ones_like(values[:1]), offsets, offsets**2])


def sum_powers(
    misfits: Array, profile: Callable[[Array], Array], tile: Tile, powers: Array, is_weighted: bool
) -> PowerSums:
    """Sum `powers` over the rows. `is_weighted` is whether the table has prior weights."""
    log_weights = profile(misfits) + tile.log_weights[:, None]
    if is_weighted:
        misfits = jnp.where(tile.log_weights[:, None] > -jnp.inf, misfits, jnp.inf)
        misfits, log_weights = materialize(
            lambda *pair: pair, misfits, log_weights, runtime_scalar=tile.first_row
        )
    min_misfit = reduce_min(misfits)
    maximum = reduce_max(log_weights) if is_weighted else lax.stop_gradient(profile(min_misfit))
    log_weights -= jnp.where(maximum == -jnp.inf, 0.0, maximum)[None]
    if platform.is_cpu():
        weights = fast_exp(log_weights)
        first = fast_matmul(powers, weights)
        # A data dependency on `first` lets the squares overwrite the weights and stay in cache.
        second = fast_matmul(powers, weights * (weights + 0 * lax.stop_gradient(first[:1])))
    else:
        weights = jnp.exp(log_weights)
        first, second = (_multiply_in_segments(powers, w) for w in (weights, weights * weights))
    return PowerSums(min_misfit, maximum, jnp.stack([first, second]))


def build_statistics(sums: PowerSums, centre: Array) -> PartialStatistics:
    """Convert sums about `centre` to moments. The caller sets the accumulator's row count."""
    total, first, second = jnp.split(sums.powers, [1, 1 + len(centre)], axis=1)
    count, maximum = jnp.zeros_like(sums.max_log_weight), sums.max_log_weight
    accumulator = Accumulator.from_sums(count, maximum, centre[None], total, first, second)
    return PartialStatistics(
        accumulator, sums.min_misfit, variance_cancellation=lax.stop_gradient(second[0])
    )


def _multiply_in_segments(powers: Array, weights: Array) -> Array:
    segment_count = math.ceil(len(weights) / _MAX_PRODUCT_LENGTH)
    padding = (0, -len(weights) % segment_count)
    powers = jnp.pad(powers, ((0, 0), padding)).reshape(len(powers), segment_count, -1)
    weights = jnp.pad(weights, (padding, (0, 0))).reshape(segment_count, -1, weights.shape[1])
    return matmul(powers.swapaxes(0, 1), weights).sum(axis=0)
