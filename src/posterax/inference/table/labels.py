"""Lazy one-hot encoding of class labels, for use as a table's values."""

import jax.numpy as jnp
import numpy as np

from posterax.inference.table.residency import (
    HostOrDeviceArray,
    Sliceable,
    as_real_array,
    as_sliceable,
)
from posterax.utils import validation
from posterax.utils.pytree import is_traced


def classes(labels: Sliceable, count: int) -> Sliceable:
    """One-hot encode class labels as `values` for `weigh`.

    The posterior mean of the encoding is each class's probability:

        E[one_hot(label)[k] | y] = P(label = k | y)

    Args:
        labels: integers from 0 to `count - 1`, of shape (N, ...). They are encoded one block at a
            time, so they may stay on disk.
        count: the number of classes.

    Returns:
        A lazy array of shape (N, ..., count) that is encoded when it is sliced, or a JAX array if
        `labels` is traced.

    Examples:
        >>> classes([2, 0], 3)[:].tolist()
        [[False, False, True], [True, False, False]]
    """
    one_hot = _LazyOneHot(as_sliceable("labels", labels), validation.as_count("count", count))
    return one_hot[:] if is_traced(labels) else one_hot


class _LazyOneHot:
    dtype = np.dtype(bool)

    def __init__(self, labels: Sliceable, class_count: int) -> None:
        self.labels, self.class_count = labels, class_count
        self.shape = (*labels.shape, class_count)

    def __getitem__(self, rows: slice) -> HostOrDeviceArray:
        labels = as_real_array("labels", self.labels[rows])[..., None]
        class_indices = np.arange(self.class_count).reshape((1,) * (labels.ndim - 1) + (-1,))
        one_hot = labels.astype(float) == class_indices.astype(float)
        is_valid = one_hot.any(axis=-1, keepdims=True)
        if is_traced(labels):
            return jnp.where(is_valid, one_hot.astype(float), jnp.nan)
        if not is_valid.all():
            raise ValueError(
                f"labels must be integers from 0 to {self.class_count - 1}, "
                f"got {labels[~is_valid][0]}"
            )
        return one_hot
