"""Argument validation and conversion, with error messages that name the argument.

Values can be checked only outside `jit`, `vmap` and `grad`. Inside them an invalid value becomes
NaN, which inference reports through the posterior's status.
"""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.utils.conversion import to_numpy
from posterax.utils.pytree import is_traced

MAX_COUNT = 2**31 - 1  # the maximum axis length, because indices are int32
MAX_STREAMED_COUNT = 2**62  # the maximum number of draws that are streamed, not stored
MIN_RESOLVED_VALUE = 1e-36  # below it, the tail of a function may underflow

_MAX_RELATIVE_ROUNDING = 0.5  # the largest accepted rounding error, in standard deviations
_CONSTANT_TOLERANCE_ULPS = 2**10  # a smaller standard deviation is float64 rounding noise


def get_float_dtype() -> np.dtype:
    """Return the working precision: float64 if JAX has it enabled, else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def as_real(name: str, value: Any) -> Any:
    """Convert to a real NumPy array, or a JAX array if traced. Masked entries become NaN."""
    try:
        array = jnp.asarray(value) if is_traced(value) else to_numpy(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of real numbers") from error
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real: stack its real and imaginary parts")
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of real numbers, got {value!r:.60}")
    return array


def as_constrained(
    name: str, value: Any, predicate: Callable[[Any], Any], requirement: str
) -> Array:
    """Convert to a float array whose entries satisfy `predicate` in the working precision.

    `requirement` describes the predicate in the error message.
    """
    original = as_real(name, value)
    with np.errstate(over="ignore"):
        array = original.astype(get_float_dtype(), copy=not isinstance(value, Array))
    is_valid = predicate(array)
    if is_traced(array):
        return array * jnp.where(is_valid, 1.0, jnp.nan)
    if not is_valid.all():
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        index_note = f" at index {[int(i) for i in index]}" if index else ""
        rounding_note = f" ({array[index]} in {array.dtype})" if predicate(original[index]) else ""
        raise ValueError(
            f"{name} must be {requirement}, got {original[index]}{rounding_note}{index_note}"
        )
    is_canonical = isinstance(value, Array) and value.dtype == array.dtype and not value.weak_type
    return value if is_canonical else jax.device_put(array)


def as_finite(name: str, value: Any) -> Array:
    return as_constrained(name, value, lambda x: abs(x) < np.inf, "finite")


def as_positive(name: str, value: Any) -> Array:
    return as_constrained(name, value, lambda x: (x > 0) & (x < np.inf), "positive and finite")


def as_non_negative(name: str, value: Any) -> Array:
    return as_constrained(name, value, lambda x: (x >= 0) & (x < np.inf), "finite and not negative")


def as_probability(name: str, value: Any) -> Array:
    return as_constrained(name, value, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")


def as_complement(name: str, value: Any) -> Array:
    """Return 1 - p for a probability p, computed before any rounding to float32."""
    as_probability(name, value)
    return as_probability(name, 1 - as_real(name, value).astype(float))


def round_draws(name: str, draws: Any) -> Array:
    """Cast to the working precision, or raise if rounding hides the variation along axis 0."""
    if is_traced(draws) or draws.dtype == jax.dtypes.canonicalize_dtype(draws.dtype):
        return jnp.asarray(draws)
    if draws.dtype.kind in "iu" and abs(draws).max(initial=0) <= MAX_COUNT:
        return jnp.asarray(draws)
    with np.errstate(all="ignore"):
        rounded = draws.astype(get_float_dtype())
        flushed = np.where(abs(rounded) < np.finfo(rounded.dtype).tiny, 0, rounded)
        if draws.ndim and len(draws) > 1:
            std = draws.std(axis=0, dtype=float)
            is_varying = std > _CONSTANT_TOLERANCE_ULPS * np.finfo(float).eps * abs(draws).max(
                axis=0
            )
            errors = abs(flushed - draws).max(axis=0)
            is_unresolved = is_varying & (errors > _MAX_RELATIVE_ROUNDING * std)
            if is_unresolved.all() or (is_unresolved & (errors > MIN_RESOLVED_VALUE)).any():
                raise ValueError(
                    f"{name} lose their spread when rounded to {rounded.dtype}: subtract a "
                    "baseline, change their units, or use float64 "
                    "(jax.config.update('jax_enable_x64', True))"
                )
    return jnp.asarray(rounded)


def as_observations(name: str, value: Any) -> Array:
    """Validate observations. NaN marks a missing channel, so a traced infinity stays infinite."""
    if is_traced(value):
        return as_real(name, value).astype(float)
    array = as_constrained(name, value, lambda x: ~np.isinf(x), "finite (or NaN where missing)")
    if array.size == 0:
        raise ValueError(f"{name} is empty: expected at least one channel")
    return array


def as_count(name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Convert to a static integer within the bounds. Integral floats such as 1e9 are valid."""
    if is_traced(value):
        raise TypeError(f"{name} sets array sizes, so it must be static under jit")
    if isinstance(value, np.ndarray | Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not float(value).is_integer() or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if float(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value!r}")
    return int(float(value))


def as_optional_count(
    name: str, value: Any, minimum: int = 1, maximum: int = MAX_COUNT
) -> int | None:
    return None if value is None else as_count(name, value, minimum, maximum)


def as_shape(name: str, value: Any) -> tuple[int, ...]:
    """Convert a shape, or the length of a vector, to a tuple of positive integers."""
    return tuple(as_count(name, size) for size in (value if np.iterable(value) else [value]))


def as_key(key: Any) -> Array:
    """Validate a single JAX key, typed or raw."""
    if isinstance(key, np.ndarray | Array):
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if is_typed else key.ndim == 1 and key.dtype == np.uint32:
            return key  # type: ignore[return-value]
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), got {key!r}")


