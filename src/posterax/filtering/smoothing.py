"""The particle smoother: forward filtering, then backward sampling by Metropolis steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.filtering.diagnostics import measure_state_rounding, select_states
from posterax.filtering.finalize import compute_log_evidence, finalize_step
from posterax.filtering.lag import Drift, apply_lag_correction, compute_bias_excess
from posterax.filtering.particles import build_config, compute_replicate_size, particle_filter
from posterax.filtering.replicate import FilterConfig, FilterReplicate, StepInfo
from posterax.inference.inputs import resolve_keep_count
from posterax.model.state_space import StateSpaceModel, validate_observations
from posterax.results.posterior import check_if_concrete
from posterax.results.series import SeriesPosterior
from posterax.results.status import Status, compute_status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.stats.accumulator import Accumulator, Estimates
from posterax.stats.replicates import get_bessel_correction
from posterax.tracing.cache import jit_model
from posterax.tracing.user_code import call_scalar
from posterax.utils import validation
from posterax.utils.autodiff import forbid_derivative
from posterax.utils.pytree import PyTree, is_traced, ravel_tree
from posterax.utils.xla import ceil_divide

# Paths share their filter's particles, so standard errors come from independent filters.
_REPLICATE_COUNT = 16
_METROPOLIS_STEP_COUNT = 4  # for each path and time step; each costs one transition density
_BACKWARD_COUNTER_OFFSET = 2  # from the filter's final RNG counter, so that no draws are reused


class _FilterHistory(NamedTuple):
    """The equally weighted particles after resampling, with a leading time axis."""

    states: PyTree  # particles on the first axis of each step
    ancestors: Array  # indices into the previous step's `states`


class _BackwardState(NamedTuple):
    """The paths, as the backward pass arrives at step t."""

    next_states: PyTree  # at step t + 1
    ancestors: Array  # their indices into the particles of step t


class _MetropolisState(NamedTuple):
    indices: Array
    log_density: Array  # of the transition from the particle at each index


class _SmoothedPaths(NamedTuple):
    """One replicate's smoothed outputs, with a leading time axis."""

    moments: Accumulator  # of all paths
    kept_outputs: PyTree


class _ReplicateResult(NamedTuple):
    replicate: FilterReplicate  # after the last step, without its states
    infos: StepInfo
    paths: _SmoothedPaths
    probe_states: PyTree  # of the last step, at which to measure rounding


def particle_smoother(
    model: StateSpaceModel,
    ys: Any,
    *,
    key: Array,
    num_particles: int | float = 2**15,
    f: Callable[[PyTree], PyTree] | None = None,
    min_ess: float = 30,
    keep: int | None = None,
    throw: bool = True,
) -> SeriesPosterior:
    """Estimate p(x_t | all the data) at each step t, by backward sampling of particle paths.

    Each path moves backwards from its own ancestor by a few Metropolis steps (Bunch and Godsill
    2013), so the cost is linear in `num_particles`. Memory grows with the length of the series.

    Args:
        model: a state-space model with a `transition_density`.
        num_particles: divided among 16 independent filters.
        min_ess: the minimum effective sample size of each of those filters.
        ys, key, f, keep, throw: as for `particle_filter`.

    Returns:
        A `SeriesPosterior` whose `draws` are whole paths.

    Examples:
        >>> import posterax as pax
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> ys = [jnp.nan, 0.5, -0.3, 1.2, 0.8, -0.1]
        >>> particle_smoother(model, ys, key=jax.random.key(0)).mean.shape
        (6,)
    """
    config = build_config(model, f, 1.0, has_density=True)
    ys = validate_observations(config.model, ys)
    if model.transition_density is None:
        raise ValueError(
            "smoothing needs the transition's density: give the model transition_density, or a "
            "Transition whose disturbance is a noise"
        )
    size = compute_replicate_size(num_particles, _REPLICATE_COUNT)
    keep = validation.as_optional_count("keep", keep, minimum=0)
    ess_threshold = validation.as_threshold("min_ess", min_ess)
    posterior = _smooth(config, ys, validation.as_key(key), ess_threshold, size, keep)
    if throw and not is_traced(posterior.status) and int(posterior.status) == Status.NAN_LIKELIHOOD:
        # The filter raises the same failure, with a state that causes it.
        particle_filter(
            model, ys, key=key, num_particles=_REPLICATE_COUNT * size, min_ess=0, progress=False
        )
    return check_if_concrete(posterior, throw)


