"""Importance sampling from the mixture, which adapts while its weights are inefficient."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.solver import curvature, importance_round
from posterax.inference.solver.mixture import Mixture
from posterax.inference.solver.objective import Objective
from posterax.inference.solver.state import (
    Criterion,
    Settings,
    SolverState,
    Stage,
    jit_step,
    stop_if_over_budget,
)
from posterax.inference.solver.statistics import Draws
from posterax.inference.solver.target import Target
from posterax.runtime import control_flow
from posterax.utils.xla import fast_matmul

_MAX_PARETO_K = 0.7
_MIN_EFFICIENCY = 0.1  # ESS for each draw of nonzero weight
_TARGET_EFFICIENCIES = 0.3, 0.15  # below which the mixture adapts: at first, and again
_MAX_ADAPTATION_COUNT = 3
_MIN_MOMENT_ESS = 16  # beyond the rank squared, for weighted moments to replace the gradient fit
_MAX_CONTRACTION = 3.0  # of an axis in a refit, beyond which the mode is on a curved ridge
_MAX_VARIANCE_RATIO = 4.0  # of the posterior to its component, beyond which the mixture adapts
_MAX_BOUNDED_WEIGHT = 16  # times the mean weight: Pareto k means little for weights within it
_NEXT_STAGES = {"adaptive": Stage.DONE, "importance": Stage.PRIOR}
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 2, 16  # before low efficiency, or Pareto k, ends the stage
_TAIL_ROUND_COUNT = 4  # the minimum, unless Pareto k shows the weights to be bounded


class ImportanceTotals(NamedTuple):
    adaptation_count: Array
    round_count: Array  # since the last adaptation
    nonzero_count: Array  # draws of nonzero weight in those rounds


count_step_cost = importance_round.get_min_size


def init(target: Target, settings: Settings, state: SolverState) -> ImportanceTotals:
    return ImportanceTotals(np.int32(0), np.int32(0), np.zeros((), settings.tol.dtype))  # type: ignore[arg-type]


def step(
    target: Target, settings: Settings, state: SolverState, totals: ImportanceTotals
) -> tuple[SolverState, ImportanceTotals]:
    """One round of draws, and an adaptation if it is needed."""
    size = importance_round.choose_size(target, settings, state, totals.round_count)
    state, totals, draws, needs_adaptation = _draw_round(target, settings, state, totals, size)
    return control_flow.run_if(
        needs_adaptation, lambda pair: _adapt(target, settings, *pair, draws), (state, totals)
    )


@partial(jit_step, static_argnums=4)
def _draw_round(
    target: Target, settings: Settings, state: SolverState, totals: ImportanceTotals, size: int
) -> tuple[SolverState, ImportanceTotals, Draws, Array]:
    state = state.clear_statistics_if(totals.round_count == 0)
    state, draws, is_met = importance_round.add_round(
        target, settings, state, Stage.IMPORTANCE, size
    )
    totals = totals._replace(
        round_count=totals.round_count + 1,
        nonzero_count=totals.nonzero_count + jnp.sum(draws.log_weights > -jnp.inf, dtype=float),
    )
    state, needs_adaptation = _assess_round(target, settings, state, totals, draws, is_met)
    return state, totals, draws, needs_adaptation


def _is_underdispersed(mixture: Mixture, draws: Draws) -> Array | bool:
    """Whether a single mode's posterior is much wider than its component, along any axis."""
    if not mixture.is_low_rank:  # too few draws are effective to match moments
        return False
    squares = mixture.get_component(0).whiten(mixture.subspace.project(draws.z)) ** 2
    variance_ratio = fast_matmul(jax.nn.softmax(draws.log_weights), squares).max()
    return (mixture.mode_count == 1) & (variance_ratio > _MAX_VARIANCE_RATIO)


