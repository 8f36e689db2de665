"""The compiled kernels of `importance`: probe the model, accumulate draws, finalize the run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference import precision
from posterax.inference.inputs import InferenceInputs, resolve_keep_count
from posterax.inference.prior_sampling import wide_pilot
from posterax.inference.prior_sampling.fingerprint import Fingerprint
from posterax.inference.prior_sampling.state import (
    Accumulators,
    ImportanceRun,
    ImportanceState,
    RunDiagnostics,
    merge_accumulators,
)
from posterax.noise.base import Likelihood, validate_data_and_signal
from posterax.numerics.compensated import CompensatedSum
from posterax.results.status import ROUNDING_LIMIT
from posterax.rng import sobol
from posterax.rng.counter import (
    DrawIndex,
    derive_stream,
    generate_uniforms,
    map_draws,
    map_draws_in_chunks,
)
from posterax.runtime import platform
from posterax.runtime.jaxpr_analysis import Layout, infer_layout
from posterax.stats import replicates
from posterax.stats.accumulator import Accumulator, estimate_unit, mask_nan_log_weights
from posterax.stats.pareto import TAIL_SIZE
from posterax.stats.top_k import TopK
from posterax.tracing.cache import jit_model
from posterax.tracing.program import find_program_keys
from posterax.tracing.user_code import as_real_arrays
from posterax.utils.pytree import FrozenPyTree, PyTree, ravel_tree

_UNIT_SAMPLE_COUNT = 5  # draws that estimate the magnitude of each output
_PROBE_DRAW_COUNT, _MAX_PROBE_OUTPUTS = 8, 4096  # part of the checkpoint format


@dataclass(eq=False)
class ModelProbe(FrozenPyTree):
    """What a few draws determine: array layout, a centred likelihood, and the initial state."""

    static = ("keep", "layout")

    stream: Array
    likelihood: Likelihood
    fingerprint: Fingerprint
    unit: Array
    statistics: ImportanceState
    keep: int  # as requested; the sample itself has no more slots than the run has draws
    layout: Layout


_EMPTY_LOG_WEIGHTS: Any = np.full(TAIL_SIZE + 1, -np.inf)
NO_PILOT = TopK(
    _EMPTY_LOG_WEIGHTS, _EMPTY_LOG_WEIGHTS, DrawIndex(*np.zeros((2, TAIL_SIZE + 1), np.uint32))
)


def get_draw_source(qmc: bool) -> Callable[..., PyTree]:
    """Return the function that maps over quasi-random or pseudorandom white noise."""
    return sobol.map_draws if qmc else map_draws


@functools.partial(jit_model, static_argnames=("keep", "capacity", "qmc"))
def probe_model(
    inputs: InferenceInputs, pilot: TopK, keep: int | None, capacity: int | None, qmc: bool
) -> ModelProbe:
    """Evaluate the model at the pilot's highest-weight draw, and centre the likelihood there.

    If all of the pilot's weights are zero, centre on the data and evaluate a draw that is
    independent of the key. That draw identifies the model when runs are merged.
    """
    problem, y, map_draws = inputs.problem, inputs.y, get_draw_source(qmc)
    stream = derive_stream(inputs.key)
    has_pilot = pilot.scores[0] > -jnp.inf
    probe_stream, best = jax.tree.map(
        lambda words: jnp.where(has_pilot, words, 0), (stream, pilot.payload)
    )
    dim = problem.prior.dim
    index = DrawIndex(best.high[0], best.low[0]).make_range(_UNIT_SAMPLE_COUNT)
    xs = map_draws(
        lambda z: as_real_arrays("the prior", problem.prior(z)), probe_stream, index, dim
    )
    prediction = problem.predict_from_unknown(jax.tree.map(lambda leaf: leaf[0], xs))
    validate_data_and_signal(y, prediction.signal, "the result of forward")
    centre = jnp.where(has_pilot & jnp.isfinite(prediction.signal), prediction.signal, y)
    likelihood = problem.centre_likelihood(y, prediction.noise, centre)
    values = jax.vmap(lambda x: ravel_tree(inputs.compute_output(x)))(xs)
    log_weight = problem.compute_log_weights(
        likelihood, problem.compute_likelihood_input(y, prediction)[None], 0
    )[0]
    results = prediction.signal, values[0], log_weight + likelihood.offset
    fingerprint = Fingerprint.from_model(
        (problem, inputs.f), find_program_keys(prediction.noise), y, results
    )
    array_layout = infer_layout(
        lambda size: map_draws(
            inputs.evaluate_draw, stream, DrawIndex.from_int(0).make_range(size), dim
        )
    )
    unit = estimate_unit(values)
    keep = resolve_keep_count(keep, unit.size)
    statistics = ImportanceState.init(unit.size, capacity or keep, sobol.SCRAMBLE_COUNT * qmc)
    return ModelProbe(stream, likelihood, fingerprint, unit, statistics, keep, array_layout)


@jit_model
def compute_checkpoint_probes(inputs: InferenceInputs) -> tuple[Array, Array]:
    """Return the outputs and log-likelihoods of a few draws that are independent of the key."""

    def evaluate_draw(z: Array) -> tuple[Array, Array]:
        x, signal, noise = inputs.problem.predict(z)
        return ravel_tree(inputs.compute_output(x))[:_MAX_PROBE_OUTPUTS], noise.log_density(
            inputs.y, signal
        )

    index = DrawIndex.from_int(0).make_range(_PROBE_DRAW_COUNT)
    return map_draws(evaluate_draw, jnp.zeros(2, jnp.uint32), index, inputs.problem.prior.dim)


@dataclass(eq=False)
class WeightEvaluator(FrozenPyTree):
    """The function from draw indices to log-weights and outputs. It is constant during a run."""

    static = ("axes", "qmc")

    inputs: InferenceInputs
    stream: Array
    likelihood: Likelihood
    unit: Array  # the typical magnitude of each output
    keeps_draws: Array | np.bool_  # false in the pilot run
    axes: tuple[int, ...]
    qmc: bool

    def __call__(self, index: DrawIndex) -> tuple[Array, Array]:
        """Return log-weights, and outputs divided by `unit` with the draws along `axes[1]`."""
        problem = self.inputs.problem
        evaluated, values = get_draw_source(self.qmc)(
            self.inputs.evaluate_draw, self.stream, index, problem.prior.dim, self.axes
        )
        scale = jnp.expand_dims(1 / self.unit, self.axes[1])
        return problem.compute_log_weights(self.likelihood, evaluated, self.axes[0]), values * scale


@dataclass(eq=False)
class RangeConfig(FrozenPyTree):
    """The constant argument of `accumulate_range`.

    With a `batch_count`, every loop has a static length, as reverse-mode differentiation requires.
    Without one, a range has at most `capacity` draws.
    """

    static = ("chunk_size", "capacity", "batch_count")

    evaluator: WeightEvaluator
    chunk_size: int
    capacity: int
    batch_count: int | None


def accumulate_range(
    config: RangeConfig, statistics: ImportanceState, bounds: tuple[DrawIndex, DrawIndex]
) -> tuple[ImportanceState, None]:
    """The executor's step: add the draws with indices in the half-open interval `bounds`."""

    def add_batch(
        _: int, carry: tuple[ImportanceState, DrawIndex]
    ) -> tuple[ImportanceState, DrawIndex]:
        statistics, start = carry
        count = start.count_until(bounds[1], config.capacity)
        return _accumulate_batch(config, statistics, start, count), start.add(count)

    if config.batch_count is None:
        return add_batch(0, (statistics, bounds[0]))[0], None
    rematerialized = jax.checkpoint(add_batch, prevent_cse=False)
    return lax.fori_loop(0, config.batch_count, rematerialized, (statistics, bounds[0]))[0], None


