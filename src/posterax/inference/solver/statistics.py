"""Streaming statistics of the draws that count towards the estimates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posterax.inference import precision
from posterax.inference.inputs import InferenceInputs, resolve_keep_count
from posterax.inference.solver.target import Target
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import Accumulator, Estimates, compute_relative_weights, safe_divide
from posterax.stats.output_tails import MIN_DRAW_COUNT
from posterax.stats.pareto import TAIL_SIZE, estimate_pareto_k
from posterax.stats.top_k import TopK
from posterax.utils.pytree import ravel_tree


class Draws(NamedTuple):
    z: Array
    log_weights: Array
    mode_indices: Array


class SolverStatistics(NamedTuple):
    """A group is an independent unit: one importance draw, one chain, or one SMC lineage."""

    unit: Array
    draws: Accumulator
    groups: Accumulator  # each counts as one draw: its total weight, and its mean
    sample: TopK
    tail: TopK  # of the groups
    probes: TopK  # white noise of a few draws, at which to measure rounding
    mode_log_weights: Array

    @staticmethod
    def create_empty(
        inputs: InferenceInputs, keep: int | None, slot_count: int
    ) -> "SolverStatistics":
        z, unit = jnp.zeros(inputs.problem.prior.dim), inputs.estimate_unit()
        accumulator = Accumulator.empty(unit.size)
        # The outputs' tails are diagnosed from the sample, even if fewer draws are returned.
        size = max(
            resolve_keep_count(keep, unit.size),
            min(MIN_DRAW_COUNT, resolve_keep_count(None, unit.size)),
        )
        return SolverStatistics(
            unit,
            accumulator,
            accumulator,
            TopK.empty(size + 1, jax.eval_shape(inputs.compute_output_from_z, z)),
            TopK.empty(TAIL_SIZE + 1, None),
            TopK.empty(precision.DRAW_COUNT, z),
            jnp.full(slot_count, -jnp.inf, float),
        )

    def clear_if(self, condition: Array) -> "SolverStatistics":
        def clear_logarithms(logarithms: Array) -> Array:
            return jnp.where(condition, -jnp.inf, logarithms)

        def clear_top_k(top_k: TopK) -> TopK:
            return TopK(
                clear_logarithms(top_k.scores), clear_logarithms(top_k.log_weights), top_k.payload
            )

        empty = Accumulator.empty(self.unit.size)
        draws, groups = jax.tree.map(
            lambda new, old: jnp.where(condition, new, old),
            (empty, empty),
            (self.draws, self.groups),
        )
        sample, tail, probes = map(clear_top_k, (self.sample, self.tail, self.probes))
        mode_log_weights = clear_logarithms(self.mode_log_weights)
        return SolverStatistics(self.unit, draws, groups, sample, tail, probes, mode_log_weights)

    def add_draws(
        self, target: Target, draws: Draws, rng: CounterRNG
    ) -> tuple["SolverStatistics", Array]:
        """Also returns the flat outputs in multiples of `unit`, from which to form groups."""
        z, log_weights, mode_indices = draws
        z = target.complete_draws(z, rng)
        values = jax.vmap(target.full_inputs.compute_output_from_z)(z)
        outputs = jax.vmap(ravel_tree)(values) / self.unit[None]
        priorities = log_weights - jnp.log(rng.draw_uniforms(log_weights.size))
        maximum, slot_count = log_weights.max(), self.mode_log_weights.size
        masses = jax.ops.segment_sum(
            compute_relative_weights(log_weights, maximum), mode_indices, slot_count
        )
        return self._replace(
            draws=self.draws.merge(Accumulator.from_draws(log_weights, outputs)),
            sample=self.sample.merge(TopK(priorities, log_weights, values)),
            probes=self.probes.merge(TopK(priorities, log_weights, z)),
            mode_log_weights=jnp.logaddexp(self.mode_log_weights, maximum + jnp.log(masses)),
        ), outputs

    def add_independent_draws(
        self, target: Target, draws: Draws, rng: CounterRNG
    ) -> "SolverStatistics":
        statistics = self.add_draws(target, draws, rng)[0]
        return statistics._replace(groups=statistics.draws)._add_to_tail(draws.log_weights)

    def add_groups(self, log_weights: Array, means: Array) -> "SolverStatistics":
        groups = self.groups.merge(Accumulator.from_draws(log_weights, means))
        return self._replace(groups=groups)._add_to_tail(log_weights)

    def compute_estimates(self, offset: Array | float = 0.0) -> Estimates:
        """`ess` is that of the groups."""
        std = self.draws.compute_estimates(unit=self.unit).std
        return self.groups.compute_estimates(offset, self.unit)._replace(std=std)

    def compute_pareto_k(self) -> Array:
        return estimate_pareto_k(self.tail.scores, self.groups.size.value)

    def compute_min_ess(self, estimates: Estimates) -> Array:
        """How many independent draws would give the least accurate mean as accurately."""
        rounding = jnp.finfo(estimates.mean.dtype).eps * abs(estimates.mean)
        is_sampled = (estimates.std > 0) & (estimates.mcse > rounding)
        ratios = jnp.where(is_sampled, safe_divide(estimates.std, estimates.mcse) ** 2, jnp.inf)
        return jnp.minimum(ratios.min(), self.draws.compute_estimates().ess)

    def _add_to_tail(self, log_weights: Array) -> "SolverStatistics":
        return self._replace(tail=self.tail.merge(TopK(log_weights, log_weights, None)))
