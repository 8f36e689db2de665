"""Origins and units of a table's values, chosen before they are rounded to working precision."""

from typing import Any

import jax
import numpy as np

from posterax.inference.table.residency import HostOrDeviceArray
from posterax.stats.accumulator import EXTREME_EXPONENT, MAX_EXPONENT, MAX_SAMPLED_EXPONENT
from posterax.utils import validation
from posterax.utils.pytree import get_array_module, is_traced

_MIN_OFFSET_RATIO = 2**10  # of a column's distance from zero to its range
_MIN_MAGNITUDE = 2**4  # times the smallest normal number
_MIN_NONZERO_FRACTION = 0.5  # a sparser sample is too unrepresentative for an extreme unit


def compute_origin(sample: Any) -> np.ndarray | None:
    """The offset to subtract from each column of `sample`, or None if there is no need.

    It applies if the dtype exceeds the working precision and the offset far exceeds the range.
    """
    exceeds_precision = (
        sample.dtype.kind in "iu" or sample.itemsize > validation.get_float_dtype().itemsize
    )
    if is_traced(sample) or not exceeds_precision:
        return None
    low, high = sample.min(axis=0).astype(float), sample.max(axis=0).astype(float)
    has_offset = (abs(low) > _MIN_OFFSET_RATIO * (high - low)) & (high > low)
    with np.errstate(over="ignore"):
        origin = np.where(has_offset, low, 0).astype(validation.get_float_dtype()).astype(float)
    return origin if origin.any() and np.isfinite(origin).all() else None


def compute_unit(sample: HostOrDeviceArray) -> HostOrDeviceArray:
    """A power of two near each column's geometric mean magnitude, so that squares fit in float32.

    A concrete `sample` is read on the host in float64, before it is rounded.
    """
    xp = get_array_module(sample)
    sample = jax.lax.stop_gradient(sample) if is_traced(sample) else sample
    sample = xp.nan_to_num(sample.astype(float))
    nonzero = (sample != 0).astype(float)
    exponents = xp.frexp(sample)[1].astype(float) * nonzero
    mean_exponent = exponents.sum(axis=0) // xp.maximum(nonzero.sum(axis=0), 1)
    max_exponent = xp.frexp(abs(sample).max(axis=0))[1].astype(float)
    is_extreme = xp.minimum(abs(mean_exponent), abs(max_exponent)) > EXTREME_EXPONENT
    is_extreme &= nonzero.mean(axis=0) > _MIN_NONZERO_FRACTION
    exponent = xp.where(
        is_extreme,
        max_exponent.clip(-MAX_EXPONENT, MAX_EXPONENT),
        mean_exponent.clip(-MAX_SAMPLED_EXPONENT, MAX_SAMPLED_EXPONENT),
    )
    unit = xp.ldexp(xp.ones_like(mean_exponent), exponent.astype(np.int32))
    return unit.astype(validation.get_float_dtype())


def find_underflow(sample: Any) -> np.ndarray:
    """A mask of the columns whose entries are all nonzero and underflow the working precision."""
    if is_traced(sample):
        return np.zeros(sample.shape[1], bool)
    magnitudes = abs(sample.astype(float))
    limit = _MIN_MAGNITUDE * float(np.finfo(validation.get_float_dtype()).tiny)
    return ((magnitudes > 0) & (magnitudes < limit)).all(axis=0)