def _accumulate_batch(
    config: RangeConfig, statistics: ImportanceState, start: DrawIndex, count: Array
) -> ImportanceState:
    """Add `count` draws. Chunks merge in sequence, so batch boundaries do not affect the result."""
    evaluator, chunk_size, capacity = config.evaluator, config.chunk_size, config.capacity

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def evaluate_chunk(offset: Array) -> tuple[Accumulators, Array]:
        log_weights, values = evaluator(start.add(offset).make_range(chunk_size))
        mask = jnp.arange(chunk_size, dtype=jnp.int32) < count - offset
        log_weights, axis = jnp.where(mask, log_weights, -jnp.inf), evaluator.axes[1]
        sanitized, size = mask_nan_log_weights(log_weights), jnp.clip(count - offset, 0, chunk_size)
        pooled = Accumulator.from_draws(sanitized, values, axis, size)
        per_scramble = (
            replicates.summarize_scrambles(sanitized, values, axis, mask, pooled)
            if evaluator.qmc
            else None
        )
        return (pooled, per_scramble), log_weights

    def add_chunk(i: Array, carry: tuple[Accumulators, Array]) -> tuple[Accumulators, Array]:
        accumulators, log_weights = evaluate_chunk(i.astype(jnp.int32) * chunk_size)
        buffer = lax.dynamic_update_index_in_dim(carry[1], log_weights, i, 0)
        return merge_accumulators(carry[0], accumulators), buffer

    max_chunk_count = capacity // chunk_size
    buffer = jnp.full((max_chunk_count, chunk_size), -jnp.inf, float)
    chunk_count = max_chunk_count if config.batch_count else (count + chunk_size - 1) // chunk_size
    accumulators, buffer = lax.fori_loop(0, chunk_count, add_chunk, (statistics[:2], buffer))
    pooled, per_scramble = accumulators

    nan_count = jnp.sum(~(buffer < jnp.inf), dtype=jnp.int32).astype(float)
    log_weights, index = mask_nan_log_weights(buffer.ravel()), start.make_range(capacity)

    def update_top_k(top_k: TopK, scores: Array) -> TopK:
        batch = TopK(scores, log_weights, index)
        return top_k.merge(
            batch if platform.is_cpu() else batch.select_candidates(top_k.scores.size)
        )

    def update_priority_sample() -> TopK:
        priorities = lax.stop_gradient(log_weights) - jnp.log(
            generate_uniforms(evaluator.stream, index)
        )
        return update_top_k(statistics.sample, priorities)

    return ImportanceState(
        pooled,
        per_scramble,
        statistics.nan_count.add(CompensatedSum.from_value(nan_count)),
        lax.stop_gradient(update_top_k(statistics.tail, log_weights)),
        lax.cond(evaluator.keeps_draws, update_priority_sample, lambda: statistics.sample),
    )


