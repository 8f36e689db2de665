"""Piecewise cubic interpolation of a smooth function of a standard normal variable.

The table is built on the host and evaluated on the device.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

_MAX_ABS_Z = 8  # in standard deviations; beyond it, the function is extrapolated linearly
_INTERVAL_COUNT = 1024
_INTERVAL_WIDTH = 2 * _MAX_ABS_Z / _INTERVAL_COUNT
TABLE_SHAPE = 4, _INTERVAL_COUNT


def build_cubic_table(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return, for each interval, the coefficients of the cubic that interpolates four nodes."""
    nodes = np.array([0, 0.25, 0.75, 1])
    values = function(-_MAX_ABS_Z + _INTERVAL_WIDTH * (np.arange(_INTERVAL_COUNT) + nodes[:, None]))
    return np.linalg.solve(np.vander(nodes), values)


def evaluate_cubic_table(table: Array, z: Array) -> Array:
    """Evaluate the piecewise cubic with coefficients `table` at `z`."""
    interval = jnp.floor(z / _INTERVAL_WIDTH).clip(-_INTERVAL_COUNT // 2, _INTERVAL_COUNT // 2 - 1)
    offset = z / _INTERVAL_WIDTH - interval
    t = jnp.where(offset < 0, 0.0, jnp.where(offset > 1, 1.0, offset))
    a, b, c, d = (row[interval.astype(jnp.int32) + _INTERVAL_COUNT // 2] for row in table)
    return ((a * t + b) * t + c) * t + d + (offset - t) * (a + b + c)
