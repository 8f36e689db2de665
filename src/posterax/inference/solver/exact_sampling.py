"""Independent draws from a linear Gaussian posterior, for outputs that are not linear."""

import jax.numpy as jnp

from posterax.inference.linear_gaussian import LinearGaussianPosterior
from posterax.inference.solver.state import (
    Settings,
    SolverState,
    Stage,
    assess_estimates,
    jit_step,
    stop_if_over_budget,
)
from posterax.inference.solver.statistics import Draws
from posterax.inference.solver.target import Target
from posterax.results.status import Status

_PROJECTION_ROUND_COUNT = 16  # before the projected cost can stop the run


def count_step_cost(target: Target, settings: Settings) -> int:
    return settings.particle_count


@jit_step
def init(target: Target, settings: Settings, state: SolverState) -> LinearGaussianPosterior:
    return LinearGaussianPosterior.from_problem(target.inputs.problem, target.inputs.y)


@jit_step
def step(
    target: Target, settings: Settings, state: SolverState, exact: LinearGaussianPosterior
) -> tuple[SolverState, LinearGaussianPosterior]:
    size = settings.particle_count
    draws = Draws(exact.sample(state.rng, size), jnp.zeros(size), jnp.zeros(size, jnp.int32))
    statistics = state.statistics.add_independent_draws(target, draws, state.rng.advance())
    state = state._replace(statistics=statistics, rng=state.rng.advance(2)).add_evaluations(size)
    estimates = statistics.compute_estimates(exact.log_evidence)
    state, is_met = assess_estimates(state, settings, Stage.EXACT, estimates)
    state = stop_if_over_budget(state, settings, estimates.ess >= _PROJECTION_ROUND_COUNT * size)
    state = state._replace(status=exact.status)
    return state.set_stage_if(is_met | (exact.status != Status.OK.value), Stage.DONE), exact
