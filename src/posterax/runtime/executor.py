"""Executors, which run the pure step function of every inference method.

A method splits its work into independent partitions (ranges of draws, blocks of a table, filter
replicates), and may have several tasks that read the same input (tiles of observations). Each
`update` calls, for every partition p and task t,

    states[p][t], outputs[p][t] = step(tasks[t], states[p][t], inputs[p])

on threads, on a mesh, or inside the caller's transformation.
"""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, ClassVar

import jax
from jax import lax
from jax.sharding import Mesh

from posterax.runtime import platform, sharding, threads
from posterax.tracing.cache import jit_model, register_cache
from posterax.utils.pytree import PyTree, is_staged, is_traced, stack_trees, unstack_tree
from posterax.utils.xla import outermost_jit

type Step = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]  # a compilation cache key

_SECONDS_PER_UPDATE = 0.2  # the latency of Ctrl-C and of the progress bar


class Executor(ABC):
    """Holds the states between updates, on the devices that compute them."""

    is_traced: ClassVar[bool] = False

    def __init__(self, mesh: Mesh | None) -> None:
        self.mesh, self.partition_count = mesh, 0
        self._update_size = 0  # measured by `split_range`; it has no effect on results

    @property
    def max_partition_count(self) -> int:
        """The number of partitions that can run concurrently."""
        return threads.get_worker_count() if self.mesh is None else self.mesh.size

    @property
    def local_partitions(self) -> Sequence[int]:
        """The partitions whose inputs this process supplies."""
        return range(self.partition_count)

    def get_device(self, partition: int) -> Any:
        """Return the device for a partition's inputs, or None for the default device."""
        return None if self.mesh is None else self.mesh.devices[partition]

    def init(self, step: Step, tasks: Sequence[PyTree], states: Sequence[Sequence[PyTree]]) -> None:
        """Begin a run. On a mesh, `states` has one partition for each device."""
        self.step, self.tasks, self.partition_count = step, tasks, len(states)
        self.states: Any = [list(partition) for partition in states]

    @abstractmethod
    def update(self, inputs: Sequence[PyTree]) -> list[list[PyTree]]:
        """Apply the step to the inputs of `local_partitions`. Returns every partition's outputs."""

    def get_states(self) -> list[list[PyTree]]:
        return self.states

    def map[T](self, step: Step, task: PyTree, inputs: Sequence[PyTree]) -> list[T]:
        """Return the outputs of a stateless step, with one partition for each input."""
        self.init(step, [task], [[None]] * len(inputs))
        return [output for (output,) in self.update(inputs)]

    def split_range(self, length: int, granularity: int, capacity: int) -> Iterator[range]:
        """Yield consecutive ranges, one per update, sized from the duration of the previous one."""
        start = 0
        while start < length:
            size = min(max(self._update_size, granularity), capacity, length - start)
            start_time = time.perf_counter()
            yield range(start, start + size)
            target_size = size * _SECONDS_PER_UPDATE / (time.perf_counter() - start_time)
            self._update_size = granularity * int(target_size / granularity)
            start += size


class ThreadExecutor(Executor):
    """Calls a compiled step from CPU threads, or queues the calls on one accelerator."""

    def init(self, step: Step, tasks: Sequence[PyTree], states: Sequence[Sequence[PyTree]]) -> None:
        super().init(step, tasks, states)
        self._kernel: Callable[..., Any] | None = None

    def update(self, inputs: Sequence[PyTree]) -> list[list[PyTree]]:
        example = self.tasks[0], self.states[0][0], inputs[0]
        kernel = self._kernel = self._kernel or threads.compile_kernel(
            _jit_step(self.step), *example
        )
        outputs = [[None] * len(self.tasks) for _ in inputs]
        is_cpu = platform.is_cpu()

        def call_kernel(indices: tuple[int, int]) -> None:
            task, partition = indices
            result = kernel(self.tasks[task], self.states[partition][task], inputs[partition])
            self.states[partition][task], outputs[partition][task] = result
            if is_cpu:
                _wait_until_ready(result)

        threads.run_in_parallel(call_kernel, product(range(len(self.tasks)), range(len(inputs))))
        _wait_until_ready((self.states[-1][-1], outputs[-1][-1]))
        return outputs


