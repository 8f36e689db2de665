"""`importance`: self-normalized importance sampling with the prior as the proposal."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from os import PathLike

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from posterax.inference.inputs import InferenceInputs
from posterax.inference.nan_search import raise_on_nan
from posterax.inference.prior_sampling import kernel, wide_pilot
from posterax.inference.prior_sampling.checkpoint import (
    compute_checks,
    open_checkpoint,
    restore_progress,
    verify_model,
)
from posterax.inference.prior_sampling.schedule import Schedule
from posterax.inference.prior_sampling.state import ImportancePosterior, ImportanceState
from posterax.model.black_box import reraise_simulator_errors
from posterax.model.problem import Data, Problem
from posterax.results.posterior import check_if_concrete, mark_transformed
from posterax.rng import sobol
from posterax.rng.counter import DrawIndex
from posterax.runtime import sharding
from posterax.runtime.executor import Executor, select_executor
from posterax.runtime.progress import progress_bar
from posterax.utils import validation
from posterax.utils.pytree import PyTree, as_pytree_function, get_array_module
from posterax.utils.xla import next_power_of_two

_DRAWS_PER_PILOT_DRAW = 256  # the pilot run, which finds the likelihood's centre, adds 0.4%

_merge_statistics = jax.jit(ImportanceState.merge)


@reraise_simulator_errors()
def importance(
    problem: Problem,
    y: Data,
    *,
    key: Array,
    num_draws: int | float = 10**6,
    f: Callable[[PyTree], PyTree] | None = None,
    keep: int | None = None,
    min_ess: float = 30,
    drop_nan: bool = False,
    throw: bool = True,
    progress: bool = True,
    chunk_size: int | None = None,
    qmc: bool = False,
    mesh: Mesh | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> ImportancePosterior:
    """Compute the posterior by weighting prior draws, streamed in constant memory.

        E[f(x) | y] = sum_i w_i f(x_i) / sum_i w_i,    w_i = p(y | forward(x_i))

    Args:
        problem: the prior, forward model and noise.
        y: the data, shaped like a signal. NaN marks a missing channel.
        key: a JAX random key.
        num_draws: the number of prior draws.
        f: the output, a JAX function of x. By default x itself.
        keep: the number of weighted draws to keep for quantiles. By default 2000, or as many as
            fit in 2^26 array elements.
        min_ess: the minimum effective sample size. A run with less fails.
        drop_nan: give zero weight to draws whose likelihood is NaN, instead of failing.
        throw: raise `InferenceError` on failure. Otherwise, and always under `jit` or `vmap`,
            the estimates are NaN and `status` has the cause.
        progress: show a progress bar after two seconds.
        chunk_size: the number of draws to vectorize. It changes speed and memory, not the result.
        qmc: use 32 independently scrambled Sobol sequences, and estimate errors from their
            variance. It helps if the effective dimension is low, and most if `num_draws` is a
            power of two.
        mesh: a one-axis mesh of devices to shard the draws over. It does not change the result.
        checkpoint: a path to save progress at. The same call resumes from it.

    Returns:
        An `ImportancePosterior`, which can be merged with other runs.

    Raises:
        InferenceError: if the run fails and `throw` is true.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian(0, 1), lambda x: x, pax.noise.Gaussian(1))
        >>> post = importance(problem, 1.0, key=jax.random.key(0))
        >>> f"{post.mean:.2f} {post.std:.2f} {post.log_evidence:.2f}"
        '0.50 0.71 -1.52'
    """
    inputs = InferenceInputs.from_arguments(problem, y, f, key)
    num_draws = validation.as_count("num_draws", num_draws, maximum=validation.MAX_STREAMED_COUNT)
    keep = validation.as_optional_count("keep", keep, minimum=0)
    chunk_size = validation.as_optional_count("chunk_size", chunk_size)
    threshold = validation.as_threshold("min_ess", min_ess)
    qmc, mesh = bool(qmc), sharding.validate_mesh(mesh)
    if qmc and num_draws > sobol.MAX_DRAW_COUNT:
        raise ValueError(f"with qmc, num_draws must be at most 2^37, got {num_draws}")

    capacity = next_power_of_two(num_draws) if (keep or 0) > next_power_of_two(num_draws) else None
    probe_model = partial(kernel.probe_model, inputs, keep=keep, capacity=capacity, qmc=qmc)
    probe = probe_model(kernel.NO_PILOT)
    executor, multiple = select_executor(inputs, mesh), sobol.SCRAMBLE_COUNT if qmc else 1
    schedule = Schedule.from_sizes(num_draws, probe.layout.width, chunk_size, multiple, executor)
    checkpointer = None
    if checkpoint is not None:
        model = problem, None if f is None else as_pytree_function("f", f)
        checkpointer = open_checkpoint(checkpoint, inputs, model, probe, num_draws)
    evaluator = kernel.WeightEvaluator(
        inputs, probe.stream, probe.likelihood, probe.unit, np.False_, probe.layout.axes, qmc
    )
    pilot_size = min(num_draws, max(schedule.chunk_size, num_draws // _DRAWS_PER_PILOT_DRAW))
    with (
        checkpointer or nullcontext(),
        progress_bar(num_draws + pilot_size, "draws", progress) as report_progress,
    ):
        accumulate = partial(
            _accumulate_draws, executor, schedule, probe.statistics, report_progress
        )
        if restored := checkpointer and restore_progress(checkpointer, probe):
            completed_count, pilot_tail, statistics = restored
            report_progress(pilot_size + completed_count)
        else:
            completed_count, statistics = 0, probe.statistics
            pilot_tail = accumulate(evaluator, range(pilot_size)).tail
            # Move to the host, like NO_PILOT, so that both calls share one compilation.
            pilot_tail = pilot_tail if executor.is_traced else jax.device_get(pilot_tail)
        evaluator = evaluator._replace(
            likelihood=probe_model(pilot_tail).likelihood, keeps_draws=np.True_
        )
        if checkpointer is None:
            statistics = accumulate(evaluator, range(num_draws))
        else:
            if completed_count:
                verify_model(checkpointer, evaluator, statistics, schedule.chunk_size)
            for segment in schedule.split_segments(range(completed_count, num_draws)):
                statistics = _merge_statistics(statistics, accumulate(evaluator, segment))
                get_checks = partial(compute_checks, evaluator, statistics, schedule.chunk_size)
                is_last = segment.stop == num_draws
                checkpointer.save([segment.stop], (pilot_tail, statistics), is_last, get_checks)
    wide_chunk_count, wide_chunk_size = wide_pilot.count_chunks(num_draws, schedule.chunk_size)
    run = kernel.finalize_run(
        evaluator,
        statistics,
        probe.fingerprint,
        threshold,
        np.bool_(drop_nan),
        np.int32(wide_chunk_count),
        chunk_size=schedule.chunk_size,
        pilot_chunk_size=wide_chunk_size,
    )
    streams = get_array_module(probe.stream).asarray(probe.stream)[None]
    posterior = run.build_posterior(streams, probe.keep, min(num_draws, probe.keep))
    if throw:
        raise_on_nan(posterior, inputs, problem, 1, kernel.get_draw_source(qmc))
    return check_if_concrete(mark_transformed(posterior, f is not None), throw)


def _accumulate_draws(
    executor: Executor,
    schedule: Schedule,
    empty_state: ImportanceState,
    report_progress: Callable[[int], None],
    evaluator: kernel.WeightEvaluator,
    draws: range,
) -> ImportanceState:
    """Return the statistics of the draws with indices in `draws`."""
    partitions, (chunk_size, capacity, *_) = schedule.split_partitions(draws), schedule
    length, batch_count = max(map(len, partitions)), None
    if executor.is_traced:  # equal batches, because each traced batch runs at full capacity
        batch_count = math.ceil(length / capacity)
        capacity = chunk_size * math.ceil(length / (chunk_size * batch_count))
    config = kernel.RangeConfig(evaluator, chunk_size, capacity, batch_count)
    executor.init(kernel.accumulate_range, [config], [[empty_state]] * len(partitions))
    for offsets in executor.split_range(length, chunk_size, capacity):
        ranges = [partition[offsets.start : offsets.stop] for partition in partitions]
        local_ranges = (ranges[i] for i in executor.local_partitions)
        executor.update(
            [(DrawIndex.from_int(r.start), DrawIndex.from_int(r.stop)) for r in local_ranges]
        )
        report_progress(sum(map(len, ranges)))
    return reduce(_merge_statistics, [state for (state,) in executor.get_states()])
