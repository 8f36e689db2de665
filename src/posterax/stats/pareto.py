"""The Pareto k diagnostic (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

import jax
import jax.numpy as jnp
from jax import Array, lax

TAIL_SIZE = 512
_GRID_SIZE = 52  # 30 + sqrt(TAIL_SIZE), as Zhang and Stephens advise
_MIN_EXCEEDANCE_COUNT = 5  # for a fit
_TAIL_DIVISOR, _TAIL_SQRT_FACTOR = 5, 3  # the tail length rule of Vehtari et al.
_GRID_QUARTILE_FACTOR = 3  # the scale of Zhang and Stephens's prior on theta
_PRIOR_COUNT, _PRIOR_SHAPE = 10, 0.5  # a weak prior on k, in pseudo-observations


def estimate_pareto_k(largest: Array, count: Array) -> Array:
    """Fit the shape of a generalized Pareto distribution to the largest of `count` log-weights.

    `largest` is in descending order. The tail is the top min(count / 5, 3 sqrt(count)) weights, at
    most `largest.size - 1`. The result is -inf if they are all equal, and inf if too few differ.
    """
    largest = lax.stop_gradient(largest)
    tail_size = jnp.ceil(
        jnp.minimum(count / _TAIL_DIVISOR, _TAIL_SQRT_FACTOR * jnp.sqrt(count))
    ).astype(int)
    cutoff = largest[jnp.minimum(tail_size, largest.size - 1)]
    is_in_tail = largest > cutoff
    excess = jnp.where(
        is_in_tail, jnp.exp(largest - largest[0]) * -jnp.expm1(cutoff - largest), 0.0
    )
    n = jnp.sum(is_in_tail, dtype=float)

    # Zhang and Stephens (2009): the posterior mean of theta = -k / sigma on a fixed grid.
    quartile = excess[(n - jnp.floor(n / 4 + 0.5)).astype(int)]
    grid = 1 - jnp.sqrt(_GRID_SIZE / (jnp.arange(_GRID_SIZE, dtype=float) + 0.5))
    thetas = 1 / excess[0] + grid / (_GRID_QUARTILE_FACTOR * quartile)

    def compute_shape(theta: Array) -> Array:
        return jnp.sum(jnp.log1p(-theta * excess)) / n

    shapes = jax.vmap(compute_shape)(thetas)
    profile = n * (jnp.log(-thetas / shapes) - shapes - 1)
    weights = jax.nn.softmax(jnp.where(jnp.isnan(profile), -jnp.inf, profile))
    k = (n * compute_shape(jnp.sum(weights * thetas)) + _PRIOR_COUNT * _PRIOR_SHAPE) / (
        n + _PRIOR_COUNT
    )
    is_constant = (n == 0) & (cutoff > -jnp.inf)
    return jnp.where(
        is_constant, -jnp.inf, jnp.where((n < _MIN_EXCEEDANCE_COUNT) | jnp.isnan(k), jnp.inf, k)
    )
