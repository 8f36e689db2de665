"""One kernel's pass over one block: reduces its tiles, then samples draws from them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.table.batched_kernel import BatchedKernel, ReductionMode
from posterax.inference.table.block import Block
from posterax.inference.table.sampling import Kernel, sample_block
from posterax.inference.table.statistics import PartialStatistics
from posterax.numerics.compensated import CompensatedSum
from posterax.runtime import platform

_JVP_ARRAYS_PER_PAIR = 4  # differentiation holds several (rows, observations) arrays at once


def init_statistics(kernel: Kernel, output_count: int, draw_count: int) -> PartialStatistics:
    empty = kernel.init_statistics(output_count)
    indices = jnp.zeros((draw_count, empty.min_misfit.size), jnp.int32) if draw_count else None
    return empty._replace(sampled_indices=indices)


def accumulate_block(
    kernel: Kernel, accumulated: PartialStatistics, key: Array, block: Block
) -> PartialStatistics:
    """Merge the statistics of `block` into `accumulated`."""
    tile_mask = None
    if block.bounds is not None and isinstance(kernel, BatchedKernel):
        tile_mask = kernel.select_tiles(block.bounds, accumulated)
    if (
        isinstance(kernel, BatchedKernel)
        and kernel.mode is ReductionMode.FUSED
        and tile_mask is None
    ):
        statistics = _reduce_fused(kernel, block)
    else:
        statistics = _reduce_block(kernel, block, tile_mask)
    if accumulated.sampled_indices is None:
        return accumulated.merge(statistics)
    sample_key, merge_key = jax.random.split(jax.random.fold_in(key, block.start))
    constants = lax.stop_gradient((kernel, block, statistics))
    loop = partial(_loop_over_tiles, block, tile_mask)
    indices = sample_block(*constants, loop, sample_key, len(accumulated.sampled_indices))
    statistics = statistics._replace(sampled_indices=block.to_table_indices(indices))
    return accumulated.merge(statistics, merge_key)


def _loop_over_tiles[State](
    block: Block, tile_mask: Array | None, step: Callable[[Array, State], State], state: State
) -> State:
    """Without a mask the trip count is static: differentiable, with no host synchronization."""
    if tile_mask is None:
        return lax.fori_loop(0, block.tile_count, lambda i, state: step(jnp.int32(i), state), state)
    indices = jnp.flatnonzero(tile_mask, size=tile_mask.size)
    return lax.fori_loop(0, tile_mask.sum(), lambda i, state: step(indices[i], state), state)


def _reduce_block(
    kernel: Kernel, block: Block, tile_mask: Array | None = None
) -> PartialStatistics:
    @partial(jax.checkpoint, prevent_cse=False)
    def add_tile(index: Array, statistics: PartialStatistics) -> PartialStatistics:
        return statistics.merge(kernel.reduce_tile(block.get_tile(index)))

    total = _loop_over_tiles(block, tile_mask, add_tile, kernel.init_statistics(block.unit.size))
    # The row count includes the rows of pruned tiles.
    row_count = CompensatedSum.from_value(
        jnp.full_like(total.min_misfit, block.valid_count.astype(float))
    )
    return total._replace(accumulator=total.accumulator._replace(size=row_count))


@jax.custom_jvp
def _reduce_fused(kernel: BatchedKernel, block: Block) -> PartialStatistics:
    return _reduce_block(kernel, block)


@_reduce_fused.defjvp
def _differentiate_unfused(
    primals: tuple[BatchedKernel, Block], tangents: tuple[BatchedKernel, Block]
) -> tuple[PartialStatistics, PartialStatistics]:
    """A custom reduction has no efficient derivative, so differentiation uses matrix products."""

    def reduce_unfused(kernel: BatchedKernel, block: Block) -> PartialStatistics:
        row_size = kernel.observation_count * _JVP_ARRAYS_PER_PAIR
        block = block.split_evenly(platform.get_max_array_size() // row_size)
        return _reduce_block(kernel._replace(mode=ReductionMode.FULL_TILE), block)

    return jax.jvp(reduce_unfused, primals, tangents)
