"""The division of the draws into partitions, checkpoint segments, batches and chunks."""

import math
from itertools import pairwise
from typing import NamedTuple

from posterax.runtime import platform
from posterax.runtime.executor import Executor
from posterax.utils.xla import next_power_of_two

_MIN_CHUNKS_PER_THREAD = 8  # amortizes the cost of starting a thread
_MAX_SEGMENTS = 4096  # bounds the number of merges in a checkpointed run
_MIN_SEGMENT_CHUNKS = 16  # per partition; amortizes the synchronization after each segment
_CPU_BATCH_SIZE = 2**17  # draws per top-k selection
_ACCELERATOR_BATCH_ARRAYS = 4  # batch-sized arrays that share the memory limit of one array
_TARGET_CHUNK_COUNT = 16  # limits the padding of the pilot and of the last chunk

# On a CPU, a chunk stays in cache, but keeps matrix products efficient while memory allows.
_CPU_CACHE_ELEMENTS = 2**16
_CPU_MAX_ELEMENTS = 2**22
_CPU_MIN_CHUNK_SIZE, _CPU_MAX_CHUNK_SIZE = 128, 1024
_CPU_CHUNK_SIZE_OFFSET = 16  # a power-of-two stride causes cache conflict misses
# Under the caller's `jit` only XLA's threads run, and they parallelize only large operations.
_TRACED_CPU_ELEMENTS = 2**18
_TRACED_CPU_MAX_CHUNK_SIZE = 2**14
_ACCELERATOR_MAX_CHUNK_SIZE = 2**21  # saturates the device
_ACCELERATOR_CHUNK_SIZE_RATIO = 8  # of the largest chunk size to the smallest


class Schedule(NamedTuple):
    """A chunk of draws is vectorized. Top-k selection runs once per batch of `capacity` draws."""

    chunk_size: int
    capacity: int
    partition_count: int
    has_mesh: bool

    @staticmethod
    def from_sizes(
        num_draws: int, width: int, chunk_size: int | None, multiple: int, executor: Executor
    ) -> "Schedule":
        """Choose the sizes for a model whose largest array has `width` elements per draw.

        The chunk size is a multiple of `multiple`. It is chosen automatically if None.
        """
        has_mesh, partition_count = executor.mesh is not None, executor.max_partition_count
        draws_per_device = math.ceil(num_draws / (partition_count if has_mesh else 1))
        chunk_size = chunk_size or _choose_chunk_size(width, draws_per_device, executor.is_traced)
        chunk_size = (
            max(min(chunk_size, next_power_of_two(draws_per_device)) // multiple, 1) * multiple
        )
        chunk_count = math.ceil(num_draws / chunk_size)
        if not has_mesh:
            partition_count = max(1, min(partition_count, chunk_count // _MIN_CHUNKS_PER_THREAD))
        if platform.is_cpu():
            batch_size = _CPU_BATCH_SIZE
        else:
            batch_size = platform.get_max_array_size() // _ACCELERATOR_BATCH_ARRAYS
        chunks_per_partition = next_power_of_two(math.ceil(chunk_count / partition_count))
        capacity = chunk_size * min(max(1, batch_size // chunk_size), chunks_per_partition)
        return Schedule(chunk_size, capacity, partition_count, has_mesh)

    def split_segments(self, draws: range) -> list[range]:
        """Split `draws` into segments. A checkpoint can be written after each."""
        min_chunks = math.ceil(draws.stop / (self.chunk_size * _MAX_SEGMENTS))
        size = self.chunk_size * max(_MIN_SEGMENT_CHUNKS * self.partition_count, min_chunks)
        return [draws[start : start + size] for start in range(0, len(draws), size)]

    def split_partitions(self, draws: range) -> list[range]:
        """Split `draws` at chunk boundaries. A mesh gets one range per device, possibly empty."""
        chunk_count, count = math.ceil(len(draws) / self.chunk_size), self.partition_count
        if not self.has_mesh:
            count = max(1, min(count, chunk_count // _MIN_CHUNKS_PER_THREAD))
        edges = (self.chunk_size * (chunk_count * i // count) for i in range(count + 1))
        return [draws[start:stop] for start, stop in pairwise(edges)]


def _choose_chunk_size(width: int, draw_count: int, is_traced: bool) -> int:
    """Choose a chunk size. Partial chunks are padded, so a shorter run uses smaller chunks."""
    if platform.is_cpu():
        cached_size = max(_CPU_CACHE_ELEMENTS // width, _CPU_MIN_CHUNK_SIZE)
        min_size = max_size = min(cached_size, _CPU_MAX_CHUNK_SIZE, _CPU_MAX_ELEMENTS // width)
        if is_traced:
            max_size = max(min_size, min(_TRACED_CPU_ELEMENTS // width, _TRACED_CPU_MAX_CHUNK_SIZE))
    else:
        max_size = min(platform.get_max_array_size() // width, _ACCELERATOR_MAX_CHUNK_SIZE)
        min_size = max_size // _ACCELERATOR_CHUNK_SIZE_RATIO
    size = next_power_of_two(
        min(max(draw_count // _TARGET_CHUNK_COUNT, min_size), max_size) // 2 + 1
    )
    if platform.is_cpu() and size >= _CPU_MIN_CHUNK_SIZE:
        return size - _CPU_CHUNK_SIZE_OFFSET
    return size
