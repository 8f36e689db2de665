"""`TimeVarying`: a forward model or noise of a state-space model that changes with the step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.model.components import PartFunctions
from posterax.model.problem import Problem
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, as_pytree_function


class TimeVarying(FrozenPyTree):
    """A `forward` or `noise` of a `StateSpaceModel` that changes with the step t.

        as forward:  signal_t = fn(x_t, values[t])        as noise:  noise_t = fn(values[t])

    Args:
        fn: a JAX function. For noise that also depends on the state, it returns a function of the
            state. For `forward` it may instead be matrices of shape (steps, channels, unknowns).
        values: an array, or a pytree of arrays, with one row for each step. Data beyond the last
            row are an error. Without `values`, `fn` receives the zero-based index t itself.

    Examples:
        >>> import posterax as pax
        >>> forward = TimeVarying(lambda x, t: x / (t + 1).astype(float))
        >>> noise = TimeVarying(pax.noise.Gaussian, [0.1, 0.5, 0.2])
        >>> noise.step_count
        3
    """

    def __init__(self, fn: Callable[..., Any] | ArrayLike, values: PyTree = None) -> None:
        if callable(fn):
            self.fn = as_pytree_function("fn", fn)
            self.values = None if values is None else _as_step_values(values)
            return
        if values is not None:
            raise TypeError(f"with values, fn must be a function, got {type(fn).__name__}")
        self.fn, self.values = None, validation.as_finite("fn, if not a function,", fn)  # type: ignore[assignment]
        if self.values.ndim != 3 or not self.values.size:
            raise ValueError(
                f"fn has shape {self.values.shape}: expected a function, or matrices of shape "
                "(steps, channels, unknowns)"
            )

    @property
    def step_count(self) -> int | None:
        """The number of steps that `values` cover, or None if there is no limit."""
        return None if self.values is None else len(jax.tree.leaves(self.values)[0])

    def build_forward(self, t: Array) -> Any:
        """Return the forward model of step `t`, as a function of the state or a matrix."""
        value = self._get_value(t)
        return value if self.fn is None else Partial(_call_with_value, self.fn, value)

    def build_noise(self, t: Array) -> Any:
        """Return the noise of step `t`."""
        if self.fn is None:
            raise TypeError("a TimeVarying noise needs a function that returns a noise model")
        return call_traced("the TimeVarying noise", self.fn, self._get_value(t))

    def _get_value(self, t: Array) -> PyTree:
        """Return row `t`. Later steps get the last row, which is valid only for missing data."""
        if self.values is None:
            return t
        return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, t, 0, False), self.values)


class StepArguments(FrozenPyTree):
    """The `forward` and `noise` of a `Problem`. Each may be, or be a dict with, a `TimeVarying`."""

    def __init__(self, forward: Any, noise: Any) -> None:
        self.forward, self.noise = forward, noise

    def find_varying_parts(self) -> list[TimeVarying]:
        parts = [
            part
            for argument in (self.forward, self.noise)
            for part in (argument.values() if isinstance(argument, Mapping) else [argument])
        ]
        return [part for part in parts if isinstance(part, TimeVarying)]

    def bind_step(self, t: Array) -> tuple[Any, Any]:
        """Return the pair (forward, noise) of step `t`."""

        def bind(argument: Any, build: Callable[[TimeVarying, Array], Any]) -> Any:
            if isinstance(argument, Mapping):
                return {key: bind(part, build) for key, part in argument.items()}
            return build(argument, t) if isinstance(argument, TimeVarying) else argument

        forward = bind(self.forward, TimeVarying.build_forward)
        return forward, bind(self.noise, TimeVarying.build_noise)

    def adopt_constant_parts(self, problem: Problem) -> "StepArguments":
        """Replace each constant part by its validated pytree in `problem`, which is of any step."""

        def adopt(argument: Any, converted: Any) -> Any:
            if isinstance(argument, Mapping):
                parts = converted.parts if isinstance(converted, PartFunctions) else converted
                return {key: adopt(part, parts[key]) for key, part in argument.items()}
            return argument if isinstance(argument, TimeVarying) else converted

        return StepArguments(adopt(self.forward, problem.forward), adopt(self.noise, problem.noise))


def _as_step_values(values: PyTree) -> PyTree:
    def convert_leaf(leaf: Any) -> Array:
        finite = validation.as_finite("values", leaf)
        return finite if leaf.dtype.kind == "f" else validation.round_draws("values", leaf)

    values = jax.tree.map(convert_leaf, validation.as_array_tree("values", values))
    shapes = [leaf.shape for leaf in jax.tree.leaves(values)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            f"values have shapes {shapes}: expected one row for each step along the first axis of "
            "every array"
        )
    return values


def _call_with_value(fn: Callable[[PyTree, PyTree], Any], value: PyTree, x: PyTree) -> Any:
    return fn(x, value)
