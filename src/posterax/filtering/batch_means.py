"""Batch-means Monte Carlo errors, from contiguous batches of particles.

Systematic resampling preserves order, so particles with a common ancestor are contiguous. Batches
are nearly independent while the lineages still correlated with their ancestor are shorter than one.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.numerics.compensated import CompensatedSum
from posterax.stats import fused_sums
from posterax.stats.accumulator import Accumulator, Estimates, compute_relative_weights, safe_divide
from posterax.stats.replicates import get_bessel_correction
from posterax.utils.pytree import unstack_tree
from posterax.utils.xla import fast_matmul

BATCH_COUNT = 16  # in one replicate
_MIN_RELATIVE_STD = 4  # in eps of the mean: a value with a smaller std is constant


class BatchMeans(NamedTuple):
    """The moments of one replicate's values, and their sums in each batch."""

    accumulator: Accumulator
    sums: Array  # (outputs + 1, batches): weighted offsets from the mean, then the total weight

    @staticmethod
    def from_particles(log_weights: Array, values: Array) -> "BatchMeans":
        """Summarize `values`, whose last axis indexes the particles."""
        if fused_sums.is_preferred(log_weights.size):
            moments = fused_sums.sum_moments(log_weights, values.T, BATCH_COUNT)
            batch_sums = jnp.concatenate([moments.first[0], moments.total[0]], axis=1).T
            batch_count = jnp.asarray(log_weights.size, float)
            return BatchMeans(
                Accumulator.from_batch_sums(batch_count, moments), lax.stop_gradient(batch_sums)
            )
        accumulator = Accumulator.from_draws(log_weights, values, 1)
        weights, centre = (
            compute_relative_weights(log_weights, accumulator.max_log_weight)[None],
            accumulator.moments.mean.high,
        )
        terms = jnp.where(weights > 0, weights * (values - centre[0, :, None]), 0.0)
        ones = jnp.ones(weights.size // BATCH_COUNT)
        sums = [fast_matmul(part.reshape(-1, ones.size), ones) for part in (terms, weights)]
        return BatchMeans(
            accumulator, lax.stop_gradient(jnp.concatenate(sums).reshape(-1, BATCH_COUNT))
        )

    def to_batch_accumulator(self) -> Accumulator:
        """Treat each batch as one draw, with the batch's total weight and mean."""
        accumulator, totals = self.accumulator, self.sums[-1]
        means = safe_divide(self.sums[:-1], totals[None])
        batches = Accumulator.from_draws(accumulator.max_log_weight + jnp.log(totals), means, 1)
        mean = batches.moments.mean.add(
            CompensatedSum.from_value(accumulator.moments.mean.high[:1])
        )
        return lax.stop_gradient(batches._replace(moments=batches.moments._replace(mean=mean)))


def pool_replicates(
    replicates: BatchMeans, offsets: Array, unit: Array | float
) -> tuple[Estimates, Array]:
    """Pool stacked replicates into estimates, and the minimum effective ancestor count."""

    def merge_replicates(accumulators: Accumulator) -> Estimates:
        parts = unstack_tree(
            jax.vmap(Accumulator.shift_log_weights)(accumulators, offsets - offsets[0])
        )
        return reduce(Accumulator.merge, parts).compute_estimates(offsets[0], unit)

    estimates, batches = (
        merge_replicates(replicates.accumulator),
        merge_replicates(jax.vmap(BatchMeans.to_batch_accumulator)(replicates)),
    )
    batch_count = len(offsets) * BATCH_COUNT
    # The fraction of the variance that lies between batches, beyond what the weights explain. A
    # value that is constant within a batch is probably the same in the next.
    correlation = (batches.std / estimates.std) ** 2 - batch_count * (
        estimates.mcse / estimates.std
    ) ** 2
    is_varying = estimates.std > _MIN_RELATIVE_STD * jnp.finfo(estimates.std.dtype).eps * abs(
        estimates.mean
    )
    correlation = jnp.where(
        is_varying & (correlation > 0), jnp.minimum(correlation, 1 - 1 / batch_count), 0.0
    )
    mcse = jnp.maximum(
        estimates.mcse,
        batches.mcse * get_bessel_correction(batch_count) ** 0.5 * lax.rsqrt(1 - correlation),
    )
    ancestor_count = batch_count * (1 / correlation.max() - 1)
    return estimates._replace(mcse=lax.stop_gradient(mcse)), lax.stop_gradient(ancestor_count)
