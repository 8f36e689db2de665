"""Many-chain HMC for any number of informed directions, with a diagonal preconditioner.

Memory and the cost of a step are linear in the unknowns. Each chain costs a warm-up, so there are
few chains, and the errors come from the means of consecutive batches of each.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver import split_hmc
from posterax.inference.solver.curvature import has_gauss_newton
from posterax.inference.solver.descent import descend_to_bulk
from posterax.inference.solver.gauss_newton import descend_from_draws
from posterax.inference.solver.hmc_block import BLOCK_LENGTH, Tuning, diagnose_chains, run_block
from posterax.inference.solver.state import (
    MIN_PARTICLE_COUNT,
    Criterion,
    Settings,
    SolverState,
    Stage,
    assess_estimates,
    jit_step,
    stop_if_over_budget,
)
from posterax.inference.solver.statistics import Draws
from posterax.inference.solver.target import Particles, Target
from posterax.numerics.low_rank_gaussian import DiagonalGaussian
from posterax.runtime import control_flow, platform
from posterax.stats.accumulator import Accumulator, safe_divide
from posterax.utils.xla import next_power_of_two

_MIN_CHAIN_COUNT, _MAX_CHAIN_COUNT = 8, 128  # an accelerator runs as many as fit
_BATCH_COUNT = 16  # of each chain; pairs are merged when all are full
_MAX_TRAJECTORY_COST = 1152
_MIN_WARMUP_BLOCKS, _MAX_WARMUP_BLOCKS = 6, 256
_MAX_UNMIXED_BLOCKS = 2048
_MAX_R_HAT, _RESTART_R_HAT = 1.05, 1.5
_PROJECTION_BLOCK_COUNT = 32  # before the projected cost can stop the run
_KINK_TOLERANCE = 1.0  # smoothing n kinks by w adds a variance of n w^3 / 10 to the energy error
_MAX_NEWTON_STEP = 1.0  # sds of the Gaussian
_SLOW_FRACTION = 1 / 128  # of the coordinates, whose autocorrelation sets the trajectory length
_TARGET_AUTOCORRELATION = 0.4
_MAX_SETTLED_GROWTH = 1.3  # of the step size and the trajectory length, in one block
_UPDATE_RATES = 0.4, 0.8  # of the moving averages, in equilibrium and before it


class WarmupMoments(NamedTuple):
    """Exponential moving averages over the blocks."""

    log_scale: Array
    autocorrelation: Array  # of each coordinate, at a lag of one transition
    log_density: Array  # the last block's mean
    step_size: Array  # after the last block


class DiagonalChainState(NamedTuple):
    particles: Particles
    tuning: Tuning[DiagonalGaussian]
    block_count: Array
    warmup_count: Array  # blocks, past or planned
    moments: WarmupMoments
    batch_means: Array  # (batches, chains, outputs)
    batch_sizes: Array  # in blocks
    monitor_moments: Array  # each chain's mean and mean square of whitened z


def count_step_cost(target: Target, settings: Settings) -> int:
    """The minimum cost of the first block, with one integrator step in each trajectory."""
    return 6 * BLOCK_LENGTH * _get_chain_count(target, settings)


@jit_step
def init(target: Target, settings: Settings, state: SolverState) -> DiagonalChainState:
    count, dim = _get_chain_count(target, settings), target.dim
    z, gaussian = jnp.zeros((count, dim)), DiagonalGaussian(jnp.zeros(dim), jnp.ones(dim))
    return DiagonalChainState(
        Particles(z, jnp.zeros(count), z),
        Tuning(gaussian, *(split_hmc.QUARTER_PERIOD * jnp.array([1 / 8, 1.0]))),
        jnp.int32(0),
        jnp.int32(_MIN_WARMUP_BLOCKS),
        WarmupMoments(z[0], z[0], z[0, 0], z[0, 0]),
        jnp.zeros((_BATCH_COUNT, count, state.statistics.unit.size)),
        jnp.zeros(_BATCH_COUNT),
        jnp.zeros((2, count, dim)),
    )


def step(
    target: Target, settings: Settings, state: SolverState, chains: DiagonalChainState
) -> tuple[SolverState, DiagonalChainState]:
    """One block of transitions."""
    state, chains = control_flow.run_if(
        chains.block_count == 0,
        lambda pair: _start_chains(target, settings, *pair),
        (state, chains),
    )
    max_width = (_KINK_TOLERANCE / max(target.dim, target.inputs.y.size)) ** (1 / 3)
    width = jnp.minimum(chains.tuning.step_size, max_width)
    target = target._replace(likelihood=state.likelihood, kink_width=width)
    state, chains, block, is_sampling = run_block(
        target, settings, state, chains, _MAX_TRAJECTORY_COST
    )
    state, chains = control_flow.run_if(
        is_sampling, lambda pair: _record_block(target, settings, *pair, block), (state, chains)
    )
    return control_flow.run_if(
        chains.block_count <= chains.warmup_count,
        lambda pair: _fit_tuning(target, settings, *pair, block),
        (state, chains),
    )


def _get_chain_count(target: Target, settings: Settings) -> int:
    count = _MIN_CHAIN_COUNT
    if not platform.is_cpu():
        capacity = platform.get_max_array_size() // (_BATCH_COUNT * target.dim)
        count = min(max(next_power_of_two(capacity), count), _MAX_CHAIN_COUNT)
    return count * settings.particle_count // MIN_PARTICLE_COUNT


def _estimate_log_scale(z: Array, gradient: Array) -> Array:
    """The geometric mean of the draws' sd and the inverse sd of their scores.

    For an axis-aligned Gaussian it is exact, wherever the draws are.
    """
    return jnp.nan_to_num(jnp.log(z.var(0) / (gradient - z).var(0)) / 4, posinf=0.0, neginf=0.0)


@jit_step
def _start_chains(
    target: Target, settings: Settings, state: SolverState, chains: DiagonalChainState
) -> tuple[SolverState, DiagonalChainState]:
    """From prior draws, which are overdispersed, with a preconditioner fitted to more of them."""
    count = len(chains.particles.z)
    draws = target.create_particles(state.rng.draw_normals(BLOCK_LENGTH * count, target.dim))
    assert draws.gradient is not None
    log_scale = jnp.minimum(_estimate_log_scale(draws.z, draws.gradient), 0.0)
    has_weight = draws.log_likelihood > -jnp.inf
    is_nan = ~(target.compute_log_likelihood(draws.z) < jnp.inf)
    state = state._replace(
        rng=state.rng.advance(),
        nan_count=state.nan_count + jnp.sum(is_nan, dtype=jnp.int32),
        estimate_stage=jnp.int32(Stage.DIAGONAL_CHAINS),
    ).add_evaluations(2 * len(draws.z))
    log_evidence = jax.nn.logsumexp(draws.log_likelihood) - math.log(len(draws.z))
    state = state.raise_evidence_bound(log_evidence + target.likelihood.offset, jnp.ones(()))
    indices = lax.top_k(has_weight.astype(jnp.float32), count)[1]
    indices = jnp.where(has_weight[indices], indices, indices[0])
    draws = jax.tree.map(lambda leaf: leaf[indices], draws)
    # HMC rejects most moves from thousands of posterior sds away, so an optimizer comes first.
    scale = jnp.exp(log_scale)
    budget = state.get_remaining_budget(settings) - count_step_cost(target, settings)
    descend = descend_from_draws if has_gauss_newton(target) else descend_to_bulk
    z, cost = descend(target, draws, scale, budget)
    state = state._replace(likelihood=target.centre_at(z[0]).likelihood).add_evaluations(cost + 1)
    return state.set_stage_if(~has_weight.any(), Stage.DONE), chains._replace(
        particles=chains.particles._replace(z=z),
        tuning=chains.tuning._replace(gaussian=DiagonalGaussian(z.mean(axis=0), scale)),
        moments=chains.moments._replace(log_scale=log_scale),
    )


@jit_step
def _fit_tuning(
    target: Target,
    settings: Settings,
    state: SolverState,
    chains: DiagonalChainState,
    block: Particles,
) -> tuple[SolverState, DiagonalChainState]:
    """Refit the preconditioner and the trajectory length. Warm-up lasts until both settle."""
    z, log_likelihood, gradient = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), block)
    old, old_length = chains.moments, chains.tuning.trajectory_length
    log_density = log_likelihood - jnp.sum(z**2, axis=1) / 2
    likelihood = target.centre_at(z[-1]).likelihood
    # In equilibrium, the log density has the sd sqrt(dim / 2) or more.
    is_stationary = abs(log_density.mean() - old.log_density) < (target.dim / 2) ** 0.5
    rate = jnp.where(is_stationary, *_UPDATE_RATES)
    log_scale = old.log_scale + rate * (_estimate_log_scale(z, gradient) - old.log_scale)
    scale = jnp.exp(log_scale)
    newton_step = jnp.clip(scale * (gradient - z).mean(axis=0), -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)

    # The slow coordinates are selected by the earlier blocks, so that this block is unbiased.
    jumps = jnp.mean(jnp.diff(block.z, axis=0) ** 2, axis=(0, 1))
    autocorrelation = 1 - safe_divide(jumps, 2 * z.var(axis=0))
    slow = lax.top_k(old.autocorrelation.astype(jnp.float32), int(_SLOW_FRACTION * target.dim))[1]
    change = autocorrelation[slow].mean() - _TARGET_AUTOCORRELATION
    length = jnp.clip(
        old_length * jnp.exp(jnp.where(is_stationary, 2 * change, 0.0)),
        split_hmc.QUARTER_PERIOD,
        chains.tuning.step_size * _MAX_TRAJECTORY_COST,
    )
    growth = jnp.maximum(length / old_length, chains.tuning.step_size / old.step_size)
    is_settled = is_stationary & (growth < _MAX_SETTLED_GROWTH)
    moments = WarmupMoments(
        log_scale,
        old.autocorrelation + rate * (autocorrelation - old.autocorrelation),
        log_density.mean() + (target.likelihood.offset - likelihood.offset),
        chains.tuning.step_size,
    )
    is_extended = ~is_settled & (chains.block_count < _MAX_WARMUP_BLOCKS)
    state = state._replace(likelihood=likelihood).add_evaluations(1)
    state = state.set_criterion_if(
        jnp.array(True), Criterion.WARMUP, chains.block_count.astype(float)
    )
    state = state.set_stage_if(state.is_failed(settings), Stage.DONE)
    return state, chains._replace(
        tuning=Tuning(
            DiagonalGaussian(z.mean(axis=0) + scale * newton_step, scale),
            chains.tuning.step_size,
            length,
        ),
        warmup_count=jnp.maximum(
            chains.warmup_count, chains.block_count + is_extended.astype(jnp.int32)
        ),
        moments=moments,
    )


@jit_step
def _record_block(
    target: Target,
    settings: Settings,
    state: SolverState,
    chains: DiagonalChainState,
    block: Particles,
) -> tuple[SolverState, DiagonalChainState]:
    z, count = lax.collapse(block.z, 0, 2), (chains.block_count - chains.warmup_count).astype(float)
    state = state.clear_statistics_if(count == 1)
    draws = Draws(z, jnp.zeros(len(z)), jnp.zeros(len(z), jnp.int32))
    statistics, outputs = state.statistics.add_draws(target, draws, state.rng)
    means, sizes = _add_to_batches(
        chains.batch_means,
        jnp.where(count == 1, 0.0, chains.batch_sizes),
        outputs.reshape(*block.z.shape[:2], -1).mean(axis=0),
    )
    log_weights = jnp.repeat(jnp.log(sizes), means.shape[1])
    groups = Accumulator.from_draws(log_weights, lax.collapse(means, 0, 2))
    statistics = statistics._replace(groups=groups)
    white = chains.tuning.gaussian.whiten(z).reshape(block.z.shape)
    moments = jnp.stack([white.mean(axis=0), (white**2).mean(axis=0)])
    moments += (chains.monitor_moments - moments) * (1 - 1 / count)

    nan = jnp.full((), jnp.nan, float)
    estimates = statistics.compute_estimates()._replace(log_evidence=nan, log_evidence_se=nan)
    state = state._replace(statistics=statistics, rng=state.rng.advance())
    state, is_met = assess_estimates(state, settings, Stage.DIAGONAL_CHAINS, estimates)
    r_hat = diagnose_chains(state, block, moments)[1]
    is_mixed = r_hat <= _MAX_R_HAT
    state = state.set_criterion_if(~is_mixed, Criterion.R_HAT, r_hat)
    state = stop_if_over_budget(state, settings, is_mixed & (count >= _PROJECTION_BLOCK_COUNT))
    needs_warmup = ~(r_hat <= _RESTART_R_HAT) & (count >= chains.warmup_count.astype(float))
    is_stalled = needs_warmup & (chains.block_count >= _MAX_WARMUP_BLOCKS)
    is_stalled |= ~is_mixed & (count >= _MAX_UNMIXED_BLOCKS)
    is_finished = is_mixed & (is_met | (settings.is_evidence_binding & (state.mean_cost < jnp.inf)))
    state = state.set_stage_if(is_finished | is_stalled, Stage.DONE)
    return state, chains._replace(
        warmup_count=jnp.where(needs_warmup & ~is_stalled, chains.block_count, chains.warmup_count),
        batch_means=means,
        batch_sizes=sizes,
        monitor_moments=moments,
    )


def _add_to_batches(means: Array, sizes: Array, block_means: Array) -> tuple[Array, Array]:
    """Add one block to the first batch that is shorter than the batch length."""
    length = jnp.exp2(
        jnp.ceil(jnp.log2(jnp.maximum((sizes.sum() + 0.5) / _BATCH_COUNT, 1.0)))
    ).round()

    def merge_pairs() -> tuple[Array, Array]:
        merged = (means[::2] + means[1::2]) / 2, sizes[::2] + sizes[1::2]
        return jax.tree.map(lambda part: jnp.concatenate([part, jnp.zeros_like(part)]), merged)

    means, sizes = lax.cond(
        (sizes[-1] > 0) & (sizes[0] < length), merge_pairs, lambda: (means, sizes)
    )
    index = jnp.argmax(sizes < length)
    size = sizes[index] + 1
    mean = block_means + (means[index] - block_means) * (1 - 1 / size)
    return means.at[index].set(mean), sizes.at[index].set(size)
