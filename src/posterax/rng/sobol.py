"""Scrambled Sobol points as standard normals, generated on the device from draw indices.

Draw i is point i // 32 of scramble i % 32. The scrambles are independent nested (Owen) scrambles,
by a hash in which each digit depends only on those before it (Laine and Karras 2011; Burley 2020).
"""

import functools
from collections.abc import Callable
from operator import xor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.numerics.standard_normal import lower_quantile
from posterax.rng import counter
from posterax.rng.counter import DrawIndex, threefry
from posterax.runtime import platform
from posterax.utils.xla import materialize

SCRAMBLE_COUNT = 32
MAX_DRAW_COUNT = SCRAMBLE_COUNT * 2**32
_MAX_SOBOL_DIM = 256  # later coordinates are pseudorandom: low discrepancy gains nothing there
_BIT_COUNT = 32
_SAMPLED_DIRECTION_COUNT = 14  # the primitive polynomials up to `_MAX_SOBOL_DIM` have degree <= 11


def map_draws[T](
    function: Callable[[Array], T], stream: Array, index: DrawIndex, dim: int, out_axes: Any = 0
) -> T:
    """Vectorize `function` over the `dim` quasi-random normals of each draw in `index`."""
    axis = platform.choose_batch_axis(dim)
    generate_points = functools.partial(
        _generate_scrambled_points, dim=min(dim, _MAX_SOBOL_DIM), axis=axis
    )
    words = materialize(generate_points, stream, index, runtime_scalar=index.low[0])
    z = materialize(bits_to_normal, words, runtime_scalar=index.low[0])
    if dim > _MAX_SOBOL_DIM:
        pseudorandom = counter.map_draws(lambda z: z[_MAX_SOBOL_DIM:], stream, index, dim)
        z = jnp.concatenate([z, pseudorandom], axis=1)
    return jax.vmap(function, axis, out_axes)(z)


def bits_to_normal(words: Array) -> Array:
    """Convert 32-bit binary fractions to normals. By symmetry both tails extend to 6.34."""
    is_upper_half = words >> 31 == 1
    tail = (
        jnp.where(is_upper_half, ~words, words).astype(jnp.int32).astype(float) + 0.5
    ) * 2.0**-32
    lower = lower_quantile(jnp.log(tail))
    return jnp.where(is_upper_half, -lower, lower)


def _generate_scrambled_points(stream: Array, index: DrawIndex, dim: int, axis: int) -> Array:
    point, word = index.low >> 5 | index.high << 27, jnp.zeros((1, 1), jnp.uint32)
    for byte, table in enumerate(_build_byte_tables(dim)):
        word ^= jnp.take(table.T if axis else table, point >> 8 * byte & 255, axis, mode="clip")
    scrambles = jnp.expand_dims(jnp.arange(SCRAMBLE_COUNT, dtype=jnp.uint32), 1 - axis)
    coordinates = jnp.expand_dims(jnp.arange(dim, dtype=jnp.uint32), axis)
    seeds = materialize(
        threefry, ~stream[0], stream[1], scrambles, coordinates, runtime_scalar=point[0]
    )
    shift, factor = (jnp.take(seed, index.low & 31, axis, mode="clip") for seed in seeds)
    # A Laine-Karras hash of the bit-reversed point: each bit depends only on lower bits.
    word = ((word ^ word * 0x3D20ADEA) + shift) * (factor | 1)
    word ^= word * 0x05526C56
    return _reverse_bits(word ^ word * 0x53A22864)


@functools.cache
def _build_byte_tables(dim: int) -> np.ndarray:
    """Tabulate the XOR of the direction numbers for each value of each byte of a point's index."""
    bits = (
        np.arange(256, dtype=np.uint32)[:, None, None] >> np.arange(8, dtype=np.uint32)[:, None] & 1
    )
    return np.bitwise_xor.reduce(
        bits * _compute_reversed_directions(dim).reshape(4, 1, 8, dim), axis=2
    )


def _compute_reversed_directions(dim: int) -> np.ndarray:
    """Return Joe and Kuo's direction numbers, bit-reversed, with shape (32, dim).

    SciPy exposes them only as points: in Gray-code order, point 2^(k+1) - 1 is direction number k.
    Reaching it takes 2^k steps, so only the first few are read, and their recurrence gives the
    rest.
    """
    from scipy.stats import qmc

    engine, sampled = qmc.Sobol(dim, scramble=False, bits=_BIT_COUNT), []
    for k in range(_SAMPLED_DIRECTION_COUNT):
        engine.fast_forward(2 ** (k + 1) - 1 - engine.num_generated)
        sampled.append(engine.random()[0] * 2.0**_BIT_COUNT)
    columns = _reverse_bits(np.array(sampled, np.uint32)).T.tolist()
    return np.array(list(map(_extend_directions, columns)), np.uint32).T


def _extend_directions(initial: list[int]) -> list[int]:
    """Extend one coordinate's bit-reversed direction numbers by the shortest recurrence that fits.

    For a primitive polynomial of degree s, v[k] is the XOR of v[k - s] << s and of v[k - s + j]
    for each nonzero coefficient j. The top bit of v[j] is bit j, so v[s] determines them all.
    """
    for degree in range(1, len(initial) - 1):
        residual, taps = initial[degree] ^ initial[0] << degree, []
        for j in reversed(range(degree)):
            if residual >> j & 1:
                residual ^= initial[j]
                taps.append(j)
        directions = initial[:degree]
        for k in range(degree, _BIT_COUNT):
            window = directions[-degree:]
            directions.append(functools.reduce(xor, (window[j] for j in taps), window[0] << degree))
            if k < len(initial) and directions[k] != initial[k]:
                break
        else:
            return directions
    raise RuntimeError(f"SciPy's Sobol direction numbers {initial} satisfy no known recurrence")


def _reverse_bits(words: Any) -> Any:
    """Reverse the bits of each uint32."""
    for width in 1, 2, 4, 8, 16:
        mask = np.uint32((2**32 - 1) // (2**width + 1))
        words = (words & mask) << width | words >> width & mask
    return words
