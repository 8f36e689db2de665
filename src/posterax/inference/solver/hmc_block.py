"""One block of HMC transitions for many chains, half of them on each of two threads."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver import split_hmc
from posterax.inference.solver.split_hmc import HMCState
from posterax.inference.solver.state import Settings, SolverState, jit_step
from posterax.inference.solver.target import Particles, Target, map_halves, split_in_halves
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import safe_divide

BLOCK_LENGTH = 8  # transitions of each chain
_MAX_LIKELIHOOD_DEFICIT = 30.0  # nats
_INITIAL_TRAJECTORY_COST = 9  # the limit doubles with each block


class Tuning[G: split_hmc.Gaussian](NamedTuple):
    gaussian: G
    step_size: Array
    trajectory_length: Array


class Chains(Protocol):
    """The fields of a stage's state that a block reads."""

    @property
    def particles(self) -> Particles: ...
    @property
    def tuning(self) -> Tuning: ...
    @property
    def block_count(self) -> Array: ...
    @property
    def warmup_count(self) -> Array: ...
    @property
    def _replace(self) -> Callable[..., Any]: ...


class BlockSettings(NamedTuple):
    is_adapting: Array  # after each new Gaussian and centre, so the positions are evaluated too
    max_cost: Array  # evaluations of each chain in one transition


class BlockInputs(NamedTuple):
    """For one half of the chains."""

    particles: Particles
    rng: CounterRNG


class BlockResult(NamedTuple):
    """For one half of the chains."""

    block: Particles  # of shape (transitions, chains, ...)
    step_size: Array
    cost: Array  # evaluations of each chain


def run_block[C: Chains](
    target: Target, settings: Settings, state: SolverState, chains: C, max_cost: int
) -> tuple[SolverState, C, Particles, Array]:
    """Also return the block, of shape (transitions, chains, ...), and whether warm-up is over."""
    block_settings, inputs = _plan_block(settings, state, chains, max_cost)
    results = map_halves(target, _run_half, (target, chains.tuning, block_settings), inputs)
    # The statistics bypass the compiled call, which would copy their kept draws.
    new_state, *others = _join_halves(state._replace(statistics=()), chains, *results)  # type: ignore[arg-type]
    return new_state._replace(statistics=state.statistics), *others


def diagnose_chains(state: SolverState, block: Particles, moments: Array) -> tuple[Array, Array]:
    """Return one chain's ESS and R-hat, for the worst of the monitored quantities.

    `moments` holds their means and mean squares, and has the shape (2, chains, quantities).
    """
    means, squares = moments
    variance = squares.mean(axis=0) - means.mean(axis=0) ** 2
    ratio = jnp.nan_to_num(safe_divide(means.var(axis=0, ddof=1), variance), nan=1.0).max()
    # Under the posterior, the likelihood is below e^-t times the evidence with probability under
    # e^-t. Chains that are stranded together far from it can agree with each other.
    deficit = state.min_log_evidence - (block.log_likelihood.min() + state.likelihood.offset)
    ratio = jnp.where(deficit > _MAX_LIKELIHOOD_DEFICIT, 1.0, ratio)
    return 1 / ratio, lax.rsqrt(1 - jnp.minimum(ratio, 1.0))


@jit_step
def _plan_block(
    settings: Settings, state: SolverState, chains: Chains, max_cost: Array
) -> tuple[BlockSettings, list[BlockInputs]]:
    draw_count = BLOCK_LENGTH * len(chains.particles.z)
    budget_limit = state.get_remaining_budget(settings) / draw_count - 2
    limit = _INITIAL_TRAJECTORY_COST * 2.0 ** chains.block_count.astype(float)
    max_cost = jnp.minimum(jnp.minimum(limit, jnp.asarray(max_cost, float)), budget_limit).astype(
        jnp.int32
    )
    block_settings = BlockSettings(chains.block_count <= chains.warmup_count, max_cost)
    rngs = state.rng.advance(), state.rng.advance(1 + BLOCK_LENGTH)
    halves = zip(split_in_halves(chains.particles), rngs, strict=True)
    return block_settings, [BlockInputs(*half) for half in halves]


def _run_half(
    shared: tuple[Target, Tuning, BlockSettings], _: None, inputs: BlockInputs
) -> tuple[None, BlockResult]:
    target, (gaussian, step_size, length), settings = shared
    particles, rng = inputs
    kernel = split_hmc.Kernel(target, gaussian)
    particles = lax.cond(
        settings.is_adapting,
        lambda: target.create_particles(particles.z),
        lambda: particles,
    )

    def take_transition(
        carry: tuple[HMCState, Array], index: Array
    ) -> tuple[tuple[HMCState, Array], tuple[Particles, Array]]:
        chain, step_size = carry
        step_rng = CounterRNG(rng.stream, rng.counter + index)
        chain, info = kernel.step(chain, step_size, length, settings.max_cost, step_rng)
        adapted = kernel.adapt_step_size(step_size, info, True)
        step_size = jnp.where(settings.is_adapting, adapted, step_size)
        return (chain, step_size), (chain.particles, info.cost)

    indices = jnp.arange(BLOCK_LENGTH, dtype=jnp.uint32)
    carry, outputs = lax.scan(take_transition, (kernel.init(particles), step_size), indices)
    block, costs = outputs
    cost = costs.sum(dtype=jnp.int32) + settings.is_adapting.astype(jnp.int32)
    return None, BlockResult(block, carry[1], cost)


@jit_step
def _join_halves[C: Chains](
    state: SolverState, chains: C, first: BlockResult, second: BlockResult
) -> tuple[SolverState, C, Particles, Array]:
    block = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=1), first.block, second.block)
    cost = (first.cost + second.cost).astype(float) * (len(chains.particles.z) / 2)
    state = state._replace(rng=state.rng.advance(1 + 2 * BLOCK_LENGTH)).add_evaluations(cost)
    chains = chains._replace(
        particles=jax.tree.map(lambda leaf: leaf[-1], block),
        tuning=chains.tuning._replace(step_size=jnp.sqrt(first.step_size * second.step_size)),
        block_count=chains.block_count + 1,
    )
    return state, chains, block, chains.block_count > chains.warmup_count
