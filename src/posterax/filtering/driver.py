"""The time loop of the particle filter: runs the replicates over a series, eagerly or traced."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.filtering.replicate import FilterConfig, FilterReplicate, StepInfo, advance_replicate
from posterax.runtime import platform
from posterax.runtime.executor import Executor
from posterax.utils.pytree import FrozenPyTree, ravel_tree, stack_trees, unravel_tree, unstack_tree
from posterax.utils.xla import next_power_of_two

_MAX_STEPS_PER_UPDATE = 256  # bounds the padded block length, and so the number of compilations

type Replicates = tuple[FilterReplicate, ...]
type _GroupResult = tuple[Replicates, tuple["PackedStepInfo", ...]]


@dataclass(eq=False)
class PackedStepInfo(FrozenPyTree):
    """`StepInfo` as one flat row per step: one kernel stores a row, and one transfer reads all."""

    static = ("structure", "leaf_types")

    rows: Array
    structure: Any
    leaf_types: tuple[jax.ShapeDtypeStruct, ...]  # of the leaves of one `StepInfo`

    def unpack(self) -> StepInfo:
        like = self.structure.unflatten(self.leaf_types)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), unravel_tree(self.rows, like), like)


def run_series(
    executor: Executor,
    config: FilterConfig,
    replicates: Replicates,
    ys: Array,
    first_step: Array,
    report_progress: Callable[[int], None],
) -> tuple[Replicates, tuple[PackedStepInfo, ...]]:
    """Assimilate `ys`. Return the final replicates and their step info, stacked over time."""
    if executor.mesh is not None:
        group_size = len(replicates) // executor.mesh.size
    else:  # an accelerator vectorizes the replicates, and the CPU gives each a thread
        group_size = 1 if platform.is_cpu() else len(replicates)
    groups = [[replicates[i : i + group_size]] for i in range(0, len(replicates), group_size)]
    if executor.is_traced:
        executor.init(_advance_all, [config], groups)
        outputs = executor.update([(ys, first_step)] * len(groups))
        infos = [info for (group,) in outputs for info in group]
    else:
        executor.init(_advance_prefix, [config], groups)
        infos = _run_eagerly(executor, np.asarray(ys), int(first_step), report_progress)
    return sum((group for (group,) in executor.get_states()), ()), tuple(infos)


def _run_eagerly(
    executor: Executor, ys: np.ndarray, first_step: int, report_progress: Callable[[int], None]
) -> list[PackedStepInfo]:
    """Run in blocks of one padded length, so that a new series length rarely recompiles."""
    capacity, blocks = min(next_power_of_two(len(ys)), _MAX_STEPS_PER_UPDATE), []
    padded = np.concatenate([ys, np.zeros((capacity, *ys.shape[1:]), ys.dtype)])
    for steps in executor.split_range(len(ys), 1, capacity):
        block = padded[steps.start :][:capacity], np.int32(first_step + steps.start)
        outputs = executor.update([(*block, np.int32(len(steps)))] * len(executor.local_partitions))
        infos = [info for (group,) in jax.device_get(outputs) for info in group]
        blocks.append(jax.tree.map(itemgetter(slice(len(steps))), infos))
        report_progress(len(steps))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


def _advance_all(
    config: FilterConfig, group: Replicates, inputs: tuple[Array, Array]
) -> _GroupResult:
    """Assimilate all observations, with the static trip count that reverse mode needs."""
    return _advance_prefix(config, group, (*inputs, len(inputs[0])))


def _advance_prefix(
    config: FilterConfig, group: Replicates, inputs: tuple[Array, Array, Array | int]
) -> _GroupResult:
    """Assimilate the first `step_count` observations."""
    ys, first_step, step_count = inputs

    def run_replicate(replicate: FilterReplicate) -> tuple[FilterReplicate, PackedStepInfo]:
        def assimilate(
            i: Array, carry: tuple[FilterReplicate, Array]
        ) -> tuple[FilterReplicate, Array]:
            replicate, info = advance_replicate(config, carry[0], ys[i], first_step + jnp.int32(i))
            return replicate, lax.dynamic_update_index_in_dim(carry[1], ravel_tree(info), i, 0)

        like = jax.eval_shape(lambda: replicate.reweight(config, ys[0], first_step)[1])
        leaves, structure = jax.tree.flatten(like)
        rows = jnp.zeros((len(ys), sum(leaf.size for leaf in leaves)))
        final, rows = lax.fori_loop(0, step_count, assimilate, (replicate, rows))
        return final, PackedStepInfo(rows, structure, tuple(leaves))

    if len(group) == 1:
        results = [run_replicate(group[0])]
    else:
        results = unstack_tree(jax.vmap(run_replicate)(stack_trees(group)))
    replicates, infos = zip(*results, strict=True)
    return replicates, infos
