"""`solve_batch` internals: importance sampling in chunks, then all stages for each rejected row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from posterax.inference import linear_gaussian
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver import driver, importance_round, runner
from posterax.inference.solver.options import CLOSED_FORM
from posterax.inference.solver.result import SolvePosterior
from posterax.inference.solver.state import Settings
from posterax.inference.table.observations import Observations, replace_scale
from posterax.model.problem import Problem
from posterax.results.posterior import Posterior
from posterax.results.status import Status
from posterax.runtime import platform
from posterax.runtime.executor import Executor
from posterax.tracing.cache import jit_model
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree
from posterax.utils.xla import ceil_divide, next_power_of_two

_CPU_CHUNK_SIZE = 8
_MAX_SEARCH_COST, _MAX_DRAWS_PER_ESS = 2**17, 30  # so that one row does not delay its chunk
_ESCALATED_STATUSES = Status.BUDGET_SPENT, Status.NOT_CONVERGED


class Rows(NamedTuple):
    """The data of one row, or of a chunk of rows along a leading axis."""

    index: PyTree
    y: PyTree
    scale: PyTree  # None unless the noise's channels are independent
    parameters: PyTree


class RowSource(NamedTuple):
    observations: Observations
    parameters: PyTree

    def read_rows(self, start: int, size: int) -> Rows:
        """`size` rows, padded with copies of the last."""
        row_count, shape = self.observations.size, tuple(self.observations.ys.shape[1:])
        start, stop = min(start, row_count - 1), min(start + size, row_count)
        y, scale = jax.tree.map(
            lambda flat: flat.astype(validation.get_float_dtype()).reshape(-1, *shape),
            self.observations.read(start, stop),
        )
        parameters = jax.tree.map(lambda leaf: leaf[start:stop], self.parameters)
        rows = Rows(np.arange(start, stop, dtype=np.uint32), y, scale, parameters)
        indices = np.minimum(np.arange(size), stop - start - 1)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf[indices]), rows)


@dataclass(eq=False)
class BatchInputs(FrozenPyTree):
    """`template` holds the first row's inputs. `build` maps a row's parameters to its problem."""

    template: InferenceInputs
    build: Callable[[PyTree], Problem] | None
    settings: Settings

    def build_row_inputs(self, row: Rows) -> InferenceInputs:
        problem = self.template.problem if self.build is None else self.build(row.parameters)
        if row.scale is not None:
            problem = problem._replace(noise=replace_scale(problem.noise, row.scale))
        return InferenceInputs(
            problem, row.y, self.template.f, jax.random.fold_in(self.template.key, row.index)
        )

    def choose_chunk_size(self, max_size: int) -> int:
        """A CPU thread solves one row at a time. An accelerator vectorizes over the chunk."""
        size = _CPU_CHUNK_SIZE
        if not platform.is_cpu():
            target, state = driver.prepare_solver.eval_shape(self.template, self.settings)
            draw_count = importance_round.get_min_size(target, self.settings)
            width = max(target.dim, state.statistics.unit.size)
            size = min(platform.get_max_array_size() // width, target.chunk_size) // draw_count
        return min(next_power_of_two(size), next_power_of_two(max_size))


def solve_chunk(batch: BatchInputs, _: None, rows: Rows) -> tuple[None, Posterior]:
    """The executor's step: solve each row, stopping before the Markov chain stages."""
    settings = batch.settings
    budget = jnp.minimum(settings.budget, _MAX_SEARCH_COST + _MAX_DRAWS_PER_ESS / settings.tol**2)
    settings = settings._replace(budget=budget, is_batched=True)

    def solve_row(row: Rows) -> Posterior:
        inputs = batch.build_row_inputs(row)
        if settings.method == CLOSED_FORM:
            return linear_gaussian.compute_posterior(inputs, settings.keep)
        target, state = driver.prepare_solver(inputs, settings)
        return runner.run_stages(target, settings, state)

    return None, lax.map(solve_row, rows) if platform.is_cpu() else jax.vmap(solve_row)(rows)


def iterate_chunks(
    batch: BatchInputs, source: RowSource, executor: Executor, start: int
) -> Iterator[tuple[int, Posterior]]:
    """The first index and the posteriors, in NumPy, of each chunk from row `start`."""
    row_count, partition_count = source.observations.size, executor.max_partition_count
    size = batch.choose_chunk_size(ceil_divide(row_count, partition_count))
    executor.init(solve_chunk, [batch], [[None]] * partition_count)
    for first in range(start, row_count, size * partition_count):
        starts = range(first, first + size * partition_count, size)
        outputs = executor.update(
            [source.read_rows(starts[i], size) for i in executor.local_partitions]
        )
        for index, (chunk,) in zip(starts, outputs, strict=True):
            if index < row_count:
                yield (
                    index,
                    jax.tree.map(
                        lambda leaf, stop=row_count - index: np.asarray(leaf)[:stop], chunk
                    ),
                )


def find_escalated_rows(batch: BatchInputs, chunk: Posterior) -> np.ndarray:
    has_budget = chunk.num_draws + batch.settings.particle_count <= batch.settings.budget
    return np.flatnonzero(np.isin(np.asarray(chunk.status), _ESCALATED_STATUSES) & has_budget)


def escalate_row(
    batch: BatchInputs, source: RowSource, index: int, rejected: Posterior
) -> Posterior:
    """Run all stages on one row with its remaining budget. The result is shaped like `rejected`."""
    assert isinstance(rejected, SolvePosterior)
    inputs, settings = _build_escalation_inputs(batch, source.read_rows(index, 1)), batch.settings
    target, state = driver.prepare_solver(inputs, settings)
    state = state._replace(evaluation_count=state.evaluation_count.add(rejected.draw_count))
    posterior = runner.run_stages(target, settings, state)
    masses = posterior.mode_masses[: rejected.mode_masses.size]
    return posterior._replace(mode_masses=masses, method=rejected.method)


@jit_model
def _build_escalation_inputs(batch: BatchInputs, rows: Rows) -> InferenceInputs:
    """Return the first row's inputs, with a key independent of the rejected run's."""
    inputs = batch.build_row_inputs(jax.tree.map(lambda leaf: leaf[0], rows))
    return inputs._replace(key=jax.random.fold_in(inputs.key, 1))
