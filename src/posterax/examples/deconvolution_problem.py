"""Deconvolution: a function on [0, 1], from blurred readings at irregular locations."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax import priors
from posterax.examples.base import Example, build_example, validate_columns
from posterax.model.problem import Problem
from posterax.noise import Noise
from posterax.utils import validation


def deconvolution(
    places: ArrayLike,
    readings: ArrayLike | None,
    noise: Noise,
    *,
    width: float = 0.03,
    coefficients: int = 128,
    saturating: bool = True,
    key: Array | None = None,
) -> Example:
    """Build the problem of inferring a function's cosine coefficients x from blurred readings.

        blurred(t) = sum_j x_j exp(-(pi j width)^2 / 2) cos(pi j t),    x_j ~ N(0, 1 / (1 + j))

    Args:
        places: the sensor locations, in [0, 1].
        readings: one value per location, or None to simulate them with `key`.
        noise: the noise model of the readings.
        width: the standard deviation of the Gaussian blur.
        coefficients: the number of cosine coefficients.
        saturating: whether the sensors measure tanh(blurred), instead of blurred.
        key: a JAX random key, only if `readings` is None.

    Returns:
        An `Example` with one channel per location.

    Examples:
        >>> import jax, posterax as pax
        >>> noise = pax.noise.Laplace(0.02)
        >>> deconvolution([0.1, 0.5, 0.6], None, noise, key=jax.random.key(0)).y.shape
        (3,)
    """
    (places,) = validate_columns(places=places)
    validation.as_probability("places", places)
    validation.as_scalar("width", validation.as_non_negative("width", width))
    frequencies = np.pi * np.arange(validation.as_count("coefficients", coefficients))
    blur = np.cos(np.outer(places, frequencies)) * np.exp(-((frequencies * width) ** 2) / 2)
    forward = Partial(_apply_saturating_blur, jnp.asarray(blur, float)) if saturating else blur
    problem = Problem(priors.Gaussian(0.0, 1 / (1 + np.arange(frequencies.size))), forward, noise)
    return build_example(problem, readings, key)


def _apply_saturating_blur(blur: Array, x: Array) -> Array:
    return jnp.tanh(blur @ x)
