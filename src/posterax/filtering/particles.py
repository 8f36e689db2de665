"""The bootstrap particle filter, for a whole series or one observation at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from posterax.filtering.batch_means import BATCH_COUNT
from posterax.filtering.diagnostics import find_nan_state, measure_state_rounding, select_states
from posterax.filtering.driver import PackedStepInfo, run_series
from posterax.filtering.finalize import compute_log_evidence, finalize_step
from posterax.filtering.lag import Drift, apply_lag_correction, compute_bias_excess
from posterax.filtering.replicate import FilterConfig, FilterReplicate
from posterax.inference.inputs import resolve_keep_count
from posterax.inference.nan_search import build_nan_error, diagnose_unknown
from posterax.inference.precision import DRAW_COUNT, RoundingReport
from posterax.model.state_space import (
    StateSpaceModel,
    flatten_observations,
    get_signal_shape,
    trace_model,
    validate_observations,
    validate_steps,
)
from posterax.results.series import SeriesPosterior, StepFailure
from posterax.results.status import Status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.runtime import sharding
from posterax.runtime.executor import select_executor
from posterax.runtime.progress import progress_bar
from posterax.stats.output_tails import OutputTails, widen_errors
from posterax.stats.resampling import resample_systematic
from posterax.tracing.cache import jit_model
from posterax.tracing.user_code import compute_output, trace_if_user_code
from posterax.utils import validation
from posterax.utils.pytree import (
    FrozenPyTree,
    PyTree,
    as_pytree_function,
    ravel_tree,
    stack_trees,
    unstack_tree,
)
from posterax.utils.xla import ceil_divide

REPLICATE_COUNT = 2  # independent halves, which run on two threads


@dataclass(eq=False)
class FilterState(FrozenPyTree):
    """The state of an online particle filter, from `init` or `step`.

    Attributes:
        t: the step index of the next observation.
    """

    static = ("keep", "mesh")  # type: ignore[assignment]

    replicates: tuple[FilterReplicate, ...]
    t: Array
    failure: StepFailure
    drift: Drift
    config: FilterConfig | None  # with the user's untraced functions: each call traces them again
    min_ess: Array
    keep: int | None
    mesh: Mesh | None


def particle_filter(
    model: StateSpaceModel,
    ys: Any,
    *,
    key: Array,
    num_particles: int | float = 10**5,
    f: Callable[[PyTree], PyTree] | None = None,
    resample_below: float = 0.5,
    min_ess: float = 30,
    keep: int | None = None,
    throw: bool = True,
    progress: bool = True,
    mesh: Mesh | None = None,
) -> SeriesPosterior:
    """Run the bootstrap particle filter on a series.

    It estimates p(x_t | y_0, ..., y_t) at each step t, and the evidence of all the data.

    Args:
        model: the state-space model.
        ys: one row for each step. NaN marks a missing channel, or a whole missing step. For
            joint data, a dict of such arrays.
        key: a JAX random key.
        num_particles: rounded up to a multiple of 32.
        f: the output to estimate, a JAX function of one state. By default the state itself.
        resample_below: resample when ESS / num_particles falls below this fraction.
        min_ess: the run fails if the effective sample size is below this at any step.
        keep: the number of draws of the last step to keep.
        throw, progress: as for `importance`.
        mesh: a one-axis mesh of devices. Each runs an independent replicate.

    Returns:
        A `SeriesPosterior` with one row for each step.

    Examples:
        >>> import posterax as pax
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> ys = [jnp.nan, 0.5, -0.3, 1.2, 0.8, -0.1]
        >>> post = particle_filter(model, ys, key=jax.random.key(0))
        >>> f"{post.mean[-1]:.2f} {post.log_evidence:.0f}"
        '0.26 -6'
    """
    config = build_config(model, f, resample_below)
    ys = validate_observations(config.model, ys)
    state = _create_state(config, key, num_particles, min_ess, keep, mesh)
    return _assimilate(model, config, state, ys, throw, progress)[1]


def init(
    model: StateSpaceModel,
    *,
    key: Array,
    num_particles: int | float = 10**5,
    f: Callable[[PyTree], PyTree] | None = None,
    resample_below: float = 0.5,
    min_ess: float = 30,
    keep: int | None = None,
    mesh: Mesh | None = None,
) -> FilterState:
    """Initialize an online particle filter.

    Args:
        model, key, num_particles, f, resample_below, min_ess, keep, mesh: as for
            `particle_filter`.

    Returns:
        The `FilterState` before the first observation, for `step` and `forecast`.

    Examples:
        >>> import posterax as pax
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> state = init(model, key=jax.random.key(0))
        >>> state, post = step(state, 0.5)
        >>> f"{post.mean[0]:.1f} {forecast(state, 2).std[-1]:.1f}"
        '0.3 0.8'
    """
    config = build_config(model, f, resample_below)
    state = _create_state(config, key, num_particles, min_ess, keep, mesh)
    f = None if f is None else as_pytree_function("f", f)
    return state._replace(config=FilterConfig(model, f, config.resample_below))


def step(state: FilterState, y: Any, *, throw: bool = True) -> tuple[FilterState, SeriesPosterior]:
    """Assimilate the next observations into an online particle filter.

    Args:
        state: from `init` or `step`.
        y: one observation, or several along a leading axis.
        throw: as for `particle_filter`.

    Returns:
        The new state, and a `SeriesPosterior` with one row for each observation. The rows equal
        those of `particle_filter` on the whole series.

    Examples:
        See `init`.
    """
    model, config = _retrace_config(state)
    y = flatten_observations(config.model, y, "y")
    ys = y[None] if y.shape == get_signal_shape(config.model).value else y
    ys = validate_steps(config.model, ys, "y", state.t)
    return _assimilate(model, config, state, ys, throw, True)


def forecast(state: FilterState, steps: int, *, throw: bool = True) -> SeriesPosterior:
    """Predict the next states, given the data so far.

    Args:
        state: from `init` or `step`.
        steps: the number of steps to predict.
        throw: as for `particle_filter`.

    Returns:
        A `SeriesPosterior` with one row for each future step.

    Examples:
        See `init`.
    """
    model, config = _retrace_config(state)
    shape = validation.as_count("steps", steps), *get_signal_shape(config.model).value
    return _assimilate(model, config, state, jnp.full(shape, jnp.nan, float), throw, True)[1]


def build_config(
    model: StateSpaceModel,
    f: Callable[[PyTree], PyTree] | None,
    resample_below: float | Array,
    has_density: bool = False,
) -> FilterConfig:
    """Validate the options, and trace the user's functions with their current closure values."""
    threshold = validation.as_scalar(
        "resample_below", validation.as_probability("resample_below", resample_below)
    )
    return _trace_config(FilterConfig(model, f, threshold), has_density)


