"""A counter-based generator: coordinate j of draw i depends only on the key, i and j.

Results are therefore independent of chunking and threading, a retained draw can be regenerated from
its index, and a larger dimension only appends coordinates. The cipher is JAX's Threefry-2x32 with
20 rounds, unrolled so that it compiles to straight-line vector code and both output words are used.
Box-Muller maps the two words to two normals, which extend to 6.66 standard deviations and are never
exactly zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from posterax.runtime import platform
from posterax.utils import validation
from posterax.utils.xla import fold_chunks, materialize, sin_half_pi

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_SCHEDULE_PARITY = np.uint32(0x1BD11BDA)
_UNIFORM_COORDINATE = np.uint32(2**32 - 1)  # reserved: no pair of normals has this index
_SIMD_NORMAL_COUNT = 32  # the normals from one 512-bit vector of Threefry counters
_LONG_ROW_SIZE = 128  # beyond it, the cost of a partial vector is negligible


class DrawIndex(NamedTuple):
    """A 64-bit draw index as two uint32 words, since JAX may have no 64-bit integers."""

    high: Array
    low: Array

    @staticmethod
    def from_int(index: int) -> "DrawIndex":
        return DrawIndex(*map(np.uint32, divmod(index, 2**32)))  # type: ignore[arg-type]

    def add(self, offset: Array | int) -> "DrawIndex":
        low = self.low + jnp.asarray(offset).astype(jnp.uint32)
        return DrawIndex(self.high + (low < self.low).astype(jnp.uint32), low)

    def count_until(self, stop: "DrawIndex", limit: int) -> Array:
        """Return min(stop - self, limit), for stop >= self."""
        high = stop.high - self.high - (stop.low < self.low).astype(jnp.uint32)
        low = jnp.minimum(stop.low - self.low, limit)
        return jnp.where(high > 0, limit, low).astype(jnp.int32)

    def make_range(self, size: int) -> "DrawIndex":
        """Return `size` consecutive indices, starting at this one."""
        return self.add(jnp.arange(size, dtype=jnp.uint32))


class CounterRNG(NamedTuple):
    """A stream key and a step counter. Each counter value addresses its own 2^32 draws."""

    stream: Array
    counter: Array

    def draw_normals(
        self, draw_count: int, dim: int, start: Array | int = 0, axis: int = 0
    ) -> Array:
        """Return `draw_count` standard normal vectors of size `dim`, batched along `axis`."""
        return map_draws(
            lambda z: z, self.stream, self._get_draw_indices(draw_count, start), dim, axis
        )

    def draw_uniforms(self, draw_count: int, start: Array | int = 0) -> Array:
        return generate_uniforms(self.stream, self._get_draw_indices(draw_count, start))

    def draw_uint32(self) -> Array:
        """Return one random uint32, independent of the normals and uniforms."""
        return threefry(
            self.stream[0], self.stream[1] + self.counter, jnp.uint32(0), _UNIFORM_COORDINATE
        )[1]

    def advance(self, step_count: int = 1) -> "CounterRNG":
        """Return the generator with its counter advanced by `step_count`."""
        return CounterRNG(self.stream, self.counter + jnp.uint32(step_count))

    def _get_draw_indices(self, draw_count: int, start: Array | int) -> DrawIndex:
        return DrawIndex(self.counter, jnp.uint32(0)).add(start).make_range(draw_count)


def derive_stream(key: Array) -> Array:
    """Derive from a JAX key the two uint32 words that identify its stream of draws."""
    return jax.random.bits(validation.as_key(key), (2,), jnp.uint32)


def map_draws[T](
    function: Callable[[Array], T], stream: Array, index: DrawIndex, dim: int, out_axes: Any = 0
) -> T:
    """Vectorize `function` over the `dim` standard normals of each draw in `index`."""
    # For Threefry, a row that ends in a partial SIMD vector is as slow as a short row.
    axis = platform.choose_batch_axis(
        dim if dim % _SIMD_NORMAL_COUNT == 0 or dim > _LONG_ROW_SIZE else 1
    )

    def generate_bits(stream: Array, index: DrawIndex, *trailing_shape: int) -> tuple[Array, Array]:
        shape = [index.low.size, *trailing_shape]
        shape.insert(1 - axis, (dim + 1) // 2)
        high, low = (jnp.expand_dims(word, (1 - axis, *range(2, len(shape)))) for word in index)
        return threefry(
            stream[0], stream[1] + high, low, lax.broadcasted_iota(jnp.uint32, shape, 1 - axis)
        )

    def draw_packed(stream: Array, index: DrawIndex) -> Array:
        """Pack pairs as complex numbers: no other CPU loop fusion has two outputs."""

        def pack_words(*operands: Any) -> Array:
            return lax.complex(*map(_make_bitcast(jnp.float32), generate_bits(*operands)))

        def transform_to_normals(packed: Array) -> Array:
            return lax.complex(
                *box_muller(*map(_make_bitcast(jnp.int32), (packed.real, packed.imag)))
            )

        packed = materialize(pack_words, stream, index, runtime_scalar=index.low[0])
        pairs = materialize(transform_to_normals, packed, runtime_scalar=index.low[0])
        return lax.collapse(jnp.stack([pairs.real, pairs.imag], axis=2 - axis), 1 - axis, 3 - axis)

    def draw_fused(stream: Array, index: DrawIndex) -> Array:
        """Use one kernel. A thread computes both normals of a pair, and LLVM shares the cipher."""
        even, odd = box_muller(*map(_make_bitcast(jnp.int32), generate_bits(stream, index, 2)))
        pairs = jnp.where(lax.broadcasted_iota(jnp.int32, even.shape, 2) == 1, odd, even)
        return lax.collapse(jnp.moveaxis(pairs, 2, 2 - axis), 1 - axis, 3 - axis)

    z = platform.select_form(stream, index, cpu=draw_packed, accelerator=draw_fused)
    return jax.vmap(function, axis, out_axes)(lax.slice_in_dim(z, 0, dim, axis=1 - axis))


def map_draws_in_chunks[T](
    function: Callable[[Array], T],
    stream: Array,
    index: DrawIndex,
    dim: int,
    chunk_size: int,
    source: Callable[..., T] = map_draws,
) -> T:
    """Map `function` over draws with `source`, at most `chunk_size` draws at a time."""
    draw_count, index = index.low.size, DrawIndex(*jnp.broadcast_arrays(*index))
    evaluate_chunk = jax.jit(lambda chunk_index: source(function, stream, chunk_index, dim))

    def write_chunk(results: T, chunk_index: DrawIndex, start: Array, _: Array) -> T:
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, evaluate_chunk(chunk_index))

    chunk_shapes = jax.eval_shape(
        evaluate_chunk, DrawIndex(index.high[:chunk_size], index.low[:chunk_size])
    )
    initial_results = jax.tree.map(
        lambda leaf: jnp.zeros((draw_count, *leaf.shape[1:]), leaf.dtype), chunk_shapes
    )
    return fold_chunks(write_chunk, initial_results, index, min(chunk_size, draw_count))


def generate_uniforms(stream: Array, index: DrawIndex) -> Array:
    """Return one uniform in (0, 1] per draw, independent of its normals."""
    word, _ = threefry(stream[0], stream[1] + index.high, index.low, _UNIFORM_COORDINATE)
    return _to_unit_interval(lax.bitcast_convert_type(word >> 1, jnp.int32))


def bits_to_open_uniform(bits: Array) -> Array:
    """Convert random uint32 words to uniforms that are never 0 or 1, even in float32."""
    return ((bits >> 9).astype(float) + 0.5) * 2.0**-23


@jax.jit
def threefry(
    key0: Array, key1: Array, left: Array, right: Array | np.uint32
) -> tuple[Array, Array]:
    """Threefry-2x32-20 (Salmon, Moraes, Dror and Shaw 2011)."""
    key_schedule = (key0, key1, key0 ^ key1 ^ _KEY_SCHEDULE_PARITY)
    a, b = jnp.broadcast_arrays(left + key0, right + key1)
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = lax.add(a, b)
            shifted_left = lax.shift_left(b, np.uint32(rotation))
            shifted_right = lax.shift_right_logical(b, np.uint32(32 - rotation))
            b = lax.bitwise_xor(a, lax.bitwise_or(shifted_left, shifted_right))
        a, b = a + key_schedule[group % 3], b + (key_schedule[(group + 1) % 3] + group)
    return a, b


@jax.jit
def box_muller(radial: Array, angular: Array) -> tuple[Array, Array]:
    """Convert two int32 words to two standard normals. Their top bits give the signs."""
    mask = np.int32(2**31 - 1)
    radius = jnp.sqrt(jnp.maximum(-2 * jnp.log(_to_unit_interval(radial & mask)), 2.0**-31))
    first = radius * sin_half_pi(_to_unit_interval(angular & mask))
    second = radius * sin_half_pi(_to_unit_interval(~angular & mask))
    return jnp.where(radial < 0, -first, first), jnp.where(angular < 0, -second, second)


def _make_bitcast(dtype: DTypeLike) -> Callable[[Array], Array]:
    return partial(lax.bitcast_convert_type, new_dtype=dtype)


def _to_unit_interval(bits31: Array) -> Array:
    return (bits31.astype(float) + 0.5) * 2.0**-31
