"""The radial (Cameron-Martin) kernel, for densities that depend only on the whitened norm."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import jax.numpy as jnp
from jax import Array

from posterax.noise.base import Likelihood
from posterax.noise.whitened import Profile, WhitenedLikelihood, WhitenedNoise
from posterax.noise.whitening import DenseWhitening, DiagonalWhitening, Whitener, Whitening
from posterax.utils import validation


class RadialNoise(WhitenedNoise):
    """Base class of elliptical noises, whose misfit is the squared whitened norm."""

    def penalty(self, residual: Array) -> Array:
        return residual * residual

    def build_likelihood(self, centre: Array, whitener: Whitener, residual: Array) -> Likelihood:
        profile = self.profile(residual.size, whitener.dimension)
        q0 = jnp.sum(residual * residual)
        offset = profile.log_density(q0) - whitener.log_det
        return RadialLikelihood(centre, offset, whitener, residual, q0, profile)


@dataclass(eq=False)
class RadialLikelihood(WhitenedLikelihood):
    """Evaluates the profile relative to `q0`, the misfit at the centre."""

    centre: Array
    offset: Array
    whitener: Whitener
    residual: Array
    q0: Array
    profile: Profile

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        residual, steps = self.whiten_steps(signals, axis)
        change = self.whitener.sum_channels(steps * (steps - 2 * residual), axis)
        q = self.whitener.sum_channels((residual - steps) ** 2, axis)
        return self.profile.compute_difference(self.q0, change, q)


def is_gaussian(noise: object) -> TypeGuard[RadialNoise]:
    return isinstance(noise, RadialNoise) and noise.has_linear_profile


def build_whitening(scale: Any, cov: Any) -> Whitening:
    """Build a whitening. `cov` is a matrix, or a Gaussian noise whose whitening is reused."""
    validation.check_scale_or_cov(scale, cov)
    if is_gaussian(cov):
        return cov.whitening
    return DiagonalWhitening(scale) if cov is None else DenseWhitening(cov)
