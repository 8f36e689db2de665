"""Calls to user-supplied functions, with error messages that name the function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from posterax.tracing.program import has_user_code, trace_function
from posterax.utils import validation
from posterax.utils.pytree import PyTree

_TRACING_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def call_traced(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` at the highest matmul precision, and add `name` to any error."""
    try:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)
    except _TRACING_ERRORS as error:
        raise TypeError(
            f"JAX cannot trace {name}. Write it with jax.numpy in place of numpy, scipy and math, "
            "and with jnp.where or lax.cond in place of `if` on a value. A forward model that is "
            "not JAX can be wrapped in posterax.BlackBox."
        ) from error
    except Exception as error:
        error.add_note(f"Raised by {name}, given {jax.tree.map(jnp.shape, arguments)} as shapes.")
        raise


def call_scalar(name: str, function: Callable[..., Any], *arguments: Any) -> jax.Array:
    """Apply `call_traced` to a function that must return a scalar."""
    result = jnp.asarray(call_traced(name, function, *arguments), float)
    return validation.as_scalar(f"the result of {name}", result)


def trace_if_user_code(call: Callable[..., Any], function: Any, *arguments: PyTree) -> Any:
    """Trace `call(function, *arguments)` if `function` contains user code, else return it as is."""
    return trace_function(call, function, *arguments) if has_user_code(function) else function


def compute_output(f: Callable[[PyTree], PyTree] | None, x: PyTree) -> PyTree:
    """Return the quantity of interest `f(x)`, or `x` if `f` is None."""
    return x if f is None else as_real_arrays("f", call_traced("f", f, x))


def as_real_arrays(name: str, value: Any) -> PyTree:
    """Validate the result of the function `name`, and convert it to a pytree of real arrays."""
    leaves = jax.tree.leaves(value)
    if not leaves or not all(
        isinstance(leaf, int | float) or hasattr(leaf, "dtype") for leaf in leaves
    ):
        raise TypeError(f"{name} must return an array or a pytree of arrays, got {value!r:.60}")
    if any(map(jnp.iscomplexobj, leaves)):
        raise TypeError(f"{name} must return real values: stack the real and imaginary parts")
    return jax.tree.map(jnp.asarray, value)
