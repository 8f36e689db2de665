"""`weigh` inside the caller's `jit`, `vmap` or `grad`, with one block for each partition."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from posterax.inference.table import reducers
from posterax.inference.table.block import Block
from posterax.inference.table.observations import ObservationBatch
from posterax.inference.table.plan import REFINEMENT_PASSES, TablePlan
from posterax.inference.table.reducers import (
    BatchedReducer,
    CentredReducer,
    PassResult,
    Reducer,
    TileTask,
)
from posterax.runtime import platform
from posterax.runtime.executor import TracedExecutor
from posterax.tracing.cache import jit_model
from posterax.utils.autodiff import replace_tangent
from posterax.utils.pytree import PyTree
from posterax.utils.xla import any_across_vmap

_REFINEMENT_GROUP_SIZE = 64  # observations that one conditional can skip


class _RefinementInputs(NamedTuple):
    observation: ObservationBatch
    result: PassResult
    key: Array


def run_plan(plan: TablePlan) -> tuple[PassResult, Array | None]:
    """The result, and for the kept draws log-weights of zero that carry their derivative."""
    table, mesh = plan.table.read_rows(0, plan.table.row_count), plan.executor.mesh
    data = plan.observations.read(0, plan.observations.size)
    leaves = jax.tree.leaves((table.signals, table.values))
    is_finite = [jnp.isfinite(leaf).all() for leaf in leaves]
    if plan.log_weight_summary is not None:
        is_finite.append(jnp.isfinite(plan.log_weight_summary.log_mean))
    is_valid = jnp.stack(is_finite).all()

    def prepare_inputs(is_batched: bool, block_count: int) -> tuple[ObservationBatch, list[Block]]:
        transform = plan.build_transform(is_batched)
        tile_size = plan.get_tile_shape(is_batched).row_count
        batch = transform.prepare_observations(*data)
        transformed = table._replace(signals=transform(table.signals))
        length, spans = plan.split_table(block_count)
        blocks = [
            plan.build_block(transformed.read_rows(start, start + length), start, count, tile_size)
            for start, count in spans
        ]
        return batch._replace(is_invalid=batch.is_invalid | ~is_valid), blocks

    batched_key, centred_key = jax.random.split(plan.key)
    result, partition_count = None, plan.executor.max_partition_count
    if plan.is_batched:
        batch, blocks = prepare_inputs(is_batched=True, block_count=partition_count)
        reducer = plan.build_batched_reducer(plan.build_transform(is_batched=True), batch)
        width = plan.get_tile_shape(is_batched=True).observation_count
        result = _run_batched_pass(reducer, batch, blocks, batched_key, width, mesh)
    centred_reducer = plan.build_centred_reducer()
    batch, blocks = prepare_inputs(is_batched=False, block_count=partition_count)
    result = _refine_results(centred_reducer, batch, blocks, centred_key, result, mesh)
    if result.sampled_indices is None:
        return result, None
    batch, (block,) = prepare_inputs(is_batched=False, block_count=1)
    return result, _compute_draw_log_weights(centred_reducer, batch, block, result.sampled_indices)


def _run_pass(
    mesh: Mesh | None, reducer: Reducer, blocks: list[Block], batch: ObservationBatch, key: Array
) -> PassResult:
    kernel, empty = reducer.init(batch)
    task, executor = TileTask(kernel, key), TracedExecutor(mesh)
    executor.init(reducer.update, [task], [[empty]] * len(blocks))
    executor.update(blocks)
    partitions = [statistics for (statistics,) in executor.get_states()]
    return reducers.finalize_tile(reducer, batch, task, partitions)


@partial(jit_model, static_argnums=(4, 5))
def _run_batched_pass(
    reducer: BatchedReducer,
    batch: ObservationBatch,
    blocks: list[Block],
    key: Array,
    width: int,
    mesh: Mesh | None,
) -> PassResult:
    run_tile = jax.checkpoint(partial(_run_pass, mesh, reducer, blocks), prevent_cse=False)
    keys = jax.random.split(key, math.ceil(len(batch.y) / width))
    return _map_groups(run_tile, batch, width, keys)


@partial(jit_model, static_argnums=5)
def _refine_results(
    reducer: CentredReducer,
    batch: ObservationBatch,
    blocks: list[Block],
    key: Array,
    initial: PassResult | None,
    mesh: Mesh | None,
) -> PassResult:
    """Run the centred kernel where `initial` needs refinement, or everywhere if it is None."""
    keys = jax.random.split(key, len(batch.y))
    if initial is None:
        shapes = jax.eval_shape(partial(_run_pass, mesh), reducer, blocks, batch, key)
        initial = jax.tree.map(jnp.zeros_like, shapes)
        initial = initial._replace(needs_refinement=jnp.ones(len(keys), bool))

    @partial(jax.checkpoint, prevent_cse=False)
    def refine_observation(inputs: _RefinementInputs) -> PassResult:
        observation, result = jax.tree.map(
            lambda leaf: leaf[None], (inputs.observation, inputs.result)
        )

        def run_recentred(previous: PassResult) -> PassResult:
            recentred = observation._replace(centre=previous.best_signal)
            return _run_pass(mesh, reducer, blocks, recentred, inputs.key)

        def run_if_needed(_: int, previous: PassResult) -> PassResult:
            is_needed = any_across_vmap(previous.needs_refinement)
            return lax.cond(is_needed, run_recentred, lambda result: result, previous)

        result = lax.fori_loop(0, REFINEMENT_PASSES, run_if_needed, result)
        return jax.tree.map(lambda leaf: leaf[0], result)

    def refine_group(group: _RefinementInputs) -> PassResult:
        is_needed = any_across_vmap(group.result.needs_refinement)
        refine_each = partial(lax.map, refine_observation)
        return lax.cond(is_needed, refine_each, lambda group: group.result, group)

    def refine_all(result: PassResult) -> PassResult:
        order = jnp.argsort(~result.needs_refinement)
        inputs = jax.tree.map(lambda leaf: leaf[order], _RefinementInputs(batch, result, keys))
        refined = _map_groups(refine_group, inputs, min(len(keys), _REFINEMENT_GROUP_SIZE))
        return jax.tree.map(lambda leaf: leaf.at[order].set(leaf, unique_indices=True), refined)

    # Each branch synchronizes an accelerator with the host, so flags are tested in sorted groups.
    initial = initial._replace(best_signal=batch.centre)
    return lax.cond(
        any_across_vmap(initial.needs_refinement), refine_all, lambda result: result, initial
    )


def _map_groups[T](
    function: Callable[..., T], tree: PyTree, group_size: int, *group_args: Array
) -> T:
    """Apply `function` to each `group_size` rows of `tree`, padded by repeating the last row."""
    size = len(jax.tree.leaves(tree)[0])
    indices = jnp.arange(size + -size % group_size).clip(max=size - 1).reshape(-1, group_size)
    groups = jax.tree.map(lambda leaf: leaf[indices], tree), *group_args
    results = lax.map(lambda args: function(*args), groups)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:size], results)


@jit_model
def _compute_draw_log_weights(
    reducer: CentredReducer, batch: ObservationBatch, block: Block, indices: Array
) -> Array:
    """Zeros with the tangents of the log-weights at `indices`: a score-function estimator."""

    @partial(jax.checkpoint, prevent_cse=False)
    def compute_log_weights(operands: tuple[ObservationBatch, Array]) -> Array:
        observation, rows = operands
        log_density = partial(reducer.compute_log_density, observation)
        log_weights = jax.vmap(log_density)(block.signals[rows])
        return log_weights + (0.0 if block.log_weights is None else block.log_weights[rows])

    row_size = indices.shape[1] * batch.y.shape[1]
    batch_size = None if platform.is_cpu() else max(1, platform.get_max_array_size() // row_size)
    surrogate = lax.map(compute_log_weights, (batch, indices), batch_size=batch_size)
    return replace_tangent(jnp.zeros(indices.shape), surrogate)
