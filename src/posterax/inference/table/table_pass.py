"""One eager pass over the table, for some tiles of observations.

Blocks are assigned to partitions round-robin, and their statistics are merged at the end.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import jax
import numpy as np

from posterax.inference.table import reducers
from posterax.inference.table.block_loader import BlockLoader
from posterax.inference.table.checkpoint import TableCheckpoint
from posterax.inference.table.kd_tree import KDPartition
from posterax.inference.table.observations import ObservationBatch
from posterax.inference.table.plan import TablePlan, TileShape
from posterax.inference.table.preprocessing import AffineTransform
from posterax.inference.table.reducers import BatchedReducer, PassResult, Reducer
from posterax.runtime import threads
from posterax.tracing.cache import jit_model

_MAX_ORDERED_PREFETCH = 4  # blocks that are sorted concurrently, which bounds their memory
_TILES_PER_WORKER, _ORDERED_TILES_PER_WORKER = 16, 4  # enough to balance the load by tiles alone
_MIN_PARTITION_ROWS, _MIN_PARTITION_OPERATIONS = 2048, 2**20  # amortize a thread's overhead

_init_tile, _finalize_tile = jit_model(reducers.init_tile), jit_model(reducers.finalize_tile)


@dataclass
class TablePass:
    """Streams every block of the table through one reducer."""

    plan: TablePlan
    reducer: Reducer
    transform: AffineTransform
    tile_shape: TileShape
    kd_partition: KDPartition | None
    max_block_length: int

    def reduce_table(
        self,
        tiles: list[ObservationBatch],
        observation_indices: np.ndarray,
        checkpoint: TableCheckpoint,
        report_progress: Callable[[int], None],
    ) -> list[PassResult]:
        """The result for each of `tiles`. `report_progress` receives counts of table rows."""
        plan, reducer, executor = self.plan, self.reducer, self.plan.executor
        first_indices = observation_indices[:: self.tile_shape.observation_count].astype(np.uint32)
        initialized = map(partial(_init_tile, reducer, plan.key), tiles, first_indices)
        tasks, empty = zip(*initialized, strict=True)

        def build_template() -> list[PassResult]:
            shapes = jax.eval_shape(_finalize_tile, reducer, tiles[0], tasks[0], empty[:1])
            return [shapes] * len(tiles)

        if results := checkpoint.begin_pass(self._build_tag(observation_indices), build_template):
            report_progress(plan.table.row_count)
            return results
        state = checkpoint.restore_state(list(empty), self._count_partitions(len(tiles)))
        partition_count, completed_blocks = state.partition_count, state.completed_blocks
        round_count = math.ceil(plan.table.row_count / self.max_block_length / partition_count)
        block_length, spans = plan.split_table(partition_count * round_count)
        executor.init(reducer.update, tasks, state.statistics)
        local_partitions = executor.local_partitions
        requests = [
            (*spans[first_block + partition], executor.get_device(partition))
            for first_block in range(completed_blocks, len(spans), partition_count)
            for partition in local_partitions
        ]
        depth = len(local_partitions)
        if self.kd_partition is not None:
            depth = max(depth, min(threads.get_worker_count(), _MAX_ORDERED_PREFETCH))
        tile_size = self.tile_shape.row_count
        loader = BlockLoader(plan, self.transform, self.kd_partition, block_length, tile_size)
        stream = threads.read_ahead(lambda request: loader.load_block(*request), requests, depth)
        report_progress(sum(span.valid_count for span in spans[:completed_blocks]))
        while blocks := list(islice(stream, len(local_partitions))):
            executor.update(blocks)
            round_spans = spans[completed_blocks : completed_blocks + partition_count]
            report_progress(sum(span.valid_count for span in round_spans))
            completed_blocks += partition_count
            checkpoint.save_progress(partition_count, completed_blocks, executor.get_states)
        statistics_by_tile = zip(*executor.get_states(), strict=True)
        results = list(map(partial(_finalize_tile, reducer), tiles, tasks, statistics_by_tile))
        checkpoint.end_pass(results)
        return results

    def _build_tag(self, observation_indices: np.ndarray) -> np.ndarray:
        """The integers that identify this pass, and how its work is split, in a checkpoint."""
        mesh, is_batched = self.plan.executor.mesh, isinstance(self.reducer, BatchedReducer)
        tiling = *self.tile_shape, self.max_block_length, is_batched, self.kd_partition is None
        layout = [0 if mesh is None else mesh.size] + [1] * self.plan.is_rescaled
        return np.concatenate([observation_indices, tiling, layout])

    def _count_partitions(self, tile_count: int) -> int:
        """Threads need several partitions only if there are too few tiles to distribute."""
        executor, table = self.plan.executor, self.plan.table
        worker_count = executor.max_partition_count
        if executor.mesh is not None:
            return worker_count
        per_worker = _TILES_PER_WORKER if self.kd_partition is None else _ORDERED_TILES_PER_WORKER
        if tile_count % worker_count == 0 or tile_count >= worker_count * per_worker:
            return 1
        observation_count = tile_count * self.tile_shape.observation_count
        operation_count = table.row_count * table.channel_count * observation_count
        max_partitions = min(
            table.row_count / _MIN_PARTITION_ROWS, operation_count / _MIN_PARTITION_OPERATIONS
        )
        return min(worker_count, math.ceil(max_partitions))
