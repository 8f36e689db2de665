"""`solve_batch`: one posterior for each of many data sets, computed in vectorized chunks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from posterax.inference.goodness_of_fit import add_draw_p_values, require_draw, restore_rows
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver import options
from posterax.inference.solver.batch import (
    BatchInputs,
    RowSource,
    escalate_row,
    find_escalated_rows,
    iterate_chunks,
)
from posterax.inference.solver.checkpoint import open_checkpoint
from posterax.inference.table.joint_inputs import (
    as_sliceable_parts,
    build_joint_observations,
    flatten_rows,
)
from posterax.inference.table.observations import Observations, replace_scale
from posterax.inference.table.residency import as_sliceable
from posterax.model.black_box import reraise_simulator_errors
from posterax.model.problem import Problem
from posterax.results.posterior import Posterior, check_if_concrete, mark_transformed
from posterax.runtime import sharding, threads
from posterax.runtime.checkpoint import Checkpoint
from posterax.runtime.executor import Executor, select_executor
from posterax.runtime.progress import ProgressCallback, progress_bar
from posterax.tracing.program import trace_function
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout
from posterax.utils.pytree import PyTree, as_pytree_function

_DIGEST_BLOCK_SIZE = 4096  # rows read at once for the checkpoint's digest
_MAX_RESUMED_Z_SCORE = 6  # standard errors between a stored estimate and its recomputation


@reraise_simulator_errors()
def solve_batch(
    problem: Problem | Callable[[PyTree], Problem],
    ys: Any,
    *,
    key: Array,
    parameters: PyTree = None,
    tol: float = 0.03,
    evidence_tol: options.EvidenceTolerance = "auto",
    f: Callable[[PyTree], PyTree] | None = None,
    budget: int | float = 10**8,
    keep: int = 0,
    drop_nan: bool = False,
    throw: bool = True,
    progress: bool = True,
    mesh: Mesh | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Posterior:
    """Compute a posterior for each row of `ys`, as `solve` does for one.

    The mode search and importance sampling are vectorized over chunks of rows. Only rows whose
    importance weights fail the diagnostics are escalated to MCMC, one at a time.

    Args:
        problem: as for `solve`. Its noise's scale may also have a row for each data set, as in
            `weigh`. With `parameters`, it is a JAX function from one row of them to a problem.
        ys: data sets along the first axis: any object that slices like an array, or for joint
            data a dict of them. NaN marks a missing channel.
        key: a JAX random key. A row's result depends on it and on the row's index.
        parameters: an array or a pytree of arrays, with one row for each data set.
        tol, evidence_tol, f, budget, drop_nan: as for `solve`, for each row.
        keep: how many weighted draws to keep for each row. Quantiles and intervals need them.
        throw: warn once if rows fail or fit poorly. The estimates of a failed row are always NaN,
            and `status` has the cause.
        progress: show a progress bar after two seconds.
        mesh: a one-axis mesh of devices to shard the rows over.
        checkpoint: a path to save the finished rows at. The same call resumes from it.

    Returns:
        A `Posterior` whose fields have a leading axis of rows. `p_value` is NaN with `f`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian(0, 1), jnp.exp, pax.noise.Gaussian(0.001))
        >>> post = solve_batch(problem, [0.5, 2.0, 3.0], key=jax.random.key(0))
        >>> [round(float(mean), 2) for mean in post.mean]
        [-0.69, 0.69, 1.1]
    """
    executor = select_executor((problem, ys, key, parameters), sharding.validate_mesh(mesh))
    if executor.is_traced:
        raise TypeError(
            "solve_batch selects rows on the host: under jit or vmap, use vmap of solve"
        )
    ys = as_sliceable_parts("ys", ys) if isinstance(ys, Mapping) else as_sliceable("ys", ys)
    source, first_problem, build = _prepare_rows(problem, ys, parameters)
    template = InferenceInputs.from_arguments(first_problem, _build_zero_row(ys), f, key)
    settings = options.create_settings(
        template,
        tol=tol,
        evidence_tol=evidence_tol,
        method="auto",
        budget=budget,
        num_particles=options.MIN_PARTICLE_COUNT,
        keep=validation.as_count("keep", keep, minimum=0),
        drop_nan=drop_nan,
    )
    batch, checkpointer = require_draw(BatchInputs(template, build, settings)), None
    if checkpoint is not None:
        digest_inputs = _iterate_digest_inputs(source, settings.budget)
        checkpointer = open_checkpoint(
            checkpoint, "solve_batch", template, settings, (first_problem, f), digest_inputs
        )
    bar = progress_bar(source.observations.size, "rows", progress)
    with checkpointer or nullcontext(), threads.limit_blas_threads(), bar as report_progress:
        posterior = _solve_rows(batch, source, executor, checkpointer, report_progress)
    posterior = add_draw_p_values(posterior, batch, source, settings.keep)
    posterior = mark_transformed(posterior, f is not None)
    return check_if_concrete(jax.tree.map(jnp.asarray, posterior), throw)


def _prepare_rows(
    problem: Any, ys: Any, parameters: PyTree
) -> tuple[RowSource, Problem, Callable[[PyTree], Problem] | None]:
    """Return the row source, the first row's problem, and the traced problem builder, if any."""
    if isinstance(problem, Problem) == (parameters is not None):
        raise TypeError(
            "problem must be either a Problem, or a function that builds one and parameters="
        )
    if parameters is None:
        layout = problem.find_layout()
        ys = _flatten_data_sets(problem, ys, layout)
        if not problem.has_fixed_noise or problem.prior.is_reweighted:
            return RowSource(_wrap_rows(ys, problem.noise), None), problem, None
        shape = tuple(ys.shape[1:])
        if layout is None:
            observations = Observations.from_inputs(ys, problem.noise, shape)
        else:
            observations = build_joint_observations(ys, problem.noise, layout)
        noise = observations.untraced_noise
        if observations.scale is not None:
            noise = replace_scale(noise, jnp.asarray(observations.scale[0], float).reshape(shape))
        return RowSource(observations, None), problem._replace(noise=noise, layout=layout), None

    parameters = jax.tree.map(
        partial(validation.as_real, "parameters"),
        validation.as_array_tree("parameters", parameters),
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(parameters)]
    rows = jax.tree.leaves(ys)[0].shape[:1]
    if not rows or not rows[0]:
        raise ValueError("ys has no rows: expected one or more rows, each a data set")
    if any(shape[:1] != rows for shape in shapes):
        raise ValueError(f"parameters have shapes {shapes}: expected {rows[0]} rows, as ys has")
    build = as_pytree_function("problem", problem)
    first = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), parameters)
    problem = build(first)
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must return a posterax.Problem, got {type(problem).__name__}")
    flat_ys, zeros = _flatten_data_sets(problem, ys, problem.find_layout()), _build_zero_row(ys)
    traced = trace_function(lambda build, row: build(row).trace_with_data(zeros)[0], build, first)
    return RowSource(_wrap_rows(flat_ys, problem.noise), parameters), problem, traced


