"""The mode search: batches of starts, optimized together until each is assigned to a mode.

The candidate is the unassigned start of highest density. Once it converges, every start with a
descending line segment to it is assigned to its mode. In low dimension each start is
preconditioned by its own curvature, and otherwise by the candidate's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.solver import curvature, descent
from posterax.inference.solver.mixture import Mixture
from posterax.inference.solver.objective import (
    Objective,
    compute_potential,
    count_gradient_cost,
    get_rank,
)
from posterax.inference.solver.pilot import (
    Plateau,
    draw_pilot,
    is_bounded_by_data,
    is_gain_significant,
)
from posterax.inference.solver.state import (
    MIN_PARTICLE_COUNT,
    Criterion,
    Settings,
    SolverState,
    Stage,
    jit_step,
    select_tree,
)
from posterax.inference.solver.target import Target
from posterax.numerics.low_rank_gaussian import (
    RANK,
    DenseGaussian,
    Subspace,
    find_leading_directions,
)
from posterax.runtime import control_flow, platform
from posterax.utils.xla import next_power_of_two

_INITIAL_SCALE = 1e-3  # prior sds: curvature is first measured within even a narrow mode
_BOOST_EXPONENT = 1e3  # of the likelihood in the first iteration, for its highest starts
_MIN_DECREASE = 0.05  # nats in one iteration, below which the candidate has converged
_MAX_CANDIDATE_ITERATIONS = 20
_MAX_IDLE_ITERATIONS = 24  # since the last new mode, after which the other starts are dropped
_MAX_OWN_CURVATURE_RANK, _MAX_OWN_CURVATURE_COST = 32, 64  # the cost is in evaluations
_STEP_COUNTS = {True: 4, False: 8}  # for each iteration, with and without a start's own curvature
_ITERATION_COST = 1024  # evaluations, which sets the number of starts
_MIN_START_COUNT, _MAX_START_COUNT = 16, 128
_PATH_FRACTIONS = np.array([0.03, 0.13, 0.37, 0.71])  # where a segment is tested for a barrier
_MIN_BARRIER = 0.3  # nats
_MIN_LOG_MASS = -12.0  # of a mode, relative to the largest
_STARTS_PER_MODE = 32  # beyond the first: each mode found suggests that there are others
_PLATEAU_DRAW_COUNT, _MAX_DRAW_COUNT = 2**15, 2**19
_BASIS_DRAW_COUNT = 2 * RANK
_GRADIENT_EPSILON = 1e-30  # avoids division by zero when normalizing a zero gradient
_BATCHED_DIVISOR = 4  # of the pilot size and the start count, for a row of `solve_batch`


class StartBatch(NamedTuple):
    points: Array
    potentials: Array
    is_active: Array  # not yet assigned to a mode
    is_converged: Array
    preconditioners: DenseGaussian  # stacked: one, or one for each start
    iteration: Array
    curvature_iteration: Array  # since the preconditioners were reset
    candidate_iteration: Array
    idle_iteration: Array
    plateau: Plateau | None


class SearchCarry(NamedTuple):
    state: SolverState
    batch: StartBatch
    can_iterate: Array


def get_start_count(target: Target, settings: Settings) -> int:
    count = _MIN_START_COUNT
    if _has_own_curvature(target):
        count = next_power_of_two(_ITERATION_COST // _count_start_cost(target))
    if settings.is_batched:
        return min(
            max(count // _BATCHED_DIVISOR, _MIN_START_COUNT), _MAX_START_COUNT // _BATCHED_DIVISOR
        )
    min_count = 2 * _MIN_START_COUNT if target.use_gradients else _MIN_START_COUNT
    count = min(max(count, min_count), _MAX_START_COUNT)
    return count * settings.particle_count // MIN_PARTICLE_COUNT


def count_step_cost(target: Target, settings: Settings) -> int:
    """The least budget with which `step` can run."""
    return _get_pilot_size(settings) + _BASIS_DRAW_COUNT * _needs_basis(target) + 1


def init(target: Target, settings: Settings, state: SolverState) -> np.int32:
    """The stage's own state is its count of batches."""
    return np.int32(0)


def step(
    target: Target, settings: Settings, state: SolverState, batch_count: Array
) -> tuple[SolverState, Array]:
    """One batch of starts."""
    state, batch, _ = control_flow.run_while(
        lambda carry: carry.can_iterate,
        lambda carry: _iterate_batch(target, settings, carry.state, carry.batch),
        _start_batch(target, settings, state),
    )
    return _finish_batch(target, settings, state, batch, batch_count)


