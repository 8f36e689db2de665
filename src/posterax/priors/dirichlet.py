"""The Dirichlet prior on a simplex."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.numerics import quantile_table
from posterax.priors.base import Prior
from posterax.priors.tabulation import compute_beta_logit, tabulate_quantiles
from posterax.utils import validation
from posterax.utils.pytree import get_array_module, is_traced


class Dirichlet(Prior):
    """A vector of non-negative fractions that sum to 1.

        p(x) is proportional to prod_k x_k^(concentration_k - 1)

    Each fraction is a beta-distributed part of the remainder, so `dim` is one less than the size.
    The constructor tabulates the quantiles on the host, so build the prior once, not per draw.

    Args:
        concentration: a vector of two or more positive values. All ones is uniform.

    Examples:
        >>> Dirichlet([1, 1])([0]).round(4).tolist()
        [0.5, 0.5]
    """

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = validation.as_positive("concentration", concentration)
        if self.concentration.ndim != 1 or self.concentration.size < 2:
            raise ValueError(
                f"concentration has shape {self.concentration.shape}: expected a vector of two or "
                "more values"
            )
        self.dim = self.concentration.size - 1
        xp = get_array_module(concentration)
        values = xp.asarray(
            self.concentration if is_traced(concentration) else concentration, float
        )
        remainders = xp.cumsum(values[::-1])[::-1]
        self.tables = tabulate_quantiles(compute_beta_logit, values[:-1], remainders[1:])

    def transform(self, z: Array) -> Array:
        logits = jax.vmap(quantile_table.evaluate_cubic_table)(self.tables, z)
        log_remainders = jnp.pad(jnp.cumsum(jax.nn.log_sigmoid(-logits)), (1, 0))
        return jnp.exp(log_remainders + jnp.pad(jax.nn.log_sigmoid(logits), (0, 1)))