@partial(jit_model, static_argnums=(4, 5))
def _smooth(
    config: FilterConfig, ys: Array, key: Array, min_ess: Array, size: int, keep: int | None
) -> SeriesPosterior:
    """Run the independent replicates, of `size` particles each, and pool their results."""
    config, ys = forbid_derivative((config, ys), "particle_smoother cannot be differentiated")
    like, unit = config.compute_example_output(), config.estimate_unit()
    kept_count = min(
        ceil_divide(resolve_keep_count(keep, len(ys) * unit.size), _REPLICATE_COUNT), size
    )

    def run_replicate(stream: Array) -> _ReplicateResult:
        replicate, infos, history = _filter_forward(config, ys, stream, size)
        first_counter = replicate.rng.counter + _BACKWARD_COUNTER_OFFSET
        paths = _sample_backward(config, history, stream, first_counter, unit, kept_count)
        probe_states = select_states(jax.tree.map(lambda leaf: leaf[-1], history.states))
        return _ReplicateResult(replicate._replace(states=None), infos, paths, probe_states)

    results = lax.map(
        run_replicate, jax.vmap(derive_stream)(jax.random.split(key, _REPLICATE_COUNT))
    )
    steps, statuses = _compute_estimates(results, ys, unit, min_ess)
    draws = jax.tree.map(
        lambda leaf: lax.collapse(jnp.moveaxis(leaf, 2, 1), 0, 2), results.paths.kept_outputs
    )
    probe_states = jax.tree.map(lambda leaf: leaf[0], results.probe_states)
    rounding = measure_state_rounding(config.model, ys, probe_states, config.compute_output)
    return SeriesPosterior.from_steps(
        steps,
        statuses,
        like,
        method="particle smoother",
        rounding=rounding.find_imprecise_quantity(steps.std[-1]),
        is_causal=False,
        draws=(draws, jnp.zeros(_REPLICATE_COUNT * kept_count)) if kept_count else None,
        particle_count=_REPLICATE_COUNT * size,
        nan_count=results.infos.nan_count.sum(axis=0),
    )


def _filter_forward(
    config: FilterConfig, ys: Array, stream: Array, size: int
) -> tuple[FilterReplicate, StepInfo, _FilterHistory]:
    """Run one bootstrap filter, and store its particles at every step."""

    def filter_step(
        replicate: FilterReplicate, inputs: tuple[Array, Array]
    ) -> tuple[FilterReplicate, tuple[StepInfo, _FilterHistory]]:
        y, t = inputs
        replicate, info = replicate.propagate(config, t).reweight(config, y, t)
        replicate, ancestors = replicate.resample(config)
        states = jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, config.particle_axis, 0), replicate.states
        )
        return replicate, (info, _FilterHistory(states, ancestors))

    initial = FilterReplicate.from_prior(config, CounterRNG(stream, jnp.uint32(0)), size)
    times = jnp.arange(len(ys), dtype=jnp.int32)
    final, outputs = lax.scan(filter_step, initial, (ys, times))
    return final, *outputs


def _sample_backward(
    config: FilterConfig,
    history: _FilterHistory,
    stream: Array,
    first_counter: Array,
    unit: Array,
    kept_count: int,
) -> _SmoothedPaths:
    """Sample one path from each final particle, and keep `kept_count` evenly spaced paths."""
    step_count, size = history.ancestors.shape
    kept_indices = _make_spaced_indices(size, kept_count)

    def backward_step(
        state: _BackwardState, inputs: tuple[_FilterHistory, Array]
    ) -> tuple[_BackwardState, _SmoothedPaths]:
        particles, t = inputs
        rng = CounterRNG(stream, first_counter + t.astype(jnp.uint32))
        indices = lax.cond(
            t < step_count - 1,
            lambda: _sample_predecessors(config, particles.states, state, t + 1, rng),
            lambda: state.ancestors,
        )
        states = jax.tree.map(lambda leaf: leaf[indices], particles.states)
        outputs = jax.vmap(config.compute_output)(states)
        moments = Accumulator.from_draws(
            jnp.zeros(size), jax.vmap(ravel_tree)(outputs) / unit[None]
        )
        paths = _SmoothedPaths(moments, jax.tree.map(lambda leaf: leaf[kept_indices], outputs))
        return _BackwardState(states, particles.ancestors[indices]), paths

    last_states = jax.tree.map(lambda leaf: leaf[-1], history.states)
    initial = _BackwardState(last_states, jnp.arange(size, dtype=jnp.int32))
    times = jnp.arange(step_count, dtype=jnp.int32)
    return lax.scan(backward_step, initial, (history, times), reverse=True)[1]


