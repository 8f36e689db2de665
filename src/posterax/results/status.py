"""Status codes, their precedence and error messages, and the inference exceptions."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax.numpy as jnp
from jax import Array

from posterax.stats.accumulator import Estimates
from posterax.utils.pytree import PyTree

ROUNDING_LIMIT = 0.05  # nats of rounding noise in the log-weights
RECENTRING_THRESHOLD = ROUNDING_LIMIT / 50  # above it, samplers recentre on their best draw


class Status(IntEnum):
    """The values of `Posterior.status`: `OK`, or the cause of a failure.

    Examples:
        >>> Status(1).name
        'COLLAPSED'
    """

    OK = 0
    COLLAPSED = 1
    NO_LIVE_WEIGHT = 2
    NAN_LIKELIHOOD = 3
    NONFINITE_VALUES = 4
    INVALID_INPUT = 5
    LOW_PRECISION = 6
    INCOMPATIBLE_RUNS = 7
    BUDGET_SPENT = 8
    NOT_CONVERGED = 9


# Where several failures hold, every method reports the first: a cause precedes its symptoms.
_PRECEDENCE = (
    Status.INCOMPATIBLE_RUNS,
    Status.INVALID_INPUT,
    Status.NAN_LIKELIHOOD,
    Status.BUDGET_SPENT,
    Status.NO_LIVE_WEIGHT,
    Status.LOW_PRECISION,
    Status.COLLAPSED,
    Status.NOT_CONVERGED,
    Status.NONFINITE_VALUES,
)


class ImpreciseQuantity(IntEnum):
    """What `LOW_PRECISION` refers to. A non-negative value is the index of an output instead."""

    SIGNAL = -1
    UNKNOWN = -2
    FORWARD = -3
    LIKELIHOOD = -4


class InferenceError(RuntimeError):
    """Raised when the estimates of an inference method are unreliable.

    Args:
        message: the cause and its remedy.
        status: the cause, as a `Status`.
        posterior: the failed result, which holds the diagnostics.
        x: if the likelihood was NaN, a value of the unknown at which it is.
    """

    def __init__(
        self, message: str, status: Status | None = None, posterior: Any = None, x: PyTree = None
    ) -> None:
        super().__init__(message)
        self.status, self.posterior, self.x = status, posterior, x


class UnreliableWarning(UserWarning):
    """Some rows of a batch failed and are NaN, or the model does not explain them."""


EXPLANATIONS = {
    Status.COLLAPSED: (
        "the weights collapsed: {num_draws:,} draws have an effective sample size of {ess:.1f}, "
        "below min_ess. The likelihood is far narrower than the prior, or the model cannot fit "
        "the data. Use solve, or solve_batch for many data sets, which start from the modes. Or "
        "use more draws (the effective sample size grows at most linearly), or check that the "
        "noise scale is not too small."
    ),
    Status.NO_LIVE_WEIGHT: (
        "all {num_draws:,} draws have zero likelihood. Check that the prior and the forward "
        "model can produce these data, in these units, or use more draws."
    ),
    Status.NAN_LIKELIHOOD: (
        "the likelihood is NaN or +inf at {num_nan:,} of {num_draws:,} draws: the prior, the "
        "forward model or the noise fails there. Fix the model, or give those draws zero weight: "
        "drop_nan=True, or for a table a log-weight of -inf."
    ),
    Status.NONFINITE_VALUES: (
        "the reported values are NaN or infinite, or overflow when squared, at draws of nonzero "
        "weight. Pass an f whose output is finite, such as a logarithm."
    ),
    Status.INVALID_INPUT: (
        "the input is invalid: y must be finite or NaN, with no missing values that the noise "
        "cannot marginalize, a table finite, a scale positive, and a covariance symmetric and "
        "positive definite."
    ),
    Status.LOW_PRECISION: (
        "{rounding_cause} Use float64 (jax.config.update('jax_enable_x64', True)), or {remedy}."
    ),
    Status.NOT_CONVERGED: (
        "the run missed part of the posterior: draws from a wider distribution found more "
        "evidence than it did. A narrow mode lies in the prior's tail. Use solve, widen the "
        "prior, or mark the data that the prior cannot reach as missing."
    ),
    Status.INCOMPATIBLE_RUNS: (
        "runs merge only if they share the problem, the data and f, and have different keys."
    ),
}


_BASELINE_REMEDY = "model the departure from a known baseline"
_ROUNDING_CAUSES = {
    ImpreciseQuantity.SIGNAL: (
        "the signal is too large relative to the noise for this precision: rounding it would move "
        f"the log-weights by more than {ROUNDING_LIMIT}.",
        _BASELINE_REMEDY,
    ),
    ImpreciseQuantity.UNKNOWN: (
        "the unknown x is too large relative to its posterior width for this precision: rounding "
        "it moves the log-likelihood.",
        _BASELINE_REMEDY,
    ),
    ImpreciseQuantity.FORWARD: (
        "a value inside forward cancels or underflows in this precision, which moves the "
        "log-likelihood.",
        "choose units and origins that keep its values near one",
    ),
    ImpreciseQuantity.LIKELIHOOD: (
        "the terms of the custom log-likelihood are too large for this precision.",
        "write them so that they do not cancel; for counts use noise.Poisson",
    ),
}


def describe_rounding(quantity: int, get_output_name: Callable[[int], str]) -> dict[str, str]:
    """Return the format fields of the `LOW_PRECISION` message."""
    if quantity < 0:
        cause, remedy = _ROUNDING_CAUSES[ImpreciseQuantity(quantity)]
    else:
        cause = (
            f"the reported value {get_output_name(quantity)} cannot be resolved to its posterior "
            "width in this precision."
        )
        remedy = "report its departure from a known baseline, in units that keep it near one"
    return {"rounding_cause": cause, "remedy": remedy}


def compute_status(failures: dict[Status, Array], *statuses: Array) -> Array:
    """Return the highest-precedence failure among the true `failures` and `statuses`, or OK."""
    status = jnp.int32(Status.OK)
    for failure in reversed(_PRECEDENCE):
        conditions = [other == failure.value for other in statuses]
        conditions += [failures[failure]] if failure in failures else []
        for condition in conditions:
            status = jnp.where(condition, jnp.int32(failure), status)
    return status


def compute_sampling_status(
    estimates: Estimates, *, is_invalid: Array, has_nan: Array, is_imprecise: Array, min_ess: Array
) -> Array:
    """The status of estimates from weighted draws."""
    return compute_status(
        {
            Status.INVALID_INPUT: is_invalid,
            Status.NAN_LIKELIHOOD: has_nan,
            Status.NO_LIVE_WEIGHT: ~jnp.isfinite(estimates.log_evidence),
            Status.LOW_PRECISION: is_imprecise,
            Status.COLLAPSED: ~(estimates.ess >= min_ess),
            Status.NONFINITE_VALUES: ~jnp.isfinite(estimates.mean + estimates.std).all(),
        }
    )


def add_failure(status: Array, failure: Status, condition: Array) -> Array:
    """Set `failure` where `condition` holds and `status` is OK, so earlier checks take priority."""
    return jnp.where((status == Status.OK.value) & condition, jnp.int32(failure), status)


def get_nan_mask(status: Array) -> Array:
    """One, or NaN on failure. As a factor it makes gradients NaN too, which a select would not."""
    return jnp.where(status == Status.OK.value, 1.0, jnp.nan)
