"""Data-parallel execution on a device mesh, which may span several processes.

Every process makes the same calls with the same arguments, and gets the same results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from posterax.utils.pytree import PyTree, is_traced, unstack_tree


def validate_mesh(mesh: object) -> Mesh | None:
    """Validate a 1-D mesh, and rebuild it with an automatic axis type."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh with one axis, such as Mesh(jax.devices(), 'draws'), "
            f"got {mesh!r:.60}"
        )
    return Mesh(mesh.devices, ("posterax",))


def map_shards[T](
    mesh: Mesh,
    function: Callable[[PyTree, PyTree], T],
    replicated: PyTree,
    sharded: PyTree,
    all_gather: bool = True,
) -> T:
    """Stack `function(replicated, row)` over the rows of `sharded`, split equally among devices.

    With `all_gather`, every device gets all the results.
    """
    (axis,) = mesh.axis_names

    def map_local_rows(replicated: PyTree, rows: PyTree) -> T:
        results = lax.map(partial(function, replicated), rows)
        return lax.all_gather(results, axis, tiled=True) if all_gather else results

    replicated_spec, sharded_spec = PartitionSpec(), PartitionSpec(axis)
    specs: dict[str, Any] = {
        "in_specs": (replicated_spec, sharded_spec),
        "out_specs": replicated_spec if all_gather else sharded_spec,
    }
    return jax.shard_map(map_local_rows, mesh=mesh, check_vma=False, **specs)(replicated, sharded)


def replicate(mesh: Mesh, tree: PyTree) -> PyTree:
    """Copy `tree` to every device of `mesh`."""
    sharding = NamedSharding(mesh, PartitionSpec())

    def replicate_leaf(leaf: jax.Array) -> jax.Array:
        copies = [jax.device_put(leaf, mesh.devices[i]) for i in get_local_indices(mesh)]
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, copies)

    return (
        tree
        if is_traced(tree)
        else jax.tree.map(lambda leaf: replicate_leaf(_as_array(leaf)), tree)
    )


def get_local_indices(mesh: Mesh) -> list[int]:
    """Return the indices in `mesh` of this process's devices."""
    return [
        i for i, device in enumerate(mesh.devices) if device.process_index == jax.process_index()
    ]


def scatter(mesh: Mesh, rows: Sequence[PyTree]) -> PyTree:
    """Build a sharded pytree with one row per device, from the rows of `get_local_indices`."""
    sharding = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))

    def assemble_leaf(*parts: Any) -> jax.Array:
        shards = [
            jax.device_put(part[None], mesh.devices[i])
            for part, i in zip(parts, get_local_indices(mesh), strict=True)
        ]
        return jax.make_array_from_single_device_arrays(
            (mesh.size, *shards[0].shape[1:]), sharding, shards
        )

    return jax.tree.map(assemble_leaf, *rows)


def gather(mesh: Mesh, tree: PyTree) -> list[PyTree]:
    """Return the rows of a sharded pytree from all processes, as host arrays."""
    copies = _gather_on_devices(mesh, tree) if jax.tree.leaves(tree) else tree
    rows = jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), copies)
    return unstack_tree(rows, mesh.size)


@partial(jax.jit, static_argnums=0)
def _gather_on_devices(mesh: Mesh, tree: PyTree) -> PyTree:
    return map_shards(mesh, lambda _, row: row, (), tree)


def to_local_arrays(tree: PyTree) -> PyTree:
    """Convert replicated results to process-local arrays."""
    if is_traced(tree):
        return tree

    def fetch_leaf(leaf: Any) -> Any:
        is_on_mesh = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
        return jax.numpy.asarray(np.asarray(leaf.addressable_data(0))) if is_on_mesh else leaf

    return jax.tree.map(fetch_leaf, tree)


def _as_array(leaf: ArrayLike) -> jax.Array:
    return leaf if isinstance(leaf, jax.Array) else jax.numpy.asarray(leaf)
