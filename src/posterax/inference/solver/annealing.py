"""One iteration of tempered SMC, on the path base^(1 - beta) posterior^beta."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver import rejuvenation, split_hmc
from posterax.inference.solver.mixture import Mixture
from posterax.inference.solver.rejuvenation import RejuvenationResult
from posterax.inference.solver.state import jit_step
from posterax.inference.solver.target import (
    Particles,
    Target,
    concatenate_particles,
    map_halves,
    split_in_halves,
)
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import compute_relative_weights
from posterax.stats.resampling import resample_systematic

_TARGET_ESS_FRACTION = 0.5
_BISECTION_STEP_COUNT = 32


class Population(NamedTuple):
    """Equally weighted particles, in two halves that tune each other's moves."""

    halves: tuple[Particles, ...]
    lineages: Array  # the index of each particle's initial ancestor, ascending
    beta: Array  # the inverse temperature
    log_evidence: Array  # at that beta
    step_size: Array
    iteration_count: Array
    evaluation_count: Array
    rng: CounterRNG

    @property
    def particles(self) -> Particles:
        return concatenate_particles(self.halves)


class MoveSettings(NamedTuple):
    base: Mixture
    beta: Array  # the inverse temperature
    step_size: Array
    max_cost: Array  # evaluations of each particle


class MoveInputs(NamedTuple):
    """One half of the population, and the weighted particles that its kernel is fitted to."""

    particles: Particles
    tuning_particles: Particles
    tuning_log_weights: Array
    rng: CounterRNG


def create_population(target: Target, base: Mixture, rng: CounterRNG, size: int) -> Population:
    z = base.transform(rng.draw_normals(size, target.dim), rng.draw_uniforms(size))
    zero = jnp.zeros(())
    halves = split_in_halves(target.create_particles(z))
    lineages = jnp.arange(size, dtype=jnp.int32)
    step_size = zero + split_hmc.QUARTER_PERIOD / 2
    return Population(
        halves, lineages, zero, zero, step_size, jnp.int32(0), zero + size, rng.advance()
    )


def find_beta_increment(log_ratios: Array, max_increment: Array, target_ess: Array) -> Array:
    """The largest increment that leaves `target_ess`, by bisection of its logarithm."""

    def meets_target_ess(increment: Array) -> Array:
        weights = compute_relative_weights(
            increment * (log_ratios - log_ratios.max()), jnp.zeros(())
        )
        return weights.sum() ** 2 >= target_ess * (weights**2).sum()

    def bisect_bounds(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bounds[0]) * jnp.sqrt(bounds[1])
        is_below = meets_target_ess(middle)
        return jnp.where(is_below, middle, bounds[0]), jnp.where(is_below, bounds[1], middle)

    bounds = jnp.zeros_like(max_increment) + 4 * jnp.finfo(max_increment.dtype).tiny, max_increment
    return jnp.where(
        meets_target_ess(max_increment),
        max_increment,
        lax.fori_loop(0, _BISECTION_STEP_COUNT, bisect_bounds, bounds)[0],
    )


def advance_population(
    target: Target, base: Mixture, population: Population, budget: Array
) -> Population:
    """Reweight, resample and move, within `budget` evaluations for the whole population."""
    population, settings, inputs = _reweight_and_resample(base, population, budget)
    results = map_halves(target, _move_half, (target, settings), inputs)
    step_size, evaluation_count = _combine_halves(population, *results)
    halves = tuple(result.particles for result in results)
    return population._replace(
        halves=halves, step_size=step_size, evaluation_count=evaluation_count
    )


@jit_step
def _reweight_and_resample(
    base: Mixture, population: Population, budget: Array
) -> tuple[Population, MoveSettings, list[MoveInputs]]:
    particles, rng, size = population.particles, population.rng, population.lineages.size
    log_ratios = particles.log_likelihood - base.evaluate(particles.z)[0]
    has_weight, remaining = log_ratios > -jnp.inf, 1 - population.beta
    target_ess = _TARGET_ESS_FRACTION * jnp.sum(has_weight, dtype=float)
    increment = find_beta_increment(log_ratios, remaining, target_ess)
    beta = jnp.where(increment >= remaining, 1.0, population.beta + increment)
    increment = beta - population.beta
    log_weights = jnp.where(has_weight, increment * (log_ratios - log_ratios.max()), -jnp.inf)
    log_mean_weight = increment * log_ratios.max() + jnp.log(jnp.exp(log_weights).mean())
    ancestors = resample_systematic(rng.draw_uint32(), log_weights, size)
    resampled = population._replace(
        halves=split_in_halves(jax.tree.map(lambda leaf: leaf[ancestors], particles)),
        lineages=population.lineages[ancestors],
        beta=beta,
        log_evidence=population.log_evidence + log_mean_weight,
        iteration_count=population.iteration_count + 1,
        rng=rng.advance(1 + 2 * rejuvenation.MAX_COST),
    )
    # Ancestors ascend, so a half descends from one end of the population: the other end tunes it.
    tuning_particles, tuning_log_weights = (
        population.halves[::-1],
        split_in_halves(log_weights)[::-1],
    )
    rngs = rng.advance(), rng.advance(1 + rejuvenation.MAX_COST)
    max_cost = jnp.minimum((budget - population.evaluation_count) / size, rejuvenation.MAX_COST)
    base = base._replace(mode_count=jnp.where(beta < 1, base.mode_count, 0))
    settings = MoveSettings(base, beta, population.step_size, max_cost.astype(jnp.int32))
    halves = zip(resampled.halves, tuning_particles, tuning_log_weights, rngs, strict=True)
    return resampled, settings, [MoveInputs(*half) for half in halves]


def _compute_log_density(
    base: Mixture, beta: Array, particles: Particles
) -> tuple[Array, Array | None]:
    if particles.gradient is None:
        return beta * particles.log_likelihood + (1 - beta) * base.evaluate(particles.z)[0], None
    log_base, gradient = base.differentiate(particles.z)
    value = beta * particles.log_likelihood + (1 - beta) * log_base
    return value, beta * particles.gradient + (1 - beta) * gradient


def _move_half(
    shared: tuple[Target, MoveSettings], _: None, inputs: MoveInputs
) -> tuple[None, RejuvenationResult]:
    """The Gaussian is fitted to the other half: tuning on the moved particles would bias them."""
    target, settings = shared
    particles, tuning_particles, log_weights, rng = inputs
    log_density = partial(_compute_log_density, settings.base, settings.beta)
    gaussian = split_hmc.fit_gaussian(
        tuning_particles.z, log_density(tuning_particles)[1], log_weights
    )
    kernel = split_hmc.Kernel(target, gaussian, log_density)
    is_final = settings.beta == 1
    return None, rejuvenation.rejuvenate_particles(
        kernel, particles, settings.step_size, settings.max_cost, is_final, rng
    )


@jax.jit
def _combine_halves(
    population: Population, first: RejuvenationResult, second: RejuvenationResult
) -> tuple[Array, Array]:
    """Return the geometric mean of the step sizes, and the new evaluation count."""
    cost = (first.cost + second.cost).astype(float) * (population.lineages.size / 2)
    return jnp.sqrt(first.step_size * second.step_size), population.evaluation_count + cost