def _trace_config(config: FilterConfig, has_density: bool = False) -> FilterConfig:
    model, f = trace_model(config.model, has_density), config.f
    if f is not None:
        x = model.problem.prior.get_abstract_draw()
        f = trace_if_user_code(compute_output, as_pytree_function("f", f), x)
    return FilterConfig(model, f, config.resample_below)


def _create_state(
    config: FilterConfig,
    key: Array,
    num_particles: int | float,
    min_ess: float,
    keep: int | None,
    mesh: Mesh | None,
) -> FilterState:
    mesh, keep = sharding.validate_mesh(mesh), validation.as_optional_count("keep", keep, minimum=0)
    size = compute_replicate_size(num_particles, get_replicate_count(mesh))
    key, ess_threshold = validation.as_key(key), validation.as_threshold("min_ess", min_ess)
    return _init_state(config, key, ess_threshold, size, keep, mesh)


def compute_replicate_size(num_particles: int | float, replicate_count: int) -> int:
    """Divide `num_particles` among the replicates, rounding up to a multiple of `BATCH_COUNT`."""
    particle_count = validation.as_count("num_particles", num_particles)
    return ceil_divide(particle_count, replicate_count * BATCH_COUNT) * BATCH_COUNT


def get_replicate_count(mesh: Mesh | None) -> int:
    return REPLICATE_COUNT if mesh is None else max(mesh.size, REPLICATE_COUNT)


def _retrace_config(state: object) -> tuple[StateSpaceModel, FilterConfig]:
    if not isinstance(state, FilterState) or state.config is None:
        raise TypeError(f"state must come from init or step, got {type(state).__name__}")
    if state.config.model is None:
        raise TypeError("a loaded state has no model: call filtering.resume(state, model) first")
    return state.config.model, _trace_config(state.config)


@partial(jit_model, static_argnums=(3, 4, 5))
def _init_state(
    config: FilterConfig, key: Array, min_ess: Array, size: int, keep: int | None, mesh: Mesh | None
) -> FilterState:
    streams = jax.vmap(derive_stream)(jax.random.split(key, get_replicate_count(mesh)))
    replicates = lax.map(
        lambda stream: FilterReplicate.from_prior(config, CounterRNG(stream, jnp.uint32(0)), size),
        streams,
    )
    drift = Drift.empty(ravel_tree(config._replace(f=None).compute_example_output()).size)
    no_failure = StepFailure(jnp.int32(0), jnp.int32(-1))
    return FilterState(
        tuple(unstack_tree(replicates)), jnp.int32(0), no_failure, drift, None, min_ess, keep, mesh
    )


class _LastStep(NamedTuple):
    """The inputs of `_finalize` that depend on the model."""

    like: PyTree  # an example output
    unit: Array
    draws: PyTree | None  # equally weighted
    rounding: RoundingReport
    resample_below: Array


