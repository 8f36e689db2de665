"""Hartley series whose low frequencies are spaced more closely than those of the FFT.

    x(t) = sum_k c_k (cos + sin)(2 pi g(k) t),    g(k) = asinh(sinh(rate k) / stretch) / rate

The time t is in periods. The spacing g' grows smoothly from 1 / stretch to 1, so a sum over k with
weights g' is a trapezoid rule that resolves a narrow peak at zero and keeps the high frequencies.
The graded frequencies are summed by a matrix product. The rest are integers less a common shift,
and are summed by FFT. With stretch = 1 this is the discrete Hartley transform.

Coefficients are in centred order: k = -m, ..., m along each axis, with m = grid_size // 2.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.utils.pytree import FrozenPyTree
from posterax.utils.xla import ceil_divide, matmul, sin_half_pi

_MAX_RATE = 0.75  # a higher rate keeps more high frequencies, but has a larger quadrature error
_GRADED_RANGE = 12.0  # rate k of the first equally spaced frequency: resolves a stretch of 1e4


@dataclass(eq=False)
class GradedAxis(FrozenPyTree):
    """The non-negative frequencies of one axis."""

    static = ("grid_size", "graded_count")

    wavenumbers: Array  # g(k) for k = 0, ..., grid_size // 2
    spacings: Array  # g'(k)
    grid_size: int  # the number of grid points in one period
    graded_count: int  # the number of leading wavenumbers that are not equally spaced


@functools.partial(jax.jit, static_argnums=(0, 2))
def build_axis(grid_size: int, stretch: Array, padding: float) -> GradedAxis:
    """Compute the frequencies for a series that is evaluated on 1 / (1 + padding) of a period."""
    # The quadrature error at the longest lag is about exp(-pi^2 padding / (1 + padding) / rate).
    rate = _MAX_RATE * min(1, 2 * padding / (1 + padding))
    count = grid_size // 2 + 1
    graded_count = min(count, math.ceil(_GRADED_RANGE / rate))
    arguments = rate * np.arange(graded_count)
    ratios = jnp.asarray(np.sinh(arguments), float) / stretch
    wavenumbers = jnp.arcsinh(ratios) / rate
    spacings = jnp.asarray(np.cosh(arguments), float) / stretch * lax.rsqrt(1 + ratios**2)
    offsets = jnp.arange(1, count - graded_count + 1, dtype=float)
    return GradedAxis(
        jnp.concatenate([wavenumbers, wavenumbers[-1] + offsets]),
        jnp.concatenate([spacings, jnp.ones_like(offsets)]),
        grid_size,
        graded_count,
    )


def centre_frequencies(array: np.ndarray) -> np.ndarray:
    """Reorder from FFT order to centred order. The Nyquist entry of an even axis is repeated."""
    return array[np.ix_(*(np.arange(-(size // 2), size // 2 + 1) % size for size in array.shape))]


def mirror_frequencies(values: Array, axis: GradedAxis, index: int) -> Array:
    """Extend axis `index` evenly to centred order, with zero at the repeated Nyquist entry."""
    values = jnp.moveaxis(values, index, 0)
    positive = values[1 : (axis.grid_size + 1) // 2]
    nyquist = jnp.zeros_like(values[: 1 - axis.grid_size % 2])
    return jnp.moveaxis(jnp.concatenate([values[::-1], positive, nyquist]), 0, index)


def evaluate_series(coefficients: Array, axes: Sequence[GradedAxis], shape: Sequence[int]) -> Array:
    """Sum the series at the first `shape` grid points. It is linear in `coefficients`."""
    values = coefficients
    for index in range(1, len(axes)):
        # 2 cas(a + b) = cas(a) (cas(b) + cas(-b)) + cas(-a) (cas(b) - cas(-b)), cas = cos + sin
        reflected = jnp.flip(values, index)
        values = (values + reflected + jnp.flip(values - reflected, tuple(range(index)))) / 2
    for index, (axis, size) in enumerate(zip(axes, shape, strict=True)):
        values = jnp.moveaxis(
            _sum_last_axis(jnp.moveaxis(values, index, -1), axis, size), -1, index
        )
    return values


def _sum_last_axis(coefficients: Array, axis: GradedAxis, size: int) -> Array:
    zero_index, last_graded = axis.grid_size // 2, axis.graded_count - 1
    times = jnp.arange(size, dtype=float) / axis.grid_size
    graded = axis.wavenumbers[: axis.graded_count]
    cycles = jnp.outer(jnp.concatenate([-graded[:0:-1], graded]), times)
    basis = math.sqrt(2) * _sin_cycles(cycles + 1 / 8)
    values = matmul(
        coefficients[..., zero_index - last_graded : zero_index + last_graded + 1], basis
    )
    if last_graded == zero_index:
        return values

    positive = coefficients[..., zero_index + axis.graded_count :]
    negative = jnp.flip(coefficients[..., : zero_index - last_graded], -1)
    batch_axes = tuple(range(values.ndim - 1))
    spectrum = jnp.pad(
        lax.complex(positive + negative, negative - positive),
        [(0, 0)] * len(batch_axes) + [(1, axis.grid_size - 1 - positive.shape[-1])],
    )
    periods = jnp.tile(jnp.fft.ifft(spectrum), ceil_divide(size, axis.grid_size))
    envelope = periods[..., :size] * axis.grid_size
    carrier = jnp.expand_dims(graded[-1] * times, batch_axes)
    return (
        values + envelope.real * _sin_cycles(carrier + 1 / 4) - envelope.imag * _sin_cycles(carrier)
    )


def _sin_cycles(cycles: Array) -> Array:
    """Compute sin(2 pi cycles)."""
    half_cycles = jnp.round(2 * cycles)
    sign = 1 - 2 * (half_cycles - 2 * jnp.floor(half_cycles / 2))
    return sign * sin_half_pi(4 * cycles - 2 * half_cycles)
