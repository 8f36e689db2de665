"""The standard normal CDF and quantile function, at full relative precision in both tails."""

import math

import jax.numpy as jnp
from jax import Array, lax

# Beyond these values of |z|, `erfc` is close to underflow and an asymptotic series replaces it.
_FLOAT32_TAIL_CUTOFF = 12.0
_FLOAT64_TAIL_CUTOFF = 36.0
_MILLS_RATIO_CUTOFF = -30.0  # below it, a continued fraction avoids cancellation in the exponent


def compute_tail_probability(z: Array) -> Array:
    """Return P(Z < -|z|). Its derivative at zero is the right derivative."""
    return lax.erfc(_compute_magnitude(z) / math.sqrt(2)) / 2


def compute_log_two_sided_tail(z: Array) -> Array:
    """Return log P(|Z| > |z|), without underflow."""
    cutoff = _FLOAT32_TAIL_CUTOFF if z.dtype == jnp.float32 else _FLOAT64_TAIL_CUTOFF
    magnitude = _compute_magnitude(z)
    central_z, tail_z = (
        jnp.where(magnitude < cutoff, magnitude, cutoff),
        jnp.where(magnitude < cutoff, cutoff, magnitude),
    )
    series = 1 - (1 - 3 * (1 - 5 * (1 - 7 / tail_z**2) / tail_z**2) / tail_z**2) / tail_z**2
    tails = jnp.where(
        magnitude < cutoff,
        2 * compute_tail_probability(central_z),
        series / tail_z * math.sqrt(2 / math.pi),
    )
    return jnp.log(tails) - jnp.where(magnitude < cutoff, 0.0, tail_z**2 / 2)


def log_cdf(z: Array) -> Array:
    return jnp.where(
        z < 0, compute_log_two_sided_tail(z) - math.log(2), jnp.log1p(-compute_tail_probability(z))
    )


def lower_quantile(log_p: Array) -> Array:
    """Invert `log_cdf` for z <= 0, by Hastings's approximation and Newton's method."""
    fixed_log_p = lax.stop_gradient(log_p)
    t = jnp.sqrt(-2 * fixed_log_p)
    z = (2.515517 + t * (0.802853 + t * 0.010328)) / (
        1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    ) - t
    for target in (log_p,) if z.dtype == jnp.float32 else (fixed_log_p, fixed_log_p, log_p):
        current, tail_z = log_cdf(z), jnp.minimum(z, _MILLS_RATIO_CUTOFF)
        mills_ratio = jnp.exp(current + z * z / 2) * math.sqrt(2 * math.pi)
        z += (target - current) * jnp.where(
            z > _MILLS_RATIO_CUTOFF, mills_ratio, -1 / (tail_z + 1 / tail_z)
        )
    return z


def _compute_magnitude(z: Array) -> Array:
    """Return |z|, with derivative 1 at zero."""
    return jnp.where(z < 0, -z, z)
