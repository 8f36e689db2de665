"""Order statistics of a scalar prior."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.numerics.standard_normal import log_cdf, lower_quantile
from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.priors.scalar import Independent
from posterax.utils import validation

_MIN_PROBABILITY = 1e-30  # keeps the logarithm finite in float32


class Ordered(Prior):
    """An increasing vector, distributed as `size` independent draws from `prior` after sorting.

    Each entry is drawn given the previous one. Unlike a sort, that map is smooth and one-to-one,
    so the posterior does not have a mode for each permutation.

    Args:
        prior: a scalar distribution with `dim` 1, such as `Normal(0, 1)` or `Uniform(0, 100)`.
        size: the length of the vector.

    Examples:
        >>> import posterax as pax
        >>> round(float(Ordered(pax.priors.Uniform(), 2)([0, 0])[0]), 4)  # 1 - sqrt(1 / 2)
        0.2929
    """

    def __init__(self, prior: Prior, size: int) -> None:
        self.prior = prior = as_prior("prior", prior)
        if not isinstance(prior, Independent) or prior.size or prior.dim != 1:
            raise ValueError(
                "prior must be a scalar distribution with dim 1, such as Normal or Uniform, "
                f"got a {type(prior).__name__} with dim {prior.dim}"
            )
        self.dim = validation.as_count("size", size)

    def transform(self, z: Array) -> Array:
        # Renyi (1953): the spacings of exponential order statistics are independent.
        log_survival = jnp.cumsum(log_cdf(-z) / jnp.arange(self.dim, 0, -1, dtype=float))
        is_lower = log_survival > -math.log(2)
        log_probability = jnp.log(jnp.maximum(-jnp.expm1(log_survival), _MIN_PROBABILITY))
        lower_scores = lower_quantile(jnp.where(is_lower, log_probability, log_survival))
        scores = jnp.where(is_lower, lower_scores, -lower_scores)
        values = jax.vmap(self.prior.transform)(scores[:, None])
        # Rounding can reverse two close entries.
        fixed_values = lax.stop_gradient(values)
        return lax.cummax(fixed_values) + (values - fixed_values)
