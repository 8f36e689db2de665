"""Loads blocks onto a device from a table on disk, in host memory or on an accelerator."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from posterax.inference.table.block import Block, apply_order
from posterax.inference.table.kd_tree import KDPartition
from posterax.inference.table.plan import TablePlan
from posterax.inference.table.preprocessing import AffineTransform
from posterax.runtime import platform


@dataclass
class BlockLoader:
    """Reads, transforms and sorts blocks.

    With an accelerator, the host only reads rows and applies the steps that must precede rounding.
    """

    plan: TablePlan
    transform: AffineTransform
    kd_partition: KDPartition | None
    block_length: int
    tile_size: int

    def load_block(self, start: int, valid_count: int, device: jax.Device | None) -> Block:
        """The block that begins at row `start` and has `valid_count` rows of its own."""
        plan = self.plan
        rows = plan.table.read_rows(start, start + self.block_length)
        transform = self.transform if plan.is_transformed_on_host else AffineTransform()
        rows = rows._replace(signals=transform(rows.signals))
        block = plan.build_block(rows, start, valid_count, self.tile_size)
        if platform.is_cpu():
            block = jax.device_put(_add_order(block, self.kd_partition), device)
            return block if block.order is None else apply_order(block)
        block = jax.device_put(block, device)
        if not _is_finite(block):
            plan.table.check_finite()
        if not plan.is_transformed_on_host and self.transform.whitening is not None:
            block = block._replace(signals=_apply_transform(self.transform, block.signals))
        return block if self.kd_partition is None else _sort_on_device(block, self.kd_partition)


_apply_transform = jax.jit(AffineTransform.__call__)


@jax.jit
def _is_finite(block: Block) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in (block.signals, *block.values)]).all()


def _add_order(block: Block, kd_partition: KDPartition | None) -> Block:
    if kd_partition is None:
        return block
    order = kd_partition.compute_order(block.signals, block.valid_count, block.tile_size)
    return block._replace(order=order)


@jax.jit
def _sort_on_device(block: Block, kd_partition: KDPartition) -> Block:
    return apply_order(_add_order(block, kd_partition))
