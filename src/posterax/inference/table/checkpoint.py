"""The checkpoint of `weigh`: results of completed passes, then the state of the current pass.

The position is (array count of completed passes, partition count, completed block count). Each
pass's arrays begin with a tag that describes how its work was split. A resumed run replays the
stored passes as long as it splits the work identically, which may not hold on another machine.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from os import PathLike
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from posterax.inference.table.observations import ObservationBatch
from posterax.inference.table.plan import TablePlan
from posterax.inference.table.reducers import CentredReducer
from posterax.inference.table.statistics import PartialStatistics
from posterax.runtime.checkpoint import Checkpoint, take_strided_sample
from posterax.stats.accumulator import mask_nan_log_weights
from posterax.tracing.cache import jit_model
from posterax.tracing.program import find_program_keys
from posterax.utils import validation
from posterax.utils.pytree import PyTree, is_equal_up_to_rounding, unflatten_like

_DIGEST_CHUNK_SIZE = 4096  # observations hashed at a time; the digest depends on it
_PROBE_ROW_COUNT = 8  # table rows at which the noise model's density is fingerprinted
_CHECKED_OBSERVATION_COUNT = 16  # each costs a scan of the table
_CHECK_CHUNK_ELEMENTS = 2**20  # bounds the memory of that scan
_SAVE_INTERVAL_BLOCKS = 8  # per partition, when several processes must agree on when to gather


class PassState(NamedTuple):
    """The progress of one pass over the table."""

    partition_count: int
    completed_blocks: int
    statistics: list[list[PartialStatistics]]  # by partition, then by tile of observations


class _SavedPass(NamedTuple):
    """An incomplete pass as it is stored in the file."""

    partition_count: int
    completed_blocks: int
    arrays: list[np.ndarray]  # the tag, then the leaves of the statistics


class TableCheckpoint:
    """Saves and restores passes. Every method is a no-op if `path` is None."""

    def __init__(self, plan: TablePlan, path: str | PathLike[str] | None) -> None:
        self.plan, self.file = plan, None
        self.is_multiprocess = plan.executor.mesh is not None and jax.process_count() > 1
        self.completed_arrays: list[np.ndarray] = []
        self.replayed_count, self.tag = 0, np.zeros(0, int)
        self.incomplete_pass: _SavedPass | None = None
        self.checks: list[np.ndarray] = []
        if path is not None:
            inputs = chain(_iterate_digest_inputs(plan), plan.table.iterate_chunks())
            self.file = Checkpoint(path, "weigh", inputs, _compute_probes(plan))

    @contextmanager
    def open(self) -> Iterator[None]:
        with self.file or nullcontext():
            if self.file is not None and find_program_keys(self.plan.observations.noise):
                self.checks = [_compute_log_evidences(self.plan)]
            if self.file is not None and self.file.position:
                if not all(map(is_equal_up_to_rounding, self.file.checks, self.checks)):
                    raise self.file.build_mismatch_error()
                array_count, partition_count, completed_blocks = self.file.position
                self.completed_arrays = self.file.state[:array_count]
                saved = _SavedPass(partition_count, completed_blocks, self.file.state[array_count:])
                self.incomplete_pass = saved if completed_blocks else None
            yield
            self._save_state((len(self.completed_arrays), 0, 0), self.completed_arrays, force=True)

    def begin_pass(self, tag: np.ndarray, build_template: Callable[[], PyTree]) -> PyTree | None:
        """Begin a pass. Returns its results, structured like the template, if they are stored."""
        self.tag, start = tag, self.replayed_count + 1
        if self.replayed_count == len(self.completed_arrays):
            return None
        if not np.array_equal(self.completed_arrays[self.replayed_count], tag):
            self.completed_arrays = self.completed_arrays[: self.replayed_count]
            self.incomplete_pass = None
            return None
        template = build_template()
        self.replayed_count = start + len(jax.tree.leaves(template))
        return unflatten_like(template, self.completed_arrays[start : self.replayed_count])

    def restore_state(self, empty: list[PartialStatistics], partition_count: int) -> PassState:
        """The stored state of the current pass, or else `partition_count` copies of `empty`."""
        saved, self.incomplete_pass = self.incomplete_pass, None
        if saved is None or not np.array_equal(saved.arrays[0], self.tag):
            return PassState(partition_count, 0, [list(empty) for _ in range(partition_count)])
        statistics = unflatten_like([empty] * saved.partition_count, saved.arrays[1:])
        return PassState(saved.partition_count, saved.completed_blocks, statistics)

    def save_progress(
        self, partition_count: int, completed_blocks: int, get_statistics: Callable[[], PyTree]
    ) -> None:
        if self.file is None:
            return
        interval = partition_count * _SAVE_INTERVAL_BLOCKS
        if completed_blocks % interval == 0 if self.is_multiprocess else self.file.is_due:
            self._save_state(
                (len(self.completed_arrays), partition_count, completed_blocks),
                (self.completed_arrays, self.tag, get_statistics()),
            )

    def end_pass(self, results: PyTree) -> None:
        if self.file is not None:
            self.completed_arrays += map(np.asarray, jax.tree.leaves((self.tag, results)))
            self.replayed_count = len(self.completed_arrays)
            self._save_state((len(self.completed_arrays), 0, 0), self.completed_arrays)

    def _save_state(self, position: tuple[int, ...], state: PyTree, force: bool = False) -> None:
        if self.file is not None:
            self.file.save(position, state, force, lambda: self.checks)


def _iterate_digest_inputs(plan: TablePlan) -> Iterator[ArrayLike]:
    """Every input that determines the results, except the table."""
    observations = plan.observations
    yield from (jax.random.key_data(plan.key), plan.config.draw_count, plan.config.min_ess)
    yield validation.get_float_dtype().itemsize
    for start in range(0, observations.size, _DIGEST_CHUNK_SIZE):
        yield from jax.tree.leaves(
            observations.read(start, min(start + _DIGEST_CHUNK_SIZE, observations.size))
        )


def _compute_probes(plan: TablePlan) -> PyTree:
    """A fingerprint of the noise model: its log-density at a few table rows, and its arrays."""
    transform, reducer = plan.build_transform(is_batched=False), plan.build_centred_reducer()
    data = jax.device_get(plan.observations.read(0, 1))
    observation = jax.tree.map(lambda leaf: leaf[0], transform.prepare_observations(*data))
    y = transform(plan.signal_sample[-1:])[0]
    try:
        plan.observations.noise.check_data(y.reshape(plan.config.signal_shape))
    except ValueError:  # the data must be counts
        y = abs(y).round()
    observation = observation._replace(y=y)
    signals = transform(plan.signal_sample[:_PROBE_ROW_COUNT])
    log_densities = jax.vmap(reducer.compute_log_density, (None, 0))(observation, signals)
    return log_densities, jax.tree.map(take_strided_sample, plan.observations.untraced_noise)


def _compute_log_evidences(plan: TablePlan) -> np.ndarray:
    """Log-evidences of a few observations: they fingerprint user code where weights are large."""
    transform, reducer = plan.build_transform(is_batched=False), plan.build_centred_reducer()
    table, observation_count = plan.table, plan.observations.size
    indices = np.linspace(0, observation_count - 1, _CHECKED_OBSERVATION_COUNT).astype(int)
    data = [jax.device_get(plan.observations.read(i, i + 1)) for i in np.unique(indices)]
    y, scale = jax.tree.map(lambda *leaves: np.concatenate(leaves), *data)
    batch = transform.prepare_observations(y, scale)
    step = max(1, _CHECK_CHUNK_ELEMENTS // table.channel_count)
    log_sums = [
        _sum_densities(reducer, batch, transform(table.read_rows(start, start + step).signals))
        for start in range(0, table.row_count, step)
    ]
    return np.logaddexp.reduce(np.array(log_sums, float))


@jit_model
def _sum_densities(reducer: CentredReducer, batch: ObservationBatch, signals: Array) -> Array:
    """For each observation, the log of its likelihood summed over `signals`."""

    def sum_over_signals(observation: ObservationBatch) -> Array:
        log_densities = jax.vmap(reducer.compute_log_density, (None, 0))(observation, signals)
        return jax.nn.logsumexp(mask_nan_log_weights(log_densities))

    return jax.lax.map(sum_over_signals, batch)
