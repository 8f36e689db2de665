"""Per-particle JAX keys, with a PRNG implementation that unrolls Threefry.

On the CPU, JAX runs Threefry as a loop of passes over memory. These keys produce identical bits
from the straight-line vector code of `counter.threefry`.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import define_prng_impl, threefry_prng_impl

from posterax.rng.counter import CounterRNG, threefry
from posterax.runtime import platform
from posterax.utils.pytree import PyTree
from posterax.utils.xla import materialize


def map_with_keys(
    function: Callable[[Array, PyTree], PyTree], rng: CounterRNG, states: PyTree, axis: int
) -> PyTree:
    """Vectorize `function(key_data, state)` over `axis` of `states`, with one key per state."""
    indices = jnp.arange(jax.tree.leaves(states)[0].shape[axis], dtype=jnp.uint32)
    first, second = threefry(rng.stream[0], rng.stream[1], rng.counter, jnp.uint32(0))

    def apply_to_particle(index: Array, state: PyTree) -> PyTree:
        return function(jnp.stack([first, second ^ index]), state)

    return jax.vmap(apply_to_particle, (0, axis), axis)(indices, states)


def call_with_key(function: Callable[[Array], PyTree], key_data: Array) -> PyTree:
    """Call `function` with `key_data` wrapped in the fastest implementation that it supports."""
    if platform.is_cpu():  # elsewhere JAX's own cipher fuses with the transition
        with suppress(NotImplementedError):  # jax.random.poisson requires JAX's own keys
            return function(jax.random.wrap_key_data(key_data, impl=_UNROLLED_THREEFRY))
    return function(jax.random.wrap_key_data(key_data, impl="threefry2x32"))


def _generate_words(
    key: Array, shape: tuple[int, ...], combine: Callable[[Array, Array], Array]
) -> Array:
    """Return `combine` of Threefry's two output words at each index of `shape`."""
    size = math.prod(shape)
    axis = platform.choose_batch_axis(size)  # the axis of the keys

    def apply_threefry(first: Array, second: Array) -> Array:
        counters = jnp.expand_dims(jnp.arange(size, dtype=jnp.uint32), axis)
        first, second = (jnp.expand_dims(word, 1 - axis) for word in (first, second))
        return combine(*threefry(first, second, jnp.zeros_like(counters), counters))

    @jax.custom_batching.custom_vmap
    def generate_for_keys(keys: Array) -> Array:
        """Prevent fusion with producers and consumers, which would stop vectorization."""
        first, second = materialize(
            lambda keys: (keys[:, 0], keys[:, 1]), keys, runtime_scalar=keys[0, 0]
        )
        return materialize(apply_threefry, first, second, runtime_scalar=first[0]).swapaxes(0, axis)

    @generate_for_keys.def_vmap
    def generate_for_batch(_: int, in_batched: list[bool], keys: Array) -> tuple[Array, bool]:
        words = generate_for_keys(lax.collapse(keys, 0, 2))
        return words.reshape(*keys.shape[:2], *words.shape[1:]), True

    (words,) = generate_for_keys(key[None])
    return words.reshape(*shape, *words.shape[1:])


def _split_key(key: Array, shape: tuple[int, ...]) -> Array:
    return _generate_words(key, shape, lambda *words: jnp.stack(words, axis=-1))


def _generate_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width == 64:
        return _generate_words(
            key, shape, lambda a, b: a.astype(jnp.uint64) << 32 | b.astype(jnp.uint64)
        )
    return lax.convert_element_type(
        _generate_words(key, shape, jnp.bitwise_xor), f"uint{bit_width}"
    )


_UNROLLED_THREEFRY = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split_key,
    random_bits=_generate_bits,
    fold_in=threefry_prng_impl.fold_in,
    name="posterax_threefry",
    tag="pax",
)
