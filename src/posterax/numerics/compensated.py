"""Compensated summation: a value stored as the unevaluated sum of two floats."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.utils.pytree import is_traced

_LOW_BITS_MASK = 4095  # splits an integer below 2^36 into two exact float32 values


class CompensatedSum(NamedTuple):
    """The number `high + low`. Float32 pairs count exactly up to 2^48."""

    high: Array
    low: Array

    @staticmethod
    def from_value(value: Array) -> "CompensatedSum":
        return CompensatedSum(value, jnp.zeros_like(value))

    @staticmethod
    def from_count(count: int, shape: tuple[int, ...] = ()) -> "CompensatedSum":
        """Represent the integer `count`, broadcast to `shape`."""
        return CompensatedSum(
            *(
                jnp.full(shape, part, float)
                for part in (count & ~_LOW_BITS_MASK, count & _LOW_BITS_MASK)
            )
        )

    @property
    def value(self) -> Array:
        return self.high + self.low

    def add(self, other: "CompensatedSum") -> "CompensatedSum":
        """Add by Knuth's two-sum, renormalized so that `low` stays below one ulp of `high`."""
        total = self.high + other.high
        other_rounded = total - self.high
        error = (
            (self.high - (total - other_rounded))
            + (other.high - other_rounded)
            + (self.low + other.low)
        )
        high = total + error
        return CompensatedSum(high, error - (high - total))

    def subtract(self, other: "CompensatedSum") -> Array:
        """Return the difference as a single float array."""
        return (self.high - other.high) + (self.low - other.low)

    def multiply(self, factor: Array) -> "CompensatedSum":
        return CompensatedSum(self.high * factor, self.low * factor)

    def to_integer(self) -> int | np.ndarray | Array:
        """Return a count as an exact integer, or as a float if it is traced."""
        if is_traced(self):
            return self.value
        exact = np.asarray(self.high).astype(np.int64) + np.asarray(self.low).astype(np.int64)
        return exact if exact.ndim else int(exact)
