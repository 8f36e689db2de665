"""Quantile tables that depend on shape parameters: built on the host, and differentiable."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from posterax.numerics import quantile_table
from posterax.utils import validation
from posterax.utils.pytree import is_traced

_RELATIVE_STEP = 1e-4  # of the central difference in each parameter
_MIN_DIRECT_QUANTILE = 1e-30  # below it, the power-law asymptote avoids underflow

type QuantileFunction = Callable[..., np.ndarray]  # of the parameters, then the normal scores


def tabulate_quantiles(function: QuantileFunction, *parameters: Any) -> Array:
    """Tabulate `function(*parameters, z)` for positive `parameters` of one shape.

    The result has that shape, followed by that of a cubic table. Traced parameters are sent to the
    host by a callback.
    """
    if is_traced(parameters):
        return _tabulate_traced(function, jnp.stack(parameters, axis=-1, dtype=float))
    rows = np.stack(parameters, axis=-1).astype(validation.get_float_dtype())
    return jnp.asarray(_build_tables(function, rows), float)


def compute_beta_logit(a: float, b: float, z: np.ndarray) -> np.ndarray:
    """Compute log(x / (1 - x)) for the quantile x of Beta(a, b) at normal score `z`."""

    def compute_log_quantile(a: float, b: float, z: np.ndarray) -> np.ndarray:
        tail, is_lower = scipy.special.ndtr(-abs(z)), z < 0
        x = np.empty_like(tail)
        x[is_lower] = scipy.special.betaincinv(a, b, tail[is_lower])
        x[~is_lower] = scipy.special.betainccinv(a, b, tail[~is_lower])
        asymptote = (scipy.special.log_ndtr(z) + np.log(a) + scipy.special.betaln(a, b)) / a
        return select_log_quantile(x, asymptote)

    # The smaller of x and 1 - x determines the other without cancellation.
    is_small = z < scipy.special.ndtri(scipy.special.betainc(a, b, 0.5))
    logs = np.empty_like(z)
    logs[is_small] = compute_log_quantile(a, b, z[is_small])
    logs[~is_small] = compute_log_quantile(b, a, -z[~is_small])
    return np.where(is_small, 1, -1) * (logs - np.log(-np.expm1(logs)))


def select_log_quantile(x: np.ndarray, asymptote: np.ndarray) -> np.ndarray:
    """Return log x, or its `asymptote` where x is close to underflow."""
    log_x = np.log(np.maximum(x, _MIN_DIRECT_QUANTILE))
    return np.where(x < _MIN_DIRECT_QUANTILE, asymptote, log_x)


def _build_tables(function: QuantileFunction, rows: np.ndarray) -> np.ndarray:
    def build_table(row: np.ndarray) -> np.ndarray:
        if np.isnan(row).any():
            return np.full(quantile_table.TABLE_SHAPE, np.nan)
        return quantile_table.build_cubic_table(functools.partial(function, *row))

    return np.apply_along_axis(build_table, -1, rows.astype(float))


def _differentiate_tables(function: QuantileFunction, rows: np.ndarray) -> np.ndarray:
    """Return the derivative by each parameter, on an axis before those of the table."""
    rows = rows.astype(float)[..., None, :]
    steps = _RELATIVE_STEP * rows * np.eye(rows.shape[-1])
    differences = _build_tables(function, rows + steps) - _build_tables(function, rows - steps)
    return differences / (2 * steps.sum(axis=-1)[..., None, None])


def _call_on_host(
    compute: Callable[..., np.ndarray], function: QuantileFunction, rows: Array, batch_ndim: int
) -> Array:
    def compute_tables(rows: Array) -> np.ndarray:
        return compute(function, np.asarray(rows)).astype(rows.dtype)

    spec = jax.ShapeDtypeStruct((*rows.shape[:batch_ndim], *quantile_table.TABLE_SHAPE), rows.dtype)
    return jax.pure_callback(compute_tables, spec, rows, vmap_method="sequential")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tabulate_traced(function: QuantileFunction, rows: Array) -> Array:
    return _call_on_host(_build_tables, function, rows, rows.ndim - 1)


@_tabulate_traced.defjvp
def _tabulate_traced_jvp(
    function: QuantileFunction, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (rows,), (row_tangents,) = primals, tangents
    derivatives = _call_on_host(_differentiate_tables, function, rows, rows.ndim)
    tangent = jnp.sum(derivatives * row_tangents[..., None, None], axis=-3)
    return _tabulate_traced(function, rows), tangent
