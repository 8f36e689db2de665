"""Edge-preserving priors on the differences between neighbouring pixels."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.numerics.kinks import mark_kink
from posterax.priors.base import Prior
from posterax.priors.reweighted import Reweighted
from posterax.utils import validation
from posterax.utils.pytree import PyTree


class LaplaceMRF(Reweighted):
    """A Markov random field with Laplace differences, also called anisotropic total variation.

        log_factor(x) = -sum |x_i - x_j| / scale,    over neighbours i, j along each axis

    As for any `Reweighted` prior, the evidence lacks a normalizing constant.

    Args:
        base: a prior whose draws are arrays, such as a wide `Normal` for each pixel.
        scale: the scale of the differences.

    Examples:
        >>> import posterax as pax
        >>> prior = LaplaceMRF(pax.priors.Normal(size=(2, 2)), 0.5)
        >>> float(prior.log_factor(jnp.eye(2)))
        -8.0
    """

    def __init__(self, base: Prior, scale: ArrayLike) -> None:
        super().__init__(base, _bind_parameter(_compute_laplace_factor, "scale", scale))


class CauchyMRF(Reweighted):
    """A Markov random field with Cauchy differences, which favours a few large jumps.

        log_factor(x) = -sum log(1 + (x_i - x_j)^2 / scale^2),    over neighbours along each axis

    It is not log-concave, so the posterior can have many modes. As for any `Reweighted` prior, the
    evidence lacks a normalizing constant.

    Args:
        base: a prior whose draws are arrays, such as a wide `Normal` for each pixel.
        scale: the scale of the differences.

    Examples:
        >>> import posterax as pax
        >>> prior = CauchyMRF(pax.priors.Normal(size=2), 1.0)
        >>> round(float(prior.log_factor(jnp.arange(2.0))), 4)
        -0.6931
    """

    def __init__(self, base: Prior, scale: ArrayLike) -> None:
        super().__init__(base, _bind_parameter(_compute_cauchy_factor, "scale", scale))


class TotalVariationField(Reweighted):
    """Isotropic total variation, from forward differences that are zero at the far boundary.

        log_factor(x) = -strength sum_i |grad x|_i

    As for any `Reweighted` prior, the evidence lacks a normalizing constant.

    Args:
        base: a prior whose draws are arrays, such as a wide `Normal` for each pixel.
        strength: the inverse scale of the differences.

    Examples:
        >>> import posterax as pax
        >>> prior = TotalVariationField(pax.priors.Normal(size=(2, 2)), 1.0)
        >>> float(prior.log_factor(jnp.array([[0.0, 3.0], [4.0, 3.0]])))
        -6.0
    """

    def __init__(self, base: Prior, strength: ArrayLike) -> None:
        super().__init__(base, _bind_parameter(_compute_variation_factor, "strength", strength))


def _bind_parameter(function: Callable[..., Array], name: str, value: ArrayLike) -> Partial:
    return Partial(function, validation.as_positive_scalar(name, value))


def _compute_differences(x: PyTree) -> list[Array]:
    """Return the forward differences along each axis, each with the shape of `x`."""
    if not isinstance(x, Array) or not x.ndim:
        raise TypeError(f"base must give an array with one or more axes, got {x!r:.60}")
    return [
        jnp.pad(jnp.diff(x, axis=axis), [(0, int(i == axis)) for i in range(x.ndim)])
        for axis in range(x.ndim)
    ]


def _compute_laplace_factor(scale: Array, x: Array) -> Array:
    differences = [part / scale for part in _compute_differences(x)]
    return -jnp.sum(sum(mark_kink(abs(part), part) for part in differences))


def _compute_cauchy_factor(scale: Array, x: Array) -> Array:
    return -jnp.sum(sum(jnp.log1p((part / scale) ** 2) for part in _compute_differences(x)))


def _compute_variation_factor(strength: Array, x: Array) -> Array:
    squares = sum((strength * part) ** 2 for part in _compute_differences(x))
    # The offset gives a zero derivative, not NaN, where the image is flat.
    norms = jnp.sqrt(squares + jnp.finfo(x.dtype).tiny)
    return -jnp.sum(mark_kink(norms, norms))
