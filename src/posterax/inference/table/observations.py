"""Validation and batched reading of observations, each of which may have its own noise scale."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posterax.inference.table.residency import (
    HostOrDeviceArray,
    Sliceable,
    as_real_array,
    as_sliceable,
)
from posterax.noise.adapter import as_noise
from posterax.noise.base import Noise
from posterax.noise.block_whitening import BlockWhitening
from posterax.noise.joint import JointNoise
from posterax.noise.whitened import WhitenedNoise
from posterax.noise.whitening import DiagonalWhitening
from posterax.utils import validation
from posterax.utils.pytree import is_traced


class ObservationBatch(NamedTuple):
    """Flattened observations in the working precision, along the first axis."""

    y: Any
    scale: Any  # None unless the noise has a diagonal whitening, or parts with a scale per row
    centre: Any  # the signal to centre the likelihood on
    is_invalid: Any
    needs_centred_kernel: Any  # the batched kernel cannot whiten it accurately


class Observations(NamedTuple):
    """All the observations of a call, which may be on disk, and their noise model."""

    ys: Sliceable
    scale: Any  # (1 or observations, channels), or None
    noise: Noise  # its own scale is not read if `scale` is set
    is_single: bool  # whether `ys` was given without a batch axis
    untraced_noise: Noise  # `noise` before its user code was traced

    @staticmethod
    def from_inputs(ys: Sliceable, noise: Noise, shape: tuple[int, ...]) -> "Observations":
        """Validate `ys` and `noise` against `shape`, the shape of one signal."""
        noise, ys = as_noise("noise", noise), as_sliceable("ys", ys)
        is_single = tuple(ys.shape) == shape
        if is_single:
            ys = validation.as_real("ys", ys[...])[None]
            validation.as_observations("ys", ys)
            noise.check_data(ys[0])
        if tuple(ys.shape[1:]) != shape or not ys.shape or not ys.shape[0]:
            raise ValueError(
                f"ys has shape {ys.shape}: expected {shape}, the shape of one signal, "
                "or one or more rows of that shape"
            )
        if not isinstance(noise, WhitenedNoise):
            return Observations(ys, None, noise.trace_user_code(shape), is_single, noise)
        if not isinstance(noise.whitening, DiagonalWhitening):
            noise.whitening.check_shape(shape)
            return Observations(ys, None, noise.trace_user_code(shape), is_single, noise)
        scale = validate_scale(as_real_array("scale", noise.whitening.scale), ys.shape[0], shape)
        traced = replace_scale(noise, np.ones((), validation.get_float_dtype())).trace_user_code(
            shape
        )
        return Observations(
            ys, scale, replace_scale(traced, None), is_single, replace_scale(noise, None)
        )

    @property
    def size(self) -> int:
        return self.ys.shape[0]

    def read(self, start: int, stop: int) -> tuple[Any, Any]:
        """Observations `start:stop`, flattened and in their original dtype, and their scales."""
        y = as_real_array("ys", self.ys[start:stop])
        y = y.reshape(len(y), -1)
        if self.scale is None:
            return y, None
        scale = self.scale if len(self.scale) == 1 else self.scale[start:stop]
        return y, _broadcast_to(scale, y.shape)


def has_diagonal_whitening(noise: Any) -> bool:
    return isinstance(noise, WhitenedNoise) and isinstance(noise.whitening, DiagonalWhitening)


def replace_scale(noise: Any, scale: HostOrDeviceArray | None) -> Any:
    """A copy of `noise` with another `scale`, which only its diagonally whitened parts read."""
    if isinstance(noise, JointNoise):
        parts = map(replace_scale, noise.parts, noise.layout.split(scale))
        return noise._replace(parts=tuple(parts))
    if isinstance(noise, WhitenedNoise):
        return noise._replace(whitening=_replace_whitening_scale(noise.whitening, scale))
    return noise


def _replace_whitening_scale(whitening: Any, scale: HostOrDeviceArray | None) -> Any:
    if isinstance(whitening, BlockWhitening):
        blocks = map(_replace_whitening_scale, whitening.blocks, whitening.layout.split(scale))
        return whitening._replace(blocks=tuple(blocks))
    return (
        whitening._replace(scale=scale) if isinstance(whitening, DiagonalWhitening) else whitening
    )


def validate_scale(
    scale: HostOrDeviceArray, count: int, shape: tuple[int, ...]
) -> HostOrDeviceArray:
    """Broadcast `scale` to (1 or count, channels), for `count` observations of `shape`."""
    shared_shapes = [(), shape, (1, *shape)]
    full_shape, per_observation_shape = (count, *shape), (count, *(1,) * len(shape))
    if scale.shape not in [*shared_shapes, full_shape, per_observation_shape]:
        raise ValueError(
            f"the noise's scale has shape {scale.shape}: expected a scalar, {shape} for each "
            f"channel, {per_observation_shape} for each observation, or {full_shape} for both"
        )
    if (
        scale.shape == shape == (count,)
        and count > 1
        and (is_traced(scale) or scale.min() < scale.max())
    ):
        raise ValueError(
            f"the noise's scale has shape {shape}, which is ambiguous for {count} observations of "
            f"{count} channels: reshape it to {(1, count)} for a scale for each channel, or "
            f"{(count, 1)} for a scale for each observation"
        )
    scale = scale.reshape(1 if scale.shape in shared_shapes else count, -1)
    return _broadcast_to(scale, (len(scale), math.prod(shape)))


def _broadcast_to(array: HostOrDeviceArray, shape: tuple[int, ...]) -> HostOrDeviceArray:
    return (jnp if isinstance(array, jax.Array) else np).broadcast_to(array, shape)
