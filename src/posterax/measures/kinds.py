"""Measure types other than priors and ensembles, and the two standard base measures."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.priors.base import Prior
from posterax.results.ensemble import Ensemble
from posterax.tracing.user_code import call_scalar, call_traced
from posterax.utils import validation
from posterax.utils.pytree import (
    FrozenPyTree,
    PyTree,
    Static,
    as_pytree_function,
    is_traced,
    ravel_tree,
)

LEBESGUE = Static("Lebesgue measure, in the coordinates of x")
COUNTING = Static("counting measure")


class EmptyIntersectionError(ValueError):
    """Raised when two intersected measures have no mass in common."""


class Density(FrozenPyTree):
    """A measure with a density in the coordinates of x, with respect to Lebesgue measure.

    Args:
        log_density: a JAX function of x. It may return -inf, and need not be normalized.

    Examples:
        >>> float(Density(lambda x: -x * x / 2).log_density(2.0))
        -2.0
    """

    def __init__(self, log_density: Callable[[PyTree], Array]) -> None:
        self.function = as_pytree_function("log_density", log_density)

    def log_density(self, x: PyTree) -> Array:
        """Evaluate the unnormalized log-density at `x`."""
        return call_scalar("log_density", self.function, x)


class Relative(FrozenPyTree):
    """A measure given by its density with respect to an unspecified base measure.

    Intersecting with it only reweights, so the result does not depend on the base measure.

    Args:
        log_factor: a JAX function of x that returns the log of that density.

    Examples:
        >>> float(Relative(lambda x: -x).log_factor(3.0))
        -3.0
    """

    def __init__(self, log_factor: Callable[[PyTree], Array]) -> None:
        self.function = as_pytree_function("log_factor", log_factor)

    def log_factor(self, x: PyTree) -> Array:
        """Evaluate the log-density with respect to the base measure at `x`."""
        return call_scalar("log_factor", self.function, x)


class Set(Relative):
    """The base measure, restricted to a set.

    Args:
        contains: a JAX predicate that is true for the x in the set.

    Examples:
        >>> 2.0 in Set(lambda x: x > 1)
        True
    """

    def __init__(self, contains: Callable[[PyTree], Array]) -> None:
        super().__init__(Partial(_compute_log_indicator, as_pytree_function("contains", contains)))

    def __contains__(self, x: PyTree) -> bool:
        return bool(self.log_factor(x) == 0)


class Discrete(Ensemble):
    """A measure on finitely many atoms. Unlike an ensemble, it has no Monte Carlo error.

    Args:
        points: an array, or a pytree of arrays, with one point for each index of the first axis.
            Equal points are merged.
        weights: non-negative and unnormalized. By default equal, which represents a finite set.

    Examples:
        >>> Discrete([1, 2, 1], [1, 2, 5]).probabilities.round(2).tolist()
        [0.75, 0.25]
    """

    def __init__(self, points: PyTree, weights: ArrayLike | None = None) -> None:
        if is_traced((points, weights)):
            raise TypeError("Discrete merges equal points on the host: under jit, use Ensemble")
        points, log_weights = validation.as_array_tree("points", points), None
        if weights is not None:
            validation.as_non_negative("weights", weights)
            with np.errstate(divide="ignore"):
                log_weights = np.log(np.asarray(weights, float))
        vars(self).update(vars(Discrete.from_ensemble(Ensemble(points, log_weights))))

    @staticmethod
    def from_ensemble(ensemble: Ensemble) -> "Discrete":
        """Merge equal draws, drop those of zero weight, and sort the rest lexicographically."""
        log_weights = np.asarray(ensemble.log_weights, float)
        if log_weights.ndim > 1:
            raise ValueError(
                f"weights have shape {log_weights.shape}: expected one value per point"
            )
        support = np.flatnonzero(log_weights > -np.inf)
        leaves = [
            np.asarray(leaf, float)[support].reshape(support.size, -1)
            for leaf in jax.tree.leaves(ensemble.values)
        ]
        points = np.hstack(leaves) + 0.0  # converts -0.0 to 0.0
        validation.as_constrained("the points", points, lambda x: x == x, "numbers")
        order = np.lexsort(points.T[::-1]) if points.shape[1] > 1 else np.argsort(points[:, 0])
        points, support = points[order], support[order]
        group_starts = np.flatnonzero(np.append(True, (points[1:] != points[:-1]).any(axis=1)))
        log_masses = np.logaddexp.reduceat(log_weights[support], group_starts)
        values = jax.tree.map(
            lambda leaf: jnp.asarray(np.asarray(leaf)[support[group_starts]]), ensemble.values
        )
        log_probabilities = jnp.asarray(log_masses - np.logaddexp.reduce(log_masses), float)
        return object.__new__(Discrete)._replace(values=values, log_weights=log_probabilities)

    @property
    def probabilities(self) -> Array:
        """The probability of each atom in `values`."""
        return jnp.exp(self.log_weights)

    def log_density(self, x: PyTree) -> Array:
        """Evaluate the log-density with respect to counting measure at `x`, by binary search."""
        point_leaves, point_count = jax.tree.leaves(self.values), len(self)
        x_leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(x)]
        if [leaf.shape for leaf in x_leaves] != [leaf.shape[1:] for leaf in point_leaves]:
            raise ValueError("x must have the same shapes as a point of the discrete measure")

        def compare_point(index: Array) -> Array:
            """Return the sign of point - x at the first entry in which they differ."""
            with jax.numpy_dtype_promotion("standard"):
                pairs = [
                    (leaf[index], value) for leaf, value in zip(point_leaves, x_leaves, strict=True)
                ]
                signs = ravel_tree(
                    [jnp.where(a == b, 0, jnp.where(a > b, 1, -1)) for a, b in pairs]
                )
            return signs[jnp.argmax(signs != 0)]

        index = jnp.int32(0)
        for bit in reversed(range(point_count.bit_length())):
            candidate = jnp.minimum(index + 2**bit, point_count - 1)
            index = jnp.where(compare_point(candidate) <= 0, candidate, index)
        return jnp.where(compare_point(index) == 0, self.log_weights[index], -jnp.inf)


@dataclass(eq=False)
class Weighted(FrozenPyTree):
    """The distribution of `report(x)`, for x from `prior` reweighted by `factor`.

    `intersection` returns it for a prior, and `estimate` samples from it.

    Attributes:
        prior: the distribution of x before reweighting.
        factor: the unnormalized density with respect to `prior`.
        report: the output function of x.

    Examples:
        >>> import posterax as pax
        >>> measure = pax.measures.conditional(pax.priors.Normal(), lambda x: x > 1)
        >>> isinstance(measure, Weighted)
        True
    """

    prior: Prior
    factor: Relative
    report: Callable[[PyTree], PyTree]


def _compute_log_indicator(contains: Callable[[PyTree], Array], x: PyTree) -> Array:
    """Return 0 inside the set. Outside it, return -inf, or NaN if `x` contains NaN."""
    is_inside = validation.as_boolean("the event", call_traced("the event", contains, x))
    return jnp.where(is_inside, 0.0, jnp.where(jnp.isnan(ravel_tree(x)).any(), jnp.nan, -jnp.inf))
