"""Brownian-motion noise, and its whitening by increments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy
from posterax.noise.gaussian import Gaussian
from posterax.noise.whitening import NonDiagonalWhitening, Operator, Whitener
from posterax.utils import validation
from posterax.utils.xla import any_across_vmap


class Brownian(Gaussian):
    """Additive Brownian motion that starts from zero at time zero.

        log p(y | signal) = -sum(Dr^2 / (scale^2 dt) + log(2 pi scale^2 dt)) / 2,    r = y - signal

    Args:
        times: the time of each channel, positive and increasing. Omit time zero.
        scale: the standard deviation after one unit of time.

    Examples:
        >>> round(float(Brownian([1, 2]).log_density([float("nan"), 2.0], [0.0, 0.0])), 4)
        -2.2655
    """

    def __init__(self, times: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self.whitening = IncrementWhitening.from_times(times, scale)


class IncrementWhitening(NonDiagonalWhitening):
    """Takes first differences, and divides each by its standard deviation."""

    def __init__(self, stds: Array) -> None:
        self.stds = stds

    @staticmethod
    def from_times(times: ArrayLike, scale: ArrayLike) -> "IncrementWhitening":
        time_steps = validation.as_positive(
            "the steps of times from zero", validation.as_time_steps("times", times)
        )
        return IncrementWhitening(
            validation.as_positive_scalar("scale", scale) * jnp.sqrt(time_steps)
        )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_same_shape("the noise's times", self.stds.shape, shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        return jnp.cumsum(self.stds * white)

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        xp = self.get_array_module(rows)
        return (rows - _shift_right(rows)) * (1 / xp.asarray(self.stds, float))[None]

    def build_whitener(self, observed: Array) -> Whitener:
        """Build the whitener. Increments that span missing channels merge into one."""

        def merge_increments() -> Array:
            segment_ids = jnp.cumsum(observed, dtype=jnp.int32) - observed.astype(jnp.int32)
            max_std = lax.stop_gradient(self.stds.max())
            variances = jax.ops.segment_sum(
                (self.stds / max_std) ** 2, segment_ids, segment_ids.size
            )
            return jnp.where(observed, max_std * jnp.sqrt(variances[segment_ids]), 1.0)

        has_missing = any_across_vmap(~observed)
        stds = lax.cond(has_missing, merge_increments, lambda: self.stds)
        gain = jnp.where(observed, 1 / stds, 0.0)
        apply_fn = Partial(_whiten_increments, has_missing, find_previous_observed(observed), gain)
        return Whitener(observed, Operator(apply_fn, 2**0.5 * gain, observed), jnp.log(stds).sum())


def find_previous_observed(observed: ArrayOrNumPy) -> Any:
    """For each channel, return 1 + the index of the previous observed channel, or 0 if none."""
    xp = observed.__array_namespace__()
    indices = xp.where(observed, xp.arange(1, observed.size + 1), 0)
    running_max = lax.cummax(indices) if xp is jnp else xp.maximum.accumulate(indices)
    return _shift_right(running_max[None])[0]


def _whiten_increments(
    has_missing: Array, previous_indices: Array, gain: Array, rows: Array
) -> Array:
    return lax.cond(
        any_across_vmap(has_missing),
        lambda: (rows - _shift_right(rows)[:, previous_indices]) * gain[None],
        lambda: (rows - _shift_right(rows)) * gain[None],
    )


def _shift_right(rows: ArrayOrNumPy) -> Any:
    return rows.__array_namespace__().pad(rows[:, :-1], ((0, 0), (1, 0)))
