"""The radial profile for a number of observed channels that is known only on the device.

A spherical density in n dimensions is the marginal of that in m = n + k dimensions:

    p_n(q) = pi^(k/2) / Gamma(k/2) int p_m(q + r) r^(k/2 - 1) dr

So the host tabulates a few parent dimensions m at trace time, and the device derives the table
for any n by quadrature, with no host callback. The variable of integration is
w = log(n r / (k (q + core))). In it the integrand is a convolution with the density of
log chi^2_k, and hence smooth: the trapezoid rule converges geometrically.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from posterax.noise import radial_table
from posterax.noise.radial_table import DEGREE, MAX_PIECES
from posterax.noise.student import compute_stirling_remainder
from posterax.noise.tabulated_profile import TabulatedProfile
from posterax.utils.pytree import is_traced
from posterax.utils.xla import any_across_vmap, ceil_divide, matmul

_MIN_EXTRA_DIMENSIONS = 16  # k: shortens the integrand's left tail, and suits Stirling's series
_NODE_COUNT = 96  # per pass of the trapezoid rule
_PASS_COUNT = 4
_MIN_EXTRA_PASS_SIZE = 2**15  # from this size the integrand is narrow enough to need one more pass
_MAX_LOG_RANGE = 25  # nats below the maximum beyond which nodes are dropped in any precision
_LOWER_SEARCH_MARGIN = 20  # in log variance, below the core
_UPPER_SEARCH_MARGIN = 160.0  # in log variance, beyond the misfit and the core
_MIN_TOLERANCE = 1e-7  # the accuracy of the parent's derivative
_MIN_ROUNDING_EPSILONS = 100  # rounding error of a derivative in low dimensions, in units of eps
_VALUE_ERROR_DIVISOR = 64  # reduces the weight of |value| in the scale of a piece's relative error

# A piece is fitted to derivatives, which keep their relative accuracy in any dimension.
_NODES = chebyshev.chebpts2(DEGREE)
_TO_LAST_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NODES, DEGREE - 1))[-2:]
_TO_ANTIDERIVATIVE = np.linalg.inv(np.vander(_NODES, increasing=True) * np.arange(1, DEGREE + 1))


class _Pieces(NamedTuple):
    """Intervals of the position x, in no particular order."""

    left: Array
    right: Array
    left_value: Array
    derivatives: Array  # (pieces, DEGREE), at `_NODES`
    error: Array


class _QuadratureState(NamedTuple):
    """The integration window for the next pass, and the results of the previous pass."""

    low: Array
    high: Array
    value: Array
    derivative: Array


def build_profile(
    distribution: radial_table.RadialDistribution, size: int, observed_count: Array
) -> TabulatedProfile:
    """Build the profile for `observed_count` observed channels out of `size`."""
    if not is_traced(observed_count):
        return _select_table(distribution, [int(observed_count)], observed_count)
    if size <= distribution.max_enumerated_size:
        return _select_table(distribution, range(size + 1), observed_count)
    halvings = range(math.ceil(math.log2(size / _MIN_EXTRA_DIMENSIONS)))
    parents = [
        ceil_divide(size, 2**halving) + _MIN_EXTRA_DIMENSIONS for halving in reversed(halvings)
    ]
    parent = _select_table(distribution, parents, observed_count + _MIN_EXTRA_DIMENSIONS)
    complete = _select_table(distribution, [size], observed_count)

    def build_marginal() -> TabulatedProfile:
        pass_count = _PASS_COUNT if size < _MIN_EXTRA_PASS_SIZE else _PASS_COUNT + 1
        marginal = _marginalize_profile(parent, observed_count, pass_count=pass_count)
        return jax.tree.map(partial(jnp.where, observed_count < size), marginal, complete)

    return lax.cond(any_across_vmap(observed_count < size), build_marginal, lambda: complete)


def _select_table(
    distribution: radial_table.RadialDistribution, dimensions: Sequence[int], min_dimension: Array
) -> TabulatedProfile:
    """Select the table for the first of the ascending `dimensions` >= `min_dimension`."""
    tables = np.stack([radial_table.build_table(distribution, n) for n in dimensions])
    high = tables.astype(np.float32)
    candidates = jnp.asarray(dimensions, jnp.int32)
    index = jnp.sum(candidates < jnp.int32(min_dimension))
    parts = jnp.asarray(np.stack([high, tables - high], axis=1), float)[index]
    table, dimension = parts[0] + parts[1], jnp.maximum(candidates[index], 1).astype(float)
    return TabulatedProfile(dimension, table[0], parts[:, 1], table[2:])


@partial(jax.jit, static_argnames="pass_count")
def _marginalize_profile(
    parent: TabulatedProfile, observed_count: Array, pass_count: int
) -> TabulatedProfile:
    """Bisect the piece with the largest error until the tolerance or `MAX_PIECES` is reached."""
    n, precision = jnp.maximum(observed_count, 1).astype(float), jnp.finfo(parent.knots.dtype)
    first_knot = parent.knots[0] + jnp.log(parent.dimension / n)  # the same core as the parent's
    last_knot = math.log(precision.max) + 1
    rounding = float(precision.eps) * (_MIN_ROUNDING_EPSILONS + jnp.sqrt(parent.dimension))
    tolerance = jnp.maximum(rounding, _MIN_TOLERANCE)
    integrate = jnp.vectorize(partial(_integrate_log_density, parent, n, pass_count))

    def bisect_worst_piece(state: tuple[Array, _Pieces]) -> tuple[Array, _Pieces]:
        piece_count, pieces = state
        worst_index = jnp.argmax(pieces.error).astype(jnp.int32)
        left, right = pieces.left[worst_index], pieces.right[worst_index]
        edges = jnp.stack([left, (left + right) / 2, right])
        fractions = jnp.asarray((_NODES[None] + 1) / 2, float)
        values, derivatives = integrate(edges[:2, None] + jnp.diff(edges)[:, None] * fractions)
        residuals = matmul(derivatives, jnp.asarray(_TO_LAST_CHEBYSHEV.T, float))
        error = abs(residuals).max(axis=1)
        error /= (1 + abs(derivatives) + abs(values) / _VALUE_ERROR_DIVISOR).min(axis=1)
        halves = _Pieces(edges[:2], edges[1:], values[:, 0], derivatives, error)
        indices = jnp.stack([worst_index, piece_count])
        return piece_count + 1, jax.tree.map(lambda a, b: a.at[indices].set(b), pieces, halves)

    unused, zeros = last_knot + jnp.arange(MAX_PIECES + 1, dtype=float), jnp.zeros(MAX_PIECES + 1)
    initial_pieces = _Pieces(
        unused.at[0].set(first_knot),
        unused,
        zeros,
        jnp.zeros((MAX_PIECES + 1, DEGREE)),
        zeros.at[0].set(jnp.inf),
    )
    _, pieces = lax.while_loop(
        lambda state: (state[0] < MAX_PIECES) & (state[1].error.max() > tolerance),
        bisect_worst_piece,
        (jnp.int32(1), initial_pieces),
    )
    ranks = jnp.sum(pieces.left[None] < pieces.left[:, None], axis=1)
    pieces = jax.tree.map(lambda leaf: leaf.at[ranks].set(leaf), pieces)
    knots = jnp.append(first_knot, pieces.right[:-1])
    coefficients = matmul(jnp.asarray(_TO_ANTIDERIVATIVE, float), pieces.derivatives.T)
    coefficients *= (pieces.right - pieces.left)[None] / 2
    is_observed = (observed_count > 0).astype(float)
    values = jnp.stack([pieces.left_value, zeros])
    return TabulatedProfile(n, knots, values * is_observed, coefficients * is_observed)


def _integrate_log_density(
    parent: TabulatedProfile, n: Array, pass_count: int, x: Array
) -> tuple[Array, Array]:
    """Compute the log-density in `n` dimensions at position `x`, and its derivative.

    Each pass applies the trapezoid rule, then narrows the window to the nodes that contribute.
    """
    k, eps = parent.dimension - n, float(jnp.finfo(x.dtype).eps)
    log_odds, fractions = jnp.log(k / n), jnp.asarray(np.linspace(0, 1, _NODE_COUNT), float)

    def integrate_window(_: int, state: _QuadratureState) -> _QuadratureState:
        low, high = state.low, state.high
        w, step = low + (high - low) * fractions, (high - low) / (_NODE_COUNT - 1)
        log_fraction = jax.nn.log_sigmoid(-w - log_odds)  # of q + core in q + core + r
        values, slopes = _evaluate_with_slope(
            parent, x + jnp.log(n / parent.dimension) - log_fraction
        )
        log_terms = values + k / 2 * (w + x)
        max_log_term = log_terms.max()
        terms = jnp.exp(log_terms - max_log_term)
        # The integrand's score has mean zero: as a control variate it cancels rounding in `terms`.
        derivatives = slopes * jnp.exp(log_fraction)
        variates = jnp.stack([derivatives, slopes - derivatives + k / 2])
        means = matmul(variates, terms) / terms.sum()
        deviations = variates - means[:, None]
        covariance, variance = matmul(deviations, terms * deviations[1])
        # A mode between two nodes exceeds them by at most k step^2 / 16.
        log_range = (
            min(2 - math.log(eps), _MAX_LOG_RANGE) + k * step**2 / 16 + 8 * eps * abs(max_log_term)
        )
        is_retained = log_terms >= max_log_term - log_range
        return _QuadratureState(
            jnp.where(is_retained, w, high).min() - step,
            jnp.where(is_retained, w, low).max() + step,
            max_log_term + jnp.log(terms.sum() * step),
            means[0] - means[1] * jnp.nan_to_num(covariance / variance).clip(-1, 1),
        )

    core = parent.knots[0]
    window = (
        core - x - _LOWER_SEARCH_MARGIN,
        jnp.maximum(jnp.maximum(core, 0.0) - x, 0.0) + _UPPER_SEARCH_MARGIN,
    )
    result = lax.fori_loop(0, pass_count, integrate_window, _QuadratureState(*window, x, x))
    constant = jnp.log(k / (4 * math.pi)) / 2 - compute_stirling_remainder(k / 2)
    return result.value + k / 2 * (math.log(2 * math.pi) + 1) + constant, result.derivative


def _evaluate_with_slope(profile: TabulatedProfile, x: Array) -> tuple[Array, Array]:
    """Evaluate at positions `x` with one gather, which compiles much faster than `log_density`."""
    piece = jnp.sum(x[:, None] >= profile.knots[None, 1:-1], axis=1, dtype=jnp.int32)
    columns = [profile.knots[None, :-1], profile.knots[None, 1:], profile.values[:1, :-1]]
    table = jnp.concatenate([*columns, profile.coefficients[::-1, :-1]]).T
    left, right, start, *coefficients = table.at[piece].get(mode="promise_in_bounds").T
    s = 2 * (x - left) / (right - left) - 1
    value = slope = value_at_left = jnp.zeros_like(s)
    for coefficient in coefficients:
        slope = slope * s + (value + coefficient)
        value, value_at_left = (value + coefficient) * s, -(value_at_left + coefficient)
    return start + (value - value_at_left), slope * 2 / (right - left)