def _get_pilot_size(settings: Settings) -> int:
    return settings.particle_count // (_BATCHED_DIVISOR if settings.is_batched else 1)


def _needs_basis(target: Target) -> bool:
    return target.use_gradients and get_rank(target) < target.dim


def _count_path_cost(batch: StartBatch, mixture: Mixture) -> int:
    return (len(batch.points) + 1) * _PATH_FRACTIONS.size + mixture.slot_count


def _has_own_curvature(target: Target) -> bool:
    is_affordable = curvature.count_update_cost(target) <= _MAX_OWN_CURVATURE_COST
    return is_affordable and get_rank(target) <= _MAX_OWN_CURVATURE_RANK


def _count_start_cost(target: Target) -> int:
    """Return the evaluations of one start in one iteration."""
    has_own_curvature = _has_own_curvature(target)
    cost = _STEP_COUNTS[has_own_curvature] * count_gradient_cost(target)
    return cost + has_own_curvature * curvature.count_update_cost(target)


def _count_descent_cost(target: Target, batch: StartBatch) -> int:
    shared_cost = 0 if _has_own_curvature(target) else curvature.count_update_cost(target)
    return 1 + shared_cost + len(batch.points) * _count_start_cost(target)


def _create_preconditioners(target: Target, start_count: int) -> DenseGaussian:
    gaussian = DenseGaussian.create_isotropic(get_rank(target), _INITIAL_SCALE)
    return gaussian.replicate(start_count if _has_own_curvature(target) else 1)


def _map_starts[T](function: Callable[[T], T], rows: T) -> T:
    """In sequence on the CPU, where a batch of factorizations would block other threads."""
    return lax.map(function, rows) if platform.is_cpu() else jax.vmap(function)(rows)


def _can_iterate(
    target: Target, settings: Settings, state: SolverState, batch: StartBatch
) -> Array:
    cost = _count_descent_cost(target, batch) + _count_path_cost(batch, state.mixture) + 1
    has_capacity = state.mixture.mode_count < state.mixture.slot_count
    has_capacity &= (batch.idle_iteration < _MAX_IDLE_ITERATIONS) & ~state.is_failed(settings)
    return batch.is_active.any() & has_capacity & (cost <= state.get_remaining_budget(settings))


