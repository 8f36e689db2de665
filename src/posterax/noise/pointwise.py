"""The log-density of each channel given the others, for leave-one-out cross-validation."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.noise.base import Noise
from posterax.noise.custom import Custom
from posterax.noise.joint import JointNoise
from posterax.noise.product import ProductNoise
from posterax.noise.radial import RadialNoise, is_gaussian
from posterax.noise.whitened import compute_whitened_residual
from posterax.noise.whitening import DiagonalWhitening, Operator, Whitener


def compute_pointwise_log_density(noise: Noise, y: Array, signal: Array) -> Array:
    """Compute log p(y_i | y_-i, signal) = log p(y | signal) - log p(y_-i | signal), flattened.

    A term is NaN if its channel is missing, or if `noise` cannot marginalize that channel.
    """
    if isinstance(noise, JointNoise):
        parts = map(
            compute_pointwise_log_density, noise.parts, *map(noise.layout.split, (y, signal))
        )
        return jnp.concatenate(list(parts))
    if isinstance(noise, RadialNoise):
        terms = _compute_radial_terms(noise, y, signal)
    elif isinstance(noise, ProductNoise):
        terms = _compute_product_terms(noise, y, signal)
    elif isinstance(noise, Custom):
        terms = noise.compute_terms(y, signal)
        terms = terms if terms.size == y.size else jnp.full(y.size, jnp.nan)
    else:

        def compute_marginal(index: Array) -> Array:
            return noise.log_density(y.ravel().at[index].set(jnp.nan).reshape(y.shape), signal)

        terms = noise.log_density(y, signal) - lax.map(compute_marginal, jnp.arange(y.size))
    return jnp.where(jnp.isnan(y).ravel(), jnp.nan, terms)


def _compute_product_terms(noise: ProductNoise, y: Array, signal: Array) -> Array:
    if not isinstance(noise.whitening, DiagonalWhitening):
        return jnp.full(y.size, jnp.nan)
    whitener, residual = compute_whitened_residual(noise.whitening, y, signal)
    return noise.log_peak - noise.penalty(residual) + jnp.log(whitener.compute_gains())


def _compute_radial_terms(noise: RadialNoise, y: Array, signal: Array) -> Array:
    """With the precision P, omitting channel i lowers the misfit by (P r)_i^2 / P_ii."""
    whitener, residual = compute_whitened_residual(noise.whitening, y, signal)
    gains = jnp.where(whitener.observed, _compute_exact_gains(whitener), 1.0)
    _, transpose = jax.vjp(lambda flat: whitener(flat[None], 0)[0], jnp.zeros(y.size))
    reductions = (transpose(residual)[0] / gains) ** 2
    if is_gaussian(noise):
        return jnp.log(gains) - (reductions + math.log(2 * math.pi)) / 2
    misfit, count = jnp.sum(residual**2), whitener.dimension
    complete = noise.profile(y.size, count).log_density(misfit)
    marginal_profile = noise.profile(y.size, jnp.maximum(count - 1, 0))
    marginals = marginal_profile.log_density(jnp.maximum(misfit - reductions, 0.0))
    return jnp.log(gains) + complete - marginals


def _compute_exact_gains(whitener: Whitener) -> Array:
    """Compute sqrt(P_ii). The gains that an `Operator` stores are only approximate."""
    if not isinstance(whitener.operator, Operator):
        return whitener.compute_gains()
    size = whitener.observed.size
    return lax.map(
        lambda index: jnp.linalg.norm(whitener(jax.nn.one_hot(index[None], size, dtype=float), 0)),
        jnp.arange(size),
    )
