"""The density of standard sub-Gaussian noise in n dimensions, on the host in float64.

With a = alpha / 2, h = n / 2, u = q / 2 and G the gamma function,

    p(q) = (2 pi)^-h / (2 pi i) int G(z) G(1 + (h - z) / a) / G(1 + h - z) u^-z dz

along any vertical line with 0 < Re z < h + a. The poles to its right give a series for large q.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

_SERIES_TERM_COUNT = 64
_SERIES_TOLERANCE = 1e-14  # of the smallest term, relative to the sum
_MAX_CANCELLATION = 100  # of the largest term, relative to the sum: two digits are lost
_MAX_LOG_TERM_RATIO = 100  # prevents overflow in a divergent series
_NODE_BATCH_SIZE = 32
_SADDLE_MARGIN = 6.0  # nats above the saddle point within which the line may lie
_STEPS_PER_STRIP_WIDTH = 14  # the trapezoid rule's error is about exp(-14 pi)
_TRUNCATION_TOLERANCE = 1e-15  # of the integrand, relative to its value on the real axis
_BISECTION_STEP_COUNT = 40  # narrows the bracket to 1e-12 of its width


class StableDistribution(NamedTuple):
    """The radial density of sub-Gaussian alpha-stable noise."""

    alpha: float  # below 2

    @property
    def max_enumerated_size(self) -> int:
        return 64

    def log_density(self, n: int, log_q: np.ndarray) -> np.ndarray:
        a, h = self.alpha / 2, n / 2
        result = np.full(log_q.shape, _compute_log_moment(a, h))
        is_nonzero = log_q > -np.inf
        log_u = log_q[is_nonzero] - np.log(2)
        values = _sum_series(a, h, log_u)
        needs_integral = np.isnan(values)
        values[needs_integral] = _integrate_contour(a, h, log_u[needs_integral])
        result[is_nonzero] = values
        return result - h * np.log(2 * np.pi)

    def compute_log_core(self, n: int) -> float:
        """Compute the log of the q at which the tangent to log p at zero has decreased by 1."""
        a = self.alpha / 2
        return float(np.log(2) + _compute_log_moment(a, n / 2) - _compute_log_moment(a, n / 2 + 1))

    def describe_failure(self, n: int) -> str:
        return f"alpha={self.alpha} is too close to 2 to tabulate for {n} channels: use alpha=2"


def _compute_log_moment(a: float, s: float | np.ndarray) -> np.ndarray:
    """Compute log E[Gamma^-s] for the mixing variable Gamma."""
    return scipy.special.loggamma(1 + s / a) - scipy.special.loggamma(1 + s)


def _sum_series(a: float, h: float, log_u: np.ndarray) -> np.ndarray:
    """Sum the large-q series. Return NaN where it does not converge or its terms cancel."""
    k = np.arange(1, _SERIES_TERM_COUNT + 1)
    log_magnitudes = (
        scipy.special.gammaln(1 + a * k)
        + scipy.special.gammaln(h + a * k)
        - scipy.special.gammaln(1 + k)
    )
    log_magnitudes = log_magnitudes - np.outer(log_u, a * k)
    magnitudes = np.exp(np.minimum(log_magnitudes - log_magnitudes[:, :1], _MAX_LOG_TERM_RATIO))
    terms = np.sin(np.pi * (1 - a) * k) * magnitudes
    # The series may be only asymptotic: truncate it at its smallest term.
    terms[k > np.argmin(magnitudes, axis=1)[:, None] + 1] = 0
    total = terms.sum(axis=1)
    has_converged = magnitudes.min(axis=1) < _SERIES_TOLERANCE * total
    has_converged &= abs(terms).max(axis=1) < _MAX_CANCELLATION * total
    return np.log(np.where(has_converged, total, np.nan) / np.pi) + log_magnitudes[:, 0] - h * log_u


def _integrate_contour(a: float, h: float, log_u: np.ndarray) -> np.ndarray:
    """Apply the trapezoid rule on the vertical line centred in the strip of small integrand."""

    def compute_log_integrand(z: np.ndarray, log_u: np.ndarray = log_u) -> np.ndarray:
        return scipy.special.loggamma(z) + _compute_log_moment(a, h - z) - z * log_u

    def compute_derivative(z: np.ndarray) -> np.ndarray:
        return (
            scipy.special.psi(z)
            - scipy.special.psi(1 + (h - z) / a) / a
            + scipy.special.psi(1 + h - z)
            - log_u
        )

    start, end = np.zeros_like(log_u), np.full_like(log_u, h + a)
    saddle = _find_root(compute_derivative, start, end)
    level = compute_log_integrand(saddle) + _SADDLE_MARGIN
    left = _find_root(lambda z: level - compute_log_integrand(z), start, saddle)
    right = _find_root(lambda z: compute_log_integrand(z) - level, saddle, end)
    real_part, step = (left + right) / 2, (right - left) / _STEPS_PER_STRIP_WIDTH
    log_scale = compute_log_integrand(real_part)

    total, active = np.full_like(log_u, 0.5), np.arange(log_u.size)
    nodes = np.arange(1, _NODE_BATCH_SIZE + 1)
    while active.size:
        z = real_part[active, None] + 1j * step[active, None] * nodes
        terms = np.exp(compute_log_integrand(z, log_u[active, None]) - log_scale[active, None])
        total[active] += terms.real.sum(axis=1)
        active = active[abs(terms[:, -1]) > _TRUNCATION_TOLERANCE]
        nodes = nodes + _NODE_BATCH_SIZE
    return log_scale + np.log(total * step / np.pi)


def _find_root(
    increasing_fn: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Find the zeros of an elementwise increasing function by bisection."""
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        is_negative = increasing_fn(middle) < 0
        low, high = np.where(is_negative, middle, low), np.where(is_negative, high, middle)
    return (low + high) / 2
