"""Conversion of pandas, xarray, Dask, HDF5 and netCDF arrays to NumPy."""

import threading
from typing import Any

import jax
import numpy as np

# HDF5 and netCDF4 are not thread-safe, even across files.
_READ_LOCK = threading.RLock()


def to_numpy(value: Any) -> np.ndarray:
    """Convert `value` to a NumPy array in native byte order. Masked entries become NaN."""
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {float, int, bool}:
            return np.asarray(value)
        return np.asarray([to_numpy(item) for item in value])
    if not isinstance(value, np.ndarray | np.generic | jax.Array | float | int):
        with _READ_LOCK:
            value = _load_array(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.ma.filled(value if value.dtype.kind in "fc" else value.astype(float), np.nan)
    array = np.asarray(value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


class LockedSource:
    """A lazily read array whose reads are serialized by a global lock."""

    def __init__(self, source: Any) -> None:
        self.source = source
        with _READ_LOCK:
            self.shape, self.dtype = tuple(source.shape), source.dtype

    def __getitem__(self, index: Any) -> Any:
        source = self.source.iloc if hasattr(self.source, "iloc") else self.source
        with _READ_LOCK:
            return _load_array(source[index])


def _load_array(value: Any) -> Any:
    """Read a lazy or labelled array into memory, and preserve its mask."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "iloc"):  # pandas, whose nullable types convert to objects
        array = value.to_numpy()
        return value.to_numpy(float, na_value=np.nan) if array.dtype == object else array
    if hasattr(value, "dims") and hasattr(value, "variable"):  # xarray
        value = value.data
    if hasattr(value, "__dask_graph__"):  # its `__array__` drops the mask
        value = value.compute()
    return np.asanyarray(value)
