"""A mergeable top-k buffer of draws, for the weights' tail and for priority sampling."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.utils.pytree import PyTree
from posterax.utils.xla import next_power_of_two

_MIN_GROUP_SIZE = 8  # with smaller groups, two short sorts save no time


class TopK(NamedTuple):
    """The k highest-scoring draws, in descending order of score. Unused slots score -inf.

    Scored by log-weight they are the tail. Scored by log(weight / uniform) they are a priority
    sample (Duffield, Lund and Thorup 2007), whose last slot is the threshold.
    """

    scores: Array
    log_weights: Array
    payload: PyTree

    @staticmethod
    def empty(size: int, like: PyTree) -> "TopK":
        empty_scores = jnp.full(size, -jnp.inf, float)
        payload = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), like)
        return TopK(empty_scores, empty_scores, payload)

    def merge(self, other: "TopK", size: int | None = None) -> "TopK":
        """Keep the top `size` of both, by default the size of `self`. `other` may be unsorted."""
        combined = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), self, other)
        # The CPU has a fast selection for float32 only.
        scores = lax.stop_gradient(combined.scores).astype(jnp.float32)
        _, top_indices = lax.top_k(scores, size or self.scores.size)
        return jax.tree.map(lambda leaf: leaf[top_indices], combined)

    def select_candidates(self, count: int) -> "TopK":
        """Select a subset of unsorted draws that contains the top `count`, in their original order.

        An accelerator selects by sorting. The top draws lie in the groups with the largest maxima,
        so two short sorts replace a long one.
        """
        size = self.scores.size
        group_size = math.gcd(size, next_power_of_two(math.isqrt(size // count)))
        if group_size < _MIN_GROUP_SIZE:
            return self
        scores = lax.stop_gradient(self.scores).astype(jnp.float32)
        groups = jnp.sort(lax.top_k(scores.reshape(-1, group_size).max(axis=1), count)[1])
        indices = groups[:, None] * group_size + jnp.arange(group_size, dtype=jnp.int32)[None]
        return jax.tree.map(lambda leaf: leaf[indices.ravel()], self)

    def shift_log_weights(self, constant: Array) -> "TopK":
        return TopK(self.scores + constant, self.log_weights + constant, self.payload)

    def get_priority_sample(self) -> tuple[PyTree, Array]:
        """A priority sample's draws, with the log-weights that make its sums unbiased."""
        log_weights = self.log_weights[:-1]
        correction = jnp.where(log_weights < self.scores[-1], self.scores[-1] - log_weights, 0.0)
        payload = jax.tree.map(lambda leaf: leaf[:-1], self.payload)
        return payload, log_weights + lax.stop_gradient(correction)
