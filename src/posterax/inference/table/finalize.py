"""`TablePosterior`, the result of `weigh`, and its assembly from the reduced statistics."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from posterax.inference.table.reducers import PassResult
from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, build_posterior
from posterax.results.status import Status, add_failure
from posterax.stats.accumulator import safe_sqrt
from posterax.stats.output_tails import OutputTails, widen_errors
from posterax.utils.pytree import PyTree


@dataclass(eq=False, repr=False)
class TablePosterior(Posterior):
    """The result of `weigh`: a `Posterior`, with a leading axis for a batch of observations.

    `pareto_k` is NaN, because the largest weights are not collected.

    Attributes:
        best_misfit: the minimum misfit over the table, also valid for a failed observation. It is
            the sum of the squared whitened residuals for Gaussian and sub-Gaussian noise, and of
            their absolute values for Laplace noise; `p_value` is its tail probability. For
            a noise with no whitening it is -log p(y | signal).
        indices: the table row of each kept draw, or -1 where the observation failed. None if
            `keep=0`.
    """

    best_misfit: Array
    indices: Array | None


class OutputSummary(NamedTuple):
    """Properties of the table's values, estimated from a sample of its rows."""

    origins: list[np.ndarray | None]  # subtracted from each leaf before the reduction
    is_underflowing: Any  # for each output
    sample: Any  # (rows, outputs), for the tail estimates


class KeptDraws(NamedTuple):
    """The table's values at the sampled rows."""

    values: PyTree
    log_weights: Array | None  # zeros that carry the derivative; None outside a transformation


@partial(jax.jit, static_argnames=("rounded_quantity", "row_count", "is_single"))
def assemble_posterior(
    result: PassResult,
    template: PyTree,
    kept: KeptDraws | None,
    log_mean_square_weight: ArrayLike | None,
    outputs: OutputSummary,
    *,
    rounded_quantity: int,
    row_count: int,
    is_single: bool,
) -> TablePosterior:
    """Undo the output scaling and build the posterior. `template` is one row of the values."""
    status = add_failure(result.status, Status.LOW_PRECISION, outputs.is_underflowing.any())
    imprecise_quantity = jnp.where(
        status == result.status, rounded_quantity, outputs.is_underflowing.argmax()
    )
    estimates = result.estimates
    error = estimates.log_evidence_se
    if log_mean_square_weight is not None:
        # The evidence is a ratio of two sums over the same rows, whose errors partly cancel.
        prior_term = jnp.exp(log_mean_square_weight) - 2 * estimates.mean[:, -1]
        min_error = jnp.finfo(error.dtype).eps / 2 * abs(estimates.log_evidence)
        error = jnp.maximum(safe_sqrt(1 / estimates.ess + prior_term / row_count), min_error)
    output_count = outputs.is_underflowing.size
    mean, std, mcse = (
        field[:, :output_count] for field in (estimates.mean, estimates.std, estimates.mcse)
    )
    origins = [
        jnp.zeros(leaf.size) if origin is None else origin
        for origin, leaf in zip(outputs.origins, jax.tree.leaves(template), strict=True)
    ]
    mean += jnp.concatenate(origins)[None]
    mcse = jnp.maximum(mcse, jnp.finfo(mean.dtype).eps / 2 * abs(mean))
    estimates = estimates._replace(mean=mean, std=std, mcse=mcse, log_evidence_se=error)
    estimates = widen_errors(estimates, OutputTails.from_draws(outputs.sample, None))
    draws = indices = None
    if kept is not None and result.sampled_indices is not None:
        shape = result.sampled_indices.shape
        log_weights = jnp.zeros(shape) if kept.log_weights is None else kept.log_weights
        draws = Ensemble.create_unchecked(kept.values, log_weights)
        indices = jnp.where((status == Status.OK.value)[:, None], result.sampled_indices, -1)
    draw_count = CompensatedSum.from_count(row_count, status.shape)
    posterior = build_posterior(
        TablePosterior,
        estimates,
        status,
        like=template,
        imprecise_quantity=imprecise_quantity,
        draws=draws,
        draw_count=draw_count,
        nan_count=CompensatedSum.from_value(result.nan_count.astype(float)),
        method="weigh",
        best_misfit=result.best_misfit,
        indices=indices,
    )
    return jax.tree.map(lambda leaf: leaf[0], posterior) if is_single else posterior
