"""Pilot draws: starts for the mode search, and the detection of a likelihood plateau."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.target import Target
from posterax.noise.base import Likelihood
from posterax.noise.whitened import WhitenedLikelihood, WhitenedNoise
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import mask_nan_log_weights
from posterax.stats.output_tails import get_order_statistic

_WIDE_SCALE = 2.5  # prior sds
_MAX_COORDINATE = 7.0  # prior sds, so that the model gets no extreme input
_MEDIAN_DRAW_COUNT = 5  # whose median estimates the plateau's value
_PLATEAU_DRAW_COUNT = 32
_PLATEAU_FRACTION = 0.85  # of those draws, at which a constant channel has the same value
_PLATEAU_TOLERANCE = 1e-4  # of the smaller of the residual and the noise's scale
_MAX_NOISE_MISFIT = 1.5  # nats per channel from noise: Gaussian 0.5, Laplace 1, Cauchy 1.4
_MAX_MISSED_FRACTION = 0.02  # of the evidence, in a region that holds one prior draw on average


class Plateau(NamedTuple):
    signal: Array  # flat
    tolerance: Array  # negative in channels that vary over the prior

    def compute_gain(self, likelihood: Likelihood, y: Array, signal: Array) -> Array:
        """The log-likelihood to gain, beyond noise, by fitting the channels left on the plateau."""
        is_constant = abs(signal - self.signal) <= self.tolerance
        shift = jnp.where(is_constant, y.ravel() - signal, 0.0)
        signals = jnp.stack([signal, jnp.where(is_constant, y.ravel(), signal), signal + 2 * shift])
        actual, fitted, reflected = likelihood.evaluate_batch(signals, 0)
        gain = fitted - actual - _MAX_NOISE_MISFIT * jnp.sum(is_constant, dtype=float)
        # A custom likelihood need not peak where the signal equals the data.
        return jnp.where(is_constant.any() & ~(reflected > fitted), gain, -jnp.inf)


class Pilot(NamedTuple):
    """The first half is from the prior, and the second from a wider Gaussian."""

    z: Array
    log_likelihood: Array
    nan_count: Array  # in the first half
    plateau: Plateau | None  # None if the noise depends on x

    def select_starts(self, count: int) -> Array:
        """An eighth of highest likelihood, an eighth of highest density, and random draws."""
        log_density = self.log_likelihood - jnp.sum(self.z**2, axis=1) / 2
        scores = jnp.stack([self.log_likelihood, log_density]).astype(jnp.float32)
        best = lax.top_k(scores, count // 8)[1].ravel()
        random = len(self.z) // 2 + jnp.arange(-count // 2, count // 4, dtype=best.dtype)
        return jnp.concatenate([best, random])

    def estimate_log_evidence(self) -> tuple[Array, Array]:
        """Return the estimate and its standard error, relative to the likelihood's offset."""
        log_ratio = jnp.sum(self.z**2, axis=1) * (1 - _WIDE_SCALE**-2) / 2
        log_ratio -= self.z.shape[1] * math.log(_WIDE_SCALE)
        log_weights = self.log_likelihood - jnp.logaddexp(0, log_ratio) + math.log(2)
        error = jnp.linalg.norm(jax.nn.softmax(log_weights))
        return jax.nn.logsumexp(log_weights) - math.log(len(self.z)), error


def draw_pilot(target: Target, rng: CounterRNG, size: int) -> Pilot:
    """`target` must be centred on the data."""
    problem, z = target.inputs.problem, rng.draw_normals(size, target.dim)
    wide = jnp.clip(_WIDE_SCALE * z, -_MAX_COORDINATE, _MAX_COORDINATE)
    z = jnp.where((jnp.arange(size) < size // 2)[:, None], z, wide)
    signals = target.predict(z)
    log_likelihood = problem.compute_log_weights(target.likelihood, signals, 0)
    nan_count = jnp.sum(~(log_likelihood[: size // 2] < jnp.inf), dtype=jnp.int32)
    plateau = _find_plateau(target, signals, log_likelihood) if problem.has_fixed_noise else None
    return Pilot(z, mask_nan_log_weights(log_likelihood), nan_count, plateau)


def is_gain_significant(log_gain: Array, draw_count: Array | int) -> Array:
    """Whether an unsampled region with `log_gain` more log-likelihood could alter the evidence."""
    return log_gain > jnp.log(_MAX_MISSED_FRACTION * draw_count)


def is_bounded_by_data(target: Target) -> bool:
    """Whether the likelihood has its maximum where the signal equals the data."""
    noise = target.inputs.problem.noise
    return isinstance(noise, WhitenedNoise) and noise.is_regular


def _find_plateau(target: Target, signals: Array, log_likelihood: Array) -> Plateau:
    signals, log_likelihood = signals[:_PLATEAU_DRAW_COUNT], log_likelihood[:_PLATEAU_DRAW_COUNT]

    def is_constant(rows: Array, median: Array, tolerance: Array | float) -> Array:
        is_equal = abs(rows - median[None]) <= jnp.expand_dims(tolerance, 0)
        return jnp.mean(is_equal, axis=0, dtype=float) > _PLATEAU_FRACTION

    median = get_order_statistic(signals[:_MEDIAN_DRAW_COUNT], _MEDIAN_DRAW_COUNT // 2)
    scale = abs(target.inputs.y.ravel() - median)
    if isinstance(target.likelihood, WhitenedLikelihood):
        scale = jnp.minimum(scale, 1 / target.likelihood.whitener.compute_gains())
    tolerance = _PLATEAU_TOLERANCE * scale
    tolerance = jnp.where(is_constant(signals, median, tolerance), tolerance, -1.0)
    if not isinstance(target.likelihood, WhitenedLikelihood):  # the plateau may be in the noise
        level = get_order_statistic(log_likelihood[:_MEDIAN_DRAW_COUNT], _MEDIAN_DRAW_COUNT // 2)
        is_level = is_constant(log_likelihood, level, _PLATEAU_TOLERANCE)
        tolerance = jnp.where(is_level & ~jnp.isnan(scale), jnp.inf, tolerance)
    return Plateau(median, tolerance)
