"""Linear Gaussian problems of any size, from products with the Jacobian and its transpose.

With B the whitened Jacobian, the posterior precision of z is A = I + B'B. A draw solves
A z = xi + B' eta, for standard normal xi and eta. As A >= I, the norm of a residual bounds the
error of every linear output, in posterior sds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.linear_system import LinearSystem
from posterax.inference.solver.state import (
    Criterion,
    Settings,
    SolverState,
    Stage,
    assess_estimates,
    jit_step,
    stop_if_over_budget,
)
from posterax.inference.solver.statistics import Draws, SolverStatistics
from posterax.inference.solver.target import Target, map_halves
from posterax.numerics import preconditioning
from posterax.numerics.conjugate_gradients import (
    MAX_ITERATION_COUNT,
    Preconditioner,
    Solution,
    solve_rows,
)
from posterax.rng.counter import CounterRNG
from posterax.runtime import control_flow, platform
from posterax.stats.accumulator import Accumulator, Estimates
from posterax.stats.replicates import get_bessel_correction
from posterax.tracing.linearity import is_affine
from posterax.utils.pytree import ravel_tree
from posterax.utils.validation import get_float_dtype
from posterax.utils.xla import next_power_of_two

_MAX_ROUND_SIZE, _CPU_ROUND_ELEMENTS = 64, 2**22
_CPU_BATCH_ELEMENTS = 2**18  # of the rows that one thread solves together
_MIN_PROBE_COUNT = 32  # so that their standard error is reliable
_MAX_REFINEMENT_COUNT = 4
_MEAN_TOLERANCE, _DRAW_TOLERANCE = 0.1, 0.5  # times `tol`
_ROUNDING_SAFETY_FACTOR = 4


class SamplerState(NamedTuple):
    preconditioner: Preconditioner
    min_eigenvalue: Array  # of the preconditioned A
    mean: Array
    mean_error: Array  # in posterior sds, for any linear output; NaN before the mean is known
    log_peak: Array  # the log evidence, without the log determinant of the preconditioned A
    log_dets: Accumulator  # estimates of that log determinant, one from each probe


class _Refinement(NamedTuple):
    rows: Array  # the mean, and one draw's deviation from it
    mean_error: Array  # the last correction, in the norm of A
    draw_error: Array  # the first correction, likewise
    min_eigenvalue: Array
    is_converged: Array | bool
    step_count: Array
    cost: Array


class RoundInputs(NamedTuple):
    """For one half of a round."""

    rng: CounterRNG
    is_probing: Array
    min_eigenvalue: Array  # zero for probes, whose errors add up over all directions
    max_iterations: Array


def count_step_cost(target: Target, settings: Settings) -> int:
    """The budget that the first step needs, with one iteration in each solve."""
    return preconditioning.count_max_products(target.dim) + 4 * _get_round_size(target)


@jit_step
def init(target: Target, settings: Settings, state: SolverState) -> SamplerState:
    identity, nan = preconditioning.create_identity(target.dim), jnp.full((), jnp.nan, float)
    return SamplerState(identity, nan, jnp.zeros(target.dim), nan, nan, Accumulator.empty(1))


def step(
    target: Target, settings: Settings, state: SolverState, sampler: SamplerState
) -> tuple[SolverState, SamplerState]:
    """One round of draws, or of probes for the log determinant. The first finds the mean."""

    def run_round(carry: tuple[SolverState, SamplerState]) -> tuple[SolverState, SamplerState]:
        state, sampler = carry
        inputs = _plan_round(target, settings, state, sampler)
        shared = target, sampler.preconditioner, settings.tol
        halves = map_halves(target, _solve_half, shared, inputs)
        return _record_round(target, settings, state, sampler, inputs[0], *halves)

    carry = control_flow.run_if(
        jnp.isnan(sampler.mean_error),
        lambda carry: _find_mean(target, settings, *carry),
        (state, sampler),
    )
    return control_flow.run_if(_can_continue(carry[0]), run_round, carry)


def _get_round_size(target: Target) -> int:
    capacity = _CPU_ROUND_ELEMENTS if platform.is_cpu() else platform.get_max_array_size()
    width = max(target.dim, target.inputs.y.size)
    return max(2, min(_MAX_ROUND_SIZE, next_power_of_two(capacity // width)))


def _get_batch_size(target: Target) -> int:
    size = next_power_of_two(_CPU_BATCH_ELEMENTS // target.dim) if platform.is_cpu() else 2**30
    return min(size, target.chunk_size, _get_round_size(target) // 2)


def _get_iteration_limit(budget: Array, row_count: int) -> Array:
    return jnp.minimum(budget / row_count - 1, MAX_ITERATION_COUNT).astype(jnp.int32)


def _handle_failure(
    state: SolverState, has_failed: Array, is_budget_spent: Array, diagnostic: Array
) -> SolverState:
    state = state.set_criterion_if(has_failed, Criterion.LINEAR_SOLVE, diagnostic.astype(float))
    state = state._replace(is_stopped=state.is_stopped | (has_failed & is_budget_spent))
    return state.set_stage_if(has_failed & ~is_budget_spent, Stage.DONE)


@jit_step
def _can_continue(state: SolverState) -> Array:
    return state.is_in_stage(Stage.MATRIX_FREE) & ~state.is_stopped


@jit_step
def _find_mean(
    target: Target, settings: Settings, state: SolverState, sampler: SamplerState
) -> tuple[SolverState, SamplerState]:
    """By iterative refinement, whose last correction measures the error that rounding leaves.

    A draw is refined beside the mean, as the rounds trust their recursive residuals.
    """
    system, tolerance = LinearSystem.from_target(target), _MEAN_TOLERANCE * settings.tol
    fit = preconditioning.fit_preconditioner(
        system.apply_precision, target.dim, settings.tol, _get_batch_size(target)
    )
    state = state.add_evaluations(fit.product_count)
    budget = state.get_remaining_budget(settings) - 2 * _get_round_size(target)
    perturbation = system.draw_perturbations(state.rng, 1)[0]

    def refine_rows(carry: _Refinement) -> _Refinement:
        mean, draw = carry.rows
        misfits = jnp.stack([system.compute_residual(mean), -system.apply_jacobian(draw)])
        residuals = jax.vmap(system.apply_transpose)(misfits) - carry.rows
        residuals = residuals.at[1].add(perturbation)
        limit = _get_iteration_limit(budget - carry.cost, 2)
        solution = solve_rows(
            system.apply_precision, fit.preconditioner, residuals, tolerance, limit
        )
        errors = jnp.sqrt(abs(jnp.sum(solution.rows * residuals, axis=1)))
        return _Refinement(
            carry.rows + solution.rows,
            errors[0],
            jnp.where(carry.step_count == 1, errors[1], carry.draw_error),
            jnp.where(carry.step_count == 0, solution.min_eigenvalues[1], carry.min_eigenvalue),
            solution.is_converged.all(),
            carry.step_count + 1,
            carry.cost + 2 * (solution.iteration_count + 1).astype(float),
        )

    def should_refine(carry: _Refinement) -> Array:
        is_needed = (carry.step_count < 2) | (carry.mean_error > settings.tol / 2)
        return carry.is_converged & is_needed & (carry.step_count < _MAX_REFINEMENT_COUNT)

    zero = jnp.zeros(())
    initial = _Refinement(jnp.zeros((2, target.dim)), zero, zero, zero, True, jnp.int32(0), zero)
    result = lax.while_loop(should_refine, refine_rows, initial)
    mean, error = result.rows[0], jnp.maximum(result.mean_error, result.draw_error)
    likelihood = target.centre_at(mean).likelihood
    log_peak = likelihood.offset - jnp.sum(mean**2) / 2 + fit.preconditioner.log_det
    has_nan = jnp.isnan(target.centre_at(jnp.zeros_like(mean)).likelihood.centre.sum())
    has_nan |= jnp.isnan(perturbation.sum()) & ~jnp.isnan(target.likelihood.offset)
    state = state._replace(
        rng=state.rng.advance(),
        nan_count=has_nan.astype(jnp.int32),
        estimate_stage=jnp.int32(Stage.MATRIX_FREE),
        min_log_evidence=jnp.full_like(error, jnp.finfo(get_float_dtype()).min),
    ).add_evaluations(result.cost + 1)
    has_failed = ~(result.is_converged & (error <= settings.tol))
    state = _handle_failure(state, has_failed, result.cost + 2 > budget, result.cost / 2)
    mean_error = jnp.where(has_failed, jnp.nan, jnp.maximum(result.mean_error, tolerance))
    state = state._replace(initial_cost=state.evaluation_count.value)
    return state, SamplerState(
        fit.preconditioner, result.min_eigenvalue, mean, mean_error, log_peak, sampler.log_dets
    )


@jit_step
def _plan_round(
    target: Target, settings: Settings, state: SolverState, sampler: SamplerState
) -> list[RoundInputs]:
    is_probing = (sampler.log_dets.size.value < _MIN_PROBE_COUNT) | (state.mean_cost < jnp.inf)
    limit = _get_iteration_limit(state.get_remaining_budget(settings), _get_round_size(target))
    min_eigenvalue = jnp.where(is_probing, 0.0, sampler.min_eigenvalue)
    return [RoundInputs(state.rng.advance(i), is_probing, min_eigenvalue, limit) for i in (1, 2)]


def _solve_half(
    shared: tuple[Target, Preconditioner, Array], _: None, inputs: RoundInputs
) -> tuple[None, Solution]:
    target, preconditioner, tolerance = shared
    system, size = LinearSystem.from_target(target), _get_batch_size(target)

    def solve_batch(start: Array) -> Solution:
        def draw_probes() -> Array:
            signs = jnp.sign(inputs.rng.draw_normals(size, target.dim, start))
            return preconditioner.apply_inverse_transpose(signs)

        rows = lax.cond(
            inputs.is_probing,
            draw_probes,
            lambda: system.draw_perturbations(inputs.rng, size, start),
        )
        return solve_rows(
            system.apply_precision,
            preconditioner,
            rows,
            _DRAW_TOLERANCE * tolerance,
            inputs.max_iterations,
            min_eigenvalue=inputs.min_eigenvalue,
        )

    return None, lax.map(solve_batch, jnp.arange(0, _get_round_size(target) // 2, size))


@jit_step
def _record_round(
    target: Target,
    settings: Settings,
    state: SolverState,
    sampler: SamplerState,
    inputs: RoundInputs,
    *halves: Solution,
) -> tuple[SolverState, SamplerState]:
    solution, size = jax.tree.map(lambda *parts: jnp.stack(parts), *halves), _get_round_size(target)
    log_weights, is_converged = jnp.zeros(size), solution.is_converged.all()

    def add_draws() -> tuple[SolverStatistics, Accumulator]:
        z = sampler.mean[None] + solution.rows.reshape(size, -1)
        draws = Draws(z, log_weights, jnp.zeros(size, jnp.int32))
        return state.statistics.add_independent_draws(target, draws, state.rng), sampler.log_dets

    def add_probes() -> tuple[SolverStatistics, Accumulator]:
        new = Accumulator.from_draws(log_weights, solution.log_forms.reshape(size, 1))
        return state.statistics, sampler.log_dets.merge(new)

    index = jnp.where(is_converged, inputs.is_probing.astype(jnp.int32), 2)
    statistics, log_dets = lax.switch(
        index, [add_draws, add_probes, lambda: (state.statistics, sampler.log_dets)]
    )
    sampler = sampler._replace(log_dets=log_dets)
    cost = (solution.iteration_count + 1).astype(float).sum() * _get_batch_size(target)
    state = state._replace(statistics=statistics, rng=state.rng.advance(3)).add_evaluations(cost)
    estimates, mcse = _compute_estimates(target, state, sampler)
    state, is_met = assess_estimates(state, settings, Stage.MATRIX_FREE, estimates)
    state = state._replace(estimates=estimates._replace(mcse=mcse))
    state = stop_if_over_budget(state, settings, estimates.ess >= _MAX_ROUND_SIZE)
    state = state.set_stage_if(is_met & is_converged, Stage.DONE)
    iteration_count = solution.iteration_count.max()
    is_limited = (iteration_count == inputs.max_iterations) & (
        iteration_count < MAX_ITERATION_COUNT
    )
    return _handle_failure(state, ~is_converged, is_limited, iteration_count), sampler


def _compute_estimates(
    target: Target, state: SolverState, sampler: SamplerState
) -> tuple[Estimates, Array]:
    """Return estimates whose `mcse` is the error to hold to `tol`, and the error of their mean.

    The mean of a linear output is known, so the error that limits it is that of its std.
    """
    estimates, log_det = state.statistics.compute_estimates(), sampler.log_dets.compute_estimates()
    log_evidence = sampler.log_peak - log_det.mean[0] / 2
    rounding = jnp.finfo(get_float_dtype()).eps * (abs(sampler.log_peak) + abs(log_det.mean[0]))
    rounding = _ROUNDING_SAFETY_FACTOR * (rounding + state.likelihood.estimate_rounding_error())
    error = log_det.mcse[0] / 2 * get_bessel_correction(_MIN_PROBE_COUNT) ** 0.5
    estimates = estimates._replace(
        log_evidence=log_evidence, log_evidence_se=jnp.hypot(error, rounding + sampler.mean_error)
    )
    if not is_affine(target.inputs.compute_output_from_z, sampler.mean):
        return estimates, estimates.mcse
    mean = ravel_tree(target.inputs.compute_output_from_z(sampler.mean))
    std = jnp.hypot(estimates.std, estimates.mean - mean)
    mcse = jnp.maximum(sampler.mean_error * std, jnp.finfo(get_float_dtype()).eps / 2 * abs(mean))
    return estimates._replace(mean=mean, std=std, mcse=std * lax.rsqrt(2 * estimates.ess)), mcse
