"""The kernel that reduces a tile against many observations at once, for independent channels.

It has two stages, each with two implementations. Misfits come from direct differences or from a
matrix product; moments from a matrix product or, on an accelerator, from one fused reduction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.table import misfit, online_moments, product_moments
from posterax.inference.table.block import Block, Tile, TileBounds
from posterax.inference.table.profile import LinearTileProfile, TileProfile
from posterax.inference.table.statistics import PartialStatistics
from posterax.noise.radial import RadialNoise
from posterax.noise.whitened import WhitenedNoise
from posterax.runtime import platform
from posterax.utils.pytree import FrozenPyTree
from posterax.utils.xla import any_across_vmap, fast_matmul

MAX_FUSED_OUTPUTS = 12  # each takes four of a GPU thread's registers
_MAX_FUSED_CHANNELS = 32  # with more, a matrix product is faster despite its memory traffic
_MAX_PRODUCT_ERROR = 0.006  # misfit rounding error above which direct differences are used
_PRUNING_THRESHOLD = 47.0  # nats: 2^31 rows this far below the maximum hold 1e-11 of its weight
_PRUNING_RTOL = 1e-4  # a margin for the rounding error of the log-weight bounds
_PAIRS_PER_CHUNK = 2**16  # 256 kB, so that misfits and weights stay in a core's L2 cache
_MIN_CHUNK_WIDTH = 64  # observations

type ColumnSelector = Callable[[Array], Array]  # selects observations from an array's last axis


class ReductionMode(Enum):
    """How a tile's moments are reduced."""

    FUSED = auto()  # in one online reduction: an accelerator, with few outputs
    CHUNKED = auto()  # by matrix products over a few observations at a time: one CPU thread
    FULL_TILE = auto()  # by matrix products over the whole tile, which XLA parallelizes


class _PaddedRows(NamedTuple):
    signals: Array
    log_priors: Array
    values: Array


def estimate_relative_error(channel_count: int) -> float:
    """A bound, at about three sd, on the relative rounding error of a sum over channels."""
    return float(jnp.finfo(jnp.result_type(float)).eps) * (1 + math.sqrt(channel_count) / 2)


