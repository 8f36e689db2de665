"""Gaussian scale mixtures with an arbitrary continuous mixing distribution."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.marginal_profile import build_profile
from posterax.noise.radial import RadialNoise, build_whitening
from posterax.noise.whitened import Profile
from posterax.numerics import quantile_table

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
# Panel boundaries, in standard deviations from the mode of the Gaussian term.
_BREAKPOINT_OFFSETS = np.sinh(np.linspace(-5, 5, 41))
_NEGLIGIBLE_LOG_RATIO = 40.0  # nats below the integrand's maximum: under float64 precision
_ZOOM_PASS_COUNT = 12  # each pass narrows the panels to the region that contributes
_ZOOM_BREAKPOINT_COUNT = 49
_MIXING_BREAKPOINT_COUNT = 57  # one per 0.25 of normal score, up to _TAIL_SCORE
_BULK_SCORE = 4.5  # the normal score of the quantiles that bound the bulk of g
_TAIL_SCORE = 7.0  # the same, for the far tails
_CORE_LOG_MARGIN = 23  # the core is 1e-10 of the smallest variance in the bulk
_MAX_MISFIT_RATIO = 1e9  # relative to n times the largest variance; a power law applies above it
# Limits that keep exponentials finite in float64.
_MAX_LOG_QUANTILE = 300
_MAX_LOG_SUPPORT = 340
_MAX_EXPONENT = 700
_CONCAVITY_GRID_SIZE = 2001
_CONCAVITY_TOLERANCE = 1e-9  # rounding error of a second difference


class ScaleMixture(RadialNoise):
    """Spherically invariant noise: a Gaussian times one random factor g shared by all channels.

        noise = g N(0, C),    g ~ mixing

    The density is the exact finite-dimensional one, tabulated on the host at first use.

    Args:
        mixing: the distribution of g, a frozen continuous `scipy.stats` distribution on positive
            numbers. It is static: it has no gradient, and a different object recompiles.
        scale: the square root of a diagonal C, a scalar or one value per channel.
        cov: the matrix C, or a Gaussian noise such as `Brownian`. An alternative to `scale`.

    Examples:
        >>> from scipy import stats
        >>> laplace = ScaleMixture(stats.rayleigh(), 1.0)
        >>> round(float(laplace.log_density([1.0], [0.0])), 4)
        -1.6931
    """

    static = ("distribution",)

    def __init__(
        self,
        mixing: Any,
        scale: ArrayLike | None = None,
        *,
        cov: ArrayLike | RadialNoise | None = None,
    ) -> None:
        if not all(hasattr(mixing, name) for name in ("logpdf", "ppf", "isf", "support")):
            raise TypeError(
                "mixing must be a frozen continuous scipy.stats distribution, such as "
                f"stats.lognorm(0.5), got {mixing!r:.60}"
            )
        if not mixing.support()[0] >= 0:
            raise ValueError(f"mixing must be positive, but its support is {mixing.support()}")
        self.distribution = MixtureDistribution(mixing)
        self.whitening = build_whitening(scale, cov)

    @property
    def has_linear_profile(self) -> bool:
        return False

    @property
    def is_regular(self) -> bool:
        return _is_log_concave(self.distribution)

    def standard_sample(self, key: Array, size: int) -> Array:
        z = jax.random.normal(key, (size + 1,))
        table = quantile_table.build_cubic_table(self.distribution.compute_log_quantile)
        return jnp.exp(quantile_table.evaluate_cubic_table(jnp.asarray(table, float), z[0])) * z[1:]

    def profile(self, size: int, count: Array) -> Profile:
        return build_profile(self.distribution, size, count)


class MixtureDistribution(NamedTuple):
    """The radial density of a scale mixture, by quadrature over t = log g in NumPy float64."""

    mixing: Any  # a frozen scipy.stats distribution

    @property
    def max_enumerated_size(self) -> int:
        return 16

    def compute_log_quantile(self, z: np.ndarray) -> np.ndarray:
        tail = scipy.special.ndtr(-abs(z))
        with np.errstate(all="ignore"):
            factors = np.where(z < 0, self.mixing.ppf(tail), self.mixing.isf(tail))
            return np.log(factors).clip(-_MAX_LOG_QUANTILE, _MAX_LOG_QUANTILE)

    def compute_mixing_log_density(self, t: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                self.mixing.logpdf(np.exp(t)) + t, False, -np.inf, -np.inf, -np.inf
            )

    def compute_log_core(self, n: int) -> float:
        """Compute the log of a negligible misfit, added to q to avoid a possible pole at 0."""
        return 2 * float(self.compute_log_quantile(np.array(-_BULK_SCORE))) - _CORE_LOG_MARGIN

    def describe_failure(self, n: int) -> str:
        return f"the density of mixing is not smooth enough to integrate for {n} channels"

    def log_density(self, n: int, log_q: np.ndarray) -> np.ndarray:
        # Far beyond any likely misfit, a power law replaces the integral, which could overflow.
        max_log_variance = 2 * float(self.compute_log_quantile(np.array(_TAIL_SCORE)))
        max_log_q = max_log_variance + np.log(_MAX_MISFIT_RATIO * n)
        excess = np.logaddexp(0, log_q - max_log_q)
        clipped_log_q = np.logaddexp(log_q - excess, self.compute_log_core(n))
        log_integral = self._compute_log_integral(n, clipped_log_q.reshape(-1, 1))
        return log_integral.reshape(log_q.shape) - n * excess

    def _compute_log_integral(self, n: int, log_q: np.ndarray) -> np.ndarray:
        """Apply Gauss-Legendre quadrature on panels adapted to both factors and their product."""

        def compute_log_integrand(t: np.ndarray) -> np.ndarray:
            return (
                self.compute_mixing_log_density(t)
                - n * t
                - np.exp(np.minimum(log_q - 2 * t, _MAX_EXPONENT)) / 2
            )

        with np.errstate(divide="ignore"):
            bounds = np.log(self.mixing.support()).clip(-_MAX_LOG_SUPPORT, _MAX_LOG_SUPPORT)
        scores = np.linspace(-_TAIL_SCORE, _TAIL_SCORE, _MIXING_BREAKPOINT_COUNT)
        mixing_points = np.append(self.compute_log_quantile(scores), bounds)
        gaussian_points = (log_q - np.log(n)) / 2 + _BREAKPOINT_OFFSETS / np.sqrt(2 * n)
        breakpoints = np.hstack(
            [np.broadcast_to(mixing_points, (len(log_q), mixing_points.size)), gaussian_points]
        ).clip(*bounds)
        zoom_points, rows = np.sort(breakpoints), np.arange(len(breakpoints))
        for _ in range(_ZOOM_PASS_COUNT):
            values = compute_log_integrand((zoom_points[:, 1:] + zoom_points[:, :-1]) / 2)
            is_significant = values >= values.max(axis=1, keepdims=True) - _NEGLIGIBLE_LOG_RATIO
            first = is_significant.argmax(axis=1)
            last = is_significant.shape[1] - is_significant[:, ::-1].argmax(axis=1)
            low = zoom_points[rows, np.maximum(first - 1, 0)]
            high = zoom_points[rows, np.minimum(last + 1, is_significant.shape[1])]
            zoom_points = np.linspace(low, high, _ZOOM_BREAKPOINT_COUNT, axis=1)
        breakpoints = np.sort(np.hstack([breakpoints, zoom_points]))
        half_widths = np.diff(breakpoints)[..., None] / 2
        t = (breakpoints[:, :-1, None] + half_widths * (1 + _NODES)).reshape(len(breakpoints), -1)
        total = scipy.special.logsumexp(
            compute_log_integrand(t), axis=1, b=(half_widths * _WEIGHTS).reshape(t.shape)
        )
        return total - n / 2 * np.log(2 * np.pi)


@functools.lru_cache(maxsize=64)
def _is_log_concave(distribution: MixtureDistribution) -> bool:
    """Return whether log g has a log-concave density. If not, the profile can have a kink."""
    low, high = distribution.compute_log_quantile(np.array([-_BULK_SCORE, _BULK_SCORE]))
    t = np.linspace(low, high, _CONCAVITY_GRID_SIZE)
    with np.errstate(invalid="ignore"):
        second_differences = np.diff(distribution.compute_mixing_log_density(t), 2)
        return bool(np.all(second_differences < _CONCAVITY_TOLERANCE))
