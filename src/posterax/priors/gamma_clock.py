"""The integral of a Gamma process: the clock of subordinated noise (Lasanen, section 5.5)."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.priors.base import Prior
from posterax.priors.gamma import Gamma
from posterax.utils import validation


class GammaClock(Prior):
    """An increasing clock whose rate is a Gamma process that starts from `initial_rate`.

        clock(t) = integral_0^t (initial_rate + G(s)) ds,    G(s) ~ Gamma(shape s, scale)

    `posterax.noise.Brownian(clock)` is then Brownian motion with this random time change.

    Args:
        times: the times at which a draw gives the clock, positive and increasing.
        initial_rate: the rate at time zero, positive.
        shape: the shape parameter of the increment of G over one unit of time.
        scale: its scale parameter.
        intervals: the number of equal intervals up to the last time. On each, G is constant at
            its value at the midpoint.

    Examples:
        >>> GammaClock([0.5, 1, 2], 1, shape=4, scale=0.5, intervals=8).dim
        8
    """

    def __init__(
        self,
        times: ArrayLike,
        initial_rate: ArrayLike,
        shape: ArrayLike,
        scale: ArrayLike,
        *,
        intervals: int = 16,
    ) -> None:
        validation.as_time_steps("times", times)
        self.times = validation.as_positive("times", times)
        self.initial_rate = validation.as_positive_scalar("initial_rate", initial_rate)
        self.dim = validation.as_count("intervals", intervals, minimum=2)
        scale = validation.as_positive_scalar("scale", scale)
        validation.as_positive_scalar("shape", shape)
        end_time = validation.as_real("times", times)[-1].astype(float)
        interval_shape = validation.as_real("shape", shape).astype(float) * end_time / self.dim
        self.first_increment = Gamma(interval_shape / 2, scale, size=1)
        self.increments = Gamma(interval_shape, scale, size=self.dim - 1)

    def transform(self, z: Array) -> Array:
        increments = self.first_increment.transform(z[:1]), self.increments.transform(z[1:])
        rates = self.initial_rate + jnp.cumsum(jnp.concatenate(increments))
        interval_length = self.times[-1] / self.dim
        knots = interval_length * jnp.arange(self.dim + 1, dtype=float)
        return jnp.interp(self.times, knots, interval_length * jnp.pad(jnp.cumsum(rates), (1, 0)))
