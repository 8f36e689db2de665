"""Reconstruction of a result from the nodes that `encoding` describes."""

import dataclasses
import functools
from collections import namedtuple
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from posterax.storage.encoding import MAPPING_KINDS, SEQUENCE_KINDS, is_namedtuple_class
from posterax.storage.registry import FUNCTIONS, TYPES

_CONTAINER_TYPES: dict[str, Any] = {
    kind: cls for kinds in (SEQUENCE_KINDS, MAPPING_KINDS) for cls, kind in kinds.items()
}
_UPGRADE_ADVICE = "which this posterax does not know: upgrade posterax"


class UnreadableError(Exception):
    """A file cannot be decoded. The message is a predicate, to follow the file's name."""


class Decoder:
    """Decodes the nodes of one file. `was_x64` is the setting of JAX when it was written."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], was_x64: bool, namedtuples: Iterable[type]
    ) -> None:
        classes: list[Any] = [namedtuples] if isinstance(namedtuples, type) else list(namedtuples)
        if not all(map(is_namedtuple_class, classes)):
            raise TypeError(f"namedtuples must be namedtuple classes, got {namedtuples!r:.60}")
        self.arrays, self.was_x64 = arrays, was_x64
        self.namedtuples = {cls.__name__: cls for cls in classes}

    def decode(self, node: Any) -> Any:
        """Return the value of `node`, or raise `UnreadableError`."""
        try:
            return self._decode_node(node)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnreadableError(f"has a damaged manifest ({error!r})") from error

    def _decode_node(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match kind := node["kind"]:
            case "jax_array" | "numpy_array" | "numpy_scalar":
                return self._decode_array(node)
            case "tuple" | "list":
                return _CONTAINER_TYPES[kind](map(self._decode_node, node["items"]))
            case "dict" | "ordered_dict":
                keys, values = (map(self._decode_node, node[name]) for name in ("keys", "values"))
                return _CONTAINER_TYPES[kind](zip(keys, values, strict=True))
            case "record":
                return _build_record(_look_up_name(TYPES, node), self._decode_fields(node))
            case "namedtuple":
                return self._build_namedtuple(node["name"], self._decode_fields(node))
            case "partial":
                function = _look_up_name(FUNCTIONS, node)
                return Partial(function, *map(self._decode_node, node["arguments"]))
        raise UnreadableError(f"contains a value of kind {kind!r}, {_UPGRADE_ADVICE}")

    def _decode_fields(self, node: dict[str, Any]) -> dict[str, Any]:
        return {name: self._decode_node(child) for name, child in node["fields"].items()}

    def _decode_array(self, node: dict[str, str]) -> Any:
        array, is_jax = self.arrays[node["entry"]], node["kind"] == "jax_array"
        if array.dtype.name != node["dtype"]:
            array = array.view(jnp.dtype(node["dtype"]))
        if jax.config.jax_enable_x64:
            if not self.was_x64 and array.dtype == np.float32:
                array = array.astype(np.float64)  # the kernels assume one working precision
        elif (is_jax or self.was_x64) and array.dtype.itemsize > _get_jax_itemsize(array):
            raise UnreadableError(
                f"holds {array.dtype} arrays, which JAX would truncate to 32 bits: call "
                "jax.config.update('jax_enable_x64', True) first"
            )
        if is_jax:
            return jax.device_put(array)
        return array[()] if node["kind"] == "numpy_scalar" else array

    def _build_namedtuple(self, name: str, fields: dict[str, Any]) -> tuple[Any, ...]:
        cls = self.namedtuples.get(name) or _make_namedtuple_class(name, tuple(fields))
        if set(cls._fields) != fields.keys():
            raise UnreadableError(
                f"has a {name} with the fields {tuple(fields)}, but the class in namedtuples has "
                f"{cls._fields}"
            )
        return cls._make(fields[field] for field in cls._fields)


def _get_jax_itemsize(array: np.ndarray) -> int:
    return jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")).itemsize


def _look_up_name(registry: Mapping[str, Any], node: dict[str, Any]) -> Any:
    if node["name"] not in registry:
        raise UnreadableError(f"contains a {node['name']!r}, {_UPGRADE_ADVICE}")
    return registry[node["name"]]


@functools.cache  # results from different files must have equal tree structures to be merged
def _make_namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def _build_record(cls: Any, fields: dict[str, Any]) -> Any:
    """Build an instance without its constructor. A field that the file lacks takes its default."""
    if is_namedtuple_class(cls):
        return cls._make(_order_fields(cls, cls._fields, cls._field_defaults | fields).values())
    record = object.__new__(cls)
    if dataclasses.is_dataclass(record):
        declared = {field.name: field.default for field in dataclasses.fields(record)}
        defaults = {
            name: value for name, value in declared.items() if value is not dataclasses.MISSING
        }
        # An instance may override a `ClassVar`, such as `Posterior.p_value`.
        overrides = [
            name for name in fields if name in cls.__dataclass_fields__ and name not in declared
        ]
        fields = _order_fields(cls, (*declared, *overrides), defaults | fields)
    vars(record).update(fields)
    return record


def _order_fields(cls: Any, names: tuple[str, ...], fields: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(fields.keys() - names):
        raise UnreadableError(f"has a {cls.__name__} with the fields {unknown}, {_UPGRADE_ADVICE}")
    if missing := sorted(names - fields.keys()):
        raise UnreadableError(f"has a {cls.__name__} without the required fields {missing}")
    return {name: fields[name] for name in names}
