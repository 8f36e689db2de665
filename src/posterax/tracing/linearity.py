"""Static analysis that proves a jaxpr affine. A numerical test could give false positives."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

# The operands that may depend on the input: all, at most one, or those at the given indices.
_LINEAR_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "concatenate", "pad", "stack", "complex", "real", "imag"),
    *("reshape", "squeeze", "transpose", "rev", "slice", "split", "unstack", "tile", "copy"),
    *("broadcast_in_dim", "reduce_sum", "reduce_window_sum", "cumsum", "fft", "conj"),
}
_BILINEAR_PRIMITIVES = {"mul", "dot_general", "conv_general_dilated", "bcoo_dot_general"}
_LINEAR_OPERAND_INDICES = {
    **dict.fromkeys(("div", "gather", "dynamic_slice"), (0,)),
    **dict.fromkeys(("scatter", "scatter-add"), (0, 2)),
    "dynamic_update_slice": (0, 1),
    "triangular_solve": (1,),
}
_ELEMENTWISE_PRIMITIVES = {"add", "sub", "mul", "div", "neg", "convert_element_type", "copy"}


class _Dependence(NamedTuple):
    mask: int  # bit i is set if the value depends on entry i of the input
    indices: np.ndarray | None = None  # if each element depends on one entry, its index

    @staticmethod
    def from_indices(indices: np.ndarray) -> "_Dependence":
        flags = np.zeros(indices.max(initial=0) + 1, bool)
        flags[indices] = True
        return _Dependence(int.from_bytes(np.packbits(flags, bitorder="little"), "little"), indices)


_CONSTANT = _Dependence(0)


def is_affine(function: Callable[[jax.Array], Any], example: jax.Array) -> bool:
    """Return whether `function` is provably affine. Loops and custom derivatives give False."""
    return not find_nonlinear_entries(lambda z: (function(z), None), example).size


def find_nonlinear_entries(
    function: Callable[[jax.Array], tuple[Any, Any]], example: jax.Array
) -> np.ndarray:
    """Return indices of the flattened input that, once fixed, make `function` simple in the rest.

    Its first result is then provably affine, and its second is constant.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    products: list[list[int]] = []
    source = _Dependence.from_indices(np.arange(example.size).reshape(example.shape))
    outputs = _propagate_to_outputs(closed.jaxpr, [source], products)
    products += [[output.mask, -1] for output in outputs[len(jax.tree.leaves(shapes[0])) :]]
    fixed = 0
    for factors in sorted(products, key=lambda factors: -1 not in factors):
        free = [mask & ~fixed for mask in factors if mask != -1]
        for mask in sorted(free, key=int.bit_count)[: len(factors) - 1]:
            fixed |= mask
    bits = np.frombuffer(fixed.to_bytes(example.size // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little"))


def fix_entries(
    function: Callable[[jax.Array], jax.Array], reference: jax.Array, indices: np.ndarray
) -> Callable[[jax.Array], jax.Array]:
    """Return `function` for the vectors that equal `reference` at `indices`.

    Values that depend only on those entries are computed once, from `reference`. A Jacobian in the
    other entries would differentiate them with zero tangents, which can cost more than the rest.
    """
    closed, fixed = jax.make_jaxpr(function)(reference), _Dependence.from_indices(indices).mask
    jaxpr, source = closed.jaxpr, _Dependence.from_indices(np.arange(reference.size))
    known = _propagate_dependence(jaxpr, [source], [])
    variables = [
        variable
        for variable, dependence in known.items()
        if not dependence.mask & ~fixed and variable not in jaxpr.invars
    ]
    constants, debug_info = jaxpr.constvars, jaxpr.debug_info.with_unknown_names()

    def evaluate(inputs: list[Var], outputs: list[Any], equations: Any, *values: Any) -> list[Any]:
        program = Jaxpr([], [*constants, *inputs], outputs, equations, jaxpr.effects, debug_info)
        return jax.core.eval_jaxpr(program, (), *closed.consts, *values)

    values = evaluate(jaxpr.invars, variables, jaxpr.eqns, reference)
    equations = [
        equation.replace(outvars=[Var(v.aval) if v in variables else v for v in equation.outvars])
        for equation in jaxpr.eqns
    ]
    inputs = [*variables, *jaxpr.invars]
    return lambda z: evaluate(inputs, jaxpr.outvars, equations, *values, z)[0]


def _propagate_dependence(
    jaxpr: Jaxpr, inputs: list[_Dependence], products: list[list[int]]
) -> dict[Var, _Dependence]:
    """Return the dependence of each variable, and extend `products`.

    Each product lists masks of which all but one must be fixed. The mask -1 cannot be fixed.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [_get_dependence(known, atom) for atom in equation.invars]
        name, masks = equation.primitive.name, [operand.mask for operand in operands]
        if not any(masks):
            continue
        if name in ("jit", "pjit", "remat2"):
            outputs = _propagate_to_outputs(
                _get_jaxpr(equation.params["jaxpr"]), operands, products
            )
        else:
            if name == "cond":
                for branch in equation.params["branches"]:
                    _propagate_dependence(_get_jaxpr(branch), operands[1:], products)
            products += [masks] * (name in _BILINEAR_PRIMITIVES)
            products += [[masks[i], -1] for i in _find_nonlinear_operands(equation)]
            outputs = _select_entries(equation, operands) or [
                _Dependence(_merge_masks(masks))
            ] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return known


def _propagate_to_outputs(
    jaxpr: Jaxpr, inputs: list[_Dependence], products: list[list[int]]
) -> list[_Dependence]:
    known = _propagate_dependence(jaxpr, inputs, products)
    return [_get_dependence(known, atom) for atom in jaxpr.outvars]


def _get_dependence(known: dict[Var, _Dependence], atom: object) -> _Dependence:
    return known.get(atom, _CONSTANT) if isinstance(atom, Var) else _CONSTANT


def _get_jaxpr(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _merge_masks(masks: list[int]) -> int:
    return functools.reduce(operator.or_, masks)


def _find_nonlinear_operands(equation: JaxprEqn) -> list[int]:
    name, indices = equation.primitive.name, range(len(equation.invars))
    if name in ("select_n", "cond"):
        return [0]
    if name in _LINEAR_OPERAND_INDICES:
        return [i for i in indices if i not in _LINEAR_OPERAND_INDICES[name]]
    is_float_cast = name == "convert_element_type" and equation.params["new_dtype"].kind in "fc"
    is_linear = is_float_cast or name in _LINEAR_PRIMITIVES | _BILINEAR_PRIMITIVES
    return [] if is_linear else list(indices)


def _select_entries(equation: JaxprEqn, operands: list[_Dependence]) -> list[_Dependence] | None:
    """Follow single entries through the operations with which a prior divides its white noise."""
    name, params = equation.primitive.name, equation.params
    (_, indices), *others = (operand for operand in operands if operand.mask)
    if others or indices is None:
        return None
    shape: tuple[int, ...] = getattr(equation.outvars[0].aval, "shape", ())
    if name == "slice":
        strides = params["strides"] or [1] * indices.ndim
        parts = [indices[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
    elif name == "split":
        parts = np.split(indices, np.cumsum(params["sizes"])[:-1], params["axis"])
    elif name == "unstack":
        parts = list(np.moveaxis(indices, params["axis"], 0))
    elif (name in ("squeeze", "reshape") and (name == "squeeze" or not params["dimensions"])) or (
        name in _ELEMENTWISE_PRIMITIVES and shape == indices.shape
    ):
        parts = [indices.reshape(shape)]
    else:
        return None
    return [_Dependence.from_indices(np.asarray(part)) for part in parts]
