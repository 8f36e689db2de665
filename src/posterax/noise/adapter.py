"""Conversion of NumPyro distributions to noise models."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax.noise.base import Noise
from posterax.noise.custom import Custom
from posterax.noise.decomposable import Cauchy, IndependentT
from posterax.noise.gaussian import Gaussian
from posterax.noise.laplace import Laplace
from posterax.utils import numpyro_compat, validation
from posterax.utils.pytree import Static, is_traced

_SCALE_FAMILIES: dict[str, Callable[..., Noise]] = {
    "Normal": Gaussian,
    "Laplace": Laplace,
    "Cauchy": Cauchy,
}


def as_noise(name: str, noise: object) -> Noise:
    """Return the argument called `name` as a `Noise`, converting a NumPyro distribution."""
    if numpyro_compat.is_distribution(noise):
        return from_numpyro(noise)
    if not isinstance(noise, Noise):
        raise TypeError(
            f"{name} must be a noise such as posterax.noise.Gaussian(0.1), got {noise!r:.60}"
        )
    return noise


def from_numpyro(distribution: Any) -> Noise:
    """Convert a continuous NumPyro distribution to additive noise.

        log p(y | signal) = distribution.log_prob(y - signal)

    `Problem` and `weigh` call this function on NumPyro arguments. A zero-centred distribution
    with an equivalent in `posterax.noise` becomes that class, and uses its specialized kernel.

    Args:
        distribution: the distribution of the residual y - signal. Either it is scalar and applies
            to every channel, or it has the shape of a signal.

    Returns:
        The equivalent `Noise`.

    Examples:
        >>> import numpyro.distributions as dist
        >>> round(float(from_numpyro(dist.Exponential(2)).log_density([1.0], [0.5])), 4)
        -0.3069
    """
    (name, base), shape = numpyro_compat.unwrap_distribution(distribution), distribution.shape()
    if base.is_discrete:
        raise TypeError(
            f"NumPyro's {type(base).__name__} is discrete, but the distribution of y - signal "
            "must be continuous. For counts use posterax.noise.Poisson or posterax.noise.Custom."
        )
    loc = getattr(base, "loc", 1)
    if not is_traced(loc) and not np.any(loc):
        if name in _SCALE_FAMILIES:
            return _SCALE_FAMILIES[name](jnp.broadcast_to(base.scale, shape))
        if name == "StudentT" and np.size(base.df) == 1:
            return IndependentT(jnp.reshape(base.df, ()), jnp.broadcast_to(base.scale, shape))
        if name == "MultivariateNormal" and len(shape) == 1:
            return Gaussian(cov=base.covariance_matrix)
    return Custom(
        Partial(_compute_log_density, base, Static(shape)),
        Partial(_sample_observation, base, Static(shape)),
    )


def _compute_log_density(distribution: Any, shape: Static, y: Array, signal: Array) -> Array:
    _check_shape(shape.value, signal)
    with numpyro_compat.use_standard_promotion():
        residual = y - signal
        is_outside = ~_is_in_support(distribution, residual)
        event_mask = is_outside.reshape(is_outside.shape + (1,) * distribution.event_dim)
        feasible = distribution.support.feasible_like(residual)
        terms = distribution.log_prob(jnp.where(event_mask, feasible, residual))
        is_nan = jnp.isnan(residual).any(axis=tuple(range(-distribution.event_dim, 0)))
        terms = jnp.where(is_nan, jnp.nan, jnp.where(is_outside, -jnp.inf, terms))
        return terms.sum() if distribution.event_dim else terms


def _sample_observation(distribution: Any, shape: Static, key: Array, signal: Array) -> Array:
    _check_shape(shape.value, signal)
    with numpyro_compat.use_standard_promotion():
        batch_shape = signal.shape[: signal.ndim - distribution.event_dim]
        return signal + distribution.expand(batch_shape).sample(key)


def _is_in_support(distribution: Any, value: Array) -> Array:
    """Also check the base distribution: NumPyro's support is only that of the last transform."""
    is_inside = distribution.support(value)
    distribution = numpyro_compat.unwrap_distribution(distribution)[1]
    if hasattr(distribution, "transforms"):
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        is_in_base = _is_in_support(distribution.base_dist, value)
        is_inside &= is_in_base.all(axis=tuple(range(is_inside.ndim, is_in_base.ndim)))
    return is_inside


def _check_shape(shape: tuple[int, ...], signal: Array) -> None:
    if shape:
        validation.check_same_shape("the noise's distribution", shape, signal.shape, "the signal")
