"""The Markov moves of one SMC iteration, repeated until the particles are decorrelated."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.split_hmc import HMCState, Kernel, estimate_trajectory_length
from posterax.inference.solver.target import Particles
from posterax.rng.counter import CounterRNG
from posterax.utils.xla import fast_matmul

MAX_COST = 512  # evaluations of a particle in one iteration, and so its RNG counters
_MAX_TRAJECTORY_COST = 72
_TARGET_DECORRELATION = 0.5  # 1 - correlation with the initial particles
_INTERMEDIATE_TARGET_FACTOR = 0.5  # of that target, for the coordinates while beta < 1
_MIN_DECORRELATION_GROWTH = 1.2  # when the move count doubles; less counts as stalled
_VARIANCE_EPSILON = 1e-30  # avoids division by zero for a constant column


class RejuvenationState(NamedTuple):
    chain: HMCState
    step_size: Array
    move_count: Array
    cost: Array  # evaluations of each particle
    earlier_decorrelation: Array  # after half as many moves
    is_done: Array


class RejuvenationResult(NamedTuple):
    particles: Particles
    step_size: Array  # after adaptation
    cost: Array  # evaluations of each particle


def rejuvenate_particles(
    kernel: Kernel,
    particles: Particles,
    step_size: Array,
    max_cost: Array,
    is_final: Array,
    rng: CounterRNG,
) -> RejuvenationResult:
    """Move until the decorrelation meets its target or stalls, or `max_cost` is reached."""
    start = kernel.init(particles)
    initial = _standardize_summaries(kernel, start)
    length = estimate_trajectory_length(kernel.gaussian, start.white)
    targets = _TARGET_DECORRELATION * jnp.stack(
        [1.0, jnp.where(is_final, 1.0, _INTERMEDIATE_TARGET_FACTOR)]
    )

    def take_move(state: RejuvenationState) -> RejuvenationState:
        limit = jnp.minimum(max_cost - state.cost, _MAX_TRAJECTORY_COST)
        move_rng = CounterRNG(rng.stream, rng.counter + state.move_count.astype(jnp.uint32))
        chain, info = kernel.step(state.chain, state.step_size, length, limit, move_rng)
        count, cost = state.move_count + 1, state.cost + info.cost
        decorrelation = 1 - _compute_correlations(initial, _standardize_summaries(kernel, chain))
        # Particles in separate modes, or along a thin ridge, never decorrelate.
        has_doubled = (count & (count - 1)) == 0
        is_stalled = (
            has_doubled
            & (count > 2)
            & (decorrelation < _MIN_DECORRELATION_GROWTH * state.earlier_decorrelation)
        )
        is_slow = (count > 1) & (decorrelation / cost.astype(float) * MAX_COST < targets / 2)
        is_stalled = (is_stalled | (is_slow & jnp.array([False, True]))) & kernel.is_accepting(
            info.acceptance
        )
        return RejuvenationState(
            chain,
            kernel.adapt_step_size(state.step_size, info, is_final),
            count,
            cost,
            jnp.where(has_doubled, decorrelation, state.earlier_decorrelation),
            ((decorrelation > targets) | is_stalled).all() | (cost >= max_cost),
        )

    zero = jnp.int32(0)
    state = RejuvenationState(start, step_size, zero, zero, jnp.zeros(2), max_cost < 1)
    state = lax.while_loop(lambda state: ~state.is_done, take_move, state)
    return RejuvenationResult(state.chain.particles, state.step_size, state.cost)


def _standardize_summaries(kernel: Kernel, state: HMCState) -> tuple[Array, Array]:
    """Standardized columns: the log-likelihood with its outliers bounded, and the coordinates."""

    def standardize_columns(columns: Array) -> Array:
        weights = jnp.full(len(columns), 1 / len(columns))
        columns -= fast_matmul(weights, columns)[None]
        return columns * lax.rsqrt(fast_matmul(weights, columns**2) + _VARIANCE_EPSILON)[None]

    bounded = jnp.tanh(standardize_columns(state.particles.log_likelihood[:, None]) / 2)
    return standardize_columns(bounded), standardize_columns(
        kernel.gaussian.subspace.project(state.white)
    )


def _compute_correlations(before: tuple[Array, Array], after: tuple[Array, Array]) -> Array:
    """Of the log-likelihood, and of the slowest coordinate minus its expected sampling error."""
    weights = jnp.full(len(before[0]), 1 / len(before[0]))
    likelihood, coordinates = (
        fast_matmul(weights, a * b) for a, b in zip(before, after, strict=True)
    )
    error, slowest = math.sqrt(2 * math.log(coordinates.size) / len(weights)), coordinates.max()
    return jnp.nan_to_num(jnp.stack([likelihood[0], slowest - error * (1 - slowest)]))
