"""Smoothed derivatives at the kinks of a log-density, for the force of HMC.

Each kink that a trajectory crosses adds to its energy error, so thousands of kinks need tiny steps.
A smooth force has no such error, and the Metropolis test keeps the exact density.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax


@dataclass(eq=False)
class _Smoothing:
    """Hashed by identity, so a cached trace that has captured `width` is never reused."""

    width: Array


_smoothing = jax.make_user_context(None)  # part of the key of JAX's tracing cache


def smooth_kinks(width: Array | None) -> AbstractContextManager:
    """Return a context in which `mark_kink` gives the derivative of a Huber loss of `width`."""
    return _smoothing(None if width is None else _Smoothing(width))


def mark_kink(value: Array, argument: Array, sign: int = 1) -> Array:
    """Return `value`, which must be `sign * abs(argument)` plus a constant."""
    if _smoothing.value is None:
        return value
    slope = sign * jnp.clip(argument * (1 / _smoothing.value.width), -1, 1)
    return _attach_derivative(lax.stop_gradient(value), argument, lax.stop_gradient(slope))


@jax.custom_jvp
def _attach_derivative(value: Array, argument: Array, slope: Array) -> Array:
    return value


_attach_derivative.defjvp(lambda primals, tangents: (primals[0], primals[2] * tangents[1]))