@dataclass(eq=False)
class BatchedKernel(FrozenPyTree):
    """Log-weights and weighted moments for every (table row, observation) pair of a tile."""

    static = ("mode",)

    noise: WhitenedNoise  # supplies the penalty function; its scale is not read
    profile: TileProfile
    y: Array  # (channels, observations), zero at a missing value
    inverse_scale: Array  # see `misfit`
    observed_counts: Array  # the number of observed channels of each observation
    is_scale_shared: Array | None  # set only if that is unknown until run time
    mode: ReductionMode

    @property
    def observation_count(self) -> int:
        return self.observed_counts.size

    def init_statistics(self, output_count: int) -> PartialStatistics:
        count = self.observation_count
        return PartialStatistics.empty(
            output_count,
            count,
            misfit_cancellation=jnp.zeros(count),
            variance_cancellation=jnp.zeros((output_count, count)),
        )

    def reduce_tile(self, tile: Tile) -> PartialStatistics:
        if self.mode is ReductionMode.FUSED:
            return self._reduce_online(tile)
        compute_misfit, cancellation = self._prepare_misfit(tile.signals, tile.first_row)
        centre, powers = product_moments.build_powers(tile.values)
        is_weighted = tile.block.log_weights is not None

        def reduce_chunk(select: ColumnSelector) -> product_moments.PowerSums:
            def evaluate_profile(misfits: Array) -> Array:
                return self.profile(misfits, select(self.observed_counts))

            misfits = compute_misfit(select)
            return product_moments.sum_powers(misfits, evaluate_profile, tile, powers, is_weighted)

        if self.mode is ReductionMode.CHUNKED:
            sums = _map_column_chunks(reduce_chunk, len(tile.signals), self.observation_count)
        else:
            sums = reduce_chunk(_select_all)
        statistics = product_moments.build_statistics(sums, centre)
        return statistics._replace(misfit_cancellation=cancellation)

    def compute_log_weights(self, tile: Tile, group_size: int = 1) -> Array:
        """Log-weights of consecutive rows, of shape (groups, group_size, observations)."""
        signals, log_priors, _ = _pad_rows(tile, (-1, group_size), group_size)
        compute_misfit, _ = self._prepare_misfit(signals, tile.first_row)
        misfits = compute_misfit(_select_all)
        return self.profile(misfits, self.observed_counts) + log_priors[..., None]

    def evaluate_rows(self, block: Block, indices: Array) -> Array:
        """Log-weights of the block's rows at `indices`, of shape (n, observations)."""
        residuals = (block.signals[indices] - self.y.T[None]) * self.inverse_scale.T[None]
        log_weights = self.profile(self.noise.penalty(residuals).sum(axis=-1), self.observed_counts)
        return log_weights + (0.0 if block.log_weights is None else block.log_weights[indices])

    def select_tiles(self, bounds: TileBounds, accumulated: PartialStatistics) -> Array:
        """A mask of the tiles that may hold weight, or the minimum misfit, for any observation."""

        def sum_penalty(residuals: Array) -> Array:
            penalties = self.noise.penalty(residuals * self.inverse_scale)
            return fast_matmul(jnp.ones(len(self.y)), penalties)

        def bound_misfit(box: TileBounds) -> tuple[Array, Array]:
            nearest = jnp.clip(self.y, box.low[:, None], box.high[:, None])
            return sum_penalty(self.y - nearest), sum_penalty(self.y - box.sample_signal[:, None])

        batch_size = None if platform.is_cpu() else len(bounds.low)
        misfit_bound, sample_misfit = lax.map(bound_misfit, bounds, batch_size=batch_size)
        counts = self.observed_counts
        # An upper bound on each tile's log-weights, and a lower bound on the table's maximum.
        upper = self.profile(misfit_bound, counts) + bounds.max_log_weight[:, None]
        sample_log_prior = bounds.sample_log_weight[:, None]
        lower = (self.profile(sample_misfit, counts) + sample_log_prior).max(axis=0)
        lower = jnp.maximum(lower, accumulated.accumulator.max_log_weight)
        sample_misfit = jnp.where(sample_log_prior > -jnp.inf, sample_misfit, jnp.inf)
        min_misfit = jnp.minimum(accumulated.min_misfit, sample_misfit.min(axis=0))
        has_weight = upper > (lower - _PRUNING_THRESHOLD - _PRUNING_RTOL * abs(lower))[None]
        is_needed = (has_weight | (misfit_bound <= min_misfit[None])).any(axis=1)
        return is_needed & (bounds.max_log_weight > -jnp.inf)

    def _reduce_online(self, tile: Tile) -> PartialStatistics:
        centre = product_moments.compute_centre(tile.values)
        shape = online_moments.get_row_shape(len(tile.signals), self.observation_count)
        centred = tile._replace(values=tile.values - centre)
        signals, log_priors, values = _pad_rows(centred, shape, math.prod(shape))
        compute_misfit, cancellation = self._prepare_misfit(signals, tile.first_row)
        misfits, offsets = compute_misfit(_select_all), log_priors[..., None]
        if isinstance(self.profile, LinearTileProfile):
            slope = self.profile.slope
        else:
            slope, offsets = 0.0, offsets + self.profile(misfits, self.observed_counts)
        misfits = jnp.where(log_priors[..., None] > -jnp.inf, misfits, jnp.inf)
        statistics = online_moments.reduce_rows(misfits, slope, offsets, values, centre)
        return statistics._replace(misfit_cancellation=cancellation)

    def _prepare_misfit(
        self, signals: Array, runtime_scalar: Array
    ) -> tuple[Callable[[ColumnSelector], Array], Array]:
        """A function for the misfits of `signals` (..., channels) to selected observations.

        Also returns, for each observation, the magnitude of the terms that cancel in its misfits.
        """
        *batch_shape, channel_count = signals.shape
        flat_signals, inverse_scale = signals.reshape(-1, channel_count), self.inverse_scale
        penalty, is_cpu = self.noise.penalty, platform.is_cpu()
        # Work that depends only on the table's rows is hoisted out of the loop over chunks.
        is_chunked = self.mode is ReductionMode.CHUNKED
        can_fuse = self.mode is ReductionMode.FUSED and isinstance(self.profile, LinearTileProfile)
        is_expanded = isinstance(self.noise, RadialNoise) and not (
            can_fuse and channel_count <= _MAX_FUSED_CHANNELS
        )

        def sum_directly(select: ColumnSelector, transposed: Array | None = None) -> Array:
            has_one_column = inverse_scale.shape[1] == 1
            operands = select(self.y), inverse_scale if has_one_column else select(inverse_scale)
            if not is_cpu:
                return misfit.sum_fusible(penalty, signals, *operands)
            if transposed is None:
                transposed = misfit.transpose_signals(flat_signals, runtime_scalar)
            misfits = misfit.sum_unrolled(penalty, transposed, *operands, runtime_scalar)
            return misfits.reshape(*batch_shape, -1)

        if not is_expanded:
            transposed = misfit.transpose_signals(flat_signals, runtime_scalar) if is_cpu else None
            no_cancellation = jnp.zeros(self.observation_count)
            return lambda select: sum_directly(select, transposed), no_cancellation

        expansion = misfit.SquaredNormExpansion.from_signals(flat_signals, inverse_scale)
        cancellation = expansion.estimate_cancellation(self.y, inverse_scale)
        error = cancellation * estimate_relative_error(channel_count)
        is_inaccurate = any_across_vmap(~(error <= _MAX_PRODUCT_ERROR))

        def build_branch(inverse_scale: Array) -> Callable[[ColumnSelector], Array]:
            hoisted = expansion.build_operands(self.y, inverse_scale) if is_chunked else None

            def multiply_operands(select: ColumnSelector) -> Array:
                left, right = hoisted or expansion.build_operands(self.y, inverse_scale)
                return fast_matmul(left, select(right)).reshape(*batch_shape, -1)

            return multiply_operands

        branches, index = [sum_directly, build_branch(inverse_scale)], jnp.int32(1)
        if self.is_scale_shared is not None:  # a shared scale halves the product's inner dimension
            branches.append(build_branch(inverse_scale[:, :1]))
            index = jnp.where(any_across_vmap(~self.is_scale_shared), 1, 2)
        index = jnp.where(is_inaccurate, 0, index)

        @jax.named_scope("misfit_form")
        def compute_misfit(select: ColumnSelector) -> Array:
            return lax.switch(index, [lambda branch=branch: branch(select) for branch in branches])

        return compute_misfit, jnp.where(is_inaccurate, 0.0, cancellation)


