"""Row norms of a matrix that is known by its products with vectors, in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.stats.accumulator import compute_unit, safe_sqrt
from posterax.utils.xla import any_across_vmap, ceil_divide


def compute_norms(vectors: Array) -> Array:
    """Return the Euclidean norms along axis 0, without overflow or underflow."""
    unit = compute_unit(abs(vectors).max(axis=0))
    return safe_sqrt(jnp.sum((vectors / unit[None]) ** 2, axis=0)) * unit


def fold_batches[T](
    step: Callable[[T, Array], T], state: T, indices: Array, fill_index: int, batch_size: int
) -> T:
    """Fold `step(state, batch)` over equal batches of `indices`, padded with `fill_index`."""
    batch_count = ceil_divide(indices.size, batch_size)
    shape = batch_count, ceil_divide(indices.size, batch_count)
    padded = jnp.pad(indices, (0, math.prod(shape) - indices.size), constant_values=fill_index)
    scan_step = jax.checkpoint(lambda state, batch: (step(state, batch), None), prevent_cse=False)
    return lax.scan(scan_step, state, padded.reshape(shape))[0]


def accumulate_columns(
    apply: Callable[[Array], Array], shape: tuple[int, int], indices: Array, batch_size: int
) -> Array:
    """Return the row norms of the columns `indices` of the linear map `apply`, of size `shape`."""

    def add_columns(norms: Array, batch: Array) -> Array:
        columns = jax.vmap(apply)(jax.nn.one_hot(batch, shape[1], dtype=norms.dtype))
        return compute_norms(jnp.concatenate([norms[None], columns]))

    return fold_batches(add_columns, jnp.zeros(shape[0]), indices, shape[1], batch_size)


def replace_selected(
    compute_entry: Callable[[Array], Array], values: Array, mask: Array, batch_size: int
) -> Array:
    """Replace `values[i]` by `compute_entry(i)` where `mask`, at a cost proportional to its count.

    A `while` loop has no reverse derivative, so two nested scans skip the unused batches instead.
    """
    group_count = math.isqrt(ceil_divide(mask.size, batch_size) - 1) + 1
    shape = group_count, group_count, batch_size
    (indices,) = jnp.nonzero(mask, size=math.prod(shape), fill_value=mask.size)

    @jax.checkpoint
    def evaluate_block(block: Array) -> Array:
        def compute_entries() -> Array:
            if block.ndim == 1:
                return jax.vmap(compute_entry)(block)
            return lax.map(evaluate_block, block)

        is_used = any_across_vmap(block < mask.size)
        return lax.cond(is_used, compute_entries, lambda: jnp.zeros(block.shape, values.dtype))

    entries = lax.map(evaluate_block, indices.reshape(shape))
    return values.at[indices].set(entries.ravel(), mode="drop")