def _flatten_data_sets(problem: Problem, ys: Any, layout: DataLayout | None) -> Any:
    """Return `ys` as one sliceable array, given the `layout` of `problem`."""
    if layout is None and isinstance(ys, dict):  # valid only for a log-likelihood
        layout = problem.flatten_with_data(_build_zero_row(ys))[0].layout
    if layout is not None:
        return flatten_rows("ys", ys, layout)
    if not ys.shape or not ys.shape[0]:
        raise ValueError(f"ys has shape {ys.shape}: expected one or more rows, each a data set")
    return ys


def _build_zero_row(ys: Any) -> Any:
    """Return zeros with the structure and shape of one data set."""
    return jax.tree.map(lambda rows: np.zeros(rows.shape[1:]), ys)


def _wrap_rows(ys: Any, noise: Any) -> Observations:
    """Wrap `ys` for a noise that has no per-row scale."""
    return Observations(ys, None, noise, False, noise)


def _iterate_digest_inputs(source: RowSource, budget: PyTree) -> Iterator[ArrayLike]:
    """Yield the values that enter the checkpoint's digest."""
    yield from (budget, source.observations.size, *jax.tree.leaves(source.parameters))
    for start in range(0, source.observations.size, _DIGEST_BLOCK_SIZE):
        yield from jax.tree.leaves(source.observations.read(start, start + _DIGEST_BLOCK_SIZE))


def _solve_rows(
    batch: BatchInputs,
    source: RowSource,
    executor: Executor,
    checkpointer: Checkpoint | None,
    report_progress: ProgressCallback,
) -> Posterior:
    """Solve all rows into host arrays, resuming from `checkpointer` if it has progress."""
    row_count, results, start = source.observations.size, None, 0

    def write_rows(index: slice | int, rows: Posterior) -> None:
        for destination, leaf in zip(*map(jax.tree.leaves, (results, rows)), strict=True):
            destination[index] = leaf

    def allocate_rows(like: Posterior) -> Posterior:
        return jax.tree.map(lambda leaf: np.zeros((row_count, *leaf.shape[1:]), leaf.dtype), like)

    if checkpointer is not None and checkpointer.position:
        (start,), (_, first) = (
            checkpointer.position,
            next(iterate_chunks(batch, source, executor, 0)),
        )
        stored = restore_rows(first, checkpointer.state)
        if not _is_reproduced(stored, first):
            raise checkpointer.build_mismatch_error()
        results = allocate_rows(first)
        write_rows(slice(start), stored)
        report_progress(start)
    for start, chunk in iterate_chunks(batch, source, executor, start):  # noqa: B020
        results, stop = results or allocate_rows(chunk), start + len(chunk.status)
        write_rows(slice(start, stop), chunk)
        escalated = find_escalated_rows(batch, chunk)
        report_progress(stop - start - len(escalated))
        for index in escalated:
            rejected = jax.tree.map(lambda leaf, index=index: leaf[index], chunk)
            write_rows(start + index, escalate_row(batch, source, start + index, rejected))
            report_progress(1)
        if checkpointer is not None:
            finished = jax.tree.map(lambda leaf, stop=stop: leaf[:stop], results)
            checkpointer.save([stop], finished, force=stop == row_count)
    assert results is not None
    return results


def _is_reproduced(stored: Posterior, recomputed: Posterior) -> bool:
    """Return whether the first rows have the same means and evidence, within their errors."""
    row_count = min(len(stored.status), len(recomputed.status))

    def is_close(old: Array, new: Array, old_error: Array, new_error: Array) -> bool:
        limit = _MAX_RESUMED_Z_SCORE * np.hypot(old_error[:row_count], new_error[:row_count])
        return not (abs(old[:row_count] - new[:row_count]) > limit).any()

    estimates = [(post.mean, post.log_evidence) for post in (stored, recomputed)]
    errors = [(post.mcse, post.log_evidence_se) for post in (stored, recomputed)]
    return jax.tree.all(jax.tree.map(is_close, *estimates, *errors))
