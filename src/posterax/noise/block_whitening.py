"""Block-diagonal whitening, for independent parts of joint data."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from posterax.noise.base import ArrayOrNumPy, BoolScalar
from posterax.noise.whitening import (
    DiagonalWhitening,
    NonDiagonalWhitening,
    Operator,
    Whitener,
    Whitening,
)
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout, build_slices, concatenate_parts
from posterax.utils.pytree import get_array_module


def join_whitenings(blocks: Sequence[Whitening], layout: DataLayout) -> Whitening:
    """Return the whitening of the flat data, which is diagonal if every block is."""
    scales = [block.scale for block in blocks if isinstance(block, DiagonalWhitening)]
    if len(scales) < len(blocks):
        return BlockWhitening(blocks, layout)
    xp = get_array_module(scales)
    return DiagonalWhitening(concatenate_parts(list(map(xp.broadcast_to, scales, layout.shapes))))


class BlockWhitening(NonDiagonalWhitening):
    """Whitens each part of the flat data by its own block."""

    def __init__(self, blocks: Sequence[Whitening], layout: DataLayout) -> None:
        self.blocks, self.layout = tuple(blocks), layout

    @property
    def missing_data_rule(self) -> str | None:  # type: ignore[override]
        return join_missing_data_rules(self.blocks, self.layout)

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        flags = (block.can_marginalize(mask) for block, mask in self._pair_blocks(observed))
        return functools.reduce(operator.and_, flags)

    @property
    def workspace_size(self) -> int:
        return sum(block.workspace_size for block in self.blocks)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_same_shape("the joint noise", (self.layout.size,), shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        return jnp.concatenate(
            [block.colour_noise(part) for block, part in self._pair_blocks(white)]
        )

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        xp = self.get_array_module(rows)
        parts = [
            block.whiten_rows(part)
            if isinstance(block, NonDiagonalWhitening)
            else part / xp.asarray(block.scale, float).reshape(1, -1)
            for block, part in self._pair_blocks(rows)
        ]
        return xp.concatenate(parts, axis=1)

    def build_whitener(self, observed: Array) -> Whitener:
        whiteners = [block.build_whitener(mask) for block, mask in self._pair_blocks(observed)]
        joint_operator = Operator(
            Partial(_whiten_blocks, whiteners),
            jnp.concatenate([whitener.compute_gains() for whitener in whiteners]),
            jnp.concatenate([whitener.output_mask for whitener in whiteners]),
        )
        log_det = jnp.stack([whitener.log_det for whitener in whiteners]).sum()
        return Whitener(observed, joint_operator, log_det)

    def _pair_blocks(self, flat: ArrayOrNumPy) -> list[tuple[Any, Any]]:
        """Pair each block with its channels, from the last axis of `flat`."""
        parts = [part.reshape(*flat.shape[:-1], -1) for part in self.layout.split(flat)]
        return list(zip(self.blocks, parts, strict=True))


def join_missing_data_rules(parts: Sequence[Any], layout: DataLayout) -> str | None:
    """Combine the `missing_data_rule` of each noise or whitening in `parts`."""
    rules = zip(layout.keys, (part.missing_data_rule for part in parts), strict=True)
    return "; ".join(f"in part {key!r}, {rule}" for key, rule in rules if rule) or None


def _whiten_blocks(whiteners: Sequence[Whitener], rows: Array) -> Array:
    slices = build_slices([whitener.observed.size for whitener in whiteners])
    pairs = zip(whiteners, slices, strict=True)
    return jnp.concatenate([whitener(rows[:, channels], 0) for whitener, channels in pairs], axis=1)
