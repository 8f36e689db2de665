"""A likelihood times the density factor of a `Reweighted` prior."""

from dataclasses import dataclass
from typing import Self

from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.base import Noise


@dataclass(eq=False)
class ReweightedNoise(Noise):
    """The noise at one x. Samplers treat the prior's factor at x as a part of the likelihood."""

    noise: Noise
    log_factor: Array

    def log_density(self, y: ArrayLike, signal: ArrayLike) -> Array:
        return self.noise.log_density(y, signal) + self.log_factor

    def sample(self, key: Array, signal: ArrayLike) -> Array:
        return self.noise.sample(key, signal)

    def check_signal(self, signal: Array) -> None:
        self.noise.check_signal(signal)

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        return self._replace(noise=self.noise.trace_user_code(shape))
