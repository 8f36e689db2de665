"""The positions of the named parts of joint data in one flat vector."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, get_array_module


class DataLayout(FrozenPyTree):
    """The sorted keys and the shapes of the parts, as a leafless pytree.

    `source` names the value that defines the layout, for error messages.
    """

    static = ("keys", "shapes", "source")

    def __init__(self, source: str, parts: Mapping[str, Any], batch_ndim: int = 0) -> None:
        if not parts:
            raise ValueError(f"{source} is an empty dict: expected at least one part")
        self.keys, self.source = tuple(sorted(parts)), source
        self.shapes = tuple(tuple(parts[key].shape[batch_ndim:]) for key in self.keys)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def get_parts(self, name: str, parts: Any) -> list[Any]:
        """Return the values of the dict `parts` in the order of `keys`, which it must have."""
        if not isinstance(parts, Mapping):
            raise TypeError(
                f"{name} must be a dict with the keys {list(self.keys)}, as {self.source} is, "
                f"got {type(parts).__name__}"
            )
        missing = [key for key in self.keys if key not in parts]
        unexpected = [key for key in parts if key not in self.keys]
        if missing or unexpected:
            differences = {"missing": missing, "unexpected": unexpected}
            raise ValueError(
                f"{name} must have the keys of {self.source}, {list(self.keys)}: "
                + ", ".join(f"{label} {keys}" for label, keys in differences.items() if keys)
            )
        return [parts[key] for key in self.keys]

    def find_batch_shape(self, name: str, arrays: Sequence[Any]) -> tuple[int, ...]:
        """Return the common leading axes of `arrays`, whose last axes must have `shapes`."""
        batch_shapes = {}
        for key, array, shape in zip(self.keys, arrays, self.shapes, strict=True):
            batch_shape = tuple(array.shape[: max(len(array.shape) - len(shape), 0)])
            batch_shapes[key] = batch_shape
            validation.check_same_shape(
                f"{name}[{key!r}]", tuple(array.shape), batch_shape + shape, self._name_part(key)
            )
        if len(set(batch_shapes.values())) > 1:
            raise ValueError(
                f"the parts of {name} have the leading axes {batch_shapes} before the shapes of "
                f"{self.source}, {dict(zip(self.keys, self.shapes, strict=True))}: they must be "
                "equal"
            )
        return batch_shape

    def flatten(self, name: str, parts: Any) -> Any:
        """Validate the dict of observations `parts`, and concatenate them after any batch axes."""
        arrays = [
            validation.as_observations(f"{name}[{key!r}]", part)
            for key, part in zip(self.keys, self.get_parts(name, parts), strict=True)
        ]
        return concatenate_parts(arrays, len(self.find_batch_shape(name, arrays)))

    def split(self, flat: Any) -> list[Any]:
        """Split the last axis of `flat` into the parts, each with its own shape."""
        if flat.shape[-1:] != (self.size,):
            raise ValueError(f"flat data have shape {flat.shape}: expected (..., {self.size})")
        slices = build_slices(list(map(math.prod, self.shapes)))
        return [
            flat[..., channels].reshape(flat.shape[:-1] + shape)
            for channels, shape in zip(slices, self.shapes, strict=True)
        ]

    def unravel(self, flat: Any) -> dict[str, Any]:
        return dict(zip(self.keys, self.split(flat), strict=True))

    def _name_part(self, key: str) -> str:
        return f"part {key!r} of {self.source}"


def concatenate_parts(arrays: Sequence[Any], batch_ndim: int = 0, xp: Any = None) -> Any:
    """Flatten each array after its batch axes, and concatenate them with the array module `xp`."""
    columns = [
        array.reshape(*array.shape[:batch_ndim], math.prod(array.shape[batch_ndim:]))
        for array in arrays
    ]
    return (xp or get_array_module(arrays)).concatenate(columns, axis=-1)


def build_slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices with the lengths `sizes`."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


@contextmanager
def name_part_in_errors(key: str) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the part's `key`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in part {key!r}, {error}") from error
