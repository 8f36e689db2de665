"""Conversion of joint signals, data and noises, given as dicts, to their flat forms."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from posterax.inference.table.concatenation import concatenate_sources
from posterax.inference.table.observations import (
    Observations,
    has_diagonal_whitening,
    replace_scale,
    validate_scale,
)
from posterax.inference.table.residency import Sliceable, as_real_array, as_sliceable
from posterax.noise.adapter import as_noise
from posterax.noise.approximation_error import ApproximationError
from posterax.noise.joint import join_noises
from posterax.utils import validation
from posterax.utils.data_layout import DataLayout, concatenate_parts, name_part_in_errors
from posterax.utils.pytree import get_array_module


def as_sliceable_parts(name: str, parts: Mapping[str, Sliceable]) -> dict[str, Sliceable]:
    return {key: as_sliceable(f"{name}[{key!r}]", parts[key]) for key in parts}


def flatten_rows(
    name: str, parts: Any, layout: DataLayout, allow_single: bool = False
) -> Sliceable:
    """Return the dict `parts` as (rows, channels), or as (channels,) if `allow_single`."""
    layout.get_parts(name, parts)
    arrays = layout.get_parts(name, as_sliceable_parts(name, parts))
    batch_shape = layout.find_batch_shape(name, arrays)
    if allow_single and not batch_shape:
        return concatenate_parts([validation.as_real(name, array[...]) for array in arrays])
    if len(batch_shape) != 1 or not batch_shape[0]:
        raise ValueError(
            f"the parts of {name} have the leading axes {batch_shape} before the shapes "
            f"{dict(zip(layout.keys, layout.shapes, strict=True))}: expected one axis of rows"
        )
    return concatenate_sources(name, arrays)


def build_joint_observations(ys: Sliceable, noise: Any, layout: DataLayout) -> Observations:
    """Validate the dict `noise` for flat `ys`. Each part may have a scale for each observation."""
    shape = (layout.size,)
    if isinstance(noise, ApproximationError):  # it correlates the parts, so it is already flat
        return Observations.from_inputs(ys, noise, shape)
    count = ys.shape[0] if len(ys.shape) > 1 else 1
    parts, scales = [], []
    for key, part, part_shape in zip(
        layout.keys, layout.get_parts("noise", noise), layout.shapes, strict=True
    ):
        part = cast(Any, as_noise(f"noise[{key!r}]", part))
        scale: Any = np.ones(part_shape).reshape(1, -1)  # not read, unless it is replaced below
        if has_diagonal_whitening(part):
            with name_part_in_errors(key):
                scale = as_real_array("scale", part.whitening.scale)
                scale = validate_scale(scale, count, part_shape)
            part = replace_scale(part, scale[0].reshape(part_shape))
        parts.append(part)
        scales.append(scale)
    joined, row_count = join_noises(parts, layout), max(map(len, scales))
    if has_diagonal_whitening(joined):
        joined = replace_scale(joined, np.ones(()))
    elif row_count == 1:
        return Observations.from_inputs(ys, joined, shape)
    xp, dtype = get_array_module(scales), validation.get_float_dtype()
    scales = [xp.broadcast_to(scale.astype(dtype), (row_count, scale.shape[1])) for scale in scales]
    return Observations.from_inputs(ys, joined, shape)._replace(scale=concatenate_parts(scales, 1))
