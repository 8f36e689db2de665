"""Conversion of a result to JSON nodes and named arrays.

None, booleans, numbers and strings are JSON literals. Any other node is an object with a `kind`:

| kind | other keys |
|---|---|
| `jax_array`, `numpy_array`, `numpy_scalar` | `entry` in the archive, `dtype` |
| `tuple`, `list` | `items` |
| `dict`, `ordered_dict` | `keys`, `values` |
| `record`, `namedtuple` | `name` in the registry or of the user's class, `fields` by name |
| `partial` | `name` in the registry, `arguments` |
"""

from collections import OrderedDict
from collections.abc import Iterable
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax.filtering.particles import FilterState
from posterax.filtering.resumption import detach_model
from posterax.inference.fit import Fit
from posterax.inference.prior_sampling.state import ImportanceRun
from posterax.storage.registry import FUNCTIONS, TYPES

SEQUENCE_KINDS: dict[type, str] = {tuple: "tuple", list: "list"}
MAPPING_KINDS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict"}
_TYPE_NAMES = {cls: name for name, cls in TYPES.items()}
_FUNCTION_NAMES = {function: name for name, function in FUNCTIONS.items()}


class _UnsupportedTypeError(TypeError):
    """A value has no representation in the format."""


class Encoder:
    """Encodes values as JSON nodes, and collects their arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, value: Any, location: str) -> Any:
        """Return the node of `value`. `location` identifies it in error messages."""
        cls = type(value)
        if cls in (NoneType, bool, int, float, str):
            return value
        if isinstance(value, Array | np.generic) or cls in (np.ndarray, np.memmap):
            return self._encode_array(value, location)
        if cls in SEQUENCE_KINDS:
            return {
                "kind": SEQUENCE_KINDS[cls],
                "items": self._encode_all(enumerate(value), location),
            }
        if cls in MAPPING_KINDS:
            keys = [self.encode(key, f"a key of {location}") for key in value]
            values = self._encode_all(value.items(), location)
            return {"kind": MAPPING_KINDS[cls], "keys": keys, "values": values}
        if cls in _TYPE_NAMES:
            fields = self._encode_fields(_remove_code(value), location)
            return {"kind": "record", "name": _TYPE_NAMES[cls], "fields": fields}
        if is_namedtuple_class(cls):
            fields = self._encode_fields(value, location)
            return {"kind": "namedtuple", "name": cls.__name__, "fields": fields}
        if isinstance(value, Partial) and value.func in _FUNCTION_NAMES and not value.keywords:
            arguments = self._encode_all(enumerate(value.args), location)
            return {"kind": "partial", "name": _FUNCTION_NAMES[value.func], "arguments": arguments}
        raise _UnsupportedTypeError(
            f"cannot save {location}, of type {cls.__name__}: a file holds results, arrays, "
            "numbers and strings in dicts, tuples, lists and namedtuples, and no model or function"
        )

    def _encode_all(self, items: Iterable[tuple[Any, Any]], location: str) -> list[Any]:
        return [self.encode(value, f"{location}[{key!r}]") for key, value in items]

    def _encode_fields(self, record: Any, location: str) -> dict[str, Any]:
        fields = record._asdict() if is_namedtuple_class(type(record)) else vars(record)
        return {name: self.encode(value, f"{location}.{name}") for name, value in fields.items()}

    def _encode_array(self, value: Any, location: str) -> dict[str, str]:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{location} is traced: call save outside jit, vmap and grad")
        if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != np.bool_:
            raise _UnsupportedTypeError(
                f"cannot save {location}, of dtype {value.dtype}: expected numbers or booleans"
            )
        kind = "numpy_scalar" if isinstance(value, np.generic) else "numpy_array"
        entry = f"array.{len(self.arrays)}"
        array = np.asarray(value)
        is_extension = array.dtype.isbuiltin == 2  # such as bfloat16, which `.npy` cannot name
        self.arrays[entry] = array.view(f"u{array.itemsize}") if is_extension else array
        return {
            "kind": "jax_array" if isinstance(value, Array) else kind,
            "entry": entry,
            "dtype": array.dtype.name,
        }


def is_namedtuple_class(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def _remove_code(record: Any) -> Any:
    """Return `record` without the fields that contain the user's code or a third party's types."""
    if isinstance(record, Fit):
        return record._replace(problem=None)  # type: ignore[arg-type]
    if isinstance(record, FilterState):
        return detach_model(record)
    if isinstance(record, ImportanceRun) and not _is_supported(record.likelihood):
        return record._replace(likelihood=None)  # `merge` then subtracts the offsets
    return record


def _is_supported(value: Any) -> bool:
    try:
        Encoder().encode(value, "result")
    except _UnsupportedTypeError:
        return False
    return True