@functools.partial(jit_model, static_argnames=("chunk_size", "pilot_chunk_size"))
def finalize_run(
    evaluator: WeightEvaluator,
    statistics: ImportanceState,
    fingerprint: Fingerprint,
    min_ess: Array,
    drop_nan: Array,
    pilot_chunk_count: Array,
    *,
    chunk_size: int,
    pilot_chunk_size: int,
) -> ImportanceRun:
    """Regenerate the kept draws from their indices, and compute the run's diagnostics."""
    inputs, likelihood = evaluator.inputs, evaluator.likelihood
    rounding, missed_log_evidence = _compute_diagnostics(
        evaluator, statistics, (pilot_chunk_count, pilot_chunk_size)
    )
    values = map_draws_in_chunks(
        inputs.compute_output_from_z,
        evaluator.stream,
        statistics.sample.payload,
        inputs.problem.prior.dim,
        chunk_size,
        get_draw_source(evaluator.qmc),
    )
    statistics = statistics._replace(
        tail=statistics.tail._replace(payload=None),
        sample=statistics.sample._replace(payload=values),
    )
    is_imprecise = likelihood.estimate_rounding_error() > ROUNDING_LIMIT
    # A result holds no traced program, so that it can be pickled.
    stores_likelihood = inputs.problem.has_fixed_noise and not find_program_keys(likelihood)
    diagnostics = RunDiagnostics(
        has_infinite_data=jnp.isinf(inputs.y).any(),
        is_signal_imprecise=is_imprecise,
        is_mismatched=jnp.array(False),
        missed_log_evidence=missed_log_evidence,
        rounding=rounding,
    )
    return ImportanceRun(
        statistics=statistics,
        unit=evaluator.unit,
        offset=likelihood.offset,
        likelihood=likelihood if stores_likelihood else None,
        fingerprint=fingerprint,
        min_ess=min_ess,
        drop_nan=drop_nan,
        diagnostics=diagnostics,
    )


def _compute_diagnostics(
    evaluator: WeightEvaluator, statistics: ImportanceState, pilot_chunks: tuple[Array, int]
) -> tuple[precision.RoundingReport, Array]:
    """Return the rounding errors at posterior draws, and the log evidence that the run missed."""
    inputs, count, dim = evaluator.inputs, precision.DRAW_COUNT, evaluator.inputs.problem.prior.dim
    needs_pilot = wide_pilot.is_needed(inputs.problem)
    top_count = wide_pilot.count_direction_draws(dim) if needs_pilot else 0
    index = jax.tree.map(
        lambda kept, top: jnp.concatenate(
            [jnp.concatenate([kept[:count], top])[:count], top[:top_count]]
        ),
        statistics.sample.payload,
        statistics.tail.payload,
    )
    z = get_draw_source(evaluator.qmc)(lambda z: z, evaluator.stream, index, dim)
    rounding = precision.measure_rounding(inputs, evaluator.likelihood, z[:count])
    if not needs_pilot:
        return rounding, jnp.full((), -jnp.inf, float)
    top_draws = z[count:], statistics.tail.scores[0]
    return rounding, wide_pilot.estimate_missed_evidence(
        inputs, evaluator.likelihood, evaluator.stream, top_draws, pilot_chunks
    )
