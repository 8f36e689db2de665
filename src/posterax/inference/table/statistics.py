"""Mergeable statistics of part of a table, with observations along the last axis of every array."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posterax.stats.accumulator import Accumulator, compute_relative_weights, safe_divide


class PartialStatistics(NamedTuple):
    """The reduction of some table rows. A field that a kernel does not compute is None."""

    accumulator: Accumulator
    min_misfit: Array  # or any increasing function of it
    nan_count: Array | None = None
    best_signal: Array | None = None  # the signal that attains `min_misfit`
    misfit_cancellation: Array | None = None  # the largest square that cancelled in a misfit
    variance_cancellation: Array | None = None  # the weighted squares that cancel in each variance
    sampled_indices: Array | None = None  # equally weighted draws, as rows of the table

    @staticmethod
    def empty(output_count: int, observation_count: int, **fields: Array) -> "PartialStatistics":
        accumulator = Accumulator.empty(output_count, observation_count)
        return PartialStatistics(accumulator, jnp.full(observation_count, jnp.inf, float), **fields)

    @property
    def total_weight(self) -> Array:
        """The sum of the weights, relative to the largest."""
        return self.accumulator.moments.total.value[0, 0]

    def merge(self, other: "PartialStatistics", key: Array | None = None) -> "PartialStatistics":
        """Combine two disjoint sets of rows. `key` is needed only to merge `sampled_indices`."""
        merged = PartialStatistics(
            self.accumulator.merge(other.accumulator),
            jnp.minimum(self.min_misfit, other.min_misfit),
        )
        self_factor, other_factor = (
            compute_relative_weights(
                operand.accumulator.max_log_weight, merged.accumulator.max_log_weight
            )[None]
            for operand in (self, other)
        )

        def select_best_signal(a: Array, b: Array) -> Array:
            return jnp.where((other.min_misfit < self.min_misfit)[None], b, a)

        def resample_indices(a: Array, b: Array) -> Array:
            assert key is not None
            probability = safe_divide(
                other.total_weight[None] * other_factor, merged.total_weight[None]
            )
            return jnp.where(jax.random.uniform(key, a.shape) < probability, b, a)

        merge_functions: dict[str, Callable[[Array, Array], Array]] = {
            "nan_count": jnp.add,
            "best_signal": select_best_signal,
            "misfit_cancellation": jnp.maximum,
            "variance_cancellation": lambda a, b: a * self_factor + b * other_factor,
            "sampled_indices": resample_indices,
        }
        return merged._replace(
            **{
                name: jax.tree.map(merge_field, getattr(self, name), getattr(other, name))
                for name, merge_field in merge_functions.items()
            }
        )