def _assimilate(
    model: StateSpaceModel,
    config: FilterConfig,
    state: FilterState,
    ys: Array,
    throw: bool,
    progress: bool,
) -> tuple[FilterState, SeriesPosterior]:
    """Run the filter from `state` over `ys`. `config` holds the traced form of `model`."""
    executor = select_executor((config, state, ys), state.mesh)
    run_replicates = partial(run_series, executor, config, state.replicates)
    with progress_bar(len(ys), "steps", progress) as report_progress:
        replicates, infos = run_replicates(ys, state.t, report_progress)
    last_step = _inspect_last_step(config, replicates, ys, state.t, state.keep)
    stateless_replicates = [replicate._replace(states=None) for replicate in replicates]
    posterior, next_step, drift = _finalize(
        stateless_replicates,
        infos,
        ys,
        last_step,
        state.min_ess,
        state.t,
        state.failure,
        state.drift,
    )
    if throw and not executor.is_traced:
        row = int(posterior.failed_step) - int(state.t)
        if row >= 0 and int(posterior.status) == Status.NAN_LIKELIHOOD:
            replayed_states = [
                replicate.states
                for replicate in run_replicates(ys[: row + 1], state.t, lambda _: None)[0]
            ]
            problem = config.model.get_problem(posterior.failed_step)
            x = find_nan_state(problem, ys[row], replayed_states, config.particle_axis)
            if x is not None:
                cause = diagnose_unknown(model.get_problem(posterior.failed_step), x)
                raise build_nan_error(posterior, x, cause)
        posterior.check()
    failure = StepFailure(posterior.status, posterior.failed_step)
    next_state = state._replace(replicates=replicates, t=next_step, failure=failure, drift=drift)
    return next_state, posterior


@partial(jit_model, static_argnums=4)
def _inspect_last_step(
    config: FilterConfig,
    replicates: tuple[FilterReplicate, ...],
    ys: Array,
    first_step: Array,
    keep: int | None,
) -> _LastStep:
    like, size = config.compute_example_output(), replicates[0].log_weights.size
    draw_count = min(
        ceil_divide(resolve_keep_count(keep, ravel_tree(like).size), len(replicates)), size
    )

    def sample_replicate(replicate: FilterReplicate) -> PyTree:
        log_weights = lax.stop_gradient(replicate.normalized_log_weights)
        ancestors = resample_systematic(
            replicate.rng.advance().draw_uint32(), log_weights, draw_count or DRAW_COUNT
        )
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(
                jnp.take(leaf, ancestors, config.particle_axis), config.particle_axis, 0
            ),
            replicate.states,
        )

    states = lax.map(sample_replicate, stack_trees(replicates))
    states = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), states)
    rounding = measure_state_rounding(
        config.model, ys, select_states(states), config.compute_output, first_step
    )
    draws = jax.vmap(config.compute_output)(states) if draw_count else None
    return _LastStep(like, config.estimate_unit(), draws, rounding, config.resample_below)


@jax.jit
def _finalize(
    replicates: list[FilterReplicate],
    infos: tuple[PackedStepInfo, ...],
    ys: Array,
    last_step: _LastStep,
    min_ess: Array,
    first_step: Array,
    failure: StepFailure,
    drift: Drift,
) -> tuple[SeriesPosterior, Array, Drift]:
    """Build the result. It takes no model, so models of equal shapes share one compilation."""
    like, unit, draws, rounding, resample_below = last_step
    step_info = stack_trees([packed.unpack() for packed in infos], 1)
    steps, statuses = jax.vmap(finalize_step, (0, 0, None, None))(step_info, ys, unit, min_ess)
    variances, last_excess = lax.map(
        lambda replicate: replicate.compute_variances(resample_below), stack_trees(replicates)
    )
    excess = jnp.concatenate([step_info.excess_variance[1:], last_excess[None]])
    drift, excess = compute_bias_excess(drift, step_info.state_moments, excess)
    steps, statuses = apply_lag_correction(steps, statuses, excess, min_ess)
    if draws is not None:
        steps = widen_errors(steps, OutputTails.from_draws(jax.vmap(ravel_tree)(draws), None))
    log_evidence, error = compute_log_evidence(
        stack_trees(replicates), variances, drift.evidence_variance
    )
    posterior = SeriesPosterior.from_steps(
        steps._replace(log_evidence=log_evidence, log_evidence_se=error),
        statuses,
        like,
        method="particle filter",
        rounding=rounding.find_imprecise_quantity(steps.std[-1]),
        draws=None if draws is None else (draws, jnp.zeros(len(jax.tree.leaves(draws)[0]))),
        particle_count=len(replicates) * replicates[0].log_weights.size,
        nan_count=step_info.nan_count.sum(axis=1),
        first_step=first_step,
        earlier_failure=failure,
    )
    return posterior, first_step + len(ys), drift
