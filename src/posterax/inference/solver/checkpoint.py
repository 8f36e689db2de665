"""The checkpoint of `solve`: the running stage, the shared state, and that stage's own state."""

import os
from collections.abc import Iterable
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.inference.inputs import InferenceInputs
from posterax.inference.prior_sampling import kernel
from posterax.inference.prior_sampling.fingerprint import compute_checksums
from posterax.inference.solver.state import Settings, SolverState, Stage
from posterax.inference.solver.target import Target
from posterax.rng.counter import derive_stream
from posterax.runtime.checkpoint import (
    LOG_WEIGHT_TOLERANCES,
    VALUE_TOLERANCE,
    Checkpoint,
    take_strided_sample,
)
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import PyTree, ravel_tree, unflatten_like


def open_checkpoint(
    path: str | os.PathLike[str],
    kind: str,
    inputs: InferenceInputs,
    settings: Settings,
    model: PyTree,
    digest_inputs: Iterable[ArrayLike] = (),
) -> Checkpoint:
    """`model` is the problem and `f` as the user gave them. A resumed run may have a new budget."""
    options = settings.tol, settings.evidence_tol, settings.is_evidence_binding, settings.drop_nan
    sizes = (
        inputs.problem.prior.dim,
        settings.particle_count,
        -1 if settings.keep is None else settings.keep,
    )
    probes = kernel.compute_checkpoint_probes(inputs), jax.tree.map(take_strided_sample, model)
    identity = derive_stream(inputs.key), inputs.y, *options, sizes, settings.method
    return Checkpoint(path, kind, chain(identity, digest_inputs), probes)


def save_state(
    checkpoint: Checkpoint,
    target: Target,
    stage: Stage,
    carry: tuple[SolverState, PyTree],
    force: bool,
) -> None:
    checkpoint.save([stage], carry, force, lambda: _evaluate_probes(target, carry[0]))


def restore_state(checkpoint: Checkpoint, target: Target, like: SolverState) -> SolverState:
    """The model is evaluated again at the modes and at posterior draws, and must be unchanged."""
    leaf_count = len(jax.tree.leaves(like))
    state = unflatten_like(like, map(jnp.asarray, checkpoint.state[:leaf_count]))
    log_likelihood, checksums = jax.device_get(_evaluate_probes(target, state))
    expected_log_likelihood, expected_checksums = checkpoint.checks
    is_unchanged = np.allclose(
        log_likelihood, expected_log_likelihood, *LOG_WEIGHT_TOLERANCES, equal_nan=True
    )
    tolerance = VALUE_TOLERANCE * checksums[:, 1].max(axis=0)
    if not (is_unchanged and (abs(checksums - expected_checksums)[:, 0] <= tolerance).all()):
        raise checkpoint.build_mismatch_error()
    return state._replace(is_stopped=jnp.array(False))


def restore_stage_state(checkpoint: Checkpoint, like: PyTree) -> PyTree:
    return unflatten_like(like, map(jnp.asarray, checkpoint.state[-len(jax.tree.leaves(like)) :]))


@jit_model
def _evaluate_probes(target: Target, state: SolverState) -> tuple[Array, Array]:
    mixture, inputs, draws = state.mixture, target.full_inputs, state.statistics.probes.payload
    modes = mixture.subspace.embed(
        jnp.where(mixture.is_active[:, None], mixture.components.mean, 0)
    )
    z = draws = jnp.concatenate([target.complete_draws(modes, state.rng), draws])
    if target.marginal is not None:
        z = draws[:, np.array(target.marginal.hyper_indices)]
    centred = target.centre_at(z[0])
    checksums = jax.vmap(lambda z: compute_checksums(ravel_tree(inputs.compute_output_from_z(z))))(
        draws
    )
    return jnp.append(centred.compute_log_likelihood(z), centred.likelihood.offset), checksums
