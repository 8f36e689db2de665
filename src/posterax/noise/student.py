"""Gaussian noise with one shared unknown variance: inverse-gamma (Student-t) or improper."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpy.typing import ArrayLike

from posterax.noise.base import Likelihood
from posterax.noise.radial import RadialLikelihood, RadialNoise, build_whitening
from posterax.noise.whitened import Profile
from posterax.noise.whitening import Whitener
from posterax.utils import validation

_MIN_MISFIT = 1e-30  # keeps log(q) finite at an exact fit
_MIN_STIRLING_ARGUMENT = 20  # from this df / 2, the difference of gammaln loses precision


class StudentT(RadialNoise):
    """Multivariate Student-t noise, in which all channels share one unknown scale.

        log p(y | signal) = constant - (df + n) / 2 log(1 + r' C^-1 r / df),    r = y - signal

    For outliers in single channels use `IndependentT`.

    Args:
        df: the degrees of freedom.
        scale: the square root of a diagonal C, a scalar or one value per channel.
        cov: the matrix C, or a Gaussian noise such as `Brownian`. An alternative to `scale`.

    Examples:
        >>> round(float(StudentT(1, 1).log_density([1.0], [0.0])), 4)
        -1.8379
    """

    def __init__(
        self,
        df: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        cov: ArrayLike | RadialNoise | None = None,
    ) -> None:
        self.df = validation.as_positive_scalar("df", df)
        self.whitening = build_whitening(scale, cov)

    @property
    def has_linear_profile(self) -> bool:
        return False

    def standard_sample(self, key: Array, size: int) -> Array:
        normal_key, mixing_key = jax.random.split(key)
        return sample_student_factors(mixing_key, self.df, ()) * jax.random.normal(
            normal_key, (size,)
        )

    def profile(self, size: int, count: Array) -> Profile:
        return build_student_profile(self.df, count)


class UnknownScale(RadialNoise):
    """Gaussian noise times an unknown factor g, with the improper prior dg / g.

        log p(y | signal) = log Gamma(n / 2) - log 2 - n / 2 log(pi r' C^-1 r) - log det(C) / 2

    Evidences are comparable only among models that share this noise, and it cannot be sampled.
    The posterior is improper if the model can fit the data exactly: use `StudentT` in that case.

    Args:
        scale: the relative standard deviations of the channels.
        cov: the matrix C, or a Gaussian noise such as `Brownian`. An alternative to `scale`.

    Examples:
        >>> round(float(UnknownScale().log_density([2.0], [0.0])), 4)
        -1.3863
    """

    def __init__(
        self, scale: ArrayLike | None = None, *, cov: ArrayLike | RadialNoise | None = None
    ) -> None:
        self.whitening = build_whitening(1.0 if scale is None and cov is None else scale, cov)

    @property
    def has_linear_profile(self) -> bool:
        return False

    def standard_sample(self, key: Array, size: int) -> Array:
        raise TypeError("UnknownScale is improper, and cannot be sampled: simulate with Gaussian")

    def profile(self, size: int, count: Array) -> Profile:
        half_dimension = count.astype(float) / 2
        constant = (
            gammaln(jnp.maximum(half_dimension, 0.5))
            - math.log(2)
            - half_dimension * math.log(math.pi)
        )
        return PowerProfile(jnp.where(count > 0, constant, 0.0), half_dimension, None)

    def build_likelihood(self, centre: Array, whitener: Whitener, residual: Array) -> Likelihood:
        return ScaleFreeLikelihood(**vars(super().build_likelihood(centre, whitener, residual)))


@dataclass(eq=False)
class ScaleFreeLikelihood(RadialLikelihood):
    def estimate_rounding_error(self) -> Array:
        """Estimate the rounding error relative to the noise level estimated from the residual."""
        variance = self.q0 / jnp.maximum(self.whitener.dimension, 1).astype(float)
        return super().estimate_rounding_error() * jax.lax.rsqrt(variance + _MIN_MISFIT)


class PowerProfile(NamedTuple):
    """constant - power log(1 + q / core), or constant - power log(q) if `core` is None."""

    constant: Array
    power: Array
    core: Array | None

    def log_density(self, q: Array) -> Array:
        log_term = jnp.log(q + _MIN_MISFIT) if self.core is None else jnp.log1p(q / self.core)
        return self.constant - self.power * log_term

    def compute_difference(self, q0: Array, change: Array, q: Array) -> Array:
        core = _MIN_MISFIT if self.core is None else self.core
        is_near = abs(change) < (q0 + core) / 2
        near_log_ratio = jnp.log1p(jnp.where(is_near, change, 0.0) / (q0 + core))
        return -self.power * jnp.where(
            is_near, near_log_ratio, jnp.log(q + core) - jnp.log(q0 + core)
        )


def build_student_profile(df: Array, dimension: Array) -> PowerProfile:
    """Build the profile of the standard Student-t density in `dimension` dimensions."""
    a, half_dimension = df / 2, dimension.astype(float) / 2

    # log(Gamma(a + half) / Gamma(a) / a^half), with no large terms to cancel if a is large.
    small = jnp.minimum(a, float(_MIN_STIRLING_ARGUMENT))
    large = jnp.maximum(a, float(_MIN_STIRLING_ARGUMENT))
    direct = gammaln(small + half_dimension) - gammaln(small) - half_dimension * jnp.log(small)
    series = (large + half_dimension - 0.5) * jnp.log1p(half_dimension / large) - half_dimension
    series += compute_stirling_remainder(large + half_dimension) - compute_stirling_remainder(large)
    constant = jnp.where(a < _MIN_STIRLING_ARGUMENT, direct, series) - half_dimension * math.log(
        2 * math.pi
    )
    return PowerProfile(jnp.where(dimension > 0, constant, 0.0), a + half_dimension, df)


def compute_stirling_remainder(x: Array) -> Array:
    """Compute log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2, to 3e-10 for x >= 8."""
    return (1 / 12 - (1 / 360 - 1 / 1260 / x**2) / x**2) / x


def sample_student_factors(key: Array, df: Array, shape: tuple[int, ...]) -> Array:
    """Sample the factors sqrt(df / chi^2_df) that turn normal variates into Student-t ones."""
    return jnp.exp((jnp.log(df / 2) - jax.random.loggamma(key, df / 2, shape)) / 2)
