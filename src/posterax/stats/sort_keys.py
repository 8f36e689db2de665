"""Order-preserving integer keys for floats, for bisection and faster sorting."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.runtime import platform
from posterax.utils.pytree import is_traced


def to_sort_keys(values: Array, mask: Array) -> Array:
    """Map `values` to sort keys. Entries where `mask` is false sort last, as +inf."""
    values = jnp.where(mask, lax.stop_gradient(values), jnp.inf)
    return _flip_negative_bits(lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}"))


def from_sort_keys(keys: Array) -> Array:
    """Map sort keys back to floats."""
    return lax.bitcast_convert_type(_flip_negative_bits(keys), f"float{8 * keys.dtype.itemsize}")


def argsort_keys(keys: Array) -> Array:
    """`argsort` along the last axis. On the CPU, NumPy's is up to 15 times faster than XLA's."""
    if is_traced(keys) or not platform.is_cpu():
        indices = lax.broadcasted_iota(jnp.int32, keys.shape, keys.ndim - 1)
        return lax.sort((keys, indices), num_keys=1, is_stable=False)[1]
    return jnp.asarray(np.argsort(np.asarray(keys)), jnp.int32)


def _flip_negative_bits(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
