"""k-d tree ordering: a median-split permutation that makes consecutive points spatially compact."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.table.residency import HostOrDeviceArray
from posterax.utils.xla import matmul

_AXIS_COUNT = 6  # more cannot be resolved by the ten or so levels that a block allows
_KEY_RANGE = 16  # in sds of the table: a sort key resolves coordinates within it
_MAX_COORDINATE_BITS = 22  # float32 resolves no more
_NODE_SAMPLE_SIZE = 32  # points from which a node's widest axis is estimated


class KDPartition(NamedTuple):
    """A k-d tree along a table's principal axes."""

    centre: np.ndarray
    axes: np.ndarray  # (axes, channels); projects signals to coordinates in noise sds
    std: np.ndarray  # of the table along each axis

    @staticmethod
    def from_sample(sample: np.ndarray, inverse_scale: np.ndarray) -> "KDPartition":
        centre = sample.mean(axis=0)
        whitened = (sample - centre).astype(float) * inverse_scale
        _, singular_values, directions = np.linalg.svd(whitened, full_matrices=False)
        axes = (directions[:_AXIS_COUNT] * inverse_scale).astype(sample.dtype)
        return KDPartition(centre, axes, singular_values[:_AXIS_COUNT] / len(sample) ** 0.5)

    def estimate_shrinkage(self, leaf_count: float) -> float:
        """The table's width divided by that of one of `leaf_count` leaves."""
        std = self.std.copy()
        for _ in range(int(np.log2(max(leaf_count, 1)))):
            std[std.argmax()] /= 2
        return self.std[0] / std.max() if std.any() else 1.0

    def compute_order(
        self, points: HostOrDeviceArray, valid_count: Any, leaf_size: int
    ) -> HostOrDeviceArray:
        """A permutation of the first `valid_count` points, split at medians down to `leaf_size`.

        It is padded to `len(points)`. NumPy arrays are ordered on the host.
        """
        if isinstance(points, Array):
            return self._sort_by_level(points, valid_count, leaf_size)
        order = self._partition_by_node(points[:valid_count], leaf_size)
        return np.pad(order, (0, len(points) - valid_count), "edge")

    def _partition_by_node(self, points: np.ndarray, leaf_size: int) -> np.ndarray:
        """Split each node along its widest axis, in linear time."""
        with np.errstate(over="ignore", invalid="ignore"):
            coordinates = self.axes @ points.T
            order = np.arange(len(points), dtype=np.int32)
            stack = [order]
            while stack:
                node = stack.pop()
                if len(node) > leaf_size:
                    sample = node[:: len(node) // _NODE_SAMPLE_SIZE + 1]
                    axis = np.ptp(coordinates[:, sample], axis=1).argmax()
                    split = leaf_size * (math.ceil(len(node) / leaf_size) // 2)
                    node[:] = node[np.argpartition(coordinates[axis].take(node), split)]
                    stack += [node[:split], node[split:]]
        return order

    def _sort_by_level(self, points: Array, valid_count: Array, leaf_size: int) -> Array:
        """One radix sort per tree level, keyed by the node index and then by a coordinate."""
        level_count = (math.ceil(len(points) / leaf_size) - 1).bit_length()
        bits = min(31 - level_count, _MAX_COORDINATE_BITS)
        coordinates = matmul(self.axes, (points - self.centre[None]).T) / self.std[:, None]
        scaled = (jnp.nan_to_num(coordinates) / _KEY_RANGE + 0.5) * 2**bits
        quantized = scaled.clip(0, 2**bits - 1).astype(jnp.uint32)
        indices = jnp.arange(len(points), dtype=jnp.int32)

        def sort_level(level: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            order, std = state
            axis = jnp.argmax(std)
            nodes = (indices // leaf_size >> level_count - jnp.int32(level)).astype(jnp.uint32)
            is_valid = indices < valid_count
            keys = jnp.where(is_valid, nodes << bits | quantized[axis][order], ~np.uint32(0))
            return lax.sort_key_val(keys, order)[1], std.at[axis].multiply(0.5)

        return lax.fori_loop(0, level_count, sort_level, (indices, self.std))[0]
