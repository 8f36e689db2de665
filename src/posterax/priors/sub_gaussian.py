"""The positive stable distribution, and the sub-Gaussian priors that it scales."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.numerics.standard_normal import compute_tail_probability, log_cdf
from posterax.priors.base import Prior
from posterax.priors.composite import ScaleMixture
from posterax.priors.maps import Mapped
from posterax.priors.scalar import Independent, compute_bounded_exp
from posterax.utils import validation
from posterax.utils.xla import sin_half_pi

_MIN_LOG_ARGUMENT = 1e-30  # keeps the logarithms finite in float32


class PositiveStable(Independent):
    """Independent positive stable entries, with E exp(-s x) = exp(-(scale s)^alpha).

    Each entry consumes two standard normals, by the method of Kanter (1975).

    Args:
        alpha: the stability index, in (0, 1]. At 1, x equals `scale`.
        scale: the scale parameter.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> PositiveStable(0.75, size=3).dim
        6
    """

    alpha: Array
    scale: Array

    def __init__(
        self, alpha: ArrayLike, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        alpha = validation.as_constrained("alpha", alpha, lambda a: (a > 0) & (a <= 1), "in (0, 1]")
        self._set_parameters(size, 2, alpha=alpha, scale=validation.as_positive("scale", scale))

    def transform(self, z: Array) -> Array:
        return self.compute_quantile(z.reshape(*self.size, 2))

    def compute_quantile(self, z: Array) -> Array:
        alpha, angular, radial = self.alpha, z[..., 0], z[..., 1]
        tail = jnp.maximum(compute_tail_probability(angular), _MIN_LOG_ARGUMENT**0.5)
        u, complement = (
            jnp.where(angular < 0, tail, 1 - tail),
            jnp.where(angular < 0, 1 - tail, tail),
        )

        def compute_log_sine(factor: Array | float) -> Array:
            """Compute log sin(pi factor u), from the nearer end of (0, pi)."""
            angle = jnp.minimum(factor * u, 1 - factor + factor * complement)
            return jnp.log(sin_half_pi(2 * jnp.maximum(angle, _MIN_LOG_ARGUMENT)))

        log_exponential = jnp.log(jnp.maximum(-log_cdf(radial), _MIN_LOG_ARGUMENT))
        log_power = (1 - alpha) * (compute_log_sine(1 - alpha) - log_exponential)
        log_value = compute_log_sine(alpha) + (log_power - compute_log_sine(1.0)) / alpha
        return self.scale * compute_bounded_exp(log_value)


class SubGaussian(ScaleMixture):
    """A sub-Gaussian stable prior: a Gaussian prior times one heavy-tailed factor.

        x = sqrt(Gamma) g,    Gamma ~ PositiveStable(alpha / 2),    g ~ prior

    Any linear functional of x is symmetric alpha-stable, with the scale sd / sqrt(2), where sd is
    its standard deviation under `prior`. This is the distribution of `noise.SubGaussian`.

    Args:
        alpha: the stability index, a scalar in (0, 2]. 2 gives `prior`, and 1 a Cauchy process.
        prior: a Gaussian prior with mean zero.

    Examples:
        >>> import posterax as pax
        >>> SubGaussian(1.5, pax.priors.NestedBrownian(8)).dim
        10
    """

    def __init__(self, alpha: ArrayLike, prior: Prior) -> None:
        alpha = validation.as_constrained("alpha", alpha, lambda a: (a > 0) & (a <= 2), "in (0, 2]")
        variance = PositiveStable(validation.as_scalar("alpha", alpha) / 2)
        super().__init__(Mapped(variance, Partial(_compute_square_root)), prior)


def _compute_square_root(variance: Array) -> Array:
    """Wrap `jnp.sqrt`, which would be retraced on each call as user code."""
    return jnp.sqrt(variance)
