"""A structural key for a jaxpr: programs with equal keys may share compiled code."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.extend.linear_util import WrappedFun

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_PRINTABLE_TYPES = (bool, int, float, complex, str, bytes, types.NoneType, np.dtype)


class ProgramKey(NamedTuple):
    digest: bytes  # equal across processes
    references: tuple[Hashable, ...]  # objects that cannot be serialized, such as callback targets


# JAX caches the jaxprs of jitted functions, so most nested ones are hashed once.
_nested_keys: WeakKeyDictionary[Jaxpr, ProgramKey] = WeakKeyDictionary()


def compute_key(jaxpr: Jaxpr, include_derivatives: bool = True) -> ProgramKey:
    """Hash `jaxpr`, its literals and constants by value, and optionally its derivative rules."""
    builder = _KeyBuilder(include_derivatives)
    builder.add_jaxpr(jaxpr)
    return ProgramKey(builder.hasher.digest(), tuple(builder.references))


class _KeyBuilder:
    def __init__(self, include_derivatives: bool) -> None:
        self.include_derivatives, self.hasher = include_derivatives, hashlib.blake2b(digest_size=16)
        self.references: list[Hashable] = []
        self.ancestors: list[int] = []

    def add_text(self, *parts: Any) -> None:
        self.hasher.update(repr(parts).encode())

    def add_jaxpr(self, jaxpr: Jaxpr) -> None:
        indices: dict[Any, int] = {}

        def add_atoms(atoms: Iterable[Any]) -> None:
            for atom in atoms:
                if isinstance(atom, Literal):
                    self.add_array(atom.val)
                elif atom in indices:
                    self.add_text(indices[atom])
                else:
                    indices[atom] = len(indices)
                    self.add_text(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", ()))

        add_atoms([*jaxpr.constvars, *jaxpr.invars])
        self.add_value(jaxpr.consts)
        for equation in jaxpr.eqns:
            self.add_text(equation.primitive.name)
            self.references.append(equation.ctx)  # such as the ambient mesh
            add_atoms([*equation.invars, *equation.outvars])
            if equation.primitive.name in _CUSTOM_DERIVATIVES:
                self.add_value(equation.params["call_jaxpr"])
                self.add_derivative(equation)
            else:
                self.add_value({k: v for k, v in equation.params.items() if k != "name"})
        add_atoms(jaxpr.outvars)

    def add_derivative(self, equation: JaxprEqn) -> None:
        """Hash a custom derivative rule, which may read other values than the primal function."""
        if not self.include_derivatives:
            return
        avals: list[Any] = [atom.aval for atom in equation.invars]
        operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        constant_count = equation.params["num_consts"]
        float_indices = [
            i
            for i in range(constant_count, len(avals))
            if jnp.issubdtype(avals[i].dtype, jnp.floating)
        ]

        def compute_vjp(*values: Any) -> Any:
            def bind_primitive(float_operands: dict[int, Any]) -> Any:
                parameters = equation.primitive.get_bind_params(equation.params)
                merged = (float_operands.get(i, value) for i, value in enumerate(values))
                outputs = equation.primitive.bind(*merged, **parameters)
                return [out for out in outputs if jnp.issubdtype(out.dtype, jnp.inexact)]

            outputs, pullback = jax.vjp(bind_primitive, {i: values[i] for i in float_indices})
            return outputs, pullback(outputs)

        try:
            self.add_key(
                compute_key(jax.make_jaxpr(compute_vjp)(*operands), include_derivatives=False)
            )
        except Exception as error:  # the rule raises it again for a caller that differentiates
            self.add_text(type(error).__name__)

    def add_key(self, key: ProgramKey) -> None:
        self.hasher.update(key.digest)
        self.references += key.references

    def add_array(self, array: Any) -> None:
        if isinstance(array, jax.core.Tracer):
            self.references.append(object())
            return
        is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(array) if is_key else array)
        self.add_text(array.shape, array.dtype)
        self.hasher.update(array.tobytes())

    def add_value(self, value: Any) -> None:
        if isinstance(value, _PRINTABLE_TYPES):
            self.add_text(value)
        elif isinstance(value, Jaxpr):
            key = _nested_keys.get(value) or compute_key(value, self.include_derivatives)
            self.add_key(_nested_keys.setdefault(value, key) if self.include_derivatives else key)
        elif isinstance(value, np.ndarray) and value.dtype == object:  # its bytes are pointers
            self.add_value((value.shape, value.ravel().tolist()))
        elif isinstance(value, jax.Array | np.ndarray | np.generic):
            self.add_array(value)
        elif id(value) in self.ancestors:
            self.add_text("cycle", self.ancestors.index(id(value)))
        elif (components := _get_components(value)) is not None:
            self.add_text(type(value).__name__, len(components))
            self.ancestors.append(id(value))
            for component in components:
                self.add_value(component)
            self.ancestors.pop()
        else:
            self.references.append(value if isinstance(value, Hashable) else _IdentityKey(value))


def _get_components(value: Any) -> list[Any] | None:
    """Return the values that define a container, or a callback that each trace recreates."""
    match value:
        case tuple() | list():
            return list(value)
        case dict():
            return [part for item in value.items() for part in item]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, cells, defaults, _IdentityKey(value.__globals__)]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case WrappedFun():
            return [value.f]
        case type() | Primitive():
            return None
    if not type(value).__module__.startswith("jax.") or not callable(value):
        return None
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [vars(value)] if hasattr(value, "__dict__") else None


class _IdentityKey:
    """A wrapper that hashes and compares its value by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value


_EMPTY_CELL = types.CellType()