@jit_step
def _start_batch(target: Target, settings: Settings, state: SolverState) -> SearchCarry:
    size, mixture = _get_pilot_size(settings), state.mixture
    pilot = draw_pilot(target, state.rng, size)
    if _needs_basis(target):
        best = lax.top_k(pilot.log_likelihood.astype(jnp.float32), _BASIS_DRAW_COUNT)[1]
        gradients = target.create_particles(pilot.z[best]).gradient
        assert gradients is not None
        basis = find_leading_directions(
            gradients / (abs(gradients).max(1, keepdims=True) + _GRADIENT_EPSILON)
        )
        subspace = select_tree(mixture.mode_count == 0, Subspace(basis), mixture.subspace)
        mixture = mixture._replace(subspace=subspace)
    log_evidence, error = pilot.estimate_log_evidence()
    state = state._replace(
        rng=state.rng.advance(), nan_count=state.nan_count + pilot.nan_count, mixture=mixture
    ).add_evaluations(count_step_cost(target, settings) - 1)
    state = state.raise_evidence_bound(log_evidence + target.likelihood.offset, error)

    indices = pilot.select_starts(get_start_count(target, settings))
    potentials = compute_potential(pilot.z[indices], pilot.log_likelihood[indices])
    is_needed = is_gain_significant(-log_evidence, size // 2) | (not is_bounded_by_data(target))
    zero = jnp.int32(0)
    batch = StartBatch(
        mixture.subspace.project(pilot.z[indices]),
        potentials,
        (potentials < jnp.inf) & is_needed,
        jnp.zeros(len(indices), bool),
        _create_preconditioners(target, len(indices)),
        iteration=zero,
        curvature_iteration=zero,
        candidate_iteration=zero,
        idle_iteration=zero,
        plateau=pilot.plateau,
    )
    return SearchCarry(state, batch, _can_iterate(target, settings, state, batch))


@jit_step
def _iterate_batch(
    target: Target, settings: Settings, state: SolverState, batch: StartBatch
) -> SearchCarry:
    has_own_curvature = _has_own_curvature(target)
    best = jnp.argmin(jnp.where(batch.is_active, batch.potentials, jnp.inf))
    objective = Objective(target, state.mixture.subspace).centre_at(batch.points[best])
    # A start that has converged takes priority over slow ones in a known mode's basin.
    is_eligible = (
        batch.is_active & batch.is_converged & (state.mixture.mode_count > 0) & has_own_curvature
    )
    candidate = jnp.where(
        is_eligible.any(), jnp.argmin(jnp.where(is_eligible, batch.potentials, jnp.inf)), best
    )
    preconditioner_indices = jnp.arange(len(batch.points)) if has_own_curvature else candidate[None]
    gaussians = _map_starts(
        partial(curvature.update_curvature, objective),
        batch.preconditioners._replace(mean=batch.points[preconditioner_indices]),
    )
    is_boosted = (jnp.arange(len(batch.points)) < len(batch.points) // 8) & (batch.iteration == 0)
    exponents = jnp.where(is_boosted, _BOOST_EXPONENT, jnp.ones(len(batch.points)))
    result, info = descent.minimize_potential(
        objective, batch.points, gaussians.factor, exponents, _STEP_COUNTS[has_own_curvature]
    )

    potentials = compute_potential(result.points, result.log_likelihood)
    has_gradient = info.has_gradient | (batch.iteration > 0)
    batch = batch._replace(
        points=result.points,
        potentials=potentials,
        is_active=batch.is_active & (potentials < jnp.inf) & has_gradient,
        is_converged=(batch.curvature_iteration > 0) & (info.decrease < _MIN_DECREASE),
        preconditioners=gaussians._replace(mean=result.points[preconditioner_indices]),
        iteration=batch.iteration + 1,
        curvature_iteration=batch.curvature_iteration + 1,
        candidate_iteration=batch.candidate_iteration + 1,
        idle_iteration=batch.idle_iteration + 1,
    )
    is_converged = batch.is_converged[candidate] | (
        batch.candidate_iteration >= _MAX_CANDIDATE_ITERATIONS
    )
    is_converged &= batch.is_active[candidate]
    mixture, batch = lax.cond(
        is_converged,
        lambda: _record_mode(objective, state.mixture, batch, candidate),
        lambda: (state.mixture, batch),
    )
    path_cost = jnp.where(is_converged, _count_path_cost(batch, mixture), 0)
    state = state._replace(
        likelihood=objective.target.likelihood,
        mixture=mixture,
        has_gradient=state.has_gradient | has_gradient,
    ).add_evaluations(_count_descent_cost(target, batch) + path_cost)
    return SearchCarry(state, batch, _can_iterate(target, settings, state, batch))


def _record_mode(
    objective: Objective, mixture: Mixture, batch: StartBatch, candidate: Array
) -> tuple[Mixture, StartBatch]:
    """Store the candidate's mode unless it is known or negligible, and assign starts to it."""
    has_own_curvature = _has_own_curvature(objective.target)
    gaussian = jax.tree.map(
        lambda leaf: leaf[candidate if has_own_curvature else 0], batch.preconditioners
    )
    modes, start_count = mixture.components, len(batch.points)
    offsets = jnp.sum(modes.inverse * (gaussian.mean[None] - modes.mean)[:, None], axis=2)
    distances = jnp.where(mixture.is_active, jnp.sum(offsets**2, axis=1), jnp.inf)
    nearest = jnp.argmin(distances).astype(jnp.int32)

    origins = jnp.concatenate([batch.points, modes.mean[nearest][None]])
    fractions = jnp.asarray(_PATH_FRACTIONS, float)[:, None, None]
    paths = origins[None] + fractions * (gaussian.mean[None] - origins)[None]
    points = jnp.concatenate([modes.mean, lax.collapse(paths, 0, 2)])
    potentials = compute_potential(points, objective.evaluate(points))
    mode_potentials, path_potentials = jnp.split(potentials, [mixture.slot_count])
    path_potentials, candidate_potential = (
        path_potentials.reshape(-1, start_count + 1),
        batch.potentials[candidate],
    )

    profiles = jnp.concatenate([batch.potentials[None], path_potentials[:, :-1]])
    is_assigned = jnp.diff(profiles, axis=0).max(axis=0) < _MIN_BARRIER
    barrier = path_potentials[:, -1].max() - jnp.maximum(
        candidate_potential, mode_potentials[nearest]
    )
    is_known = (mixture.mode_count > 0) & ((barrier < _MIN_BARRIER) | (distances[nearest] < 1))
    is_stored = ~is_known | (candidate_potential < mode_potentials[nearest])
    slot = jnp.where(
        is_stored, jnp.where(is_known, nearest, mixture.mode_count), mixture.slot_count
    )

    modes = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), modes, gaussian)
    potentials = jnp.where(mixture.is_active, mode_potentials, jnp.inf)
    log_masses = modes.log_det - potentials.at[slot].set(candidate_potential, mode="drop")
    log_masses, order = lax.top_k(
        (log_masses - log_masses.max()).astype(jnp.float32), len(mode_potentials)
    )
    count = jnp.sum(log_masses > _MIN_LOG_MASS, dtype=jnp.int32)
    modes = jax.tree.map(lambda leaf: leaf[order], modes)
    is_new = ~is_known & jnp.any((order == slot) & (log_masses > _MIN_LOG_MASS))
    mixture = mixture._replace(components=modes, mode_count=count)
    batch = batch._replace(
        is_active=(batch.is_active & ~is_assigned).at[candidate].set(False),
        candidate_iteration=jnp.int32(0),
        idle_iteration=jnp.where(is_new, 0, batch.idle_iteration),
    )
    if not has_own_curvature:
        preconditioners = _create_preconditioners(objective.target, start_count)
        batch = batch._replace(preconditioners=preconditioners, curvature_iteration=jnp.int32(0))
    return mixture.set_masses(jnp.exp(log_masses).astype(float), mixture.initial_proportions), batch