class MeshExecutor(Executor):
    """Keeps one partition on each device. Only outputs and final states cross devices."""

    mesh: Mesh

    @property
    def local_partitions(self) -> Sequence[int]:
        return sharding.get_local_indices(self.mesh)

    def init(self, step: Step, tasks: Sequence[PyTree], states: Sequence[Sequence[PyTree]]) -> None:
        super().init(step, sharding.replicate(self.mesh, tasks), states)
        self.states = sharding.scatter(self.mesh, [self.states[i] for i in self.local_partitions])

    def update(self, inputs: Sequence[PyTree]) -> list[list[PyTree]]:
        shards = sharding.scatter(self.mesh, inputs)
        results = [
            _step_on_mesh(self.mesh, self.step, task, (state, shards))
            for task, state in zip(self.tasks, self.states, strict=True)
        ]
        self.states, outputs = map(list, zip(*jax.block_until_ready(results), strict=True))
        return sharding.gather(self.mesh, outputs)

    def get_states(self) -> list[list[PyTree]]:
        return sharding.gather(self.mesh, self.states)

    def split_range(self, length: int, granularity: int, capacity: int) -> Iterator[range]:
        if jax.process_count() == 1:
            return super().split_range(length, granularity, capacity)
        # Processes must make the same calls, and their clocks differ.
        return (range(length)[start : start + capacity] for start in range(0, length, capacity))


class TracedExecutor(Executor):
    """Stages the steps into the caller's `jit`, `vmap` or `grad`."""

    is_traced = True

    @property
    def max_partition_count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def update(self, inputs: Sequence[PyTree]) -> list[list[PyTree]]:
        operands = stack_trees(list(zip(map(stack_trees, self.states), inputs, strict=True)))
        results = _step_traced(self.mesh, self.step, stack_trees(self.tasks), operands)
        self.states, outputs = (
            [
                unstack_tree(partition, len(self.tasks))
                for partition in unstack_tree(part, len(inputs))
            ]
            for part in results
        )
        return outputs

    def split_range(self, length: int, granularity: int, capacity: int) -> Iterator[range]:
        """Yield the whole range, because traced code cannot return to the host."""
        yield range(length)


def select_executor(operands: PyTree, mesh: Mesh | None) -> Executor:
    """Return the executor for a call with these operands in the current tracing context."""
    if is_traced(operands) or is_staged():
        return TracedExecutor(mesh)
    return ThreadExecutor(None) if mesh is None else MeshExecutor(mesh)


@functools.cache
def _jit_step(step: Step) -> Any:
    jitted: Any = outermost_jit(step)
    register_cache(jitted.clear_cache)
    return jitted


def _wait_until_ready(result: PyTree) -> None:
    """Block on one leaf: all outputs of a call become ready together."""
    jax.tree.leaves(result)[0].block_until_ready()


@partial(jit_model, static_argnums=(0, 1))
def _step_on_mesh(mesh: Mesh, step: Step, task: PyTree, operands: PyTree) -> PyTree:
    return sharding.map_shards(
        mesh, lambda task, shard: step(task, *shard), task, operands, all_gather=False
    )


@partial(jit_model, static_argnums=(0, 1))
def _step_traced(mesh: Mesh | None, step: Step, tasks: PyTree, operands: PyTree) -> PyTree:
    def step_partition(tasks: PyTree, operand: tuple[PyTree, PyTree]) -> PyTree:
        return lax.map(lambda pair: step(pair[0], pair[1], operand[1]), (tasks, operand[0]))

    if mesh is None:
        return lax.map(partial(step_partition, tasks), operands)
    return sharding.map_shards(mesh, step_partition, tasks, operands)
