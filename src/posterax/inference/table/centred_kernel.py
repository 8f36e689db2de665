"""The kernel for one observation and any noise model, with centred log-weights and moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.table.block import Tile
from posterax.inference.table.statistics import PartialStatistics
from posterax.noise.base import Likelihood
from posterax.stats.accumulator import Accumulator, mask_nan_log_weights


class CentredKernel(NamedTuple):
    """Evaluates log-likelihoods relative to a reference signal, which avoids cancellation."""

    likelihood: Likelihood

    def init_statistics(self, output_count: int) -> PartialStatistics:
        best_signal = self.likelihood.centre.reshape(-1, 1)
        return PartialStatistics.empty(
            output_count, 1, nan_count=jnp.zeros(1, jnp.int32), best_signal=best_signal
        )

    def compute_log_weights(self, tile: Tile, group_size: int = 1) -> Array:
        """Log-weights of consecutive rows, of shape (groups, group_size, 1)."""
        log_likelihood = mask_nan_log_weights(self._compute_log_likelihood(tile))
        return (log_likelihood + tile.log_weights).reshape(-1, group_size, 1)

    def reduce_tile(self, tile: Tile) -> PartialStatistics:
        unmasked = self._compute_log_likelihood(tile)
        log_likelihood = mask_nan_log_weights(unmasked)
        maximum = lax.stop_gradient(log_likelihood).max()
        best_index = jnp.where(
            log_likelihood == maximum, jnp.arange(log_likelihood.size, dtype=jnp.int32), 0
        ).max()
        statistics = PartialStatistics(
            Accumulator.from_draws(log_likelihood + tile.log_weights, tile.values, 1),
            -maximum,
            nan_count=jnp.sum(~(unmasked < jnp.inf), dtype=jnp.int32),
            best_signal=lax.stop_gradient(tile.block.signals[tile.first_row + best_index]),
        )
        return jax.tree.map(lambda leaf: leaf[..., None], statistics)

    def _compute_log_likelihood(self, tile: Tile) -> Array:
        log_likelihood = self.likelihood.evaluate_batch(tile.signals, 0)
        return jnp.where(tile.log_weights > -jnp.inf, log_likelihood, -jnp.inf)