@jit_step
def _finish_batch(
    target: Target, settings: Settings, state: SolverState, batch: StartBatch, batch_count: Array
) -> tuple[SolverState, Array]:
    def align_slot(slot: Array, mixture: Mixture) -> Mixture:
        return mixture.set_component(slot, mixture.get_component(slot))

    mixture = lax.fori_loop(jnp.int32(0), state.mixture.mode_count, align_slot, state.mixture)
    best_start = batch.points[jnp.argmin(batch.potentials)]
    best = jnp.where(mixture.mode_count > 0, mixture.components.mean[0], best_start)
    likelihood = Objective(target, mixture.subspace).centre_at(best).target.likelihood
    is_truncated = mixture.mode_count == mixture.slot_count
    is_stopped = (
        batch.is_active.any() & ~is_truncated & (batch.idle_iteration < _MAX_IDLE_ITERATIONS)
    )
    state = state._replace(
        likelihood=likelihood, mixture=mixture, has_all_modes=~is_truncated, is_stopped=is_stopped
    ).add_evaluations(1)

    batch_count += (~is_stopped).astype(jnp.int32)
    draw_count = batch_count.astype(float) * (_get_pilot_size(settings) / 2)
    needs_starts = batch_count * len(batch.points) < _STARTS_PER_MODE * (mixture.mode_count - 1)
    needs_fit = needs_draws = ~(state.min_log_evidence > -jnp.inf)
    if batch.plateau is not None:
        y, signal = target.inputs.y, likelihood.centre.ravel()
        gain = batch.plateau.compute_gain(likelihood, y, signal)
        needs_fit |= is_gain_significant(gain, draw_count)
        state = state.set_criterion_if(
            is_gain_significant(gain, draw_count), Criterion.PLATEAU, gain
        )
        gain = batch.plateau.compute_gain(likelihood, y, batch.plateau.signal)
        needs_draws = is_gain_significant(gain, draw_count) & (draw_count < _PLATEAU_DRAW_COUNT / 2)
    state = state.set_criterion_if(~needs_fit, Criterion.SEARCH, mixture.mode_count.astype(float))
    is_complete = is_truncated | ~(is_stopped | needs_starts | needs_draws | needs_fit)
    is_exhausted = needs_fit & (draw_count >= _MAX_DRAW_COUNT / 2)
    state = state.set_stage_if(is_complete, Stage.IMPORTANCE)
    is_final = is_exhausted | (is_complete & state.is_imprecise) | state.is_failed(settings)
    return state.set_stage_if(is_final, Stage.DONE), batch_count
