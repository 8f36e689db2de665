"""The `Example` result type, and argument handling shared by the example problems."""

from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.model.problem import Problem
from posterax.utils import validation


class Example(NamedTuple):
    """A problem and its data, to unpack as `solve(*example, key=key)`.

    Attributes:
        problem: the inverse problem.
        y: the observed or simulated data.
    """

    problem: Problem
    y: ArrayLike


def build_example(problem: Problem, y: ArrayLike | None, key: Array | None) -> Example:
    """Pair `problem` with the data `y`, or with data simulated from `key`."""
    if y is not None and key is None:
        return Example(problem, y)
    if y is None and key is not None:
        return Example(problem, problem.simulate(key)[1])
    raise TypeError("pass either the data, or a key to simulate them, but not both")


def validate_columns(**columns: object) -> list[np.ndarray]:
    """Convert to float64 vectors of the first column's length. Later scalars are broadcast."""
    arrays = {
        name: np.asarray(validation.as_real(name, value), float) for name, value in columns.items()
    }
    first_name, shape = next((name, array.shape) for name, array in arrays.items())
    if len(shape) != 1:
        raise ValueError(f"{first_name} has shape {shape}: expected a vector")
    for name, array in arrays.items():
        validation.check_scalar_or_shape(name, array, shape, first_name)
    return [np.broadcast_to(array, shape) for array in arrays.values()]
