"""XLA compiler options, fusion control, and faster replacements for slow primitives."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.utils.pytree import PyTree

_CHEBYSHEV_NODES = np.polynomial.chebyshev.chebpts1(6) / 2
_EXP2_COEFFICIENTS = np.polyfit(
    _CHEBYSHEV_NODES, 2**_CHEBYSHEV_NODES, 5
).tolist()  # 2^x on [-1/2, 1/2]
_MAX_TRIANGULAR_CUMSUM_SIZE = 128  # beyond it, the quadratic cost outweighs the faster kernel

# Accelerators round the inputs of a float32 product at the default precision.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)

# For kernels that run on our own thread pool: full-width vectors, and XLA's threading disabled
# (with it, concurrent FFTs can deadlock). JAX accepts options on the outermost jit only.
outermost_jit = partial(
    jax.jit,
    compiler_options={
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_multi_thread_eigen": False,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    },
)


def materialize[T](compute: Callable[..., T], *operands: Any, runtime_scalar: Array) -> T:
    """Evaluate `compute(*operands)`, and on the CPU write the result to memory once.

    XLA would duplicate a long elementwise chain in each consumer, and it drops optimization
    barriers before fusion. It cannot fuse across a `cond`, so the call is placed in a branch that
    is always taken. The predicate reads `runtime_scalar`: any integer unknown at compile time.
    """

    def return_zeros(*operands: Any) -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *operands))

    def compute_in_branch(*operands: Any) -> T:
        return lax.cond(
            lax.population_count(runtime_scalar) <= 64, compute, return_zeros, *operands
        )

    return lax.platform_dependent(*operands, cpu=compute_in_branch, default=compute)


@jax.custom_batching.custom_vmap
def any_across_vmap(flags: Array) -> Array:
    """Reduce with `any` over every enclosing `vmap` too, so that a `cond` on it stays a branch."""
    return jnp.any(flags)


@any_across_vmap.def_vmap
def _reduce_any_over_batch(size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_across_vmap(flags), False


def fast_matmul(left: Array, right: Array) -> Array:
    """Multiply matrices at full precision, with the fastest kernel of each platform."""
    # The CPU never rounds, and on jax 0.12 a higher precision disables its fast kernel.
    default_matmul = partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(left, right, cpu=default_matmul, default=matmul)


def apply_operator(operator: Array, batch: Array, axis: int) -> Array:
    """Multiply a vector or matrix by each vector of a 2-D `batch`, whose batch axis is `axis`."""
    return fast_matmul(operator, batch) if axis else fast_matmul(batch, operator.T)


@jax.custom_jvp
def fast_exp(x: Array) -> Array:
    """Compute exp(x) for x <= 0.

    In float32 it takes half of XLA's operations, with a relative error of 1e-7 (2 - x).
    """
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    log2_result = jnp.maximum(x * math.log2(math.e), -127.0)
    integer_part = lax.round(log2_result, lax.RoundingMethod.TO_NEAREST_EVEN)
    polynomial = jnp.zeros_like(x) + _EXP2_COEFFICIENTS[0]
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        polynomial = polynomial * (log2_result - integer_part) + coefficient
    # The sum's low bits hold the biased exponent, at less cost than a saturating conversion.
    exponent = lax.bitcast_convert_type(log2_result + (1.5 * 2**23 + 127), jnp.int32)
    return polynomial * lax.bitcast_convert_type(exponent << 23, jnp.float32)


fast_exp.defjvps(lambda tangent, result, x: tangent * result)


def reduce_min(array: Array) -> Array:
    """Return the minimum over axis 0, with no derivative. NaN may not propagate.

    On the CPU it is 4 times as fast as `jnp.min`.
    """
    identity = np.array(np.inf, array.dtype)
    return lax.reduce(
        lax.stop_gradient(array), identity, lambda a, b: lax.select(a < b, a, b), (0,)
    )


def reduce_max(array: Array) -> Array:
    """Return the maximum over axis 0. See `reduce_min`."""
    identity = np.array(-np.inf, array.dtype)
    return lax.reduce(
        lax.stop_gradient(array), identity, lambda a, b: lax.select(a > b, a, b), (0,)
    )


def sin_half_pi(t: Array) -> Array:
    """Compute sin(pi t / 2) on [-1, 1] by Taylor series: XLA's CPU sine is not vectorized."""
    square, total = t * t, jnp.zeros_like(t)
    for k in reversed(range(7 if t.dtype == jnp.float32 else 11)):
        total = total * square + (-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(
            2 * k + 1
        )
    return t * total


def fast_cumsum(terms: Array) -> Array:
    """Return `cumsum` of a vector. For a batch of short vectors a triangular matmul is faster."""
    if terms.size > _MAX_TRIANGULAR_CUMSUM_SIZE:
        return jnp.cumsum(terms)
    return matmul(jnp.tri(terms.size, dtype=terms.dtype), terms)


def fold_chunks[T](
    step: Callable[[T, PyTree, Array, Array], T], state: T, rows: PyTree, chunk_size: int
) -> T:
    """Fold `step(state, chunk, start, is_new)` over chunks of `chunk_size` rows.

    The last chunk overlaps the previous one, which avoids a padded copy. `start` is the index of
    the first row of the chunk, and `is_new` masks the rows that no earlier chunk contained.
    """
    row_count = len(jax.tree.leaves(rows)[0])

    def process_chunk(i: Array, state: T) -> T:
        nominal_start = jnp.int32(i) * chunk_size
        start = jnp.minimum(nominal_start, row_count - chunk_size)
        chunk = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, chunk_size), rows)
        return step(
            state, chunk, start, start + jnp.arange(chunk_size, dtype=jnp.int32) >= nominal_start
        )

    return lax.fori_loop(0, ceil_divide(row_count, chunk_size), process_chunk, state)


def next_power_of_two(minimum: int) -> int:
    """Return the smallest power of two that is at least `minimum`."""
    return 1 << (max(minimum, 1) - 1).bit_length()


def ceil_divide(numerator: int, denominator: int) -> int:
    """Return ceil(numerator / denominator) in exact integer arithmetic."""
    return -(-numerator // denominator)
