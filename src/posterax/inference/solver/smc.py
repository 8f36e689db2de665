"""Independent replicates of tempered SMC, weighted by their evidence.

The descendants of one initial particle form a lineage, and the variance between lineages gives the
errors. At the posterior each replicate makes further moves, which must not shift its means.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posterax.inference.solver import annealing
from posterax.inference.solver.annealing import Population
from posterax.inference.solver.mixture import BROAD_PROPORTIONS, Mixture
from posterax.inference.solver.state import (
    Criterion,
    Settings,
    SolverState,
    Stage,
    assess_estimates,
    jit_step,
    select_tree,
    stop_if_over_budget,
)
from posterax.inference.solver.statistics import Draws
from posterax.inference.solver.target import Target
from posterax.results.status import RECENTRING_THRESHOLD
from posterax.runtime import control_flow
from posterax.stats.accumulator import Accumulator, safe_divide

_BURN_IN_COUNT = 8  # iterations at beta = 1, for particles from the mixture to reach the tails
_MIN_REPLICATE_COUNT = 2
_PROJECTION_REPLICATE_COUNT = 4  # before the projected cost can stop the run
_MIN_SNAPSHOT_PAIRS, _ITERATIONS_PER_PAIR = 2, 6
_MIN_BASE_EFFICIENCY = 0.01  # of importance sampling, to use modes found without gradients
_MAX_RECENTRING_COUNT = 2
_DRIFT_MARGIN = 1.5  # standard errors, beyond the expected maximum over the outputs
_DRIFT_TEST_OFFSET = 8  # added to the number of tests, which raises the threshold for few outputs


class SMCTotals(NamedTuple):
    use_mixture: Array  # as the base, in place of the prior
    replicate_count: Array
    snapshot_factor: Array  # doubles whenever further moves shift the means
    recentring_count: Array
    drift: Accumulator  # of each lineage: its later snapshots' mean less its earlier ones'


class Replicate(NamedTuple):
    state: SolverState
    population: Population
    snapshot_count: Array  # negative during burn-in
    pair_count: Array  # half of the snapshots to take
    means: Array  # of each particle's outputs, in the earlier and the later snapshots


def count_step_cost(target: Target, settings: Settings) -> int:
    return 2 * settings.particle_count + 1


@jit_step
def init(target: Target, settings: Settings, state: SolverState) -> SMCTotals:
    is_efficient = state.estimates.ess > _MIN_BASE_EFFICIENCY * state.statistics.draws.size.value
    # The prior covers every tail, but a population that starts from it can lose a mode.
    use_mixture = state.has_all_modes & (state.mixture.mode_count > 1) & ~state.is_curved
    use_mixture &= is_efficient | target.use_gradients
    drift = Accumulator.empty(state.statistics.unit.size)
    return SMCTotals(use_mixture, jnp.int32(0), jnp.int32(1), jnp.int32(0), drift)


def step(
    target: Target, settings: Settings, state: SolverState, totals: SMCTotals
) -> tuple[SolverState, SMCTotals]:
    """One replicate."""
    target = target.with_likelihood(state.likelihood)
    base, replicate, budget = _start_replicate(target, settings, state, totals)

    def advance_replicate(replicate: Replicate) -> Replicate:
        population = annealing.advance_population(target, base, replicate.population, budget)
        count, needs_snapshot = _count_burn_in(population.beta, replicate.snapshot_count)
        return control_flow.run_if(
            needs_snapshot,
            lambda replicate: _take_snapshot(target, totals, replicate),
            replicate._replace(population=population, snapshot_count=count),
        )

    replicate = control_flow.run_while(
        lambda replicate: _is_unfinished(replicate, budget), advance_replicate, replicate
    )
    return _finish_replicate(target, settings, totals, replicate)


@jit_step
def _start_replicate(
    target: Target, settings: Settings, state: SolverState, totals: SMCTotals
) -> tuple[Mixture, Replicate, Array]:
    modes = state.mixture.set_masses(state.mixture.masses, BROAD_PROPORTIONS)
    base = select_tree(totals.use_mixture, modes, modes.clear())
    population = annealing.create_population(target, base, state.rng, settings.particle_count)
    means = jnp.zeros((2, settings.particle_count, state.statistics.unit.size))
    burn_in = jnp.where(totals.use_mixture, _BURN_IN_COUNT * totals.snapshot_factor, 0)
    replicate = Replicate(state, population, -burn_in, jnp.int32(1), means)
    return base, replicate, state.get_remaining_budget(settings) - 1


@jit_step
def _count_burn_in(beta: Array, count: Array) -> tuple[Array, Array]:
    """The new snapshot count, and whether a snapshot is due."""
    return count + ((beta == 1) & (count < 0)).astype(jnp.int32), (beta == 1) & (count >= 0)


@jit_step
def _is_unfinished(replicate: Replicate, budget: Array) -> Array:
    population = replicate.population
    has_budget = population.evaluation_count + population.lineages.size <= budget
    has_weight = population.particles.log_likelihood.max() > -jnp.inf
    is_incomplete = replicate.snapshot_count < 2 * replicate.pair_count
    return is_incomplete & has_weight & (has_budget | (population.beta == 1))


@jit_step
def _take_snapshot(target: Target, totals: SMCTotals, replicate: Replicate) -> Replicate:
    state, population, index, pair_count, means = replicate
    planned_count = jnp.maximum(
        population.iteration_count // _ITERATIONS_PER_PAIR, _MIN_SNAPSHOT_PAIRS
    )
    pair_count = jnp.where(index == 0, planned_count * totals.snapshot_factor, pair_count)
    state = state.clear_statistics_if((index == 0) & (totals.replicate_count == 0))
    z = population.particles.z
    log_weights = jnp.full(len(z), population.log_evidence - jnp.log(2 * pair_count.astype(float)))
    draws = Draws(z, log_weights, state.mixture.evaluate(z)[1])
    statistics, outputs = state.statistics.add_draws(target, draws, population.rng)
    half, offset = divmod(index, pair_count)
    means = means.at[half].add((outputs - means[half]) / (offset + 1).astype(float))
    population = population._replace(rng=population.rng.advance())
    return Replicate(
        state._replace(statistics=statistics), population, index + 1, pair_count, means
    )


@jit_step
def _finish_replicate(
    target: Target, settings: Settings, totals: SMCTotals, replicate: Replicate
) -> tuple[SolverState, SMCTotals]:
    state, population, snapshot_count, _, means = replicate
    particles, size = population.particles, population.lineages.size
    state = state._replace(rng=population.rng).add_evaluations(population.evaluation_count + 1)
    has_zero_weight = ~(particles.log_likelihood.max() > -jnp.inf)
    is_truncated = ~has_zero_weight & (state.get_remaining_budget(settings) < size)
    unchanged = state._replace(is_stopped=is_truncated), totals

    def sum_lineages(rows: Array) -> Array:
        return jax.ops.segment_sum(rows, population.lineages, size, indices_are_sorted=True)

    counts = sum_lineages(jnp.ones((size, 1)))
    log_weights = jnp.where(
        has_zero_weight, -jnp.inf, population.log_evidence + jnp.log(counts[:, 0])
    )
    earlier, later = (safe_divide(sum_lineages(part), counts) for part in means)
    state = state.clear_statistics_if(has_zero_weight & (totals.replicate_count == 0))
    statistics = state.statistics.add_groups(log_weights, (earlier + later) / 2)
    drift = totals.drift.merge(Accumulator.from_draws(log_weights, later - earlier))
    totals = totals._replace(replicate_count=totals.replicate_count + 1, drift=drift)
    estimates = statistics.compute_estimates(state.likelihood.offset)
    state, is_met = assess_estimates(
        state._replace(statistics=statistics), settings, Stage.SMC, estimates
    )
    is_replicated = totals.replicate_count >= _MIN_REPLICATE_COUNT
    state = state.set_criterion_if(
        state.is_acceptable & (~is_replicated | is_truncated),
        Criterion.DRIFT,
        jnp.full((), jnp.nan, float),
    )
    state = stop_if_over_budget(
        state, settings, totals.replicate_count >= _PROJECTION_REPLICATE_COUNT
    )
    is_met &= is_replicated & ~is_truncated

    shift = drift.compute_estimates(unit=statistics.unit)
    is_resolved = abs(shift.mean) > estimates.mcse
    z_score = jnp.where(is_resolved, safe_divide(abs(shift.mean), shift.mcse), 0.0).max()
    has_drift = state.is_acceptable & (
        z_score > math.sqrt(2 * math.log(2 * shift.mean.size + _DRIFT_TEST_OFFSET)) + _DRIFT_MARGIN
    )
    state = state.set_criterion_if(has_drift, Criterion.DRIFT, z_score)
    is_empty = state.mixture.is_active & (statistics.mode_log_weights == -jnp.inf)
    has_lost_mode = is_empty.any() & state.has_all_modes & state.is_acceptable
    needs_mixture = is_replicated & (state.has_missed_mass | has_lost_mode) & ~totals.use_mixture
    needs_mixture &= state.mixture.mode_count > 0

    # An outlier may have left the log-likelihood too far from its centre to be resolved.
    best = jnp.argmax(particles.log_likelihood)
    error = jnp.finfo(particles.z.dtype).eps * abs(particles.log_likelihood[best])
    needs_recentring = (error > RECENTRING_THRESHOLD) & ~has_zero_weight
    needs_recentring &= totals.recentring_count < _MAX_RECENTRING_COUNT
    likelihood = target.centre_at(particles.z[best]).likelihood
    state = state._replace(likelihood=select_tree(needs_recentring, likelihood, state.likelihood))
    state = state.set_criterion_if(
        needs_recentring | needs_mixture, Criterion.DRIFT, jnp.full((), jnp.nan, float)
    )

    needs_restart = has_drift | needs_mixture | needs_recentring
    restarted = SMCTotals(
        totals.use_mixture | needs_mixture,
        jnp.int32(0),
        jnp.where(has_drift, 2, 1).astype(jnp.int32) * totals.snapshot_factor,
        totals.recentring_count + needs_recentring.astype(jnp.int32),
        Accumulator.empty(statistics.unit.size),
    )
    state = state.set_stage_if(is_met & ~needs_restart, Stage.DONE)
    updated = state, select_tree(needs_restart, restarted, totals)
    return select_tree(has_zero_weight | (snapshot_count > 0), updated, unchanged)
