"""Importance sampling from the prior: on request, or on a ridge that chains cannot cross."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.solver import importance_round
from posterax.inference.solver.state import (
    Settings,
    SolverState,
    Stage,
    jit_step,
    stop_if_over_budget,
)
from posterax.inference.solver.target import Target

_MIN_EFFICIENCY = 5e-5  # below it, SMC needs fewer evaluations
_TRIAL_ROUND_COUNT = 48  # before the efficiency and the projected cost are assessed

count_step_cost = importance_round.get_min_size


def init(target: Target, settings: Settings, state: SolverState) -> np.int32:
    """The stage's own state is its count of rounds."""
    return np.int32(0)


def step(
    target: Target, settings: Settings, state: SolverState, round_count: Array
) -> tuple[SolverState, Array]:
    size = importance_round.choose_size(target, settings, state, round_count)
    return _draw_round(target, settings, state, round_count, size)


@partial(jit_step, static_argnums=4)
def _draw_round(
    target: Target, settings: Settings, state: SolverState, round_count: Array, size: int
) -> tuple[SolverState, Array]:
    mixture = state.mixture
    state = state.clear_statistics_if(round_count == 0)._replace(mixture=mixture.clear())
    state, _, is_met = importance_round.add_round(target, settings, state, Stage.PRIOR, size)
    state, is_projectable = state._replace(mixture=mixture), round_count >= _TRIAL_ROUND_COUNT
    if settings.method == "auto":
        # `target` is centred on the data, so this is the evidence over the maximum likelihood.
        min_efficiency = jnp.exp(state.estimates.log_evidence - target.likelihood.offset)
        is_inefficient = ~(min_efficiency > _MIN_EFFICIENCY) & (round_count == _TRIAL_ROUND_COUNT)
        state = state.set_stage_if(is_inefficient, Stage.SMC)
        is_projectable &= ~is_inefficient
    state = stop_if_over_budget(state, settings, is_projectable)
    return state.set_stage_if(is_met | state.is_failed(settings), Stage.DONE), round_count + 1
