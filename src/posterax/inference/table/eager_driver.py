"""`weigh` on concrete arrays: a batched pass, then refinement of the observations that need it."""

import math
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

import jax
import numpy as np

from posterax.inference.table.checkpoint import TableCheckpoint
from posterax.inference.table.kd_tree import KDPartition
from posterax.inference.table.observations import ObservationBatch
from posterax.inference.table.plan import (
    CPU_ORDERED_TILE_ROWS,
    REFINEMENT_PASSES,
    TablePlan,
    TileShape,
)
from posterax.inference.table.preprocessing import AffineTransform
from posterax.inference.table.reducers import PassResult, Reducer
from posterax.inference.table.residency import HostOrDeviceArray, jit_if_on_accelerator
from posterax.inference.table.table_pass import TablePass
from posterax.noise.whitened import WhitenedNoise
from posterax.results.status import Status
from posterax.runtime import platform
from posterax.runtime.progress import progress_bar
from posterax.utils.pytree import PyTree, get_array_module
from posterax.utils.xla import next_power_of_two

_BLOCK_ELEMENTS = 2**23  # array elements in a block of the table: 32 MB in float32
_BATCH_ELEMENTS = 2**24  # array elements of state in a batch of observations
_ORDERED_BLOCK_FACTOR = 4  # a larger sorted block has more compact tiles
_TRANSFERRED_BLOCK_FACTOR = 4  # amortizes each transfer to an accelerator
_RESIDENT_BLOCK_FACTOR = 32  # a table on the accelerator has no transfer to overlap
_MAX_CPU_BLOCK_ROWS = 2**21  # Ctrl-C and checkpoints wait for the end of a block
_MAX_BLOCK_PAIRS = 2**35  # the same on an accelerator
_MIN_PRECHECKED_OBSERVATIONS = 128  # with fewer, the run is no longer than a scan of the table

# Sorting a block pays off only if it prunes enough tiles for enough observations.
_MIN_ORDERED_CPU_OBSERVATIONS = 32
_MIN_ORDERING_BENEFIT = 10_000  # observations times the table's spread in noise sds
_MIN_ORDERING_SPREAD = 5  # the table's sd, in noise sds
_MIN_ORDERING_SHRINKAGE = 3  # the table's width over a tile's
_SCALE_SAMPLE_SIZE = 32  # observations from which the typical noise scale is estimated

_prepare_observations = jit_if_on_accelerator(AffineTransform.prepare_observations)


def run_plan(
    plan: TablePlan, show_progress: bool, checkpoint_path: str | PathLike[str] | None
) -> PassResult:
    """Reweight the table for every observation, in batches that fit in memory."""
    observations, table = plan.observations, plan.table
    is_check_deferred = platform.is_cpu() and _can_defer_finite_check(plan)
    if platform.is_cpu() and not is_check_deferred:  # an accelerator checks each block
        table.check_finite()

    batch_count = math.ceil(observations.size * _estimate_state_size(plan) / _BATCH_ELEMENTS)
    batch_size = math.ceil(observations.size / batch_count)
    checkpoint = TableCheckpoint(plan, checkpoint_path)
    bar = progress_bar(observations.size * table.row_count, "pairs", show_progress)
    with checkpoint.open(), bar as report_progress:
        result = _concatenate_results(
            [
                _BatchRunner(plan, start, batch_size, report_progress, checkpoint).run_passes()
                for start in range(0, observations.size, batch_size)
            ]
        )
    if is_check_deferred and not np.isin(result.status, [Status.OK, Status.COLLAPSED]).all():
        table.check_finite()
    return result


def _estimate_state_size(plan: TablePlan) -> int:
    """Array elements per observation: copies of its data, its moments and its sampled indices."""
    table, noise = plan.table, plan.observations.noise
    size = 4 * table.channel_count + 16 * table.output_count + 2 * plan.config.draw_count
    if isinstance(noise, WhitenedNoise):  # each refined observation has its own whitener
        size += noise.whitening.workspace_size // 8
    return size


