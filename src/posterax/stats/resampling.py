"""Systematic resampling and sum-tree sampling, both robust to float32 rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.stats.accumulator import compute_relative_weights
from posterax.utils.xla import any_across_vmap


def resample_systematic(phase: Array, log_weights: Array, size: int) -> Array:
    """Draw `size` ascending indices by systematic resampling. `phase` is a random uint32.

    Each index appears the floor or ceiling of its expected count.
    """
    return compute_ancestors(compute_cumulative_counts(phase, log_weights, size), size)


def compute_cumulative_counts(phase: Array, log_weights: Array, size: int) -> Array:
    """Compute the cumulative offspring count of each draw under systematic resampling."""
    weights = compute_relative_weights(log_weights, jnp.max(log_weights))
    expected = weights * (size / jnp.sum(weights))
    integer_part = jnp.floor(expected)
    # In fixed point, the cumulative sum of the fractions overflows once for each extra copy.
    fraction = ((expected - integer_part) * 2.0**31).astype(jnp.int32).astype(jnp.uint32) << 1
    has_overflowed = jnp.cumsum(fraction) + phase < fraction
    cumulative_counts = jnp.cumsum(
        integer_part.astype(jnp.int32) + has_overflowed.astype(jnp.int32)
    )

    def add_missing_copies() -> Array:
        """Rounding can leave the total below `size`: copy the maximum-weight draw to fill it."""
        is_from_max = jnp.arange(cumulative_counts.size, dtype=jnp.int32) >= jnp.argmax(
            weights
        ).astype(jnp.int32)
        return jnp.where(
            is_from_max,
            cumulative_counts + jnp.maximum(size - cumulative_counts[-1], 0),
            cumulative_counts,
        )

    return lax.cond(
        any_across_vmap(cumulative_counts[-1] < size), add_missing_copies, lambda: cumulative_counts
    )


def compute_ancestors(cumulative_counts: Array, size: int) -> Array:
    """Expand `cumulative_counts` into ancestor indices, by a scatter and a cumulative sum."""
    increments = (
        jnp.zeros(size, jnp.int32)
        .at[cumulative_counts]
        .add(1, mode="drop", wrap_negative_indices=False)
    )
    return jnp.cumsum(increments)


class SumTree(NamedTuple):
    """Partial sums of each column of weights, whose length is a power of two."""

    levels: tuple[Array, ...]  # each is the sum of the two halves of the next

    @staticmethod
    def from_weights(weights: Array) -> "SumTree":
        levels = [weights]
        while len(levels[0]) > 1:
            levels.insert(0, jnp.add(*jnp.split(levels[0], 2)))
        return SumTree(tuple(levels))

    @property
    def total(self) -> Array:
        return self.levels[0][0]

    def find_rows(self, targets: Array) -> Array:
        """Find the row of nonzero weight whose cumulative weight spans each column's target."""
        rows, columns = jnp.zeros(targets.size, jnp.int32), jnp.arange(targets.size)
        for level in self.levels[1:]:
            half = len(level) // 2
            left, right = level[rows, columns], level[rows + half, columns]
            is_right = (right > 0) & ((targets >= left) | (left == 0))
            rows, targets = (
                jnp.where(is_right, rows + half, rows),
                targets - jnp.where(is_right, left, 0),
            )
        return rows
