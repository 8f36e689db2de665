"""Base classes for noise that is a linear map of a standard distribution, and its profiles."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from posterax.noise.base import ArrayOrNumPy, BoolScalar, CentredNoise, Likelihood
from posterax.noise.whitening import Whitener, Whitening
from posterax.utils.pytree import FrozenPyTree


class Profile(Protocol):
    """A log-density as a decreasing function of the misfit q. It must be a pytree."""

    def log_density(self, q: Array) -> Array: ...

    def compute_difference(self, q0: Array, change: Array, q: Array) -> Array:
        """Compute log_density(q) - log_density(q0), given `change`, an accurate q - q0."""


@dataclass(eq=False)
class LinearProfile(FrozenPyTree):
    """A log-density that is affine in the misfit q."""

    static = ("slope",)

    intercept: Array
    slope: float

    def log_density(self, q: Array) -> Array:
        return self.intercept + self.slope * q

    def compute_difference(self, q0: Array, change: Array, q: Array) -> Array:
        return self.slope * change


class WhitenedNoise(CentredNoise):
    """Additive noise that is a linear map of a standard distribution.

    The misfit is the sum of a `penalty` on each whitened residual, and the log-density is a
    `profile` of the misfit. The specialized kernels use these parts separately.
    """

    whitening: Whitening

    @abstractmethod
    def penalty(self, residual: Array) -> Array:
        """Compute each residual's misfit. If `is_regular`: 0 at 0, even, increasing in |r|."""

    @property
    def is_regular(self) -> bool:
        """Whether `penalty` is regular and `profile` smooth, as `weigh`'s batched kernel needs."""
        return True

    @property
    def missing_data_rule(self) -> str | None:
        return self.whitening.missing_data_rule

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        self.whitening.check_shape(observed.shape)
        return self.whitening.can_marginalize(observed.ravel())

    @abstractmethod
    def profile(self, size: int, count: Array) -> Profile:
        """Build the profile for `count` observed channels out of `size`."""

    @property
    def has_linear_profile(self) -> bool:
        return True

    @abstractmethod
    def standard_sample(self, key: Array, size: int) -> Array:
        """Draw one whitened noise vector of length `size`."""

    @abstractmethod
    def build_likelihood(self, centre: Array, whitener: Whitener, residual: Array) -> Likelihood:
        """Build the likelihood centred on `centre`, whose whitened residual is `residual`."""

    def draw_observation(self, key: Array, signal: Array) -> Array:
        self.whitening.check_shape(signal.shape)
        white = self.standard_sample(key, signal.size)
        return signal + self.whitening.colour_noise(white).reshape(signal.shape)

    def compute_misfit(self, y: Array, signal: Array) -> Array:
        return jnp.sum(self.penalty(compute_whitened_residual(self.whitening, y, signal)[1]))

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        return self.build_likelihood(centre, *compute_whitened_residual(self.whitening, y, centre))


def compute_whitened_residual(
    whitening: Whitening, y: Array, signal: Array
) -> tuple[Whitener, Array]:
    """Return the whitener for the observed channels of `y`, and the whitened y - signal."""
    whitening.check_shape(y.shape)
    whitener = whitening.build_whitener(~jnp.isnan(y).ravel())
    return whitener, whitener((y - signal).reshape(1, -1), 0)[0]


class WhitenedLikelihood(Likelihood):
    """A likelihood that stores the whitened residual at its centre."""

    whitener: Whitener
    residual: Array

    def whiten_steps(self, signals: Array, axis: int) -> tuple[Array, Array]:
        """Return the centre's residual and the whitened step from the centre to each signal.

        Subtraction precedes whitening, which preserves the precision of small steps.
        """
        steps = self.whitener(signals - jnp.expand_dims(self.centre.ravel(), axis), axis)
        return jnp.expand_dims(self.residual, axis), steps

    def estimate_rounding_error(self) -> Array:
        return self.whitener.estimate_rounding_error(self.centre)
