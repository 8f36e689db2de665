"""The gamma prior, with a tabulated quantile function that is differentiable in the shape."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from posterax.numerics import quantile_table
from posterax.priors.scalar import Independent
from posterax.priors.tabulation import select_log_quantile, tabulate_quantiles
from posterax.utils import validation
from posterax.utils.pytree import is_traced


class Gamma(Independent):
    """Independent gamma entries, with density proportional to x^(shape - 1) exp(-x / scale).

    The constructor tabulates the quantiles on the host, so build the prior once, not per draw.

    Args:
        shape: the shape parameter, a positive scalar.
        scale: the scale parameter, positive.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(Gamma(1, 2)([0])), 4)
        1.3863
    """

    scale: Array

    def __init__(
        self, shape: ArrayLike, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        self.shape = validation.as_positive_scalar("shape", shape)
        self.table = tabulate_quantiles(
            _compute_log_ratio_to_mean, self.shape if is_traced(shape) else shape
        )
        self._set_parameters(size, scale=validation.as_positive("scale", scale))

    def compute_quantile(self, z: Array) -> Array:
        return self.scale * self.shape * jnp.exp(quantile_table.evaluate_cubic_table(self.table, z))


def _compute_log_quantile(shape: float, z: np.ndarray) -> np.ndarray:
    """Compute the log-quantile at normal score `z`, for unit scale.

    Near zero the CDF is a power law, whose inverse cannot underflow in log space.
    """
    tail_probability = scipy.special.ndtr(-abs(z))
    x = np.where(
        z < 0,
        scipy.special.gammaincinv(shape, tail_probability),
        scipy.special.gammainccinv(shape, tail_probability),
    )
    asymptote = (scipy.special.log_ndtr(z) + scipy.special.gammaln(shape + 1)) / shape
    return select_log_quantile(x, asymptote)


def _compute_log_ratio_to_mean(shape: float, z: np.ndarray) -> np.ndarray:
    return _compute_log_quantile(shape, z) - np.log(shape)