def _make_spaced_indices(size: int, count: int) -> Array:
    """Return floor(i * size / count) for each i < count, without forming i * size in int32."""
    indices, divisor = jnp.arange(count, dtype=jnp.int32), max(count, 1)
    return indices * (size // divisor) + indices * (size % divisor) // divisor


def _sample_predecessors(
    config: FilterConfig, states: PyTree, backward: _BackwardState, t: Array, rng: CounterRNG
) -> Array:
    """For each path's state at step `t`, sample an index into the `states` of step t - 1.

    Independence Metropolis steps with uniform proposals start from the path's ancestor.
    """
    size, density = backward.ancestors.size, config.model.transition_density
    assert density is not None

    def compute_log_density(indices: Array) -> Array:
        evaluate = jax.vmap(partial(call_scalar, "transition_density", density), (0, 0, None))
        return evaluate(backward.next_states, jax.tree.map(lambda leaf: leaf[indices], states), t)

    def metropolis_step(i: Array, state: _MetropolisState) -> _MetropolisState:
        index_uniforms, accept_uniforms = jnp.split(rng.draw_uniforms(2 * size, 2 * size * i), 2)
        proposed = jnp.minimum((index_uniforms * size).astype(jnp.int32), size - 1)
        log_density = compute_log_density(proposed)
        is_accepted = jnp.log(accept_uniforms) < log_density - state.log_density
        return _MetropolisState(
            jnp.where(is_accepted, proposed, state.indices),
            jnp.where(is_accepted, log_density, state.log_density),
        )

    initial = _MetropolisState(backward.ancestors, compute_log_density(backward.ancestors))
    return lax.fori_loop(0, _METROPOLIS_STEP_COUNT, metropolis_step, initial).indices


def _compute_estimates(
    results: _ReplicateResult, ys: Array, unit: Array, min_ess: Array
) -> tuple[Estimates, Array]:
    """Compute the estimates and status of each step from the stacked replicates."""
    filtered, statuses = _finalize_filters(results.infos, ys, unit, min_ess)
    drift, excess = _measure_lag(results.replicate, results.infos)
    variances = lax.map(_compute_evidence_variance, results.replicate)
    log_evidence, error = compute_log_evidence(
        results.replicate, variances, drift.evidence_variance
    )
    steps = _pool_moments(results.paths.moments, unit)._replace(
        ess=filtered.ess.min(axis=0), log_evidence=log_evidence, log_evidence_se=error
    )
    # A failure at one step invalidates every smoothed step, and is the cause to report.
    has_failed = (statuses != Status.OK.value).any()
    is_finite = jnp.isfinite(steps.mean + steps.std).all(axis=1)
    statuses = compute_status({Status.NONFINITE_VALUES: ~(is_finite | has_failed)}, *statuses)
    return apply_lag_correction(steps, statuses, excess, min_ess)


def _finalize_filters(
    infos: StepInfo, ys: Array, unit: Array, min_ess: Array
) -> tuple[Estimates, Array]:
    """Finalize each replicate as a separate filter. The leading axes are replicates and steps."""
    finalize_series = jax.vmap(
        partial(finalize_step, filter_count=_REPLICATE_COUNT), (0, 0, None, None)
    )
    infos = jax.tree.map(lambda leaf: leaf[:, :, None], infos)
    return jax.vmap(finalize_series, (0, None, None, None))(infos, ys, unit, min_ess)


def _measure_lag(replicates: FilterReplicate, infos: StepInfo) -> tuple[Drift, Array]:
    """Return the drift of the filtered means, and the biasing excess variance of each step."""
    excess = jnp.concatenate([infos.excess_variance[:, 1:], replicates.excess_variance[:, None]], 1)
    states = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), infos.state_moments)
    return compute_bias_excess(Drift.empty(states.moments.mean.high.shape[-1]), states, excess.T)


def _compute_evidence_variance(replicate: FilterReplicate) -> Array:
    return replicate.compute_variances(resample_below=0.0)[0]


def _pool_moments(moments: Accumulator, unit: Array) -> Estimates:
    """Pool moments with axes (replicates, steps). `mcse` is from the variance of their means."""
    within = jax.vmap(jax.vmap(Accumulator.compute_estimates))(moments)
    between = jax.vmap(
        lambda means: Accumulator.from_draws(jnp.zeros(_REPLICATE_COUNT), means).compute_estimates(
            unit=unit
        ),
        1,
    )(within.mean)
    variance = jnp.mean(within.std**2, axis=0) + (between.std / unit[None]) ** 2
    return between._replace(
        std=jnp.sqrt(variance) * unit[None],
        mcse=between.mcse * get_bessel_correction(_REPLICATE_COUNT) ** 0.5,
    )
