"""The truncated normal prior, computed in log space for accuracy in the tails."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.numerics.standard_normal import log_cdf, lower_quantile
from posterax.priors.scalar import Independent
from posterax.utils import validation
from posterax.utils.autodiff import replace_tangent

_UNBOUNDED_Z_SCORE = 1e4  # in standard deviations: a finite substitute for an infinite bound


class TruncatedNormal(Independent):
    """Independent N(centre, scale^2) entries, truncated to [low, high].

    The interval may lie far in a tail.

    Args:
        centre: the mean before truncation.
        scale: the standard deviation before truncation.
        low: the lower bound, finite or -inf.
        high: the upper bound, finite or inf, and greater than `low`.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(TruncatedNormal(0, 1, low=30)([0])), 3)
        30.023
    """

    centre: Array
    scale: Array
    low: Array
    high: Array

    def __init__(
        self,
        centre: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        low: ArrayLike = -math.inf,
        high: ArrayLike = math.inf,
        *,
        size: int | Sequence[int] = (),
    ) -> None:
        centre, scale = (
            validation.as_finite("centre", centre),
            validation.as_positive("scale", scale),
        )
        low = validation.as_constrained("low", low, lambda x: x < math.inf, "finite or -inf")
        high = validation.as_constrained("high", high, lambda x: x > -math.inf, "finite or inf")
        self._set_parameters(size, centre=centre, scale=scale, low=low, high=high)
        width = validation.as_constrained(
            "high - low", self.high - self.low, lambda x: x > 0, "positive"
        )
        self.log_masses = _compute_log_masses(self.centre, self.scale, self.low, self.high, width)

    def compute_quantile(self, z: Array) -> Array:
        log_weight_low, log_weight_high = log_cdf(-z), log_cdf(z)
        log_lower_tail, log_upper_tail = (
            _logaddexp(low + log_weight_low, high + log_weight_high)
            for low, high in self.log_masses
        )
        x = jnp.where(log_lower_tail < log_upper_tail, 1.0, -1.0) * lower_quantile(
            jnp.where(log_lower_tail < log_upper_tail, log_lower_tail, log_upper_tail)
        )
        x = self.centre + self.scale * x
        return replace_tangent(jnp.clip(x, self.low, self.high), x)


@jax.jit
def _compute_log_masses(
    centre: Array, scale: Array, low: Array, high: Array, width: Array
) -> list[list[Array]]:
    """Compute the normal log-CDF at (low, high), then the log-survival function at both."""

    def standardize(bound: Array) -> Array:
        z_score = (jnp.where(jnp.isinf(bound), centre, bound) - centre) / scale
        value = jnp.where(
            jnp.isinf(bound), _UNBOUNDED_Z_SCORE * jnp.sign(lax.stop_gradient(bound)), z_score
        )
        return jnp.where(width > 0, value, jnp.nan)

    return [
        [log_cdf(tail_sign * standardize(bound)) for bound in (low, high)] for tail_sign in (1, -1)
    ]


def _logaddexp(a: Array, b: Array) -> Array:
    """`jnp.logaddexp`, in a form that XLA vectorizes."""
    maximum = jnp.where(a > b, a, b)
    return maximum + jnp.log(1 + jnp.exp(jnp.where(a > b, b, a) - maximum))
