"""Loops and branches that run in Python on concrete values, and in XLA inside `jit` or `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.runtime import platform
from posterax.utils.pytree import is_traced, unflatten_like
from posterax.utils.xla import any_across_vmap


def run_while[T](cond_fn: Callable[[T], Any], body_fn: Callable[[T], T], state: T) -> T:
    """Run a while loop in Python until its condition is traced, and then in `lax.while_loop`."""
    while not is_traced(should_continue := cond_fn(state)):
        if not should_continue:
            return state
        state = body_fn(state)
    return lax.while_loop(cond_fn, body_fn, state)


def run_if[T](condition: Any, update: Callable[[T], T], state: T) -> T:
    """Return `update(state)` if `condition`, else `state`.

    Under `vmap`, `update` runs only if `condition` is true for some batch element.
    """
    return run_while(
        lambda carry: carry[0], lambda carry: (np.False_, update(carry[1])), (condition, state)
    )[1]


def update_if[T](flags: Any, update: Callable[[T], T], state: T) -> T:
    """Return `update(state)` if any of `flags` is set, across `vmap` too, else `state`.

    On an accelerator it is a loop of at most one iteration, because the identity branch of a `cond`
    copies its operands (jax 0.11). Differentiation uses the `cond`.
    """
    if platform.is_cpu():
        return lax.cond(any_across_vmap(flags), update, lambda unchanged: unchanged, state)
    traced, shapes = jax.make_jaxpr(update, return_shape=True)(state)
    jaxpr = traced.jaxpr

    def apply_update(state: T, captured: list[Array]) -> T:
        """Call `update` with its captured arrays as arguments, as `custom_jvp` requires."""
        return unflatten_like(shapes, jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(state)))

    def run_branch(flag: Array, state: T, captured: list[Array]) -> T:
        return lax.cond(flag, lambda: apply_update(state, captured), lambda: state)

    @jax.custom_jvp
    @jax.named_scope("update_if")
    def run_loop(flag: Array, state: T, captured: list[Array]) -> T:
        def run_once(carry: tuple[Array, T]) -> tuple[Array, T]:
            return jnp.zeros_like(flag), apply_update(carry[1], captured)

        return lax.while_loop(lambda carry: carry[0], run_once, (flag, state))[1]

    run_loop.defjvp(lambda primals, tangents: jax.jvp(run_branch, primals, tangents))
    return run_loop(any_across_vmap(flags), state, traced.consts)
