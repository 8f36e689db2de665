"""One round of importance sampling from the state's mixture."""

import jax.numpy as jnp
from jax import Array

from posterax.inference.solver.state import Settings, SolverState, Stage, assess_estimates
from posterax.inference.solver.statistics import Draws
from posterax.inference.solver.target import Target
from posterax.stats.accumulator import mask_nan_log_weights
from posterax.utils.pytree import is_traced

_LONG_RUN_ROUND_COUNT, _LONG_RUN_FACTOR = 64, 16  # after 64 rounds, each is 16 times larger
_MAX_ROUND_ELEMENTS = 2**22


def get_min_size(target: Target, settings: Settings) -> int:
    size = settings.particle_count
    return 2 * size if 2 * size * target.dim <= _MAX_ROUND_ELEMENTS else size


def choose_size(target: Target, settings: Settings, state: SolverState, round_count: Array) -> int:
    """Rounds grow on a long eager run, where dispatch overhead would dominate."""
    size = get_min_size(target, settings)
    if is_traced(round_count) or int(round_count) < _LONG_RUN_ROUND_COUNT:
        return size
    capacity = min(float(state.get_remaining_budget(settings)), _MAX_ROUND_ELEMENTS / target.dim)
    return _LONG_RUN_FACTOR * size if _LONG_RUN_FACTOR * size <= capacity else size


def add_round(
    target: Target, settings: Settings, state: SolverState, stage: Stage, size: int
) -> tuple[SolverState, Draws, Array]:
    """Also returns the draws, and whether the tolerances are met."""
    mixture, rng = state.mixture, state.rng
    uniforms = rng.draw_uniforms(size)
    z = mixture.transform(rng.draw_normals(size, target.dim), uniforms)
    log_ratio, slots = mixture.evaluate(z)
    log_likelihood = target.with_likelihood(state.likelihood).compute_log_likelihood(z)
    draws = Draws(z, mask_nan_log_weights(log_likelihood - log_ratio), slots)
    statistics = state.statistics.add_independent_draws(target, draws, rng.advance())
    # As in the pilot, the model need not be defined beyond the prior's range.
    is_nan = ~(log_likelihood < jnp.inf) & ~mixture.is_overdispersed(uniforms)
    nan_count = state.nan_count + jnp.sum(is_nan, dtype=jnp.int32)
    state = state._replace(statistics=statistics, rng=rng.advance(2), nan_count=nan_count)
    estimates = statistics.compute_estimates(state.likelihood.offset)
    state, is_met = assess_estimates(state.add_evaluations(size), settings, stage, estimates)
    return state, draws, is_met
