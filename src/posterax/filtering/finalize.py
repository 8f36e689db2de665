"""Estimates, standard errors and statuses from the step info of a filter's replicates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.filtering.batch_means import pool_replicates
from posterax.filtering.replicate import FilterReplicate, StepInfo
from posterax.numerics.compensated import CompensatedSum
from posterax.results.status import compute_sampling_status
from posterax.stats.accumulator import Estimates

_MIN_ESS_FLOOR = 0.5  # so that an ESS of zero fails even with min_ess=0


def compute_log_evidence(
    replicates: FilterReplicate, variances: Array, squared_bias: Array
) -> tuple[Array, Array]:
    """Return the log of the stacked replicates' unbiased mean evidence, and its standard error."""
    log_evidences, replicate_count = replicates.log_evidence, len(replicates.ess)
    log_ratios = log_evidences.subtract(
        CompensatedSum(log_evidences.high[:1], log_evidences.low[:1])
    )
    log_evidence = log_evidences.high[0] + (
        log_evidences.low[0] + jax.nn.logsumexp(log_ratios) - np.log(replicate_count).item()
    )
    weights = lax.stop_gradient(jax.nn.softmax(log_ratios))
    variance = jnp.sum(weights**2 * variances)
    # The log of an unbiased estimate has a negative bias of half its variance.
    error = jnp.sqrt(variance + variance**2 / 4 + squared_bias)
    return log_evidence, jnp.maximum(
        error, jnp.finfo(log_evidence.dtype).eps * abs(lax.stop_gradient(log_evidence))
    )


def finalize_step(
    infos: StepInfo, y: Array, unit: Array, min_ess: Array, filter_count: int = 1
) -> tuple[Estimates, Array]:
    """Compute one step's estimates and status from one filter's stacked replicates.

    The ancestor count is multiplied by `filter_count`, the number of such filters that are pooled.
    """
    estimates, ancestor_count = pool_replicates(infos.outputs, infos.offset, unit)
    if infos.states is not None:
        ancestor_count = jnp.minimum(
            ancestor_count, pool_replicates(infos.states, infos.offset, 1.0)[1]
        )
    ancestor_count *= filter_count
    ess = jnp.where(
        ancestor_count < min_ess, jnp.minimum(ancestor_count, estimates.ess), estimates.ess
    )
    has_zero_weight = (infos.outputs.accumulator.max_log_weight == -jnp.inf).any()
    estimates = estimates._replace(ess=jnp.where(has_zero_weight, 0.0, ess))
    status = compute_sampling_status(
        estimates,
        is_invalid=jnp.isinf(y).any() | jnp.isnan(infos.offset).any(),
        has_nan=infos.nan_count.sum() > 0,
        is_imprecise=infos.is_imprecise.any(),
        min_ess=jnp.maximum(min_ess, _MIN_ESS_FLOOR),
    )
    return estimates, status
