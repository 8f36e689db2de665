"""Transformed priors: deterministic functions of another prior, with the same white noise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.pytree import PyTree, as_pytree_function


class Mapped(Prior):
    """The distribution of `fn(x)`, for x drawn from `prior`.

    Args:
        prior: the prior of x.
        fn: a JAX function from one x to an array or a pytree of arrays.

    Examples:
        >>> import posterax as pax
        >>> Mapped(pax.priors.Brownian([1, 5]), jnp.square)([1, 1]).tolist()
        [1.0, 9.0]
    """

    def __init__(self, prior: Prior, fn: Callable[[PyTree], PyTree]) -> None:
        self.prior = as_prior("prior", prior)
        self.fn = as_pytree_function("fn", fn)
        self.dim = self.prior.dim

    def transform(self, z: Array) -> PyTree:
        return call_traced("the prior's fn", self.fn, self.prior.transform(z))


class Exponentiated(Mapped):
    """The distribution of median * exp(x): log-normal, if `prior` is a centred Gaussian.

    Args:
        prior: the prior of x.
        median: the positive multiplier.

    Examples:
        >>> import posterax as pax
        >>> float(Exponentiated(pax.priors.Normal(), median=3)([0]))
        3.0
    """

    def __init__(self, prior: Prior, median: ArrayLike = 1.0) -> None:
        super().__init__(
            prior, Partial(_scale_exponential, validation.as_positive("median", median))
        )


class Clipped(Mapped):
    """The distribution of clip(x, low, high).

    Args:
        prior: the prior of x.
        low: the scalar lower bound.
        high: the scalar upper bound, greater than `low`.

    Examples:
        >>> import posterax as pax
        >>> Clipped(pax.priors.Normal(size=2), low=0)([-1, 2]).tolist()
        [0.0, 2.0]
    """

    def __init__(self, prior: Prior, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> None:
        lower = validation.as_real("low", low).astype(float)
        upper = validation.as_real("high", high).astype(float)
        width = validation.as_scalar(
            "high - low",
            validation.as_constrained("high - low", upper - lower, _is_positive, "positive"),
        )
        lower = jnp.where(width > 0, jnp.asarray(lower, float), jnp.nan)
        super().__init__(prior, Partial(jnp.clip, min=lower, max=jnp.asarray(upper, float)))


class LevelSet(Mapped):
    """A piecewise constant field: `values[k]` where x exceeds exactly k of the `thresholds`.

    Args:
        prior: the prior of the level-set function x.
        thresholds: a strictly increasing vector, or a scalar.
        values: a vector with one more entry than `thresholds`.

    Examples:
        >>> import posterax as pax
        >>> LevelSet(pax.priors.Normal(size=3), [0, 1], [5, 6, 7])([-1, 2, 0.5]).tolist()
        [5.0, 7.0, 6.0]
    """

    def __init__(self, prior: Prior, thresholds: ArrayLike, values: ArrayLike) -> None:
        thresholds = validation.as_finite("thresholds", thresholds).ravel()
        values = validation.as_finite("values", values)
        validation.check_same_shape(
            "values", values.shape, (thresholds.size + 1,), "the intervals between thresholds"
        )
        steps = validation.as_positive("the steps of thresholds", jnp.diff(thresholds))
        # Under tracing, invalid thresholds give NaN steps, which propagate to the values.
        super().__init__(prior, Partial(_select_level, thresholds, values + 0 * steps.sum()))


class Discretized(Prior):
    """A linear discretization of a gridded prior, evaluated on the original grid.

    Args:
        prior: a prior whose draws are arrays.
        cells: the number of equal cells along each axis. It must divide each axis's length.
        kind: "average" replaces x by its mean in each cell. "linear" interpolates between the last
            values of the cells, starting from zero, for paths such as `NestedBrownian`.

    Examples:
        >>> import posterax as pax
        >>> Discretized(pax.priors.Normal(size=4), 2, "linear")([9, 2, 9, 4]).tolist()
        [1.0, 2.0, 3.0, 4.0]
    """

    static = ("dim", "cells", "kind")  # type: ignore[assignment]

    def __init__(self, prior: Prior, cells: int, kind: str = "average") -> None:
        if kind not in ("average", "linear"):
            raise ValueError(f"kind must be 'average' or 'linear', got {kind!r}")
        self.prior = prior = as_prior("prior", prior)
        self.dim = prior.dim
        self.cells, self.kind = validation.as_count("cells", cells), kind
        shape = jax.eval_shape(prior, np.zeros(prior.dim, np.float32)).shape
        if not shape or any(size % self.cells for size in shape):
            raise ValueError(f"cells must divide the prior's shape {shape}, got {cells}")

    def transform(self, z: Array) -> Array:
        x = self.prior.transform(z)
        for _ in x.shape:  # each iteration discretizes the leading axis, then moves it last
            cell_values = x.reshape(self.cells, len(x) // self.cells, -1)
            if self.kind == "average":
                cell_values = jnp.broadcast_to(
                    cell_values.mean(axis=1, keepdims=True), cell_values.shape
                )
            else:
                ends, cell_size = cell_values[:, -1:], cell_values.shape[1]
                starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
                fractions = jnp.arange(1, cell_size + 1, dtype=float)[None, :, None] / cell_size
                cell_values = starts + fractions * (ends - starts)
            x = jnp.moveaxis(cell_values.reshape(x.shape), 0, -1)
        return x


def _scale_exponential(median: Array, x: Array) -> Array:
    return median * jnp.exp(x)


def _is_positive(x: Array) -> Array:
    return x > 0


def _select_level(thresholds: Array, values: Array, x: Array) -> Array:
    result = jnp.where(jnp.isnan(x), x, values[0])
    for threshold, value in zip(thresholds, values[1:], strict=True):
        result = jnp.where(x > threshold, value, result)
    return result
