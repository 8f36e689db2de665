"""An immutable pytree base class, and utilities for pytrees and tracers."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from pathlib import PurePath
from types import ModuleType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, Partial, register_pytree_with_keys

type PyTree = Any

_ROUNDING_TOLERANCE = 1e-5  # relative to the largest entry: about 100 float32 ulps


class FrozenPyTree:
    """A pytree whose attributes are assigned once. Those named in `static` are not leaves."""

    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        is_external = not cls.__module__.startswith("posterax.")

        def flatten(node: FrozenPyTree) -> tuple[list[Any], Any]:
            attributes = vars(node)
            names = tuple(name for name in attributes if name not in cls.static)
            static_values = tuple(getattr(node, name) for name in cls.static)
            children = [attributes[name] for name in names]
            return _wrap_static_attributes(children) if is_external else children, (
                names,
                static_values,
            )

        def flatten_with_keys(node: FrozenPyTree) -> tuple[list[Any], Any]:
            children, aux_data = flatten(node)
            return list(zip(map(GetAttrKey, aux_data[0]), children, strict=True)), aux_data

        def unflatten(aux_data: Any, children: Any) -> FrozenPyTree:
            node = object.__new__(cls)
            children = _unwrap_static_attributes(children) if is_external else children
            vars(node).update(zip(aux_data[0] + cls.static, (*children, *aux_data[1]), strict=True))
            return node

        register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable: construct a new instance")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({attributes})"

    def _replace(self, **changes: Any) -> Self:
        node = object.__new__(type(self))
        vars(node).update(vars(self) | changes)
        return node


class Static(FrozenPyTree):
    """A leafless pytree, in which a jitted function can return a trace-time Python value."""

    static = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class _StaticAttribute(Static):
    """An attribute of a user's subclass that cannot be a leaf, such as a string or a function."""


def _wrap_static_attributes(tree: PyTree) -> PyTree:
    def wrap_leaf(leaf: Any) -> Any:
        is_static = isinstance(leaf, str | bytes | Enum | PurePath | np.dtype) or callable(leaf)
        return _StaticAttribute(leaf) if is_static else leaf

    return jax.tree.map(wrap_leaf, tree)


def _unwrap_static_attributes(tree: PyTree) -> PyTree:
    def unwrap_node(node: Any) -> Any:
        return node.value if isinstance(node, _StaticAttribute) else node

    return jax.tree.map(unwrap_node, tree, is_leaf=lambda node: isinstance(node, _StaticAttribute))


def as_pytree_function(name: str, function: Any) -> Callable[..., Any]:
    """Wrap `function` as a pytree. A callable pytree keeps its arrays as leaves."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    numeric_types = (Array, np.ndarray, np.number, float, int)
    if all(isinstance(leaf, numeric_types) for leaf in jax.tree.leaves(function)):
        return function
    return Partial(function)


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf is a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def get_array_module(tree: PyTree) -> ModuleType:
    """Return `jax.numpy` for tracers, else NumPy, which keeps data on the host in its own dtype."""
    return jnp if is_traced(tree) else np


def is_equal_up_to_rounding(a: Any, b: Any) -> Any:
    """Return whether `a` and `b` agree to 1e-5 of the largest finite entry of `a`."""
    xp, a, b = get_array_module((a, b)), a.astype(float), b.astype(float)
    magnitude = xp.max(abs(a), where=xp.isfinite(a), initial=0)
    tolerance = _ROUNDING_TOLERANCE * magnitude
    return a.shape == b.shape and xp.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)


def is_staged() -> bool:
    """Return whether the caller is inside `jit`, which stages operations on concrete arrays too."""
    return is_traced(jax.device_put(np.False_))


def unflatten_like(template: PyTree, leaves: Iterable[Any]) -> PyTree:
    """Return a pytree with the structure of `template` and the given `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def flatten_with_names(tree: PyTree) -> list[tuple[str, Any]]:
    """Return (name, leaf) pairs. A bare array is named x, and tuple entries x.0, x.1 and so on."""
    pairs = jax.tree.leaves_with_path(tree)
    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs)
    return [
        (f"x.{name}" if name[:1].isdigit() else name or "x", leaf)
        for name, (_, leaf) in zip(names, pairs, strict=True)
    ]


def format_entry_name(name: str, index: Sequence[Any]) -> str:
    """Format an array entry as `name[i, j]`, or as `name` for an empty `index`."""
    return f"{name}{[int(i) for i in index]}" if len(index) else name


def select_rows[T](mask: Array, if_true: T, if_false: T) -> T:
    """Apply `jnp.where` along the leading axis of every leaf."""

    def select_leaf(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(1, new.ndim)), new, old)

    return jax.tree.map(select_leaf, if_true, if_false)


def stack_trees(trees: Sequence[PyTree], axis: int = 0) -> PyTree:
    """Stack the corresponding leaves of `trees` along a new `axis`."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


def unstack_tree(tree: PyTree, count: int | None = None) -> list[PyTree]:
    """Split every leaf along its leading axis. `count` is required if `tree` can be leafless."""
    leaves, structure = jax.tree.flatten(tree)
    return [
        jax.tree.unflatten(structure, [leaf[i] for leaf in leaves])
        for i in range(count or len(leaves[0]))
    ]


def ravel_tree(value: PyTree) -> Array:
    """Flatten and concatenate all leaves into one float vector."""
    parts = [jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(value)]
    return jnp.concatenate(parts) if len(parts) > 1 else parts[0]


def unravel_tree(flat: Array, template: PyTree, batch_ndim: int = 0) -> PyTree:
    """Invert `ravel_tree` on the last axis, ignoring the batch axes of `template`."""
    leaves, structure = jax.tree.flatten(template)
    shapes = [leaf.shape[batch_ndim:] for leaf in leaves]
    segments = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    pairs = zip(segments, shapes, strict=True)
    return jax.tree.unflatten(
        structure, [segment.reshape(flat.shape[:-1] + shape) for segment, shape in pairs]
    )
