"""The validated inputs and tile sizes of a `weigh` call, shared by the eager and traced drivers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.table.batched_kernel import MAX_FUSED_OUTPUTS, ReductionMode
from posterax.inference.table.block import Block
from posterax.inference.table.observations import ObservationBatch, Observations
from posterax.inference.table.output_scaling import compute_origin, compute_unit, find_underflow
from posterax.inference.table.preprocessing import AffineTransform, build_complete_whitener
from posterax.inference.table.profile import build_tile_profile
from posterax.inference.table.reducers import BatchedReducer, CentredReducer, ReducerConfig
from posterax.inference.table.residency import (
    HostOrDeviceArray,
    is_on_accelerator,
    jit_if_on_accelerator,
)
from posterax.inference.table.source import LogWeightSummary, Table
from posterax.noise.whitened import WhitenedNoise
from posterax.noise.whitening import NonDiagonalWhitening
from posterax.runtime import platform
from posterax.runtime.executor import Executor
from posterax.stats.accumulator import MAX_SAMPLED_EXPONENT
from posterax.utils import validation
from posterax.utils.pytree import get_array_module, is_traced
from posterax.utils.xla import next_power_of_two

REFINEMENT_PASSES = 3  # centred on the data, then twice on the best signal so far
_MIN_BATCHED_OBSERVATIONS = 3  # fewer do not amortize the batched kernel's setup
_INTEGER_VARIANCE = 1e-3  # a label with zero posterior variance needs no refinement
_BLOCK_ALIGNMENT = 16  # rows: aligned arrays need no copy

# A tile's width is its number of observations. Ordered tiles are smaller, so that more are pruned.
_MAX_CENTRED_WIDTH = 256  # bounds the padding of a refinement pass
_WARP_SIZE = 32
_MAX_ACCELERATOR_WIDTH, _MAX_ACCELERATOR_ORDERED_WIDTH = 4096, 1024
_ORDERED_PAIR_DIVISOR = 4
_FUSED_PAIR_FACTOR = 4  # the fused reduction stores no pairwise array

# CPU tiles are sized to stay in cache, and their widths are whole numbers of SIMD vectors.
CPU_ORDERED_TILE_ROWS = 512
_CPU_TILE_ROWS = 1024
_CPU_TILE_ELEMENTS = 2**16
_CPU_CENTRED_PAIRS = 2**20  # per call, which amortizes its dispatch
_CPU_VECTOR_LENGTH = 16
_CPU_MAX_NARROW_WIDTH = 48  # up to this many observations share one tile, with more rows
_CPU_MIN_NARROW_ROWS, _CPU_MAX_NARROW_ROWS = 512, 4096
_CPU_WIDTH_STEP, _CPU_MAX_WIDTH, _CPU_MAX_ORDERED_WIDTH = 64, 576, 128
_CPU_TILE_OVERHEAD = 48  # a tile's setup costs as much as this many observations


class TileShape(NamedTuple):
    row_count: int  # of the table
    observation_count: int


class BlockSpan(NamedTuple):
    start: int  # a row of the table
    valid_count: int  # the rows from `start` on that belong to the block


@dataclass
class TablePlan:
    """Validated inputs, and the choices of kernel, transform and tile shape that they imply."""

    table: Table
    observations: Observations
    key: Array
    config: ReducerConfig
    signal_sample: np.ndarray  # (rows, channels)
    log_weight_summary: LogWeightSummary | None
    executor: Executor
    origins: list[np.ndarray | None]  # subtracted from each leaf of the values
    is_underflowing: np.ndarray  # for each output

    @staticmethod
    def from_inputs(
        table: Table,
        observations: Observations,
        key: Array,
        draw_count: int,
        min_ess: Any,
        executor: Executor,
    ) -> "TablePlan":
        sample = table.read_sample()
        leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(sample.values)]
        floors = [
            np.full(leaf.shape[1], 0 if leaf.dtype.kind in "fV" else _INTEGER_VARIANCE)
            for leaf in leaves
        ]
        origins = list(map(compute_origin, leaves))
        is_underflowing = np.concatenate(list(map(find_underflow, leaves)))
        leaves, summary = list(map(_subtract_origin, leaves, origins)), None
        if table.log_weights is not None:  # the prior weight becomes the last output
            summary = table.summarize_log_weights()
            leaves, floors = [*leaves, np.ones((1, 1))], [*floors, np.full(1, np.inf)]
        unit = get_array_module(sample).concatenate([compute_unit(leaf) for leaf in leaves])
        variance_floor = np.concatenate(floors, dtype=unit.dtype) / unit / unit
        signal_shape = tuple(table.signals.shape[1:])
        config = ReducerConfig(unit, variance_floor, min_ess, signal_shape, draw_count)
        signals = sample.signals.reshape(len(sample.signals), -1)
        return TablePlan(
            table, observations, key, config, signals, summary, executor, origins, is_underflowing
        )

    @property
    def is_rescaled(self) -> bool:
        """Whether the values need an origin or an extreme unit."""
        has_origin = any(origin is not None for origin in self.origins)
        return has_origin or bool((abs(np.log2(self.config.unit)) > MAX_SAMPLED_EXPONENT).any())

    @property
    def is_batched(self) -> bool:
        """Whether the first pass uses the batched kernel."""
        noise, count = self.observations.noise, self.observations.size
        if not isinstance(noise, WhitenedNoise) or count < _MIN_BATCHED_OBSERVATIONS:
            return False
        if (
            isinstance(noise.whitening, NonDiagonalWhitening)
            and self.observations.scale is not None
        ):
            return False  # no single whitening of the table suits every observation
        return noise.is_regular and (
            noise.has_linear_profile or validation.get_float_dtype() == np.float32
        )

    @property
    def reduction_mode(self) -> ReductionMode:
        if platform.is_cpu():
            return ReductionMode.FULL_TILE if self.executor.is_traced else ReductionMode.CHUNKED
        can_fuse = self.config.unit.size <= MAX_FUSED_OUTPUTS
        return ReductionMode.FUSED if can_fuse else ReductionMode.FULL_TILE

    @property
    def is_transformed_on_host(self) -> bool:
        """True on the CPU, and for signals whose dtype exceeds the device's precision."""
        return platform.is_cpu() or _exceeds_working_precision(self.signal_sample)

    @property
    def is_table_on_accelerator(self) -> bool:
        return is_on_accelerator(self.table.signals)

    def build_transform(self, is_batched: bool) -> AffineTransform:
        noise = self.observations.noise
        if not isinstance(noise, WhitenedNoise):
            return AffineTransform()
        if is_batched and isinstance(noise.whitening, NonDiagonalWhitening):
            return AffineTransform.from_whitening(self.signal_sample, noise.whitening)
        if _exceeds_working_precision(self.signal_sample) and _exceeds_working_precision(
            self.observations.read(0, 1)[0]
        ):
            return AffineTransform.from_baseline(self.signal_sample)
        return AffineTransform()

    def build_block(self, rows: Table, start: int, valid_count: int, tile_size: int) -> Block:
        """A block from a slice of the table whose signals are already transformed."""
        length, log_weights = len(rows.signals), rows.log_weights
        if self.log_weight_summary is not None:
            log_weights = _to_working_precision(self.log_weight_summary.normalize(log_weights))
        values = [leaf.reshape(length, -1) for leaf in jax.tree.leaves(rows.values)]
        block = Block(
            rows.signals,
            list(map(_to_working_precision, map(_subtract_origin, values, self.origins))),
            log_weights,
            np.int32(valid_count),  # type: ignore[arg-type]
            self.config.unit,
            np.int32(start),  # type: ignore[arg-type]
            min(tile_size, next_power_of_two(length + 1) // 2),
        )
        return block if platform.is_cpu() else block.split_evenly(tile_size)

    def build_batched_reducer(
        self, transform: AffineTransform, batch: ObservationBatch
    ) -> BatchedReducer:
        noise, scale = self.observations.noise, self.observations.scale
        assert isinstance(noise, WhitenedNoise)
        channel_count = self.table.channel_count
        counts, has_missing = _count_observed(batch.y), None
        max_distinct = min(channel_count + 1, len(counts))
        if not is_traced(counts):
            unique_counts = np.unique(np.asarray(counts))
            has_missing = bool(unique_counts[0] < channel_count)
            max_distinct = next_power_of_two(unique_counts.size)
            counts = np.resize(unique_counts, max_distinct)
        profile, constants = build_tile_profile(noise, channel_count, counts, max_distinct)
        if transform.whitening is not None:
            constants -= build_complete_whitener(transform.whitening, channel_count).log_det
        is_scale_shared, mode = scale is None or len(scale) == 1, self.reduction_mode
        return BatchedReducer(
            self.config, noise, profile, constants, is_scale_shared, has_missing, mode
        )

    def build_centred_reducer(self) -> CentredReducer:
        return CentredReducer(self.config, self.observations.noise)

    def get_tile_shape(self, is_batched: bool, is_ordered: bool = False) -> TileShape:
        """The tile shape for either kernel. `is_ordered` is for blocks sorted by a k-d tree."""
        if platform.is_cpu():
            return self._get_cpu_tile_shape(is_batched, is_ordered)
        max_size, count = platform.get_max_array_size(), self.observations.size
        row_size = self.table.channel_count + self.table.output_count
        if not is_batched:
            width = next_power_of_two(max_size // (row_size * self.table.row_count) + 1) // 2
            width = min(max(width, 1), next_power_of_two(count), _MAX_CENTRED_WIDTH)
            return TileShape(max(max_size // row_size, 1), width)
        pair_count, max_width = max_size, _MAX_ACCELERATOR_WIDTH
        if is_ordered:
            pair_count //= _ORDERED_PAIR_DIVISOR
            max_width = _MAX_ACCELERATOR_ORDERED_WIDTH
        elif self.reduction_mode is ReductionMode.FUSED:
            pair_count *= _FUSED_PAIR_FACTOR
        width = math.ceil(count / math.ceil(count / max_width))
        width += -width % min(_WARP_SIZE, next_power_of_two(width))
        return TileShape(max(min(pair_count // width, max_size // row_size), 1), width)

    def _get_cpu_tile_shape(self, is_batched: bool, is_ordered: bool) -> TileShape:
        table, count = self.table, self.observations.size
        row_count = next_power_of_two(
            _CPU_TILE_ELEMENTS // (table.channel_count + table.output_count)
        )
        if not is_batched:
            width = next_power_of_two(_CPU_CENTRED_PAIRS // table.row_count)
            return TileShape(row_count, min(width, next_power_of_two(count), _MAX_CENTRED_WIDTH))
        if count <= _CPU_MAX_NARROW_WIDTH:
            row_count = min(max(row_count, _CPU_MIN_NARROW_ROWS), _CPU_MAX_NARROW_ROWS)
            return TileShape(row_count, count + -count % _CPU_VECTOR_LENGTH)
        max_width = _CPU_MAX_ORDERED_WIDTH if is_ordered else _CPU_MAX_WIDTH
        widths = np.arange(_CPU_WIDTH_STEP, max_width + 1, _CPU_WIDTH_STEP)
        costs = -(-count // widths) * (widths + _CPU_TILE_OVERHEAD)
        row_count = CPU_ORDERED_TILE_ROWS if is_ordered else _CPU_TILE_ROWS
        return TileShape(row_count, int(widths[np.argmin(costs)]))

    def split_table(self, block_count: int) -> tuple[int, list[BlockSpan]]:
        """The common length of `block_count` overlapping blocks, and the span of each."""
        row_count = self.table.row_count
        stride = row_count // block_count
        stride -= stride % _BLOCK_ALIGNMENT if stride >= _BLOCK_ALIGNMENT * block_count else 0
        length = row_count - (block_count - 1) * stride
        return length, [
            BlockSpan(i * stride, length if i == block_count - 1 else stride)
            for i in range(block_count)
        ]


@jit_if_on_accelerator
def _count_observed(y: HostOrDeviceArray) -> HostOrDeviceArray:
    xp = get_array_module(y)
    return xp.sum(~xp.isnan(y), axis=1, dtype=jnp.int32)


def _subtract_origin(values: HostOrDeviceArray, origin: np.ndarray | None) -> HostOrDeviceArray:
    """Integer device arrays are subtracted in int32: an accelerator has no float64."""
    if origin is None:
        return values
    if isinstance(values, np.ndarray):
        return values - origin[None]
    return values.astype(np.int32) - origin.astype(np.int64).astype(np.int32)[None]


def _to_working_precision(array: Any) -> Any:
    with np.errstate(over="ignore"):
        return array.astype(validation.get_float_dtype(), copy=False)


def _exceeds_working_precision(array: HostOrDeviceArray) -> bool:
    return array.dtype.itemsize > validation.get_float_dtype().itemsize