def _select_all(array: Array) -> Array:
    return array


def _pad_rows(tile: Tile, shape: tuple[int, ...], multiple: int) -> _PaddedRows:
    """Pad the tile's row axis to a `multiple` with zero-weight rows, and reshape it to `shape`."""
    padding = (0, -len(tile.signals) % multiple)
    signals = jnp.pad(tile.signals, (padding, (0, 0)))
    is_padding = jnp.arange(len(signals))[:, None] >= len(tile.signals)
    arrays = (
        jnp.where(is_padding, tile.signals[:1], signals) if padding[1] else signals,
        jnp.pad(tile.log_weights, padding, constant_values=-jnp.inf),
        jnp.pad(tile.values.T, (padding, (0, 0))),
    )
    signals, log_priors, values = (array.reshape(*shape, *array.shape[1:]) for array in arrays)
    barrier = lax.optimization_barrier
    return _PaddedRows(signals, barrier(log_priors), barrier(values))


def _map_column_chunks[T](
    function: Callable[[ColumnSelector], T], row_count: int, observation_count: int
) -> T:
    """Apply `function` to chunks of observations, and concatenate the results on the last axis."""
    width = math.gcd(max(_PAIRS_PER_CHUNK // row_count, _MIN_CHUNK_WIDTH), observation_count)
    if not _MIN_CHUNK_WIDTH <= width < observation_count:
        return function(_select_all)

    def apply_to_chunk(start: Array) -> T:
        return function(lambda array: lax.dynamic_slice_in_dim(array, start, width, axis=-1))

    results = lax.map(apply_to_chunk, jnp.arange(0, observation_count, width, dtype=jnp.int32))
    return jax.tree.map(
        lambda leaf: lax.collapse(jnp.moveaxis(leaf, 0, -2), leaf.ndim - 2), results
    )
