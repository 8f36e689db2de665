"""Many-chain HMC, preconditioned by a Gaussian that is fitted during warm-up.

The variance between the chains' means gives the errors, R-hat and the autocorrelation time. If the
warm-up proves short beside that time, all the draws so far become warm-up too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver import split_hmc
from posterax.inference.solver.bridge import BridgeReference, BridgeSums
from posterax.inference.solver.hmc_block import BLOCK_LENGTH, Tuning, diagnose_chains, run_block
from posterax.inference.solver.state import (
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
from posterax.numerics.low_rank_gaussian import LowRankGaussian
from posterax.runtime import control_flow
from posterax.stats.accumulator import Accumulator, mask_nan_log_weights

_MIN_WARMUP_BLOCKS = 6  # the tails relax more slowly than the means' autocorrelation shows
_MAX_BIAS = 1 / 3  # of `tol`, from the chains' initial positions
_MIN_CHAIN_ESS = 4.0  # R-hat is then at most 1 / sqrt(1 - 1 / 4)
_STALL_BLOCK_COUNT, _STALL_CHAIN_ESS = 12, 1.5
_MAX_TRAJECTORY_COST = 288
_INITIAL_SCALE = 0.3  # of each mode's Gaussian
_INITIAL_STEP_FRACTION = 0.25  # of the initial trajectory length


class ChainState(NamedTuple):
    particles: Particles
    tuning: Tuning[LowRankGaussian]
    block_count: Array
    warmup_count: Array  # blocks, past or planned
    output_means: Array  # of each chain
    monitor_moments: Array  # each chain's mean and mean square of z, log-likelihood and mode
    monitor_origin: Array
    bridge: BridgeSums


def count_step_cost(target: Target, settings: Settings) -> int:
    """The minimum cost of a block, with one integrator step in each trajectory."""
    return 3 * settings.particle_count


@jit_step
def init(target: Target, settings: Settings, state: SolverState) -> ChainState:
    mixture, chain_count = state.mixture, settings.particle_count // BLOCK_LENGTH
    edges = jnp.cumsum(mixture.masses) / mixture.masses.sum()
    quantiles = (jnp.arange(chain_count, dtype=float) + 0.5) / chain_count
    slots = jnp.sum(quantiles[:, None] > edges[None], axis=1, dtype=jnp.int32)
    white = state.rng.draw_normals(chain_count, target.dim)
    old = mixture.subspace.project(white)

    def transform_row(slot: Array, row: Array) -> Array:
        return mixture.get_component(slot).transform(_INITIAL_SCALE * row[None])[0]

    new = lax.map(lambda pair: transform_row(*pair), (slots, old))
    z = mixture.subspace.replace_coordinates(white, old, new)
    gaussian = LowRankGaussian(mixture.subspace, mixture.get_component(0))
    monitors = jnp.zeros((2, chain_count, target.dim + 1 + mixture.slot_count))
    return ChainState(
        Particles(z, jnp.zeros(chain_count), jnp.zeros_like(z)),
        Tuning(gaussian, *(split_hmc.QUARTER_PERIOD * jnp.array([_INITIAL_STEP_FRACTION, 1.0]))),
        jnp.int32(0),
        jnp.int32(_MIN_WARMUP_BLOCKS),
        jnp.zeros((chain_count, state.statistics.unit.size)),
        monitors,
        monitors[0, 0],
        BridgeSums.create_empty(chain_count),
    )


def step(
    target: Target, settings: Settings, state: SolverState, chains: ChainState
) -> tuple[SolverState, ChainState]:
    """One block of transitions, whose arrays have the shape (transitions, chains, ...)."""
    target = target.with_likelihood(state.likelihood)
    state, chains, block, is_sampling = run_block(
        target, settings, state, chains, _MAX_TRAJECTORY_COST
    )
    state, chains = control_flow.run_if(
        is_sampling, lambda pair: _record_block(target, settings, *pair, block), (state, chains)
    )
    needs_fit = chains.block_count <= chains.warmup_count
    return control_flow.run_if(
        needs_fit, lambda pair: _fit_tuning(target, *pair, block), (state, chains)
    )


@jit_step
def _fit_tuning(
    target: Target, state: SolverState, chains: ChainState, block: Particles
) -> tuple[SolverState, ChainState]:
    """Also centres the likelihood, as the chains may be far from where the search left it."""
    z, log_likelihood, gradient = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), block)
    log_weights = jnp.where(log_likelihood > -jnp.inf, 0.0, -jnp.inf)
    gaussian = split_hmc.fit_gaussian(z, gradient, log_weights)
    length = split_hmc.estimate_trajectory_length(gaussian, gaussian.whiten(z))
    state = state._replace(likelihood=target.centre_at(z[jnp.argmax(log_likelihood)]).likelihood)
    tuning = Tuning(gaussian, chains.tuning.step_size, length)
    return state.add_evaluations(1), chains._replace(tuning=tuning)


@jit_step
def _record_block(
    target: Target, settings: Settings, state: SolverState, chains: ChainState, block: Particles
) -> tuple[SolverState, ChainState]:
    z, log_likelihood, _ = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), block)
    sampling_block_count, shape = (
        chains.block_count - chains.warmup_count,
        block.log_likelihood.shape,
    )
    mixture = state.mixture
    modes = mixture.evaluate(z)[1]
    state = state.clear_statistics_if(sampling_block_count == 1)
    statistics, outputs = state.statistics.add_draws(
        target, Draws(z, jnp.zeros(len(z)), modes), state.rng
    )

    def update_mean(old: Array, rows: Array) -> Array:
        new = rows.reshape(*rows.shape[:-2], *shape, -1).mean(axis=-3)
        return jnp.where(
            sampling_block_count == 1, new, old + (new - old) / sampling_block_count.astype(float)
        )

    indicators = jax.nn.one_hot(modes, mixture.slot_count, dtype=z.dtype)
    monitors = jnp.concatenate([z, log_likelihood[:, None], indicators], axis=1)
    origin = jnp.where(sampling_block_count == 1, monitors.mean(axis=0), chains.monitor_origin)
    monitors -= origin[None]
    reference = BridgeReference(chains.tuning.gaussian, mixture)
    proposals = reference.sample(state.rng.advance(), *z.shape)
    log_ratios = jnp.concatenate(
        [mask_nan_log_weights(target.compute_log_likelihood(proposals)), log_likelihood]
    )
    log_ratios -= reference.compute_log_ratio(jnp.concatenate([proposals, z]))
    chains = chains._replace(
        output_means=update_mean(chains.output_means, outputs),
        monitor_moments=update_mean(chains.monitor_moments, jnp.stack([monitors, monitors**2])),
        monitor_origin=origin,
        bridge=chains.bridge.add_log_ratios(
            log_ratios.reshape(2, *shape), sampling_block_count == 1
        ),
    )
    statistics = statistics._replace(
        groups=Accumulator.from_draws(jnp.zeros(shape[1]), chains.output_means)
    )
    state = state._replace(statistics=statistics, rng=state.rng.advance(2))
    return _assess_chains(settings, state.add_evaluations(len(z)), chains, block)


def _assess_chains(
    settings: Settings, state: SolverState, chains: ChainState, block: Particles
) -> tuple[SolverState, ChainState]:
    log_evidence, error = chains.bridge.estimate_log_evidence()
    estimates = state.statistics.compute_estimates()._replace(
        log_evidence=log_evidence + state.likelihood.offset, log_evidence_se=error
    )
    state, is_met = assess_estimates(state, settings, Stage.CHAINS, estimates)

    chain_ess, r_hat = diagnose_chains(state, block, chains.monitor_moments)
    sampling_block_count = chains.block_count - chains.warmup_count
    warmup_times = (
        chain_ess * chains.warmup_count.astype(float) / sampling_block_count.astype(float)
    )
    # An initial offset of two sds decays by e^2 in each autocorrelation time, and is averaged over
    # the whole run.
    final_ess = jnp.maximum(
        chain_ess, jnp.maximum(settings.tol**-2 / len(chains.output_means), _MIN_CHAIN_ESS)
    )
    is_biased = jnp.exp(-2 * warmup_times) / final_ess > _MAX_BIAS * settings.tol
    is_mixed = (chain_ess >= _MIN_CHAIN_ESS) & ~is_biased
    state = state.set_criterion_if(~is_mixed, Criterion.R_HAT, r_hat)
    state = stop_if_over_budget(
        state, settings, is_mixed & (sampling_block_count >= _STALL_BLOCK_COUNT)
    )

    needs_smc = (sampling_block_count >= _STALL_BLOCK_COUNT) & (chain_ess < _STALL_CHAIN_ESS)
    is_mean_met = state.mean_cost < jnp.inf
    needs_smc |= (
        is_mixed
        & is_mean_met
        & (state.has_missed_mass | (settings.is_evidence_binding & jnp.isnan(error)))
    )
    state = state.set_stage_if(is_met & is_mixed, Stage.DONE)
    state = state.set_stage_if(needs_smc, Stage.SMC if settings.method == "auto" else Stage.DONE)
    needs_warmup = is_biased & (sampling_block_count >= chains.warmup_count)
    return state, chains._replace(
        warmup_count=jnp.where(needs_warmup, chains.block_count, chains.warmup_count)
    )
