"""Weighted quantiles, equal-tailed intervals and shortest intervals of scalar draws."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.stats.sort_keys import argsort_keys, from_sort_keys, to_sort_keys
from posterax.utils.autodiff import replace_tangent

MAX_BISECTED_LEVELS = 8  # for more levels, one sort is faster than a bisection for each
# Gradients average over levels within min(level, 1 - level) / divisor + minimum of each level.
_BANDWIDTH_DIVISOR, _MIN_BANDWIDTH = 5, 1e-4


def compute_quantile(values: Array, weights: Array, order: Array | None, levels: Array) -> Array:
    """Invert the weighted distribution function at `levels`.

    `order` sorts `values`, with zero weights last. If it is None, only derivatives need a sort.
    """
    sort_order = argsort_keys(to_sort_keys(values, weights > 0)) if order is None else order
    sorted_values, cdf = _compute_cdf(values, weights, sort_order)
    if order is None:
        exact = jax.vmap(partial(_bisect_quantile, values, weights))(levels.ravel()).reshape(
            levels.shape
        )
    else:
        exact = sorted_values[_search_cdf(cdf, levels)]
    return _attach_smoothed_gradient(exact + 0 * levels, sorted_values, cdf, levels)


def compute_equal_tailed_interval(
    values: Array, weights: Array, order: Array | None, p: Array
) -> Array:
    return compute_quantile(values, weights, order, jnp.stack([1 - p, 1 + p]) / 2)


def compute_shortest_interval(values: Array, weights: Array, order: Array, p: Array) -> Array:
    sorted_values, cdf = _compute_cdf(values, weights, order)
    cdf_below = jnp.concatenate([jnp.zeros(1), cdf[:-1]])
    ends = _search_cdf(cdf, cdf_below + p)
    is_feasible = (cdf > cdf_below) & (cdf_below + p <= 1 + _get_tolerance(cdf))
    start = jnp.argmin(jnp.where(is_feasible, sorted_values[ends] - sorted_values, jnp.inf))
    indices = jnp.stack([start, jnp.maximum(ends[start].astype(start.dtype), start)])
    levels = lax.stop_gradient(cdf_below[start]) + jnp.stack([0 * p, p])
    return _attach_smoothed_gradient(sorted_values[indices], sorted_values, cdf, levels)


def _bisect_quantile(values: Array, weights: Array, level: Array) -> Array:
    """Bisect on the sort keys, with one pass over `values` for each bit of the result."""
    values, weights, level = lax.stop_gradient((values, weights, level))
    keys = to_sort_keys(values, weights > 0)
    target_weight = level * (1 - _get_tolerance(weights)) * weights.sum()
    min_key = jnp.full((), jnp.iinfo(keys.dtype).min, keys.dtype)

    def bisect_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower_bound, step = state
        trial = lower_bound + step
        weight_below = jnp.where(keys < trial, weights, 0.0).sum()
        is_lower_bound = (weight_below < target_weight) | (weight_below == 0)
        return jnp.where(is_lower_bound, trial, lower_bound), step >> 1 & ~min_key

    # The first step is half the range, and overflows to zero.
    key, _ = lax.fori_loop(0, 8 * keys.dtype.itemsize, bisect_step, (min_key, min_key))
    result = jnp.where(level < 1, from_sort_keys(key), _get_max_value(values, weights))
    return result * _get_nan_mask(values, weights)


def _compute_cdf(values: Array, weights: Array, order: Array) -> tuple[Array, Array]:
    """Return the sorted values and their normalized cumulative weight."""
    cdf = jnp.cumsum(weights[order])
    masked_values = jnp.where(weights > 0, values, _get_max_value(values, weights))
    return masked_values[order] * _get_nan_mask(values, weights), cdf / cdf[-1]


def _get_max_value(values: Array, weights: Array) -> Array:
    return lax.stop_gradient(jnp.max(jnp.where(weights > 0, values, -jnp.inf)))


def _get_nan_mask(values: Array, weights: Array) -> Array:
    return jnp.where(jnp.any((weights > 0) & jnp.isnan(values)), jnp.nan, 1.0)


def _search_cdf(cdf: Array, levels: Array) -> Array:
    indices = jnp.searchsorted(cdf, levels * (1 - _get_tolerance(cdf)))
    return jnp.where(levels >= 1, cdf.size - 1, jnp.minimum(indices, cdf.size - 1))


def _get_tolerance(cdf: Array) -> float:
    """The relative tolerance that keeps rounding from moving a level across a CDF step."""
    return 2 * float(jnp.finfo(cdf.dtype).eps)


def _attach_smoothed_gradient(
    exact: Array, sorted_values: Array, cdf: Array, levels: Array
) -> Array:
    """Differentiate an average over nearby levels: `exact` is piecewise constant in the weights."""
    bandwidth = lax.stop_gradient(
        jnp.minimum(levels, 1 - levels) / _BANDWIDTH_DIVISOR + _MIN_BANDWIDTH
    )
    low, high = jnp.maximum(levels - bandwidth, 0.0), jnp.minimum(levels + bandwidth, 1.0)
    edges = jnp.concatenate([jnp.zeros(1), cdf]).reshape((1,) * levels.ndim + (-1,))
    bin_weights = jnp.diff(jnp.clip(edges, low[..., None], high[..., None]))
    finite_values = jnp.where(jnp.isfinite(sorted_values), sorted_values, 0.0).reshape(
        edges[..., 1:].shape
    )
    return replace_tangent(exact, jnp.sum(bin_weights * finite_values, axis=-1) / (high - low))
