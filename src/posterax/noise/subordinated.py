"""Subordinated Brownian noise: Brownian motion with a random time change."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy, BoolScalar, CentredNoise, Likelihood
from posterax.noise.brownian import IncrementWhitening, find_previous_observed
from posterax.noise.student import PowerProfile, build_student_profile, sample_student_factors
from posterax.noise.whitened import WhitenedLikelihood, compute_whitened_residual
from posterax.noise.whitening import Whitener
from posterax.utils import validation
from posterax.utils.xla import ceil_divide, fast_matmul


class Subordinated(CentredNoise):
    """Brownian noise with an unknown variance rate that is constant on blocks of steps.

    The rates are independent and inverse-gamma, and are marginalized exactly.

    Args:
        times: the time of each channel, positive and increasing.
        width: the number of steps in a block. The last block may be shorter.
        shape: the shape parameter of the rates' distribution.
        scale: its scale parameter. The mean rate is scale / (shape - 1).

    Examples:
        >>> noise = Subordinated([0.25, 0.5, 0.75, 1], width=4, shape=3, scale=2)
        >>> round(float(noise.log_density([0.1, -0.1, 0.2, 0.25], [0, 0, 0, 0])), 5)
        -0.47065
    """

    static = ("width",)
    missing_data_rule = (
        "missing channels may include the end of a block only if all later channels are missing"
    )

    def __init__(self, times: ArrayLike, width: int, shape: ArrayLike, scale: ArrayLike) -> None:
        shape = validation.as_positive_scalar("shape", shape)
        self.df = 2 * shape
        self.increments = IncrementWhitening.from_times(
            times, jnp.sqrt(validation.as_positive_scalar("scale", scale) / shape)
        )
        self.width = min(validation.as_count("width", width), self.increments.stds.size)

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        self.increments.check_shape(observed.shape)
        block_indices = observed.__array_namespace__().arange(observed.size) // self.width
        return (~observed | (find_previous_observed(observed) // self.width == block_indices)).all()

    def draw_observation(self, key: Array, signal: Array) -> Array:
        self.increments.check_shape(signal.shape)
        normal_key, mixing_key = jax.random.split(key)
        factors = sample_student_factors(
            mixing_key, self.df, (ceil_divide(signal.size, self.width),)
        )
        white = jax.random.normal(normal_key, signal.shape)
        return signal + self.increments.colour_noise(
            expand_blocks(factors, self.width, signal.size) * white
        )

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        whitener, residual = compute_whitened_residual(self.increments, y, centre)
        counts = sum_blocks(whitener.observed[None].astype(float), self.width)
        q0 = sum_blocks(residual[None] ** 2, self.width)
        profile = build_student_profile(self.df, counts)
        offset = profile.log_density(q0).sum() - whitener.log_det
        offset = jnp.where(self.can_marginalize(whitener.observed), offset, jnp.nan)
        return BlockLikelihood(centre, offset, whitener, residual, q0, profile, self.width)


@dataclass(eq=False)
class BlockLikelihood(WhitenedLikelihood):
    """The radial kernel, applied to each block."""

    static = ("width",)

    centre: Array
    offset: Array
    whitener: Whitener
    residual: Array
    q0: Array
    profile: PowerProfile
    width: int

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        residual, steps = self.whiten_steps(signals.T if axis else signals, 0)
        change = sum_blocks(steps * (steps - 2 * residual), self.width)
        q = sum_blocks((residual - steps) ** 2, self.width)
        return fast_matmul(
            self.profile.compute_difference(self.q0, change, q), jnp.ones(q.shape[1])
        )


def sum_blocks(rows: Array, width: int) -> Array:
    """Sum each row over consecutive blocks of `width` columns, padding the last with zeros."""
    padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % width)))
    return fast_matmul(padded.reshape(-1, width), jnp.ones(width)).reshape(len(rows), -1)


def expand_blocks(block_values: Array, width: int, size: int) -> Array:
    """Repeat each block's value for its channels. Remaining channels use the last block."""
    return block_values[jnp.minimum(jnp.arange(size) // width, block_values.size - 1)]
