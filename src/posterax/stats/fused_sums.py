"""A fused reduction for accelerators, which sums a chunk's moments in one read of the values."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.runtime import platform
from posterax.utils.xla import next_power_of_two

_MIN_DRAW_COUNT = 4096  # smaller chunks stay in cache, so fusion saves no time
_CENTRE_DRAW_COUNT = 1023  # the size of the subsample that estimates the centre
_THREAD_COUNT = 2**16  # with more, writing the partial sums costs more time than it saves
_MIN_SERIAL_DRAWS, _MAX_SERIAL_DRAWS = 32, 256  # summed by one thread


class MomentSums(NamedTuple):
    """The sums of w^p, w^p (x - centre) and w^p (x - centre)^2, in rows p = 1, 2."""

    max_log_weight: Array  # w is relative to it
    centre: Array  # (outputs,)
    total: Array  # (2, batches, 1)
    first: Array  # (2, batches, outputs)
    second: Array


def is_preferred(draw_count: int) -> bool:
    return not platform.is_cpu() and draw_count >= _MIN_DRAW_COUNT


def sum_moments(log_weights: Array, values: Array, batch_count: int = 1) -> MomentSums:
    """Sum over each of `batch_count` equal, contiguous batches of `values`, (draws, outputs).

    The centre is the weighted mean of a subsample that holds a fraction p of the weight, and so
    lies within sd / sqrt(p) of the mean. It includes the maximum weight, so p is rarely below 1e-3.
    """
    draw_count, output_count = values.shape
    max_index = lax.argmax(lax.stop_gradient(log_weights), 0, jnp.int32)
    max_log_weight = lax.stop_gradient(log_weights).max()
    reference = jnp.where(max_log_weight == -jnp.inf, 0.0, max_log_weight)

    indices = jnp.arange(_CENTRE_DRAW_COUNT + 1, dtype=jnp.int32)
    sample_indices = jnp.where(
        indices > 0, (indices - 1) * (draw_count // _CENTRE_DRAW_COUNT), max_index
    )
    weights = jnp.exp(log_weights[sample_indices] - reference)[:, None]
    centre = _scale(weights, values[sample_indices]).sum(axis=0) / jnp.maximum(weights.sum(), 1.0)
    centre = lax.optimization_barrier(lax.stop_gradient(centre))

    # Axes 1 and 3 are summed. They are not adjacent, so XLA emits a serial loop for each output.
    serial_count = next_power_of_two(draw_count * output_count // _THREAD_COUNT)
    serial_count = min(max(serial_count, _MIN_SERIAL_DRAWS), _MAX_SERIAL_DRAWS)
    partition_count = max(math.ceil(draw_count / batch_count / serial_count), 2)

    def partition_draws(array: Array, fill: float) -> Array:
        array = array.reshape(batch_count, draw_count // batch_count, -1)
        padding = (0, 0), (0, partition_count * serial_count - array.shape[1]), (0, 0)
        array = jnp.pad(array, padding, constant_values=fill)
        return array.reshape(batch_count, serial_count // 2, partition_count, 2, -1)

    weights = jnp.exp(partition_draws(log_weights, -jnp.inf) - reference)
    offsets = partition_draws(values, 0.0) - jnp.expand_dims(centre, range(4))
    sums = _sum_powers(jnp.broadcast_to(weights, offsets.shape), offsets)
    total, first, second = jnp.stack(sums).reshape(3, 2, batch_count, output_count)
    return MomentSums(max_log_weight, centre, total[..., :1], first, second)


@jax.custom_jvp
def _sum_powers(weights: Array, offsets: Array) -> list[Array]:
    """Sum w and w^2 times each power of `offsets`, over all axes but the first and last.

    XLA fuses the weights only if they enter through one operand. So the reduction's state is a
    pending factor and the six sums that it scales.
    """

    def apply_factor(state: list[Array]) -> list[Array]:
        factors = state[0], state[0] * state[0]
        return [_scale(factors[i % 2], term) for i, term in enumerate(state[1:])]

    def merge_states(left: list[Array], right: list[Array]) -> list[Array]:
        return [jnp.ones_like(left[0]), *map(lax.add, apply_factor(left), apply_factor(right))]

    zeros = [np.zeros((), offsets.dtype)] * 6
    operands = [weights, *(power for power in _list_powers(offsets) for _ in range(2))]
    state = lax.reduce(operands, [np.ones((), offsets.dtype), *zeros], merge_states, (1, 3))
    partial_sums = lax.optimization_barrier(state[1:])  # after any merge, the factor is one
    # Separate sums: a joint one over a leading axis can exceed a GPU's shared memory.
    return [part.sum(axis=1) for part in partial_sums]


@_sum_powers.defjvp
def _differentiate_sums(primals: tuple, tangents: tuple) -> tuple:
    def sum_separately(weights: Array, offsets: Array) -> list[Array]:
        powers = _list_powers(jnp.where(weights == 0, 0.0, offsets))
        return [(w * power).sum((1, 2, 3)) for power in powers for w in (weights, weights**2)]

    return jax.jvp(sum_separately, primals, tangents)


def _list_powers(offsets: Array) -> list[Array]:
    return [jnp.ones_like(offsets), offsets, offsets * offsets]


def _scale(factor: Array, term: Array) -> Array:
    """Multiply, with zero where `factor` is zero: a zero-weight draw may be NaN."""
    return jnp.where(factor == 0, 0.0, factor * term)
