"""Validation and dispatch that avoid copying arrays between accelerator, host memory and disk."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from posterax.inference.table.concatenation import ConcatenatedSource
from posterax.runtime import platform
from posterax.utils import validation
from posterax.utils.conversion import LockedSource
from posterax.utils.pytree import is_traced

type HostOrDeviceArray = np.ndarray | jax.Array
type Sliceable = Any  # array-like, or with `shape`, `dtype` and slicing: a memmap, h5py, zarr


def is_on_accelerator(array: object) -> bool:
    """Whether `array` is a concrete array on the default device, and that is not a CPU."""
    if not isinstance(array, jax.Array) or is_traced(array) or platform.is_cpu():
        return False
    return array.devices() == {platform.get_default_device()}


def as_real_array(name: str, array: Any) -> Any:
    """Validate and convert a real array, without a copy from an accelerator to the host."""
    if not is_on_accelerator(array):
        return validation.as_real(name, array)
    validation.as_real(name, np.empty(0, array.dtype))
    return array


def as_sliceable(name: str, array: Sliceable) -> Sliceable:
    """Validate a sliceable object without loading it. Convert anything else to an array."""
    is_lazy = all(hasattr(array, attribute) for attribute in ("shape", "dtype", "__getitem__"))
    if not is_lazy or isinstance(array, jax.Array):
        return as_real_array(name, array)
    if not isinstance(array, np.ndarray | np.generic | LockedSource | ConcatenatedSource):
        array = LockedSource(array)
    if array.shape:
        validation.as_real(name, array[:1])
    return array


def jit_if_on_accelerator[**P, T](function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """Compile a function that supports NumPy and JAX only if an argument is on an accelerator."""
    compiled = jax.jit(function, **options)

    @functools.wraps(function)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> T:
        if any(map(is_on_accelerator, jax.tree.leaves(args))):
            return compiled(*args, **kwargs)
        return function(*args, **kwargs)

    return dispatch_call
