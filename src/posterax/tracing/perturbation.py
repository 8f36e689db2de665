"""Stochastic arithmetic (Vignes 1993): re-evaluation of a function with perturbed rounding."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Literal

from posterax.utils.pytree import PyTree, unflatten_like

ROUNDING_STD_ULPS = 12**-0.5  # the standard deviation of a rounding error, in ulps

_CALL_JAXPR_PARAMETERS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_UNDERFLOWING_PRIMITIVES = {"mul", "div", "square", "integer_pow", "pow", "exp", "exp2"}
_INEXACT_PRIMITIVES = _UNDERFLOWING_PRIMITIVES | {
    *("add", "sub", "dot_general", "conv_general_dilated", "reduce_sum", "reduce_prod", "cumsum"),
    *("sqrt", "rsqrt", "cbrt", "log", "log1p", "expm1", "lgamma", "digamma", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "logistic"),
}
_LOW_BITS_MASK = 0xFF  # a result with these bits all zero is treated as exact
_HASH_MULTIPLIER = 0x9E3779B1  # Fibonacci hashing: a prime near 2^32 / golden ratio
_UNDERFLOW_MARGIN = 16  # a result below this multiple of `finfo.tiny` may have underflowed


def call_perturbed(function: Callable[[PyTree], PyTree], argument: PyTree, seed: Array) -> PyTree:
    """Evaluate `function(argument)`, with each dependent inexact result perturbed by one ulp.

    A uint32 `seed` of zero disables the perturbation. Loop and branch bodies are not perturbed.
    """
    jaxpr, outputs = jax.make_jaxpr(lambda x: function(x), return_shape=True)(argument)
    inputs, salts = jax.tree.leaves(argument), count(1)

    def evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        """Interpret `jaxpr` on pairs of a value and whether it depends on `argument`."""
        constants = [(constant, False) for constant in jaxpr.consts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read_atom(atom: Any) -> tuple[Any, bool]:
            return (atom.val, False) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            primitive, pairs = equation.primitive, list(map(read_atom, equation.invars))
            operands, is_dependent = [pair[0] for pair in pairs], any(pair[1] for pair in pairs)
            if is_dependent and primitive.name in _CALL_JAXPR_PARAMETERS:
                results = evaluate_jaxpr(
                    equation.params[_CALL_JAXPR_PARAMETERS[primitive.name]], pairs
                )
            else:
                with equation.ctx.manager:
                    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
                if is_dependent and primitive.name in _INEXACT_PRIMITIVES:
                    result = _perturb_result(primitive.name, operands, result, seed, next(salts))
                results = result if primitive.multiple_results else [result]
                results = [(result, is_dependent) for result in results]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    return unflatten_like(
        outputs, [value for value, _ in evaluate_jaxpr(jaxpr, [(x, True) for x in inputs])]
    )


def perturb_array(array: Array, seed: Array) -> Array:
    """Perturb `array` as if it were the result of one inexact operation."""
    return _perturb_result("", [], array, seed, 0)


def _perturb_result(name: str, operands: list[Any], result: Array, seed: Array, salt: int) -> Array:
    if result.dtype not in (np.float32, np.float64):
        return result
    multiplier = np.uint32((2 * salt + 1) * _HASH_MULTIPLIER % 2**32)
    kind = (
        name
        if name in ("add", "sub", "mul", "div")
        else "pow"
        if name in _UNDERFLOWING_PRIMITIVES
        else ""
    )
    return _perturb_by_one_ulp(kind, operands if kind else [], result, seed, multiplier)


@jax.jit(static_argnums=0)
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _perturb_by_one_ulp(
    kind: str, operands: list[Any], result: Array, seed: Array, salt: Array
) -> Array:
    info = jnp.finfo(result.dtype)
    integer_dtype = np.dtype(f"int{info.bits}")
    bits = lax.bitcast_convert_type(result, integer_dtype)
    is_inexact = bits & _LOW_BITS_MASK != 0
    if kind in ("add", "sub"):
        a, b = operands[0], -operands[1] if kind == "sub" else operands[1]
        is_inexact = (result - a != b) | (result - b != a)
    elif kind in ("mul", "div"):  # scaling by a power of two is exact
        for factor in operands[kind == "div" :]:
            mantissa = lax.bitcast_convert_type(factor, integer_dtype) & (1 << info.nmant) - 1
            is_inexact &= mantissa != 0
    is_rounded_up = (bits.astype(jnp.uint32) ^ seed) * salt >= np.uint32(2**31)
    perturbed = lax.bitcast_convert_type(
        bits + jnp.where(is_rounded_up, 1, -1).astype(integer_dtype), result.dtype
    )
    perturbed = jnp.where(is_inexact & (result != 0), perturbed, result)
    if kind in ("mul", "div", "pow"):
        is_flushed = abs(result) < _UNDERFLOW_MARGIN * info.tiny
        for factor in operands[: 1 + (kind == "mul")]:
            is_flushed &= factor != 0
        perturbed = jnp.where(is_flushed, result + info.tiny / ROUNDING_STD_ULPS, perturbed)
    return jnp.where((seed != 0) & jnp.isfinite(result), perturbed, result)
