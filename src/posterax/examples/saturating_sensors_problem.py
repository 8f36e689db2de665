"""A nonlinear test problem of configurable size: a cosine series observed through tanh."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from posterax import priors
from posterax.examples.base import Example
from posterax.model.problem import Problem
from posterax.noise import Noise
from posterax.utils import validation


def saturating_sensors(
    key: Array, noise: Noise, coefficients: int = 16, channels: int = 16
) -> Example:
    """Simulate the problem of inferring cosine coefficients x from saturating sensors.

        y_i = tanh(sum_j x_j cos(pi j t_i)) + noise,    x_j ~ N(0, 1 / (1 + j)),    t_i ~ U(0, 1)

    Args:
        key: a JAX random key for the sensor locations t_i and the data.
        noise: the noise model of the readings.
        coefficients: the number of cosine coefficients.
        channels: the number of sensors.

    Returns:
        An `Example` with simulated data.

    Examples:
        >>> import posterax as pax
        >>> saturating_sensors(jax.random.key(0), pax.noise.Laplace(0.5), 8, 20).y.shape
        (20,)
    """
    location_key, data_key = jax.random.split(validation.as_key(key))
    locations = jax.random.uniform(location_key, (validation.as_count("channels", channels), 1))
    orders = np.arange(validation.as_count("coefficients", coefficients))
    forward = Partial(_compute_readings, jnp.cos(np.pi * locations * orders[None, :].astype(float)))
    problem = Problem(priors.Gaussian(0.0, 1 / (1 + orders)), forward, noise)
    return Example(problem, problem.simulate(data_key)[1])


def _compute_readings(basis: Array, x: Array) -> Array:
    return jnp.tanh(basis @ x)
