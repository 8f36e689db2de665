"""The forward model and the noise of a `Problem`: conversion of arguments, and checked calls."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.adapter import as_noise
from posterax.noise.base import Noise
from posterax.noise.joint import as_noise_parts, join_noises
from posterax.tracing.cache import jit_model
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout, concatenate_parts
from posterax.utils.numpyro_compat import is_distribution
from posterax.utils.pytree import FrozenPyTree, PyTree, as_pytree_function
from posterax.utils.xla import matmul

FORWARD_RESULT = "the result of forward"


class PartFunctions(FrozenPyTree):
    """A dict of functions of x and fixed noises, as one function of x that returns a dict."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def __call__(self, x: PyTree) -> dict[str, Any]:
        return {
            key: part if isinstance(part, Noise) else part(x) for key, part in self.parts.items()
        }


class Matrix(FrozenPyTree):
    """A linear map as a callable pytree. `name` identifies the argument in error messages."""

    static = ("name",)

    def __init__(self, matrix: ArrayLike, name: str = "forward") -> None:
        self.name, self.matrix = name, validation.as_finite(name, matrix)
        if self.matrix.ndim != 2:
            raise ValueError(
                f"{name} has shape {self.matrix.shape}: expected a function, or a matrix of "
                "shape (channels, unknowns)"
            )

    def __call__(self, x: PyTree) -> Array:
        column_count = self.matrix.shape[1]
        if not isinstance(x, Array) or x.ndim > 1 or x.size != column_count:
            raise ValueError(
                f"{self.name} has shape {self.matrix.shape}, so the prior must give a vector of "
                f"shape {(column_count,)}, but it gives {jax.tree.map(jnp.shape, x)}"
            )
        return matmul(self.matrix, x.reshape(column_count).astype(float))


def as_forward(name: str, forward: Any) -> Any:
    if isinstance(forward, Mapping):
        return PartFunctions({key: as_forward(f"{name}[{key!r}]", forward[key]) for key in forward})
    if forward is None:
        raise TypeError(
            f"{name} must be a function or a matrix: for a likelihood with no signal, use "
            "Problem.from_log_likelihood"
        )
    return as_pytree_function(name, forward if callable(forward) else Matrix(forward, name))


def as_noise_or_function(name: str, noise: Any) -> Any:
    if isinstance(noise, Mapping):
        parts = {key: as_noise_or_function(f"{name}[{key!r}]", noise[key]) for key in noise}
        is_fixed = all(isinstance(part, Noise) for part in parts.values())
        return parts if is_fixed else PartFunctions(parts)
    if callable(noise) and not (isinstance(noise, type) or is_distribution(noise)):
        return as_pytree_function(name, noise)
    return as_noise(name, noise)


def call_forward(forward: Callable[[PyTree], Any], x: PyTree) -> Any:
    """Return the signal as a float array, or a dict of them."""

    def as_signal(name: str, value: Any) -> Array:
        return jnp.asarray(validation.as_real(name, value), float)

    signal = call_traced("forward", forward, x)
    if isinstance(signal, Mapping):
        return {key: as_signal(f"part {key!r} of {FORWARD_RESULT}", signal[key]) for key in signal}
    return as_signal(FORWARD_RESULT, signal)


call_forward_jit = jit_model(call_forward)


def get_layout(signal: Any) -> DataLayout | None:
    return DataLayout(FORWARD_RESULT, signal) if isinstance(signal, dict) else None


def flatten_signal(signal: Any) -> Array:
    layout = get_layout(signal)
    if layout is None:
        return signal
    return concatenate_parts(layout.get_parts(FORWARD_RESULT, signal), xp=jnp)


def shift_signal(forward: Callable[[PyTree], Any], shift: Array, x: PyTree) -> Array:
    signal = flatten_signal(call_forward(forward, x))
    return signal + shift.reshape(signal.shape)


def call_noise(function: Callable[[PyTree], Any], x: PyTree) -> Noise | dict[str, Noise]:
    noise = call_traced("noise", function, x)
    if isinstance(noise, Mapping):
        return as_noise_parts("noise", noise)
    return as_noise("the result of the noise function", noise)


def join_noise(noise: Noise | dict[str, Noise], layout: DataLayout | None) -> Noise:
    """Return the noise of the flat data. `noise` must be a dict exactly if there is a `layout`."""
    if layout is not None:
        return join_noises(layout.get_parts("noise", noise), layout)
    if isinstance(noise, dict):
        raise TypeError(
            f"noise is a dict with the keys {list(noise)}, so forward must return a dict with the "
            "same keys"
        )
    return noise


def call_joint_noise(function: Callable[[PyTree], Any], layout: DataLayout, x: PyTree) -> Noise:
    return join_noise(call_noise(function, x), layout)
