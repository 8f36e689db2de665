"""The product kernel, for noise whose whitened coefficients are independent."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from posterax.noise.base import Likelihood
from posterax.noise.whitened import LinearProfile, Profile, WhitenedLikelihood, WhitenedNoise
from posterax.noise.whitening import Whitener


class ProductNoise(WhitenedNoise):
    """Base class of noises with i.i.d. whitened coefficients."""

    log_peak: Any  # each whitened coefficient has the log-density log_peak - penalty

    def profile(self, size: int, count: Array) -> Profile:
        return LinearProfile(self.log_peak * count.astype(float), -1.0)

    def compute_log_density_change(self, residual: Array, step: Array) -> Array:
        """Compute the change in each coefficient's log-density when its signal moves by `step`."""
        return self.penalty(residual) - self.penalty(residual - step)

    def build_likelihood(self, centre: Array, whitener: Whitener, residual: Array) -> Likelihood:
        profile = self.profile(residual.size, whitener.dimension)
        offset = profile.log_density(jnp.sum(self.penalty(residual))) - whitener.log_det
        return ProductLikelihood(centre, offset, whitener, residual, self)


@dataclass(eq=False)
class ProductLikelihood(WhitenedLikelihood):
    """Sums the change in log-density over the whitened coefficients."""

    centre: Array
    offset: Array
    whitener: Whitener
    residual: Array
    noise: ProductNoise

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        return self.whitener.sum_channels(
            self.noise.compute_log_density_change(*self.whiten_steps(signals, axis)), axis
        )
