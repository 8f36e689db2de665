"""Systematic resampling of a block for each observation, in a second pass over its weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.table.batched_kernel import BatchedKernel
from posterax.inference.table.block import Block
from posterax.inference.table.centred_kernel import CentredKernel
from posterax.inference.table.statistics import PartialStatistics
from posterax.runtime import platform
from posterax.stats.accumulator import compute_relative_weights
from posterax.stats.resampling import SumTree
from posterax.utils.xla import next_power_of_two

type Kernel = BatchedKernel | CentredKernel

# An accelerator samples groups of rows, so that it writes only their sums, and then a row of each.
_GROUP_SIZE = 16
_SLOTS_PER_ITERATION = 64
_SPACING_MARGIN = 1e-5  # so that rounding leaves no slot unfilled


class SamplingState(NamedTuple):
    """The loop carry over tiles, with observations on the last axis."""

    cumulative_weight: Array
    filled_count: Array
    indices: Array  # (draws, observations), and -1 in an unfilled slot


type TileStep = Callable[[Array, SamplingState], SamplingState]


def sample_block(
    kernel: Kernel,
    block: Block,
    statistics: PartialStatistics,
    loop_over_tiles: Callable[[TileStep, SamplingState], SamplingState],
    key: Array,
    draw_count: int,
) -> Array:
    """Indices into the block, (draw_count, observations), given the block's own `statistics`."""
    observation_count, max_log_weight = (
        statistics.min_misfit.size,
        statistics.accumulator.max_log_weight,
    )
    is_grouped = isinstance(kernel, BatchedKernel) and not platform.is_cpu()
    group_size = _GROUP_SIZE if is_grouped else 1
    stride = 1 if platform.is_cpu() else min(_SLOTS_PER_ITERATION, draw_count)
    spacing = statistics.total_weight * ((1 - _SPACING_MARGIN) / draw_count)
    phase = jax.random.uniform(key, (observation_count,))

    def sample_tile(index: Array, state: SamplingState) -> SamplingState:
        cumulative, filled_count, indices = state
        tile = block.get_tile(index)
        log_weights = kernel.compute_log_weights(tile, group_size)
        weights = compute_relative_weights(log_weights, max_log_weight[None, None]).sum(axis=1)
        padding = next_power_of_two(len(weights)) - len(weights)
        tree = SumTree.from_weights(jnp.pad(weights, ((0, padding), (0, 0))))
        stop_slot = jnp.nan_to_num(jnp.ceil((cumulative + tree.total) / spacing - phase))
        stop_slot = jnp.where(tree.total > 0, stop_slot.clip(0, draw_count).astype(jnp.int32), 0)

        def find_row(slot: Array) -> tuple[Array, Array]:
            group = tree.find_rows((slot.astype(float) + phase) * spacing - cumulative)
            row = tile.first_row + group * group_size
            row = jnp.maximum(row, jnp.int32(index) * block.tile_size)
            return jnp.where(slot < stop_slot, slot, draw_count), row

        def fill_slots(iteration: Array, indices: Array) -> Array:
            offsets = iteration * stride + jnp.arange(stride, dtype=jnp.int32)
            slots, rows = jax.vmap(find_row)(filled_count[None] + offsets[:, None])
            return indices.at[slots, jnp.arange(observation_count)[None]].set(rows, mode="drop")

        iteration_count = ((stop_slot - filled_count).max() + stride - 1) // stride
        indices = lax.fori_loop(jnp.int32(0), iteration_count, fill_slots, indices)
        return SamplingState(cumulative + tree.total, jnp.maximum(filled_count, stop_slot), indices)

    initial_state = SamplingState(
        cumulative_weight=jnp.zeros(observation_count),
        filled_count=jnp.zeros(observation_count, jnp.int32),
        indices=jnp.full((draw_count, observation_count), -1, jnp.int32),
    )
    indices = loop_over_tiles(sample_tile, initial_state).indices
    indices = jnp.where(indices < 0, indices.max(axis=0, keepdims=True).clip(0), indices)
    if isinstance(kernel, BatchedKernel) and is_grouped:
        return _sample_within_groups(kernel, block, indices, jax.random.fold_in(key, 1))
    return indices


def _sample_within_groups(kernel: BatchedKernel, block: Block, starts: Array, key: Array) -> Array:
    """Sample one row of each group. `starts` is each group's first row within its own tile."""

    def sample_slot(operands: tuple[Array, Array]) -> Array:
        start, key = operands
        tile_start = block.get_first_row(start // block.tile_size)
        stop = start + _GROUP_SIZE - (start - tile_start) % _GROUP_SIZE
        stop = jnp.minimum(jnp.minimum(stop, tile_start + block.tile_size), block.valid_count)
        rows = start[None] + jnp.arange(_GROUP_SIZE, dtype=jnp.int32)[:, None]
        log_weights = jnp.where(rows < stop[None], kernel.evaluate_rows(block, rows), -jnp.inf)
        tree = SumTree.from_weights(
            compute_relative_weights(log_weights, log_weights.max(axis=0, keepdims=True))
        )
        return start + tree.find_rows(jax.random.uniform(key, start.shape) * tree.total)

    batch_size = max(1, platform.get_max_array_size() // (_GROUP_SIZE * kernel.y.size))
    return lax.map(sample_slot, (starts, jax.random.split(key, len(starts))), batch_size=batch_size)
