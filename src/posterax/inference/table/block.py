"""A block of table rows on the device, its tiles, and their bounding boxes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.runtime import platform
from posterax.utils.pytree import FrozenPyTree
from posterax.utils.xla import materialize, next_power_of_two

_ROW_ALIGNMENT = 1024  # of an accelerator's tiles, so that its kernels need no padding
_MIN_ALIGNMENTS_PER_TILE = 16  # so that aligning a tile enlarges it by a small fraction


class TileBounds(NamedTuple):
    """The bounding box of each tile's signals, and one of its rows. They bound its weights."""

    low: Array
    high: Array
    max_log_weight: Array
    sample_signal: Array
    sample_log_weight: Array


class Tile(NamedTuple):
    """Consecutive rows of a block, in the layout that the kernels read."""

    signals: Array  # (rows, channels)
    values: Array  # (outputs, rows), in multiples of the block's unit
    log_weights: Array  # -inf for rows that belong to another tile
    first_row: Array  # an index into the block
    block: "Block"


@dataclass(eq=False)
class Block(FrozenPyTree):
    """Consecutive rows of the table, of which the first `valid_count` belong to this block.

    Blocks overlap slightly, as do the last two tiles, so that nothing is copied for padding.
    """

    static = ("tile_size",)

    signals: Array
    values: list[Array]
    log_weights: Array | None  # relative to the table's mean weight; they are the last output too
    valid_count: Array
    unit: Array
    start: Array
    tile_size: int
    order: Array | None = None  # each row's original index, if sorted into compact tiles
    bounds: TileBounds | None = None

    @property
    def tile_count(self) -> int:
        return math.ceil(len(self.signals) / self.tile_size)

    def split_evenly(self, max_tile_size: int) -> "Block":
        """This block with the tile size that minimizes the overlap between tiles."""
        length = len(self.signals)
        size = math.ceil(length / math.ceil(length / max(max_tile_size, 1)))
        alignment = min(_ROW_ALIGNMENT, next_power_of_two(size // _MIN_ALIGNMENTS_PER_TILE))
        return self._replace(tile_size=min(size + -size % alignment, length))

    def get_first_row(self, index: Array) -> Array:
        return jnp.minimum(jnp.int32(index) * self.tile_size, len(self.signals) - self.tile_size)

    def get_tile(self, index: Array) -> Tile:
        first_row = self.get_first_row(index)
        signals, values, log_weights = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, first_row, self.tile_size),
            (self.signals, self.values, self.log_weights),
        )
        columns = [materialize(jnp.transpose, leaf, runtime_scalar=first_row) for leaf in values]
        if log_weights is not None:
            columns.append(jnp.exp(log_weights)[None])
        rows = first_row + jnp.arange(self.tile_size, dtype=jnp.int32)
        is_valid = (rows >= jnp.int32(index) * self.tile_size) & (rows < self.valid_count)
        log_priors = jnp.where(is_valid, 0.0 if log_weights is None else log_weights, -jnp.inf)
        log_priors = log_priors.astype(float)
        scaled_values = jnp.concatenate(columns) * (1 / self.unit)[:, None]
        return Tile(signals, scaled_values, log_priors, first_row, self)

    def to_table_indices(self, indices: Array) -> Array:
        return self.start + (indices if self.order is None else self.order[indices])


@jax.jit
def apply_order(block: Block) -> Block:
    """Permute the block's rows by its `order`, and compute each tile's bounding box."""
    arrays = {name: getattr(block, name) for name in ("signals", "values", "log_weights")}
    block = block._replace(
        **jax.tree.map(lambda leaf: leaf.at[block.order].get(mode="promise_in_bounds"), arrays)
    )

    def compute_bounds(index: Array) -> TileBounds:
        tile = block.get_tile(index)
        signals, log_weights = tile.signals, tile.log_weights
        low, high, middle = signals.min(axis=0), signals.max(axis=0), len(signals) // 2
        return TileBounds(low, high, log_weights.max(), signals[middle], log_weights[middle])

    batch_size = None if platform.is_cpu() else block.tile_count
    bounds = lax.map(compute_bounds, jnp.arange(block.tile_count), batch_size=batch_size)
    return block._replace(bounds=bounds)
