"""The checkpoint of `importance`: the pilot's highest-weight draws and the running statistics."""

from functools import partial
from os import PathLike
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.inputs import InferenceInputs
from posterax.inference.prior_sampling import kernel
from posterax.inference.prior_sampling.fingerprint import compute_checksums
from posterax.inference.prior_sampling.state import ImportanceState
from posterax.rng.counter import DrawIndex, map_draws_in_chunks
from posterax.runtime.checkpoint import (
    LOG_WEIGHT_TOLERANCES,
    VALUE_TOLERANCE,
    Checkpoint,
    take_strided_sample,
)
from posterax.stats.accumulator import MAX_SAMPLED_EXPONENT, mask_nan_log_weights
from posterax.stats.top_k import TopK
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import PyTree, ravel_tree, unflatten_like

_MAX_CHECKED_DRAWS = 4096  # bounds the cost of verifying the model on resumption


class RestoredProgress(NamedTuple):
    """The contents of a checkpoint."""

    completed_count: int  # of draws
    pilot_tail: TopK
    statistics: ImportanceState


class _Reevaluation(NamedTuple):
    """The model's results at draws whose log-weights are stored."""

    stored_log_weights: Array
    log_weights: Array
    checksums: Array  # of the outputs


def open_checkpoint(
    path: str | PathLike[str],
    inputs: InferenceInputs,
    model: PyTree,
    probe: kernel.ModelProbe,
    num_draws: int,
) -> Checkpoint:
    """Create the checkpoint of a run. `model` is the problem and `f` before tracing."""
    sizes = [leaf.shape[-1:] for leaf in jax.tree.leaves(probe.statistics[:-1])]
    sizes += [(probe.keep + 1,)] * len(jax.tree.leaves(probe.statistics.sample))
    digest_inputs = [probe.stream, inputs.y, num_draws, inputs.problem.prior.dim, sum(sizes, ())]
    probes = kernel.compute_checkpoint_probes(inputs), jax.tree.map(take_strided_sample, model)
    return Checkpoint(path, "importance", digest_inputs, probes)


def restore_progress(checkpointer: Checkpoint, probe: kernel.ModelProbe) -> RestoredProgress | None:
    """Return the saved progress, or None if the run must start from the beginning."""
    if not checkpointer.position:
        return None
    if checkpointer.version == 1 and (abs(np.log2(probe.unit)) > MAX_SAMPLED_EXPONENT).any():
        return None  # format 1 overflowed or underflowed the squares of such values
    pilot_tail, statistics = unflatten_like((kernel.NO_PILOT, probe.statistics), checkpointer.state)
    size = probe.statistics.sample.scores.size
    sample = jax.tree.map(lambda leaf: leaf[:size], statistics.sample)
    return RestoredProgress(
        checkpointer.position[0], pilot_tail, statistics._replace(sample=sample)
    )


def compute_checks(
    evaluator: kernel.WeightEvaluator, statistics: ImportanceState, chunk_size: int
) -> list[Array]:
    """Return the output checksums that `verify_model` compares on resumption."""
    return [_reevaluate_draws(evaluator, statistics, chunk_size).checksums[:, 0]]


def verify_model(
    checkpointer: Checkpoint,
    evaluator: kernel.WeightEvaluator,
    statistics: ImportanceState,
    chunk_size: int,
) -> None:
    """Raise if the model has changed at the high-weight draws. Format 1 stores no checksums."""
    stored, log_weights, checksums = jax.device_get(
        _reevaluate_draws(evaluator, statistics, chunk_size)
    )
    has_weight = stored > -np.inf
    is_same = np.allclose(log_weights[has_weight], stored[has_weight], *LOG_WEIGHT_TOLERANCES)
    for expected in checkpointer.checks:
        tolerance = VALUE_TOLERANCE * checksums[has_weight, 1].max(axis=0, initial=0)
        is_same &= bool((abs(checksums[:, 0] - expected)[has_weight] <= tolerance).all())
    if not is_same:
        raise checkpointer.build_mismatch_error()


@partial(jit_model, static_argnums=2)
def _reevaluate_draws(
    evaluator: kernel.WeightEvaluator, statistics: ImportanceState, chunk_size: int
) -> _Reevaluation:
    """Evaluate the model again at the highest-weight draws and the kept draws."""
    inputs, problem = evaluator.inputs, evaluator.inputs.problem
    stored_draws = jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves)[:_MAX_CHECKED_DRAWS],
        statistics.tail,
        statistics.sample,
    )

    def evaluate_draw(z: Array) -> tuple[Array, Array]:
        prediction = problem.predict(z)
        evaluated = problem.compute_likelihood_input(inputs.y, prediction)[None]
        log_weight = problem.compute_log_weights(evaluator.likelihood, evaluated, 0)[0]
        values = ravel_tree(inputs.compute_output(prediction.x)) / evaluator.unit
        return mask_nan_log_weights(log_weight), compute_checksums(values)

    index, source = DrawIndex(*stored_draws.payload), kernel.get_draw_source(evaluator.qmc)
    results = map_draws_in_chunks(
        evaluate_draw, evaluator.stream, index, problem.prior.dim, chunk_size, source
    )
    return _Reevaluation(stored_draws.log_weights, *results)