def _can_defer_finite_check(plan: TablePlan) -> bool:
    """Whether the run is short and would propagate NaN in the table. Missing values can mask it."""
    observations = plan.observations
    return (
        observations.size < _MIN_PRECHECKED_OBSERVATIONS
        and isinstance(observations.noise, WhitenedNoise)
        and not np.isnan(observations.read(0, observations.size)[0]).any()
        and bool(np.isfinite(plan.signal_sample).all())
    )


class _BatchRunner:
    """Runs every pass for one batch of observations. The host handles only their indices."""

    def __init__(
        self,
        plan: TablePlan,
        start: int,
        max_size: int,
        report_progress: Callable[[int], None],
        checkpoint: TableCheckpoint,
    ) -> None:
        self.plan, self.start = plan, start
        self.size = min(max_size, plan.observations.size - start)
        self.report_progress, self.checkpoint = report_progress, checkpoint
        self.data = plan.observations.read(start, start + self.size)

    def run_passes(self) -> PassResult:
        plan, result, selected = self.plan, None, np.arange(self.size)
        if plan.is_batched:
            result = self._run_batched_pass()
            selected = np.flatnonzero(np.asarray(result.needs_refinement))
            if not selected.size:
                return result
        transform, reducer = plan.build_transform(is_batched=False), plan.build_centred_reducer()
        batch, shape = self._load_observations(transform), plan.get_tile_shape(is_batched=False)
        for _ in range(REFINEMENT_PASSES):
            refined, indices = self._run_pass(reducer, transform, batch, selected, shape, None)
            batch = batch._replace(centre=_scatter_rows(batch.centre, indices, refined.best_signal))
            refined = refined._replace(best_signal=None)
            if result is None:
                result = _take_rows(refined, selected)
            else:
                result = _scatter_rows(result, indices, refined)
            selected = np.flatnonzero(np.asarray(result.needs_refinement))
            if not selected.size:
                break
        assert result is not None
        return result

    def _load_observations(self, transform: AffineTransform) -> ObservationBatch:
        if platform.is_cpu():
            return transform.prepare_observations(*self.data)
        if self.plan.is_transformed_on_host:
            return jax.device_put(transform.prepare_observations(*jax.device_get(self.data)))
        return _prepare_observations(transform, *jax.device_put(self.data))

    def _run_batched_pass(self) -> PassResult:
        plan, transform = self.plan, self.plan.build_transform(is_batched=True)
        batch = self._load_observations(transform)
        kd_partition = self._fit_kd_partition(transform, batch)
        shape = plan.get_tile_shape(is_batched=True, is_ordered=kd_partition is not None)
        order = np.arange(self.size)
        if kd_partition is not None:
            leaf_size = shape.observation_count
            order = np.asarray(_order_observations(kd_partition, batch.y, leaf_size=leaf_size))
        reducer = plan.build_batched_reducer(transform, batch)
        result, _ = self._run_pass(reducer, transform, batch, order, shape, kd_partition)
        return _take_rows(result, np.argsort(order))

    def _fit_kd_partition(
        self, transform: AffineTransform, batch: ObservationBatch
    ) -> KDPartition | None:
        """A partition, if the table is much wider than both the noise and its sorted tiles."""
        is_cpu, shape = platform.is_cpu(), self.plan.get_tile_shape(True, is_ordered=True)
        leaf_size = CPU_ORDERED_TILE_ROWS if is_cpu else shape.row_count
        leaf_count = self._get_block_length(is_ordered=True) / leaf_size
        if self.size < (_MIN_ORDERED_CPU_OBSERVATIONS if is_cpu else 2 * shape.observation_count):
            return None
        scales = np.asarray(batch.scale[:: self.size // _SCALE_SAMPLE_SIZE])
        inverse_scale = 1 / np.median(scales, axis=0)
        sample = transform(self.plan.signal_sample)
        min_spread = max(_MIN_ORDERING_SPREAD, _MIN_ORDERING_BENEFIT / self.size)
        if np.sum((sample.std(axis=0, dtype=float) * inverse_scale) ** 2) < min_spread**2:
            return None
        kd_partition = KDPartition.from_sample(sample, inverse_scale)
        is_wide = kd_partition.std[0] > min_spread
        if is_wide and kd_partition.estimate_shrinkage(leaf_count) >= _MIN_ORDERING_SHRINKAGE:
            return kd_partition
        return None

    def _get_block_length(self, is_ordered: bool) -> int:
        table, ordering_factor = self.plan.table, _ORDERED_BLOCK_FACTOR if is_ordered else 1
        factor, max_rows = ordering_factor, _MAX_CPU_BLOCK_ROWS
        if not platform.is_cpu():
            is_resident = self.plan.is_table_on_accelerator
            factor = _RESIDENT_BLOCK_FACTOR if is_resident else _TRANSFERRED_BLOCK_FACTOR
            max_rows = _MAX_BLOCK_PAIRS * ordering_factor // next_power_of_two(self.size)
        capacity = max(1, _BLOCK_ELEMENTS * factor // (table.channel_count + table.output_count))
        return min(table.row_count, capacity, max_rows)

    def _run_pass(
        self,
        reducer: Reducer,
        transform: AffineTransform,
        batch: ObservationBatch,
        selected: np.ndarray,
        shape: TileShape,
        kd_partition: KDPartition | None,
    ) -> tuple[PassResult, np.ndarray]:
        """Results padded to whole tiles, and their indices in `batch`: `selected`, then -1."""
        width = shape.observation_count
        padding = 0, -selected.size % width
        padded = np.pad(selected, padding, "edge")
        tiles = [_take_rows(batch, indices) for indices in padded.reshape(-1, width)]
        block_length = self._get_block_length(is_ordered=kd_partition is not None)
        table_pass = TablePass(self.plan, reducer, transform, shape, kd_partition, block_length)
        results = table_pass.reduce_table(
            tiles,
            self.start + padded.astype(np.int64),
            self.checkpoint,
            lambda row_count: self.report_progress(row_count * selected.size),
        )
        return _concatenate_results(results), np.pad(selected, padding, constant_values=-1)


@partial(jit_if_on_accelerator, static_argnames="leaf_size")
def _order_observations(
    kd_partition: KDPartition, y: HostOrDeviceArray, *, leaf_size: int
) -> HostOrDeviceArray:
    xp = get_array_module(y)
    points = xp.where(xp.isnan(y), kd_partition.centre[None], y)
    return kd_partition.compute_order(points, len(y), leaf_size)


def _concatenate_results(results: list[PassResult]) -> PassResult:
    return results[0] if len(results) == 1 else _concatenate_trees(results)


@jit_if_on_accelerator
def _concatenate_trees(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: get_array_module(leaves).concatenate(leaves), *trees)


@jit_if_on_accelerator
def _take_rows(tree: PyTree, indices: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: get_array_module(leaf).asarray(leaf)[indices], tree)


@jit_if_on_accelerator
def _scatter_rows(tree: PyTree, indices: np.ndarray, updates: PyTree) -> PyTree:
    """Replace the rows at `indices` with `updates`. An index of -1 is ignored."""

    def replace_rows(leaf: Any, update: HostOrDeviceArray) -> HostOrDeviceArray:
        if get_array_module(leaf) is not np:
            return leaf.at[indices].set(update, mode="drop", wrap_negative_indices=False)
        leaf = np.array(leaf)
        leaf[indices[indices >= 0]] = np.asarray(update)[indices >= 0]
        return leaf

    return jax.tree.map(replace_rows, tree, updates)
