"""Closure conversion: a function as a pytree, with a static jaxpr and captured values as leaves."""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import Partial, PyTreeDef
from jax.typing import DTypeLike

from posterax.tracing.cache import intern_program, jit_model
from posterax.tracing.program_key import ProgramKey, compute_key
from posterax.utils.pytree import FrozenPyTree, PyTree, Static

_TRUSTED_PACKAGES = ("posterax", "builtins", "collections", "jax", "jaxlib", "numpy", "numpyro")


@dataclass(frozen=True)
class Program:
    """A hashable jaxpr, whose inputs are float literals, captured arrays and then the arguments."""

    key: ProgramKey
    output_structure: PyTreeDef
    jaxpr: Jaxpr = field(compare=False, repr=False)


@dataclass(eq=False)
class TracedFunction(FrozenPyTree):
    """A closure-converted function. It accepts arguments of the shapes that it was traced with."""

    static = ("program",)

    program: Program
    scalars: Array | None  # the program's float literals
    captured: list[Any]

    def __call__(self, *arguments: PyTree) -> PyTree:
        scalars = () if self.scalars is None else jnp.unstack(self.scalars)
        inputs = *scalars, *self.captured, *jax.tree.leaves(arguments)
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, (), *inputs)
        return self.program.output_structure.unflatten(outputs)


def trace_function(function: Callable[..., Any], owner: PyTree, *arguments: PyTree) -> Any:
    """Trace `function(owner, *arguments)` now, and return it as a function of `arguments`."""
    jaxpr, outputs = _make_jaxpr(function, owner, *arguments)
    literals, lifted = _lift_literals(jaxpr)
    program = intern_program(Program(compute_key(lifted), jax.tree.structure(outputs), lifted))
    scalars = np.array(literals, jnp.result_type(float)) if literals else None
    # The copy keeps later changes to a NumPy array out of this call.
    scalars, captured = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, Array) else jax.device_put(np.array(leaf)),
        (scalars, list(jaxpr.consts)),
    )
    return TracedFunction(program, scalars, captured + jax.tree.leaves(owner))


def compute_value_key(function: Callable[..., Any], *arguments: PyTree) -> ProgramKey:
    """Return a key that changes with any value that `function` reads.

    It is the cache key for code that must remain a Python callable.
    """
    return intern_program(compute_key(_make_jaxpr(function, *arguments)[0]))


def has_user_code(tree: PyTree) -> bool:
    """Return whether `tree` contains a function or class that may read state outside the tree."""
    return any(map(_is_user_code, jax.tree.leaves(tree, is_leaf=_is_user_code)))


def find_program_keys(tree: PyTree) -> list[ProgramKey]:
    """Return the keys of all traced programs in `tree`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TracedFunction | Static))
    keys = [node.program.key for node in nodes if isinstance(node, TracedFunction)]
    values = [node.value for node in nodes if isinstance(node, Static)]
    return keys + [value for value in values if isinstance(value, ProgramKey)]


def jit_retracing(function: Callable[..., Any], static_argnums: Sequence[int] = ()) -> Any:
    """Apply `jax.jit`, but retrace on each call whose positional arguments contain user code."""
    jitted = jit_model(function, static_argnums=tuple(static_argnums))

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        dynamic_arguments = {
            i: value for i, value in enumerate(arguments) if i not in static_argnums
        }
        if not has_user_code(dynamic_arguments):
            return jitted(*arguments)

        def call_with_dynamic(dynamic_arguments: dict[int, Any]) -> Any:
            return function(*(dynamic_arguments.get(i, value) for i, value in enumerate(arguments)))

        return _call_compiled(trace_function(call_with_dynamic, dynamic_arguments))

    return wrapper


def get_abstract_array(shape: tuple[int, ...], dtype: DTypeLike = float) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(dtype))


_call_compiled = jit_model(TracedFunction.__call__)


def _make_jaxpr(function: Callable[..., Any], *arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    # JAX caches a trace by the function's identity, so a new lambda forces a retrace.
    return jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*arguments)


def _lift_literals(jaxpr: Jaxpr) -> tuple[list[Any], Jaxpr]:
    """Turn float literals and constants into inputs, except exponents, which XLA specializes on."""
    values, variables, dtype = [], [], jnp.result_type(float)

    def lift_atom(atom: Any) -> Any:
        aval = atom.aval
        if not isinstance(atom, Literal) or aval.shape or aval.dtype != dtype:
            return atom
        values.append(atom.val)
        variables.append(Var(aval))
        return variables[-1]

    equations = [
        equation.replace(invars=[lift_atom(equation.invars[0]), equation.invars[1]])
        if equation.primitive is lax.pow_p
        else equation.replace(invars=list(map(lift_atom, equation.invars)))
        for equation in jaxpr.eqns
    ]
    outputs = list(map(lift_atom, jaxpr.outvars))
    inputs = [*variables, *jaxpr.constvars, *jaxpr.invars]
    debug_info = jaxpr.debug_info.with_unknown_names()
    return values, Jaxpr([], inputs, outputs, equations, jaxpr.effects, debug_info, jaxpr.is_high)


def _is_user_code(node: Any) -> bool:
    if not isinstance(node, Partial):
        return type(node).__module__.split(".")[0] not in _TRUSTED_PACKAGES
    function = node.func
    is_global = isinstance(function, types.FunctionType) and "<" not in function.__qualname__
    return not (is_global and str(function.__module__).startswith("posterax."))
