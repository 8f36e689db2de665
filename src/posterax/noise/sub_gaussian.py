"""Sub-Gaussian alpha-stable noise."""

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.noise.gaussian import build_gaussian_profile
from posterax.noise.marginal_profile import build_profile
from posterax.noise.radial import RadialNoise, build_whitening
from posterax.noise.stable_density import StableDistribution
from posterax.noise.whitened import Profile
from posterax.rng.counter import bits_to_open_uniform
from posterax.utils import validation
from posterax.utils.pytree import is_traced


class SubGaussian(RadialNoise):
    """Sub-Gaussian stable noise: a Gaussian times one heavy-tailed factor shared by all channels.

        noise = sqrt(Gamma) N(0, C),    E exp(-s Gamma) = exp(-s^(alpha / 2))

    The density is the exact finite-dimensional one. Each channel is alpha-stable with scale
    `scale / sqrt(2)`; alpha = 2 is `Gaussian(scale)`, and alpha = 1 is multivariate Cauchy.

    Args:
        alpha: the stability index, 0 < alpha <= 2. It is static, and has no gradient.
        scale: the square root of a diagonal C, a scalar or one value per channel.
        cov: the matrix C, or a Gaussian noise such as `Brownian`. An alternative to `scale`.

    Examples:
        >>> round(float(SubGaussian(1.5, 1.0).log_density([1.0], [0.0])), 4)
        -1.5724
    """

    static = ("alpha",)

    def __init__(
        self,
        alpha: float,
        scale: ArrayLike | None = None,
        *,
        cov: ArrayLike | RadialNoise | None = None,
    ) -> None:
        if is_traced(alpha):
            raise TypeError(
                "alpha must be a concrete number: it cannot be traced or differentiated"
            )
        value = validation.as_real("alpha", alpha)
        if value.ndim or not 0 < value <= 2:
            raise ValueError(f"alpha must be a scalar with 0 < alpha <= 2, got {alpha}")
        self.alpha = float(value)
        self.whitening = build_whitening(scale, cov)

    def standard_sample(self, key: Array, size: int) -> Array:
        normal_key, mixing_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (size,))
        if self.alpha == 2:
            return normal
        bits = jax.random.bits(mixing_key, (2,), jnp.uint32)
        return jnp.exp(sample_log_mixing(self.alpha, bits) / 2) * normal

    @property
    def has_linear_profile(self) -> bool:
        return self.alpha == 2

    def profile(self, size: int, count: Array) -> Profile:
        if self.alpha == 2:
            return build_gaussian_profile(count)
        return build_profile(StableDistribution(self.alpha), size, count)


def sample_log_mixing(alpha: float, bits: Array) -> Array:
    """Sample log Gamma from two uint32 words by Kanter's formula. Gamma itself may overflow."""
    a = alpha / 2
    u, v = bits_to_open_uniform(bits)

    def compute_log_sine(fraction: Array) -> Array:
        return jnp.log(jnp.sin(jnp.pi * jnp.minimum(fraction, 1 - fraction)))

    log_ratio = compute_log_sine((1 - a) * u) - jnp.log(-jnp.log(v))
    return compute_log_sine(a * u) - compute_log_sine(u) / a + (1 - a) / a * log_ratio
