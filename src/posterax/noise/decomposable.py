"""Noise with independent coefficients: Student-t, Cauchy, or a user-defined scalar density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.noise.base import Likelihood, Noise, select_offset
from posterax.noise.bases import build_basis_whitening
from posterax.noise.product import ProductNoise
from posterax.noise.student import build_student_profile
from posterax.noise.whitened import WhitenedLikelihood
from posterax.noise.whitening import Whitener
from posterax.tracing.program import get_abstract_array, has_user_code, trace_function
from posterax.tracing.user_code import call_traced
from posterax.utils import validation
from posterax.utils.pytree import as_pytree_function


class IndependentT(ProductNoise):
    """Student-t noise, independent across channels. It is robust to large outliers.

        log p(y | signal) = c - (df + 1) / 2 sum(log(1 + r^2 / df)),    r = (y - signal) / scale

    Args:
        df: the degrees of freedom.
        scale: a scalar, or one value per coefficient.
        basis: the basis in which the coefficients are independent; see `Decomposable`.

    Examples:
        >>> round(float(IndependentT(1, 1).log_density([1.0, 1.0], [0.0, 0.0])), 4)
        -3.6758
    """

    def __init__(self, df: ArrayLike, scale: ArrayLike, *, basis: ArrayLike | None = None) -> None:
        self.df = validation.as_positive_scalar("df", df)
        self.whitening = build_basis_whitening(scale, basis)

    @property
    def log_peak(self) -> Array:
        return build_student_profile(self.df, jnp.int32(1)).constant

    def standard_sample(self, key: Array, size: int) -> Array:
        """Sample by Bailey's (1994) polar method, from two normals and no gamma variate."""
        first, second = jax.random.normal(key, (2, size))
        squared_radius = first**2 + second**2
        return first * jnp.sqrt(self.df * jnp.expm1(squared_radius / self.df) / squared_radius)

    def penalty(self, residual: Array) -> Array:
        return (self.df + 1) / 2 * jnp.log1p(residual**2 / self.df)

    def compute_log_density_change(self, residual: Array, step: Array) -> Array:
        change = step * (step - 2 * residual)
        profile = build_student_profile(self.df, jnp.int32(1))
        return profile.compute_difference(residual**2, change, (residual - step) ** 2)


class Cauchy(IndependentT):
    """Independent Cauchy noise: `IndependentT` with one degree of freedom.

        log p(y | signal) = -sum(log(1 + r^2) + log(pi scale)),    r = (y - signal) / scale

    Args:
        scale: a scalar, or one value per coefficient.
        basis: the basis in which the coefficients are independent; see `Decomposable`.

    Examples:
        >>> round(float(Cauchy(1).log_density([1.0], [0.0])), 4)
        -1.8379
    """

    def __init__(self, scale: ArrayLike, *, basis: ArrayLike | None = None) -> None:
        super().__init__(1.0, scale, basis=basis)


class Decomposable(ProductNoise):
    """Noise with i.i.d. coefficients xi of a user-defined density, in a given basis.

        noise = sum_k scale[k] xi[k] basis[:, k]

    Args:
        log_density: the normalized log-density of xi, an elementwise JAX function. It may be -inf.
        scale: a scalar, or one value per coefficient.
        basis: None for the channels themselves, a square matrix of basis columns, or "fourier"
            for 1, sqrt(2) cos t, sqrt(2) sin t, sqrt(2) cos 2t, ... on a periodic grid. With a
            basis, the data must have no missing values.
        sample: a function of (key, shape) that draws xi. Required only for simulation.

    Examples:
        >>> noise = Decomposable(jax.scipy.stats.expon.logpdf, 2.0, sample=jax.random.exponential)
        >>> round(float(noise.log_density([1.0], [0.0])), 4)
        -1.1931
    """

    log_peak = 0.0

    def __init__(
        self,
        log_density: Callable[[Array], Array],
        scale: ArrayLike = 1.0,
        *,
        basis: ArrayLike | None = None,
        sample: Callable[[Array, tuple[int, ...]], Array] | None = None,
    ) -> None:
        self.log_density_fn = as_pytree_function("log_density", log_density)
        self.sample_fn = None if sample is None else as_pytree_function("sample", sample)
        self.whitening = build_basis_whitening(scale, basis)

    @property
    def is_regular(self) -> bool:
        return False

    def standard_sample(self, key: Array, size: int) -> Array:
        if self.sample_fn is None:
            raise TypeError("simulating Decomposable noise requires the argument sample=")
        return call_traced("sample", self.sample_fn, key, (size,))

    def penalty(self, residual: Array) -> Array:
        return -_call_log_density(self.log_density_fn, residual)

    def trace_user_code(self, shape: tuple[int, ...]) -> Self:
        log_density_fn = self.log_density_fn
        if has_user_code(log_density_fn):
            traced = trace_function(_call_log_density, log_density_fn, get_abstract_array((1,)))
            log_density_fn = Partial(_map_elements, traced)
        return Noise.trace_user_code(
            self._replace(log_density_fn=log_density_fn, sample_fn=None), shape
        )

    def compute_log_density(self, y: Array, signal: Array) -> Array:
        likelihood = self.centre_likelihood(y, signal)
        return likelihood.offset + likelihood(signal)

    def compute_misfit(self, y: Array, signal: Array) -> Array:
        return -self.compute_log_density(y, signal)

    def build_likelihood(self, centre: Array, whitener: Whitener, residual: Array) -> Likelihood:
        terms = -self.penalty(jax.lax.stop_gradient(residual))
        term_offsets = jax.lax.stop_gradient(
            jnp.where(whitener.observed, select_offset(terms), 0.0)
        )
        offset = term_offsets.sum() - whitener.log_det
        return DecomposableLikelihood(centre, offset, whitener, residual, term_offsets, self)


def _call_log_density(log_density: Callable[[Array], Array], residual: Array) -> Array:
    terms = call_traced("log_density", log_density, residual)
    validation.check_same_shape(
        "the result of log_density", terms.shape, residual.shape, "its argument"
    )
    return terms


def _map_elements(function: Callable[[Array], Array], array: Array) -> Array:
    return jnp.vectorize(lambda element: function(element[None])[0])(array)


@dataclass(eq=False)
class DecomposableLikelihood(WhitenedLikelihood):
    """The product kernel with an offset per term, for a density that may be 0 at the centre."""

    centre: Array
    offset: Array
    whitener: Whitener
    residual: Array
    term_offsets: Array
    noise: Decomposable

    def evaluate_batch(self, signals: Array, axis: int) -> Array:
        residual, steps = self.whiten_steps(signals, axis)
        terms = -self.noise.penalty(residual - steps) - jnp.expand_dims(self.term_offsets, axis)
        observed = jnp.expand_dims(self.whitener.observed, axis)
        return self.whitener.sum_channels(jnp.where(observed, terms, 0.0), axis)