def as_key_or_default(key: Any) -> Array:
    """Validate `key`, or return `jax.random.key(0)` if it is None."""
    return jax.random.key(0) if key is None else as_key(key)


def check_scalar_or_shape(
    name: str, array: Any, shape: tuple[int, ...], reference_name: str
) -> None:
    if array.shape not in ((), shape):
        raise ValueError(
            f"{name} has shape {array.shape}: expected a scalar or {shape}, "
            f"the shape of {reference_name}"
        )


def check_same_shape(
    name: str, actual: tuple[int, ...], expected: tuple[int, ...], reference_name: str
) -> None:
    if actual != expected:
        raise ValueError(
            f"{name} has shape {actual}: expected {expected}, the shape of {reference_name}"
        )


def check_square(name: str, matrix: Array, shape: tuple[int, ...], reference_name: str) -> None:
    """Check that `matrix` is n by n, where n is the element count of `shape`."""
    size = math.prod(shape)
    if matrix.shape != (size, size):
        raise ValueError(
            f"{name} has shape {matrix.shape}: expected {(size, size)}, "
            f"as {reference_name} has shape {shape}"
        )


def check_scale_or_cov(scale: Any, cov: Any) -> None:
    if (scale is None) == (cov is None):
        raise TypeError("give exactly one of scale and cov")


def as_time_steps(name: str, times: Any) -> Array:
    """Return the increments of increasing `times` from zero, computed before rounding."""
    times = as_real(name, times).astype(float)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(f"{name} has shape {times.shape}: expected a vector")
    first_step = as_non_negative(name, times)[:1]
    remaining_steps = as_constrained(
        f"the steps of {name}", times[1:] - times[:-1], lambda x: x > 0, "positive (increasing)"
    )
    return jnp.concatenate([first_step, remaining_steps])


def as_array_tree(name: str, tree: Any) -> Any:
    """Convert to a pytree of real arrays. A list is treated as an array, not as a container."""
    tree = jax.tree.map(partial(as_real, name), tree, is_leaf=lambda node: isinstance(node, list))
    if not jax.tree.leaves(tree):
        raise ValueError(f"{name} must contain at least one array")
    return tree


def as_log_weights(name: str, value: Any) -> Array:
    """Validate log-weights, and subtract their maximum before any rounding to float32."""
    value = as_real(name, value).astype(float)
    if is_traced(value):
        return value
    if not (value < np.inf).all():
        raise ValueError(f"{name} must be finite or -inf, got NaN or +inf")
    if value.ndim == 0 or value.size == 0:
        raise ValueError(f"{name} has shape {value.shape}: expected one value per draw")
    max_log_weight = value.max(axis=-1, keepdims=True)
    if (max_log_weight == -np.inf).any():
        raise ValueError(f"{name} are all -inf: at least one weight must be positive")
    with np.errstate(over="ignore"):
        return jnp.asarray((value - max_log_weight).astype(get_float_dtype()))


def as_scalar(name: str, array: Array) -> Array:
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}: expected a scalar")
    return array


def as_positive_scalar(name: str, value: Any) -> Array:
    return as_scalar(name, as_positive(name, value))


def as_boolean(name: str, result: Any) -> Array:
    """Validate that the predicate `name` returned a scalar boolean."""
    result = jnp.asarray(result)
    if result.dtype != bool or result.ndim:
        raise TypeError(
            f"{name} must return one boolean, got {result.dtype} of shape {result.shape}"
        )
    return result


def as_threshold(name: str, value: Any) -> Any:
    """Convert to a non-negative scalar, which stays on the host unless it is traced."""
    value = as_scalar(name, as_real(name, value)).astype(get_float_dtype())
    if not is_traced(value) and not value >= 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return value
