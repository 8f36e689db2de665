"""Noise defined by a density relative to another noise: restrictions and diffusions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.noise.adapter import as_noise
from posterax.noise.base import (
    ArrayOrNumPy,
    BoolScalar,
    CentredNoise,
    Likelihood,
    Noise,
    select_offset,
)
from posterax.noise.brownian import Brownian
from posterax.tracing.program import get_abstract_array
from posterax.tracing.user_code import call_scalar, call_traced, trace_if_user_code
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, as_pytree_function
from posterax.utils.xla import matmul

_MAX_ATTEMPTS = 10**6  # bounds the rejection loop when the acceptance rate is near zero
_LOG_BOUND_TOLERANCE = 1e-4  # rounding error by which log_factor may exceed log_bound


class _RejectionState(NamedTuple):
    attempt_count: Array
    is_accepted: Array
    residual: Array


class Dominated(CentredNoise):
    """Additive noise whose density is that of `noise` times a factor.

        log p(y | signal) = noise.log_density(y, signal) + log_factor(y - signal)

    Args:
        noise: the dominating noise, such as `Gaussian` or `Brownian`.
        log_factor: a JAX function of the residual. The factor must have mean one under `noise`;
            otherwise the log-evidence, and no other result, is biased by the log of that mean.
        log_bound: an upper bound on `log_factor`. Required only for simulation, which uses
            rejection sampling.

    Examples:
        >>> import posterax as pax
        >>> shifted = Dominated(pax.noise.Gaussian(1), lambda r: r - 0.5)
        >>> round(float(shifted.log_density(1.0, 0.0)), 4)
        -0.9189
    """

    missing_data_rule = "the data must be complete"

    def __init__(
        self,
        noise: Noise,
        log_factor: Callable[[Array], Array],
        *,
        log_bound: ArrayLike | None = None,
    ) -> None:
        self.noise = as_noise("noise", noise)
        self.log_factor = as_pytree_function("log_factor", log_factor)
        self.log_bound = None if log_bound is None else validation.as_finite("log_bound", log_bound)

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        return observed.all() | ~observed.any()

    def draw_observation(self, key: Array, signal: Array) -> Array:
        """Sample by rejection. Return NaN after `_MAX_ATTEMPTS`, or if `log_bound` is exceeded."""
        if (log_bound := self.log_bound) is None:
            raise TypeError("simulating Dominated noise requires the argument log_bound=")

        def propose_residual(state: _RejectionState) -> _RejectionState:
            noise_key, accept_key = jax.random.split(jax.random.fold_in(key, state.attempt_count))
            residual = self.noise.sample(noise_key, jnp.zeros_like(signal))
            log_acceptance = self.compute_log_factor(residual) - log_bound
            is_accepted = jnp.log(jax.random.uniform(accept_key)) < log_acceptance
            return _RejectionState(
                state.attempt_count + 1,
                is_accepted,
                jnp.where(is_accepted & (log_acceptance < _LOG_BOUND_TOLERANCE), residual, jnp.nan),
            )

        def should_continue(state: _RejectionState) -> Array:
            return ~state.is_accepted & (state.attempt_count < _MAX_ATTEMPTS)

        state = _RejectionState(jnp.int32(0), jnp.array(False), jnp.zeros_like(signal))
        return signal + lax.while_loop(should_continue, propose_residual, state).residual

    def compute_log_density(self, y: Array, signal: Array) -> Array:
        return self.noise.log_density(y, signal) + self.compute_observed_log_factor(y, signal)

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        base = self.noise.centre_likelihood(y, centre)
        factor_offset = lax.stop_gradient(
            select_offset(self.compute_observed_log_factor(y, centre))
        )
        offset = jnp.where(
            self.can_marginalize(~jnp.isnan(y)), base.offset + factor_offset, jnp.nan
        )
        return DominatedLikelihood(centre, offset, base, factor_offset, self, y)

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        call_log_factor, residual = partial(call_scalar, "log_factor"), get_abstract_array(shape)
        noise = self.noise.trace_user_code(shape)
        jax.eval_shape(partial(noise.log_density, np.zeros(shape)), residual)  # checks the shape
        log_factor = trace_if_user_code(call_log_factor, self.log_factor, residual)
        return Noise.trace_user_code(self._replace(noise=noise, log_factor=log_factor), shape)

    def compute_log_factor(self, residual: Array) -> Array:
        return call_scalar("log_factor", self.log_factor, residual)

    def compute_observed_log_factor(self, y: Array, signal: Array) -> Array:
        """Return the log-factor of y - signal, or 0 if all of `y` is missing."""
        is_all_missing = jnp.isnan(y).all()
        return jnp.where(
            is_all_missing, 0.0, self.compute_log_factor(jnp.where(is_all_missing, 0.0, y - signal))
        )


@dataclass(eq=False)
class DominatedLikelihood(Likelihood):
    """The likelihood of the dominating noise plus the centred log-factor."""

    centre: Array
    offset: Array
    base: Likelihood
    factor_offset: Array
    noise: Dominated
    y: Array

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        def evaluate_signal(signal: Array) -> Array:
            return self.noise.compute_observed_log_factor(self.y, signal.reshape(self.y.shape))

        base = self.base.evaluate_batch(signals, axis)
        return jnp.where(
            base == -jnp.inf,
            base,
            base + (jax.vmap(evaluate_signal, axis)(signals) - self.factor_offset),
        )

    def estimate_rounding_error(self) -> Array:
        return self.base.estimate_rounding_error()


class Restricted(Dominated):
    """Noise conditioned to lie in a set.

        p(y | signal) = p_noise(y | signal) inside(y - signal) / probability

    Args:
        noise: the unrestricted noise.
        inside: a JAX function that returns whether a residual lies in the set.
        probability: the probability of the set under `noise`. It affects only the evidence.

    Examples:
        >>> import posterax as pax
        >>> positive = Restricted(pax.noise.Gaussian(1), lambda r: r > 0, probability=0.5)
        >>> round(float(positive.log_density(1.0, 0.0)), 4), float(positive.log_density(1.0, 2.0))
        (-0.7258, -inf)
    """

    def __init__(
        self, noise: Noise, inside: Callable[[Array], Array], probability: ArrayLike
    ) -> None:
        probability = validation.as_probability("probability", probability)
        probability = validation.as_positive_scalar("probability", probability)
        log_factor = Partial(
            _compute_log_indicator, as_pytree_function("inside", inside), -jnp.log(probability)
        )
        super().__init__(noise, log_factor, log_bound=-jnp.log(probability))


def _compute_log_indicator(
    inside: Callable[[Array], Array], log_normalizer: Array, residual: Array
) -> Array:
    is_inside = validation.as_boolean("inside", call_traced("inside", inside, residual))
    return jnp.where(
        is_inside, log_normalizer, jnp.where(jnp.isnan(residual).any(), jnp.nan, -jnp.inf)
    )


class Diffusion(Dominated):
    """Noise that solves a stochastic differential equation, with Girsanov's formula as density.

        de = drift(t, e) dt + scale dB,    e(0) = 0

    The density is exactly that of the Euler-Maruyama chain, with the drift evaluated at the start
    of each step.

    Args:
        times: the time of each channel, positive and increasing.
        drift: a JAX function of a time and a value of the noise, both scalars.
        scale: the coefficient of dB.

    Examples:
        >>> noise = Diffusion([1, 2], lambda t, e: -e)
        >>> round(float(noise.log_density([1.0, 0.0], [0.0, 0.0])), 4)
        -2.3379
    """

    log_factor: "GirsanovFactor"

    def __init__(
        self, times: ArrayLike, drift: Callable[[Array, Array], Array], scale: ArrayLike = 1.0
    ) -> None:
        brownian, steps = Brownian(times, scale), validation.as_time_steps("times", times)
        start_times = jnp.pad(validation.as_finite("times", times)[:-1], (1, 0))
        drift, scale = as_pytree_function("drift", drift), validation.as_positive("scale", scale)
        super().__init__(brownian, GirsanovFactor(drift, start_times, steps, scale))

    def draw_observation(self, key: Array, signal: Array) -> Array:
        girsanov = self.log_factor
        validation.check_same_shape(
            "the noise's times", girsanov.steps.shape, signal.shape, "the signal"
        )

        def take_euler_step(
            value: Array, inputs: tuple[Array, Array, Array]
        ) -> tuple[Array, Array]:
            time, time_step, increment = inputs
            value += girsanov.compute_drift(time, value) * time_step + increment
            return value, value

        stds = girsanov.scale * jnp.sqrt(girsanov.steps)
        increments = stds * jax.random.normal(key, signal.shape)
        inputs = girsanov.start_times, girsanov.steps, increments
        return signal + lax.scan(take_euler_step, jnp.zeros(()), inputs)[1]


@dataclass(eq=False)
class GirsanovFactor(FrozenPyTree):
    """The log Radon-Nikodym derivative of a discretized diffusion relative to Brownian motion."""

    drift: Callable[[Array, Array], Array]
    start_times: Array
    steps: Array
    scale: Array

    def compute_drift(self, time: Array, value: Array) -> Array:
        return call_scalar("drift", self.drift, time, value)

    def __call__(self, path: Array) -> Array:
        previous = jnp.pad(path[:-1], (1, 0))
        drift = jax.vmap(self.compute_drift)(self.start_times, previous)
        terms = drift / self.scale * (path - previous - drift * self.steps / 2)
        return matmul(terms, jnp.full(path.size, 1 / self.scale))
