"""Custom derivative rules: substituting a tangent, and forbidding differentiation."""

from typing import NoReturn

import jax
from jax import Array

from posterax.utils.pytree import PyTree


@jax.custom_jvp
def replace_tangent(value: Array, proxy: Array) -> Array:
    """Return `value` with the tangent of `proxy`, which is computed only under differentiation."""
    return value


replace_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def forbid_derivative(tree: PyTree, message: str) -> PyTree:
    """Return `tree` unchanged, but raise `TypeError(message)` if it is differentiated.

    It marks results whose automatic derivative would be wrong.
    """

    def raise_error(*_: object) -> NoReturn:
        raise TypeError(message)

    guard = jax.custom_jvp(lambda tree: tree)
    guard.defjvp(raise_error)
    return guard(tree)
