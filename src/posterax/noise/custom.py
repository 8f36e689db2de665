"""Noise with a user-defined log-density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.noise.base import (
    ArrayOrNumPy,
    BoolScalar,
    CentredNoise,
    Likelihood,
    Noise,
    select_offset,
)
from posterax.tracing.program import get_abstract_array
from posterax.tracing.user_code import call_traced, trace_if_user_code
from posterax.utils.pytree import as_pytree_function
from posterax.utils.xla import apply_operator


class Custom(CentredNoise):
    """A user-defined likelihood of finitely many observations, continuous or discrete.

    Args:
        log_density: a JAX function of (y, signal), normalized in y. For independent channels,
            return one term per channel: NaN in y then marks a missing value, and float32 results
            are more precise. Otherwise return the scalar total.
        sample: a JAX function of (key, signal) that returns one y. Required only for simulation.

    Examples:
        >>> counts = Custom(jax.scipy.stats.poisson.logpmf, sample=jax.random.poisson)
        >>> round(float(counts.log_density([0, float("nan")], [2.5, 1.0])), 4)
        -2.5
    """

    missing_data_rule = "log_density must return one term for each channel"

    def __init__(
        self,
        log_density: Callable[[Array, Array], Array],
        sample: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        self.log_density_fn = as_pytree_function("log_density", log_density)
        self.sample_fn = None if sample is None else as_pytree_function("sample", sample)

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        abstract_y = jax.ShapeDtypeStruct(observed.shape, jnp.result_type(float))
        terms = jax.eval_shape(lambda y: _call_log_density(self.log_density_fn, y, y), abstract_y)
        return observed.all() | (terms.shape == abstract_y.shape)

    def draw_observation(self, key: Array, signal: Array) -> Array:
        if self.sample_fn is None:
            raise TypeError("simulating Custom noise requires the argument sample=")
        return jnp.asarray(call_traced("sample", self.sample_fn, key, signal), float)

    def compute_log_density(self, y: Array, signal: Array) -> Array:
        return self.compute_terms(y, signal).sum() + self._compute_nan_mask(y)

    def centre_likelihood(self, y: Array, centre: Array) -> Likelihood:
        term_offsets = lax.stop_gradient(select_offset(self.compute_terms(y, centre)))
        return TermwiseLikelihood(
            centre, term_offsets.sum() + self._compute_nan_mask(y), term_offsets, self, y
        )

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        y = get_abstract_array(shape)
        log_density_fn = trace_if_user_code(_call_log_density, self.log_density_fn, y, y)
        return Noise.trace_user_code(
            self._replace(log_density_fn=log_density_fn, sample_fn=None), shape
        )

    def compute_terms(self, y: Array, signal: Array) -> Array:
        """Return the flattened log-density terms, with 0 for missing channels."""
        observed = ~jnp.isnan(y)
        terms = _call_log_density(
            self.log_density_fn, jnp.where(observed, y, 1.0), jnp.where(observed, signal, 1.0)
        )
        return (jnp.where(observed, terms, 0.0) if terms.shape == y.shape else terms).ravel()

    def _compute_nan_mask(self, y: Array) -> Array:
        """Return 0 if `y` is valid and NaN otherwise, to be added to the log-density."""
        return jnp.where(self.can_marginalize(~jnp.isnan(y)), 0.0, jnp.nan)


def _call_log_density(
    log_density: Callable[[Array, Array], Array], y: Array, signal: Array
) -> Array:
    terms = jnp.asarray(call_traced("log_density", log_density, y, signal), float)
    if terms.shape not in ((), y.shape):
        raise ValueError(
            f"the result of log_density has shape {terms.shape}: expected a scalar or "
            f"{y.shape}, the shape of y"
        )
    return terms


@dataclass(eq=False)
class TermwiseLikelihood(Likelihood):
    """Subtracts an offset from each channel's term before summation, to preserve precision."""

    centre: Array
    offset: Array
    term_offsets: Array
    noise: Custom
    y: Array

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        def evaluate_signal(signal: Array) -> Array:
            return (
                self.noise.compute_terms(self.y, signal.reshape(self.y.shape)) - self.term_offsets
            )

        return apply_operator(
            jnp.ones_like(self.term_offsets), jax.vmap(evaluate_signal, axis, axis)(signals), axis
        )
