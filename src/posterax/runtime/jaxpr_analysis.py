"""Static analysis of a model's jaxpr: memory layout, threading, cost and derivative rules."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

from posterax.runtime import platform

_FACTORIZATIONS = {
    *("cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "eig", "eigh", "svd"),
    *("schur", "hessenberg", "tridiagonal", "tridiagonal_solve", "triangular_solve", "ormqr"),
}
_SENTINEL_BATCH_SIZE = 7919  # a prime, distinguishable from the model's own axis sizes


class Layout(NamedTuple):
    """The memory layout of a per-draw function after vectorization."""

    width: int  # the maximum element count per draw of any intermediate array
    axes: tuple[int, ...]  # for each output, the fastest batch axis


def infer_layout(batched_fn: Callable[[int], tuple[jax.Array, ...]]) -> Layout:
    """Infer the layout of `batched_fn`, which maps a batch size to outputs batched on axis 0."""
    jaxpr = jax.make_jaxpr(lambda: batched_fn(_SENTINEL_BATCH_SIZE))().jaxpr
    avals = (out.aval for equation in _iterate_equations(jaxpr) for out in equation.outvars)
    sizes = (math.prod(getattr(array, "shape", ())) for array in avals)
    width = max(size // _SENTINEL_BATCH_SIZE for size in sizes if size % _SENTINEL_BATCH_SIZE == 0)
    transposed = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is lax.transpose_p]
    outputs: list[Any] = jaxpr.outvars
    axes = [
        1 if out in transposed else platform.choose_batch_axis(out.aval.shape[1]) for out in outputs
    ]
    return Layout(max(width, 1), tuple(axes))


def waits_on_xla_threads(jaxpr: Any) -> bool:
    """Return whether `jaxpr` has a batched factorization, which blocks on XLA's CPU thread pool."""
    return any(
        equation.primitive.name in _FACTORIZATIONS and equation.invars[0].aval.ndim > 2
        for equation in _iterate_equations(jaxpr)
    )


def has_unbounded_cost(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has a `while` loop or a callback, which extreme inputs may break."""
    names = (equation.primitive.name for equation in _iterate_equations(jaxpr))
    return any(name == "while" or name.endswith("callback") for name in names)


def has_reverse_only_rule(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has a `custom_vjp`, which rules out forward-mode differentiation."""
    return any(
        equation.primitive.name == "custom_vjp_call" for equation in _iterate_equations(jaxpr)
    )


def _iterate_equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the equations of `jaxpr` and of all nested jaxprs."""
    for equation in jaxpr.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, ClosedJaxpr | Jaxpr):
                yield from _iterate_equations(getattr(parameter, "jaxpr", parameter))
