"""A Markov kernel whose cost does not grow with the number of uninformed dimensions.

In the whitened coordinates of a fitted Gaussian, that Gaussian's Hamiltonian flow is an exact
rotation, and the rest of the target updates the momentum (split HMC: Shahbaba, Lan, Johnson and
Neal 2014). With no gradients, one rotation is a pCN proposal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.objective import MAX_DENSE_DIM
from posterax.inference.solver.target import Particles, Target
from posterax.numerics import low_rank_gaussian
from posterax.numerics.low_rank_gaussian import DiagonalGaussian, LowRankGaussian, Subspace
from posterax.rng.counter import CounterRNG
from posterax.utils.pytree import select_rows
from posterax.utils.xla import fast_matmul

QUARTER_PERIOD = math.pi / 2  # after which a Gaussian target is independent of the start
_MAX_IMPULSE = 2.0  # so that an unstable trajectory takes no extreme x to the forward model
_STEPS_PER_SHORT_TRANSITION = 8
_TARGET_ACCEPTANCE = {True: 0.75, False: 0.3}  # with and without gradients
# Nats of energy error. A larger one is a boundary of the support, which no step size avoids.
_MIN_DIVERGENCE, _MAX_DIVERGENCE = 8.0, 1e9
_TARGET_DIVERGENCE_RATE, _STRICT_GAIN = 0.003, 0.08
_MAX_STRICT_DECREASE = 3  # times `_STRICT_GAIN`, in the log step size
_SCALE_MARGIN = 0.15  # allows for sampling error in the largest whitened sd
_STEP_COUNT_MARGIN = 0.1  # of a step, so that a slight excess does not add one
# The step size is scaled by a factor that is uniform in [0.7, 1.3], or rarely in [0, 0.5].
_JITTER_OFFSET, _JITTER_WIDTH = 0.7, 0.6
_SMALL_STEP_PROBABILITY, _SMALL_STEP_SLOPE = 0.05, 10
_SHORT_STEP_LOG_RANGE = 5  # a short transition's factor is log-uniform in [e^-5, 1]
_FIT_TEMPERATURE = 5  # divides the log weights in a fit to gradients

type Gaussian = LowRankGaussian | DiagonalGaussian
type LogDensity = Callable[[Particles], tuple[Array, Array | None]]


class HMCState(NamedTuple):
    particles: Particles
    white: Array
    log_ratio: Array  # of the target to the Gaussian
    force: Array | None


class HMCInfo(NamedTuple):
    acceptance: Array
    divergence_rate: Array
    cost: Array  # evaluations of each particle


class Kernel[G: Gaussian](NamedTuple):
    """`log_density` gives the target relative to the prior, and its gradient."""

    target: Target
    gaussian: G
    log_density: LogDensity = lambda particles: (particles.log_likelihood, particles.gradient)

    def init(self, particles: Particles) -> HMCState:
        return self._create_state(self.gaussian.whiten(particles.z), particles)

    def step(
        self, state: HMCState, step_size: Array, length: Array, max_cost: Array, rng: CounterRNG
    ) -> tuple[HMCState, HMCInfo]:
        """A trajectory, then single steps of many sizes for particles in narrow regions.

        Each particle takes at most `max_cost` evaluations, which must be positive.
        """
        step_count = jnp.int32(1)
        if self.target.use_gradients:
            max_count = max_cost - (max_cost + 1) // (_STEPS_PER_SHORT_TRANSITION + 1)
            count = jnp.ceil(length / step_size - _STEP_COUNT_MARGIN).clip(
                1, max_count.astype(float)
            )
            step_count, step_size = count.astype(jnp.int32), jnp.minimum(step_size, length / count)
        short_count = step_count // _STEPS_PER_SHORT_TRANSITION

        def update_carry(index: Array, carry: tuple[HMCState, Array]) -> tuple[HMCState, Array]:
            count = jnp.where(index > 0, 1, step_count)
            new, log_odds = self._take_transition(carry[0], step_size, count, rng, index)
            return new, jnp.where(index > 0, carry[1], log_odds)

        carry = state, jnp.zeros_like(state.log_ratio)
        state, log_odds = lax.fori_loop(jnp.int32(0), 1 + short_count, update_carry, carry)
        is_divergent = (log_odds < -_MIN_DIVERGENCE) & (log_odds > -_MAX_DIVERGENCE)
        return state, HMCInfo(
            jnp.nan_to_num(jnp.exp(jnp.minimum(log_odds, 0))).mean(),
            jnp.mean(is_divergent, dtype=float),
            step_count + short_count,
        )

    def adapt_step_size(self, step_size: Array, info: HMCInfo, is_strict: Array | bool) -> Array:
        """If `is_strict`, it also keeps divergences rare: they mark regions that chains avoid."""
        change = info.acceptance - _TARGET_ACCEPTANCE[self.target.use_gradients]
        if self.target.use_gradients:
            limit = _STRICT_GAIN * jnp.maximum(
                1 - info.divergence_rate / _TARGET_DIVERGENCE_RATE, -_MAX_STRICT_DECREASE
            )
            change = jnp.where(is_strict, jnp.minimum(change, limit), change)
        return jnp.minimum(step_size * jnp.exp(change), QUARTER_PERIOD)

    def is_accepting(self, acceptance: Array) -> Array:
        return acceptance > _TARGET_ACCEPTANCE[self.target.use_gradients] / 2

    def _create_state(self, white: Array, particles: Particles | None = None) -> HMCState:
        (z, log_ratio), pullback = jax.vjp(self.gaussian.transform, white)
        particles = self.target.create_particles(z) if particles is None else particles
        value, gradient = self.log_density(particles)
        force = None if gradient is None else pullback((gradient, jnp.ones_like(log_ratio)))[0]
        return HMCState(particles, white, log_ratio + value, force)

    def _take_transition(
        self, start: HMCState, step_size: Array, step_count: Array, rng: CounterRNG, index: Array
    ) -> tuple[HMCState, Array]:
        size, dim = start.white.shape
        momentum = rng.draw_normals(size, dim, size * index)
        uniforms, jitter = jnp.split(rng.draw_uniforms(2 * size, 2 * size * index), 2)
        factors = jnp.where(
            jitter < _SMALL_STEP_PROBABILITY,
            _SMALL_STEP_SLOPE * jitter,
            _JITTER_OFFSET + _JITTER_WIDTH * jitter,
        )
        angles = (
            step_size * jnp.where(index > 0, jnp.exp(-_SHORT_STEP_LOG_RANGE * jitter), factors)
        )[:, None]
        cosine, sine = jnp.cos(angles), jnp.sin(angles)

        def update_momentum(momentum: Array, state: HMCState) -> Array:
            if state.force is None:
                return momentum
            return momentum + jnp.clip(angles / 2 * state.force, -_MAX_IMPULSE, _MAX_IMPULSE)

        def integrate_step(_: Array, carry: tuple[HMCState, Array]) -> tuple[HMCState, Array]:
            old, momentum = carry[0], update_momentum(carry[1], carry[0])
            new = self._create_state(cosine * old.white + sine * momentum)
            return new, update_momentum(cosine * momentum - sine * old.white, new)

        end, final_momentum = lax.fori_loop(
            jnp.int32(0), step_count, integrate_step, (start, momentum)
        )
        log_odds = end.log_ratio - start.log_ratio
        if start.force is not None:
            change = (end.white**2 + final_momentum**2) - (start.white**2 + momentum**2)
            log_odds -= fast_matmul(change, jnp.full(dim, 0.5))
        is_accepted = jnp.log(uniforms) < log_odds  # never, if it is NaN

        return select_rows(is_accepted, end, start), log_odds


def estimate_trajectory_length(gaussian: LowRankGaussian, white: Array) -> Array:
    """A curved posterior is wider than its Gaussian, and takes longer to cross."""
    scale = gaussian.subspace.project(white).std(axis=0).max()
    return QUARTER_PERIOD * jnp.maximum(scale - _SCALE_MARGIN, 1.0)


def fit_gaussian(z: Array, gradients: Array | None, log_weights: Array) -> LowRankGaussian:
    """Fit to weighted particles, given the gradients of the target relative to the prior."""
    if gradients is None:
        return low_rank_gaussian.fit_to_positions(z, jnp.nan_to_num(jax.nn.softmax(log_weights)))
    # The gradients already describe the target, so flatter weights add little bias and less noise.
    weights, basis = jnp.nan_to_num(jax.nn.softmax(log_weights / _FIT_TEMPERATURE)), None
    if z.shape[1] > MAX_DENSE_DIM:
        basis = low_rank_gaussian.find_leading_directions(gradients * jnp.sqrt(weights)[:, None])
    return low_rank_gaussian.fit_to_gradients(z, gradients, weights, Subspace(basis))
