"""Base classes of noise models, and the generic likelihood for noises with no special kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.tracing.program import (
    compute_value_key,
    get_abstract_array,
    has_user_code,
    jit_retracing,
)
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, Static, is_traced

type ArrayOrNumPy = Array | np.ndarray
type BoolScalar = Array | np.bool_ | bool

_MAX_OFFSET_ROUNDING = 0.01  # nats: the largest rounding error that an offset may introduce


class Likelihood(FrozenPyTree, ABC):
    """The log-likelihood of fixed data, centred on a signal near the posterior.

    Calling it returns log p(y | signal) - offset, where `offset` is log p(y | centre). The large
    constant is never added to the small differences, which preserves their precision.
    """

    centre: Array
    offset: Array

    @abstractmethod
    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        """Evaluate flattened `signals` batched along `axis`. Neither layout needs a transpose."""

    def __call__(self, signal: Array) -> Array:
        return self.evaluate_batch(signal.reshape(1, -1), 0)[0]

    def estimate_rounding_error(self) -> Array:
        """Estimate the std, in nats, that signal rounding adds to log-weights, or return 0."""
        return jnp.zeros(())


class Noise(FrozenPyTree, ABC):
    """Base class of noise models. A subclass must implement `log_density` and `sample`.

    Instances are immutable pytrees, whose array attributes are the leaves.

    Examples:
        >>> class UnitLaplace(Noise):
        ...     def log_density(self, y, signal):
        ...         return -jnp.nansum(abs(y - signal) + jnp.log(2.0))
        ...
        ...     def sample(self, key, signal):
        ...         return signal + jax.random.laplace(key, signal.shape)
        >>> isinstance(UnitLaplace(), Noise)
        True
    """

    @property
    def missing_data_rule(self) -> str | None:
        """The condition for exact marginalization of missing channels; None if there is none."""
        return None

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        """Return whether the mask `observed` satisfies `missing_data_rule`."""
        return True

    def check_data(self, y: ArrayLike) -> None:
        """Raise if concrete `y` violates `missing_data_rule`. Traced `y` gives a NaN density."""
        if self.missing_data_rule is None or is_traced(y) or not np.isnan(np.asarray(y)).any():
            return
        is_supported = self.can_marginalize(~np.isnan(np.asarray(y)))
        if not is_traced(is_supported) and not is_supported:
            raise ValueError(
                f"y has missing values (NaN) that {type(self).__name__} noise cannot "
                f"marginalize: {self.missing_data_rule}"
            )

    def check_signal(self, signal: Array) -> None:
        """Raise if a concrete `signal` is outside the density's domain, to diagnose a NaN."""

    @abstractmethod
    def log_density(self, y: ArrayLike, signal: ArrayLike) -> Array:
        """Compute the normalized log-density.

        Args:
            y: the data. NaN marks a missing channel, which is marginalized out.
            signal: the noise-free prediction, with the shape of `y`.

        Returns:
            The scalar log p(y | signal).
        """

    @abstractmethod
    def sample(self, key: Array, signal: ArrayLike) -> Array:
        """Draw one observation.

        Args:
            key: a JAX random key.
            signal: the noise-free prediction.

        Returns:
            A sample of y given `signal`, with the shape of `signal`.
        """

    def log_ratio(self, y: ArrayLike, signal: ArrayLike) -> Array:
        """Compute the log-density relative to the distribution of the noise alone.

        Args:
            y: the data. NaN marks a missing channel, which is marginalized out.
            signal: the noise-free prediction, with the shape of `y`.

        Returns:
            The scalar log p(y | signal) - log p(y | 0).
        """
        y, signal = validate_data_and_signal(y, signal)
        self.check_data(y)
        return _compute_log_ratio(self, y, signal)

    def compute_misfit(self, y: Array, signal: Array) -> Array:
        """Compute the data misfit of `signal`. The default is the negative log-density."""
        return -self.log_density(y, signal)

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        """Build the likelihood of `y` as a function of the signal, most accurate near `centre`."""
        return GenericLikelihood(centre, select_offset(self.log_density(y, centre)), self, y)

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        """Return a copy for signals of `shape`, with user functions traced in their current state.

        Methods of a subclass remain Python code, and recompile when a value that they read changes.
        """
        if not has_user_code(self):
            return self
        y = get_abstract_array(shape)
        key = compute_value_key(lambda noise, y, signal: noise.log_density(y, signal), self, y, y)
        return self._replace(program_key=Static(key))


def select_offset(log_density: Array) -> Array:
    """Return `log_density` as an offset for others, or 0 if subtracting it would lose precision."""
    max_offset = _MAX_OFFSET_ROUNDING / jnp.finfo(log_density.dtype).eps
    return jnp.where(abs(log_density) < max_offset, log_density, 0.0)


class CentredNoise(Noise):
    """A noise that derives its density from its centred likelihood, with jitted entry points."""

    @abstractmethod
    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood: ...

    @abstractmethod
    def draw_observation(self, key: Array, signal: Array) -> Array:
        """Implement `sample` for validated arguments."""

    def compute_log_density(self, y: Array, signal: Array) -> Array:
        """Implement `log_density` for validated arguments."""
        return self.centre_likelihood(y, signal).offset

    def log_density(self, y: ArrayLike, signal: ArrayLike) -> Array:
        y, signal = validate_data_and_signal(y, signal)
        self.check_data(y)
        return _compute_log_density(self, y, signal)

    def sample(self, key: Array, signal: ArrayLike) -> Array:
        return _sample_observation(self, validation.as_key(key), _as_signal(signal))


@dataclass(eq=False)
class GenericLikelihood(Likelihood):
    """The fallback likelihood, which maps `Noise.log_density` over the signals."""

    centre: Array
    offset: Array
    noise: Noise
    y: Array

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        def evaluate_signal(signal: Array) -> Array:
            return self.noise.log_density(self.y, signal.reshape(self.y.shape))

        return jax.vmap(evaluate_signal, axis)(signals) - self.offset


def validate_data_and_signal(
    y: ArrayLike, signal: ArrayLike, name: str = "the signal"
) -> tuple[Array, Array]:
    """Validate `y` and one `signal` of the same shape, and return both as float arrays."""
    y, signal = validation.as_observations("y", y), _as_signal(signal)
    if y.shape != signal.shape:
        raise ValueError(
            f"y has shape {y.shape} but {name} has shape {signal.shape}: they must be equal "
            "(use jax.vmap for a batch)"
        )
    return y, signal


def _as_signal(signal: ArrayLike) -> Array:
    return jnp.asarray(validation.as_real("signal", signal), float)


@jit_retracing
def _compute_log_density(noise: CentredNoise, y: Array, signal: Array) -> Array:
    return noise.compute_log_density(y, signal)


@jit_retracing
def _compute_log_ratio(noise: Noise, y: Array, signal: Array) -> Array:
    likelihood, zero = noise.centre_likelihood(y, jnp.zeros_like(y)), jnp.zeros_like(y)
    return jnp.where(jnp.isnan(likelihood.offset), jnp.nan, likelihood(signal) - likelihood(zero))


@jit_retracing
def _sample_observation(noise: CentredNoise, key: Array, signal: Array) -> Array:
    return noise.draw_observation(key, signal)
