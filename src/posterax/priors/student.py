"""Student-t and half-t priors, with tabulated quantile functions."""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from posterax.numerics import quantile_table
from posterax.priors.scalar import Independent, compute_bounded_exp
from posterax.priors.tabulation import compute_beta_logit, tabulate_quantiles
from posterax.utils import validation
from posterax.utils.pytree import is_traced

_MIN_NORMAL_SCORE = 1e-7  # the ratio of the quantile to the score has converged here


class StudentT(Independent):
    """Independent Student-t entries.

        p(x) is proportional to (1 + ((x - centre) / scale)^2 / df)^(-(df + 1) / 2)

    The constructor tabulates the quantiles on the host, so build the prior once, not per draw.

    Args:
        df: the degrees of freedom, a positive scalar. 1 gives the Cauchy distribution.
        centre: the median.
        scale: the scale parameter, positive.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(StudentT(3)([1.96])), 2)
        3.18
    """

    centre: Array
    scale: Array

    def __init__(
        self,
        df: ArrayLike,
        centre: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        *,
        size: int | Sequence[int] = (),
    ) -> None:
        self.df = validation.as_positive_scalar("df", df)
        self.table = tabulate_quantiles(_compute_log_ratio, self.df if is_traced(df) else df)
        scale = validation.as_positive("scale", scale)
        self._set_parameters(size, centre=validation.as_finite("centre", centre), scale=scale)

    def compute_quantile(self, z: Array) -> Array:
        ratio = compute_bounded_exp(quantile_table.evaluate_cubic_table(self.table, z))
        return self.centre + self.scale * z * ratio


class HalfStudentT(Independent):
    """Independent half-t entries: the absolute value of a centred Student-t variable.

    The constructor tabulates the quantiles on the host, so build the prior once, not per draw.

    Args:
        df: the degrees of freedom, a positive scalar. 1 gives `HalfCauchy`.
        scale: the scale parameter, positive.
        size: the shape of a draw, broadcast against the parameters.

    Examples:
        >>> round(float(HalfStudentT(1, 5)([0])), 3)
        5.0
    """

    scale: Array

    def __init__(
        self, df: ArrayLike, scale: ArrayLike = 1.0, *, size: int | Sequence[int] = ()
    ) -> None:
        self.df = validation.as_positive_scalar("df", df)
        self.table = tabulate_quantiles(_compute_log_half_t, self.df if is_traced(df) else df)
        self._set_parameters(size, scale=validation.as_positive("scale", scale))

    def compute_quantile(self, z: Array) -> Array:
        return self.scale * compute_bounded_exp(quantile_table.evaluate_cubic_table(self.table, z))


def _compute_log_half_t(df: float, z: np.ndarray) -> np.ndarray:
    """Compute the log-quantile of |t| at normal score `z`: t^2 / (df + t^2) is Beta(1/2, df/2)."""
    return (math.log(df) + compute_beta_logit(0.5, df / 2, z)) / 2


def _compute_log_ratio(df: float, z: np.ndarray) -> np.ndarray:
    """Compute log(t / z), for the quantile t at normal score `z`."""
    magnitude = np.maximum(abs(z), _MIN_NORMAL_SCORE)
    central, tails = (f(magnitude / math.sqrt(2)) for f in (scipy.special.erf, scipy.special.erfc))
    scores = np.where(central < tails, scipy.special.ndtri(central), -scipy.special.ndtri(tails))
    return _compute_log_half_t(df, scores) - np.log(magnitude)