def _assess_round(
    target: Target,
    settings: Settings,
    state: SolverState,
    totals: ImportanceTotals,
    draws: Draws,
    is_met: Array,
) -> tuple[SolverState, Array]:
    """Accept, continue, adapt, or pass to the next stage."""
    statistics, estimates, mode_count = state.statistics, state.estimates, state.mixture.mode_count
    efficiency, pareto_k = estimates.ess / totals.nonzero_count, statistics.compute_pareto_k()
    max_weight = totals.nonzero_count / statistics.draws.moments.total.value[0, 0]
    has_light_tail = (pareto_k < _MAX_PARETO_K) | (max_weight < _MAX_BOUNDED_WEIGHT)
    is_efficient = ~(efficiency < _MIN_EFFICIENCY)
    # Several components along one ridge are efficient even if they miss its ends.
    is_covering = state.has_all_modes & ~(state.is_curved & (mode_count > 1))
    # Until a long tail has been drawn from, the errors look smaller than they are.
    is_explored = (totals.round_count >= _TAIL_ROUND_COUNT) | ~(pareto_k >= 0)
    is_explored |= not state.mixture.is_low_rank
    is_trusted = has_light_tail & is_efficient & is_covering & is_explored
    state = state.set_criterion_if(state.is_acceptable & ~is_trusted, Criterion.WEIGHTS, pareto_k)

    cost = mode_count.astype(float) * curvature.count_refit_cost(target)
    can_adapt = cost + count_step_cost(target, settings) <= state.get_remaining_budget(settings)
    can_adapt &= (totals.adaptation_count < _MAX_ADAPTATION_COUNT) & (mode_count > 0)
    # The widest members then cover little more than the bulk, and the tails go unsampled.
    is_narrow = _is_underdispersed(state.mixture, draws) & can_adapt
    is_accepted = is_met & is_trusted & ~is_narrow
    target_efficiency = jnp.where(totals.adaptation_count == 0, *_TARGET_EFFICIENCIES)
    needs_adaptation = (efficiency < target_efficiency) | (is_met & ~has_light_tail) | is_narrow
    needs_adaptation &= can_adapt & ~is_accepted & is_covering
    # One heavy weight may lower the efficiency for a few rounds.
    progress = jnp.minimum(totals.round_count.astype(float) / _MAX_ROUND_COUNT, 1)
    is_rejected = efficiency < _MIN_EFFICIENCY * progress
    is_rejected &= totals.round_count >= _MIN_ROUND_COUNT
    is_rejected |= ~has_light_tail & is_met & (totals.round_count >= _MAX_ROUND_COUNT)
    is_rejected = (is_rejected & ~needs_adaptation) | ~is_covering
    if settings.method not in ("auto", "adaptive"):  # this round only bounds the evidence
        is_rejected, is_accepted, needs_adaptation = jnp.array([True, False, False])

    is_projectable = ~needs_adaptation & ~is_rejected & (totals.round_count >= _MAX_ROUND_COUNT)
    state = stop_if_over_budget(state, settings, is_projectable)
    state = state.set_criterion_if(is_rejected, Criterion.WEIGHTS, pareto_k)
    state = state.raise_evidence_bound(estimates.log_evidence, estimates.log_evidence_se)
    state = state.set_stage_if(is_rejected, _NEXT_STAGES.get(settings.method, Stage.SMC))
    if target.use_gradients and settings.method in ("auto", "hmc"):
        use_chains = (state.has_all_modes & (mode_count > 0)) | (settings.method == "hmc")
        state = state.set_stage_if(is_rejected & use_chains, Stage.CHAINS)
    return state.set_stage_if(is_accepted | state.is_failed(settings), Stage.DONE), needs_adaptation


@jit_step
def _adapt(
    target: Target, settings: Settings, state: SolverState, totals: ImportanceTotals, draws: Draws
) -> tuple[SolverState, ImportanceTotals]:
    """Refit each component, and then the proportions. Weighted moments also cover a skewed mode."""
    objective = Objective(target.with_likelihood(state.likelihood), state.mixture.subspace)

    points, weights = objective.subspace.project(draws.z), jax.nn.softmax(draws.log_weights)
    min_ess = points.shape[1] ** 2 + _MIN_MOMENT_ESS
    use_moments = (min_ess * fast_matmul(weights, weights) < 1) & (state.mixture.mode_count == 1)

    def refit_slot(slot: Array, carry: tuple[Mixture, Array]) -> tuple[Mixture, Array]:
        old = carry[0].get_component(slot)
        new = lax.cond(
            use_moments,
            lambda: old.match_moments(points, weights).select_if_valid(True, old),
            lambda: curvature.refit_gaussian(objective, old),
        )
        contraction = jnp.linalg.norm(fast_matmul(new.inverse, old.factor), axis=0).max()
        return carry[0].set_component(slot, new), jnp.maximum(carry[1], contraction)

    carry = state.mixture, jnp.zeros(())
    mixture, contraction = lax.fori_loop(jnp.int32(0), state.mixture.mode_count, refit_slot, carry)
    state = state._replace(mixture=mixture.fit_proportions(draws.z, draws.log_weights))
    cost = jnp.where(use_moments, 0, mixture.mode_count) * curvature.count_refit_cost(target)
    state = state._replace(is_curved=state.is_curved | (contraction > _MAX_CONTRACTION))
    totals = ImportanceTotals(totals.adaptation_count + 1, jnp.int32(0), jnp.zeros(()))
    return state.add_evaluations(cost), totals
