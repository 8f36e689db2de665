"""The parts of joint signals or data as one sliceable array, concatenated on each read."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from posterax.utils import validation
from posterax.utils.data_layout import concatenate_parts


class ConcatenatedSource:
    """Sliceable `parts` with equal row counts, as one array of shape (rows, channels)."""

    def __init__(self, name: str, parts: Sequence[Any]) -> None:
        self.name, self.parts = name, parts
        self.shape = parts[0].shape[0], sum(math.prod(part.shape[1:]) for part in parts)
        self.dtype = self[:1].dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return concatenate_parts([validation.as_real(self.name, p[rows]) for p in self.parts], 1)


def concatenate_sources(name: str, parts: Sequence[Any]) -> Any:
    """Concatenate the rows of `parts`: now if any is traced or on an accelerator, else lazily."""
    if not any(isinstance(part, jax.Array) for part in parts):
        return ConcatenatedSource(name, parts)
    arrays = [
        jnp.asarray(
            part if isinstance(part, jax.Array) else validation.as_real(name, part[:]), float
        )
        for part in parts
    ]
    return concatenate_parts(arrays, 1, jnp)
