"""Borehole climatology: ground surface temperature history from a temperature-depth log."""

import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from posterax import noise, priors
from posterax.examples.base import Example, validate_columns
from posterax.model.problem import Problem
from posterax.utils import validation

DIFFUSIVITY = 31.5576  # thermal diffusivity in m^2 per year, equal to 1e-6 m^2 / s
_MIN_DEPTH_COUNT = 3  # the projection removes two degrees of freedom


def borehole(
    depth: ArrayLike,
    temperature: ArrayLike,
    scale: ArrayLike = 0.05,
    *,
    alpha: float = 2.0,
    span: float = 500.0,
    steps: int = 32,
    volatility: float = 1.0,
    diffusivity: float = DIFFUSIVITY,
) -> Example:
    """Build the problem of inferring past surface temperature from a borehole log.

        T(z) = T0 + G z + sum_j jump_j erfc(z / (2 sqrt(diffusivity years_j))) + noise

    The unknown is the surface temperature anomaly in kelvin at `borehole_years(span, steps)`: a
    piecewise constant Brownian path that starts from zero `span` years before logging. The data are
    projected onto the orthogonal complement of span(1, z), which removes T0 and G exactly.

    Args:
        depth: the depths of the readings, in metres.
        temperature: the readings, in degrees Celsius or kelvin. NaN marks a missing reading.
        scale: the noise scale in kelvin, a scalar or one value per depth.
        alpha: 2 for Gaussian noise, less for `SubGaussian(alpha, scale)`.
        span: the length of the history, in years.
        steps: the number of time steps in the history.
        volatility: the prior standard deviation after a century, in kelvin.
        diffusivity: the thermal diffusivity, in square metres per year.

    Returns:
        An `Example` whose `y` has two channels fewer than there are readings.

    Examples:
        >>> import jax
        >>> depth, temperature, history = simulated_log(jax.random.key(0))
        >>> problem, y = borehole(depth, temperature)
        >>> depth.shape, y.shape, problem.prior.dim
        ((30,), (28,), 32)
    """
    validate_columns(temperature=temperature)
    depth, temperature, scale = validate_columns(depth=depth, temperature=temperature, scale=scale)
    validation.as_non_negative("depth", depth)
    validation.as_observations("temperature", temperature)
    validation.as_positive("scale", scale)
    is_observed = ~np.isnan(temperature)
    depth, temperature, scale = depth[is_observed], temperature[is_observed], scale[is_observed]
    if np.unique(depth).size < _MIN_DEPTH_COUNT:
        raise ValueError("temperature must have readings at three depths or more")

    # Choose the orthonormal basis of the complement in which the noise is uncorrelated.
    basis = scipy.linalg.null_space(np.stack([np.ones_like(depth), depth - depth.mean()]))
    variances, rotation = np.linalg.eigh((basis.T * scale**2) @ basis)
    projection = (basis @ rotation).T
    sd = np.sqrt(variances)
    noise_model = noise.Gaussian(sd) if alpha == 2 else noise.SubGaussian(alpha, sd)
    forward = projection @ _compute_response_matrix(depth, borehole_years(span, steps), diffusivity)
    return Example(
        Problem(_build_history_prior(span, steps, volatility), forward, noise_model),
        projection @ temperature,
    )


def borehole_years(span: float = 500.0, steps: int = 32) -> np.ndarray:
    """Compute the time grid of the `borehole` history.

    Args:
        span: the length of the history, in years.
        steps: the number of time steps.

    Returns:
        The start of each step in years before logging, oldest first.

    Examples:
        >>> borehole_years(100, 2).tolist()
        [75.0, 25.0]
    """
    validation.as_positive_scalar("span", span)
    steps = validation.as_count("steps", steps)
    return span * (1 - (np.arange(steps) + 0.5) / steps)


def simulated_log(key: Array, scale: float = 0.05) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate a borehole log from the default prior of `borehole`.

    Args:
        key: a JAX random key.
        scale: the standard deviation of the Gaussian noise, in kelvin.

    Returns:
        30 depths from 10 m to 300 m, the temperatures at those depths, and the true history.

    Examples:
        >>> import jax
        >>> [array.shape for array in simulated_log(jax.random.key(0))]
        [(30,), (30,), (32,)]
    """
    depth = np.linspace(10.0, 300.0, 30)
    response = _compute_response_matrix(depth, borehole_years(), DIFFUSIVITY)
    problem = Problem(_build_history_prior(500.0, 32, 1.0), response, noise.Gaussian(scale))
    history, anomaly = problem.simulate(key)
    return depth, 12.0 + 0.025 * depth + np.asarray(anomaly), np.asarray(history)


def _build_history_prior(span: float, steps: int, volatility: float) -> priors.Brownian:
    validation.as_positive("volatility", volatility)
    return priors.Brownian(np.arange(1, steps + 1) * span / steps / 100, volatility)


def _compute_response_matrix(
    depth: np.ndarray, years: np.ndarray, diffusivity: float
) -> np.ndarray:
    """Compute the temperature response at each depth to a unit anomaly in each time step."""
    validation.as_positive_scalar("diffusivity", diffusivity)
    step_responses = scipy.special.erfc(depth[:, None] / (2 * np.sqrt(diffusivity * years)))
    return -np.diff(step_responses, axis=1, append=0.0)
