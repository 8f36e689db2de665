"""A tile's weighted moments as one fused reduction: an online softmax with Chan's update.

Each GPU thread takes one observation and a partition of the rows, and keeps its state in
registers. XLA fuses the misfit into the reduction only if it enters through a single operand, so
a log-weight is held as slope * misfit + offset. No pairwise array is then written to memory.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.table.statistics import PartialStatistics
from posterax.numerics.compensated import CompensatedSum
from posterax.stats.accumulator import Accumulator, Moments
from posterax.utils.xla import next_power_of_two

_THREAD_COUNT = 2**18  # saturates the largest GPU
_MIN_SERIAL_ROWS, _MAX_SERIAL_ROWS = 64, 1024  # reduced by one thread
_FAN_IN = 24  # of partial results: XLA emits a serial loop for a reduction shorter than a warp
_CANCELLATION_FACTOR = 2.0**-12  # a mean must be within 2^13 sd of the centre, to keep 0.01 sd


class _RunningMoments(NamedTuple):
    total: Array
    means: tuple[Array, ...]
    variances: tuple[Array, ...]


class _ReductionState(NamedTuple):
    misfit: Array  # of the row with the largest weight
    offset: Array  # of the same row
    other_min_misfit: Array  # over all other rows
    moments: tuple[_RunningMoments, _RunningMoments]  # under the weights, and under their squares


def get_row_shape(row_count: int, observation_count: int) -> tuple[int, int, int]:
    """A shape (n, partitions, 2) with capacity for `row_count` rows. Axes 0 and 2 are reduced.

    They are not adjacent, so XLA emits a serial loop, and neighbouring threads read adjacent rows.
    """
    serial_rows = next_power_of_two(row_count * observation_count // _THREAD_COUNT)
    serial_rows = min(max(serial_rows, _MIN_SERIAL_ROWS), _MAX_SERIAL_ROWS)
    return serial_rows // 2, max(math.ceil(row_count / serial_rows), 2), 2


def reduce_rows(
    misfits: Array, slope: float, offsets: Array, values: Array, centre: Array
) -> PartialStatistics:
    """Reduce arrays whose rows have the shape of `get_row_shape`.

    Args:
        misfits: (*rows, observations), and infinite where the prior weight is zero.
        slope, offsets: the log-weight is slope * misfits + offsets.
        values: (*rows, outputs), minus `centre`.
        centre: (outputs, 1).
    """
    broadcast = partial(jnp.broadcast_to, shape=misfits.shape)
    means = tuple(broadcast(values[..., i, None]) for i in range(len(centre)))
    zeros = jnp.zeros_like(misfits)
    moments = _RunningMoments(zeros + 1, means, (zeros,) * len(centre))
    state = _ReductionState(misfits, broadcast(offsets), zeros + jnp.inf, (moments, moments))

    zero = np.zeros((), misfits.dtype)
    empty = jax.tree.map(lambda _: zero, state)
    empty = empty._replace(misfit=zero + np.inf, offset=zero - np.inf)
    empty = empty._replace(other_min_misfit=zero + np.inf)
    merge = partial(_merge_states, slope)

    def group_partitions(leaf: Array, identity: Array) -> Array:
        group_count = math.ceil(len(leaf) / _FAN_IN)
        leaf = lax.pad(leaf, identity, [(0, -len(leaf) % group_count, 0), (0, 0, 0)])
        return leaf.reshape(-1, group_count, leaf.shape[1])

    state = lax.reduce(state, empty, merge, (0, 2))
    while len(state.misfit) > 1:
        state = lax.optimization_barrier(state)
        state = lax.reduce(jax.tree.map(group_partitions, state, empty), empty, merge, (0,))
    state = jax.tree.map(lambda leaf: leaf[0], lax.optimization_barrier(state))

    max_log_weight = _get_max_log_weight(slope, state)
    total, mean, variance = (jnp.array(field) for field in zip(*state.moments, strict=True))
    total = jnp.where(max_log_weight[None, None] == -jnp.inf, 0.0, total[:, None])
    centres = jnp.broadcast_to(centre[None], mean.shape)
    merged = Moments(
        CompensatedSum.from_value(total),
        CompensatedSum(centres, mean),
        CompensatedSum.from_value(variance),
    )
    return PartialStatistics(
        Accumulator(
            CompensatedSum.from_value(jnp.zeros_like(max_log_weight)), max_log_weight, merged
        ),
        jnp.minimum(state.misfit, state.other_min_misfit),
        variance_cancellation=_CANCELLATION_FACTOR * total[0] * mean[0] * mean[0],
    )


def _get_max_log_weight(slope: float, state: _ReductionState) -> Array:
    return slope * state.misfit + state.offset if slope else state.offset


def _merge_states(slope: float, left: _ReductionState, right: _ReductionState) -> _ReductionState:
    left_max, right_max = (_get_max_log_weight(slope, state) for state in (left, right))
    is_right = right_max > left_max
    ratio = jnp.where(left_max == right_max, 1.0, jnp.exp(-abs(left_max - right_max)))
    a, b = jnp.where(is_right, ratio, 1.0), jnp.where(is_right, 1.0, ratio)
    other_min = jnp.minimum(left.other_min_misfit, right.other_min_misfit)
    return _ReductionState(
        jnp.where(is_right, right.misfit, left.misfit),
        jnp.where(is_right, right.offset, left.offset),
        jnp.minimum(other_min, jnp.where(is_right, left.misfit, right.misfit)),
        (
            _merge_moments(left.moments[0], a, right.moments[0], b),
            _merge_moments(left.moments[1], a * a, right.moments[1], b * b),
        ),
    )


def _merge_moments(
    left: _RunningMoments, a: Array, right: _RunningMoments, b: Array
) -> _RunningMoments:
    """Chan's update with the weights of `left` scaled by `a`, and those of `right` by `b`.

    The mean is computed as a correction to that of the operand with the larger total weight.
    """
    left_total, right_total = a * left.total, b * right.total
    total, is_right = left_total + right_total, right_total > left_total
    smaller = jnp.minimum(left_total, right_total) / jnp.maximum(total, jnp.finfo(total.dtype).tiny)
    larger = 1 - smaller
    left_fraction = jnp.where(is_right, smaller, larger)
    right_fraction = jnp.where(is_right, larger, smaller)
    step, cross_weight = jnp.where(is_right, -smaller, smaller), smaller * larger
    means, variances = [], []
    for i, (left_mean, right_mean) in enumerate(zip(left.means, right.means, strict=True)):
        difference = right_mean - left_mean
        means.append(jnp.where(is_right, right_mean, left_mean) + step * difference)
        within_variance = left_fraction * left.variances[i] + right_fraction * right.variances[i]
        variances.append(within_variance + cross_weight * difference * difference)
    return _RunningMoments(total, tuple(means), tuple(variances))
