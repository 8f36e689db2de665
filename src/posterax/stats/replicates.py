"""Standard errors from the variance between independent replicates, such as Sobol scrambles."""

import jax.numpy as jnp
from jax import Array, lax

from posterax.rng.sobol import SCRAMBLE_COUNT
from posterax.stats.accumulator import (
    Accumulator,
    Estimates,
    compute_relative_weights,
    safe_divide,
    safe_sqrt,
)
from posterax.utils.xla import fast_matmul


def get_bessel_correction(replicate_count: int) -> float:
    """The factor that removes the bias of a variance about the replicates' own mean."""
    return replicate_count / (replicate_count - 1)


def compute_replicate_variance(deviations: Array) -> Array:
    """The variance of a pooled estimate, from each replicate's weighted deviation (last axis)."""
    return jnp.sum(deviations**2, axis=-1) * get_bessel_correction(deviations.shape[-1])


def summarize_scrambles(
    log_weights: Array, values: Array, axis: int, mask: Array, pooled: Accumulator
) -> Accumulator:
    """Compute each scramble's total weight and mean, as accumulators along a last axis."""
    weights, centre = (
        compute_relative_weights(log_weights, pooled.max_log_weight),
        pooled.moments.mean.high[0],
    )
    broadcast_weights, ones = (
        jnp.expand_dims(weights, 1 - axis),
        jnp.ones(weights.size // SCRAMBLE_COUNT),
    )
    terms = jnp.where(
        broadcast_weights > 0, broadcast_weights * (values - jnp.expand_dims(centre, axis)), 0.0
    )
    rows = (terms.T if axis else terms).reshape(ones.size, -1)
    first = fast_matmul(ones, rows).reshape(SCRAMBLE_COUNT, -1).T
    counts, totals = (
        fast_matmul(ones, part.reshape(-1, SCRAMBLE_COUNT))
        for part in (mask.astype(float), weights)
    )
    first, totals = (jnp.stack([part, part]) for part in (first, totals[None]))
    max_log_weight = jnp.full(SCRAMBLE_COUNT, pooled.max_log_weight)
    return lax.stop_gradient(
        Accumulator.from_sums(
            counts, max_log_weight, centre[None, :, None], totals, first, 0 * first
        )
    )


def apply_scramble_errors(estimates: Estimates, scrambles: Accumulator, unit: Array) -> Estimates:
    """Replace the standard errors of `estimates` with those between `scrambles`."""
    moments, sizes = scrambles.moments, scrambles.size.value
    totals = moments.total.value[0, 0] * compute_relative_weights(
        scrambles.max_log_weight, scrambles.max_log_weight.max()
    )
    weight_fractions = safe_divide(totals, totals.sum())
    deviations = (moments.mean.high[0] - (estimates.mean / unit)[:, None]) + moments.mean.low[0]

    def compute_error(terms: Array, estimate: Array, unit: Array | float) -> Array:
        error = safe_sqrt(compute_replicate_variance(terms)) * unit
        return jnp.maximum(error, jnp.finfo(error.dtype).eps * abs(estimate))

    return estimates._replace(
        mcse=compute_error(
            weight_fractions[None] * deviations, abs(estimates.mean) + estimates.std, unit
        ),
        log_evidence_se=compute_error(
            weight_fractions - sizes / sizes.sum(), abs(estimates.log_evidence) + 1, 1.0
        ),
    )
