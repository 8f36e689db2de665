"""A prior for any continuous univariate NumPyro distribution, by numerical CDF inversion."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.numerics.standard_normal import lower_quantile
from posterax.priors.scalar import Independent
from posterax.tracing.program import jit_retracing
from posterax.utils import numpyro_compat, validation

_NODE_COUNT = 8193
_GRID_RADIUS = 30.0  # the grid spans sinh(_GRID_RADIUS) interquartile ranges on each side
_MIN_TAIL_PROBABILITY = 1e-30  # keeps the logarithm finite in float32
_MASS_TOLERANCE = 1e-3  # of the integrated density, which should be 1
_PILOT_DRAW_COUNT = 255  # the quartiles are then the order statistics 63, 127 and 191
_QUARTILE_INDICES = slice(63, None, 64)
_MAX_ABS_LOG_DENSITY = 300  # beyond it, gradients may overflow
_ROUND_TRIP_RTOL = 1e-3  # of a node mapped to the support and back


class _QuantileGrid(NamedTuple):
    """A tabulated quantile function. The node index is the last axis."""

    bijection: Any  # a NumPyro transform from the real line to the support
    normal_scores: Array
    nodes: Array
    total_mass: Array


class FromDensity(Independent):
    """Independent entries, with quantiles from integrating a density on a grid.

    The grid lies on the real line, which NumPyro's `biject_to` maps to the support.
    """

    nan_mask: Array  # 0, or NaN where a traced mass fails validation

    def __init__(self, distribution: Any, size: tuple[int, ...]) -> None:
        self.bijection, self.normal_scores, self.nodes, mass = _tabulate_quantiles(distribution)
        validated_mass = validation.as_constrained(
            f"the mass of {type(distribution).__name__} on the integration grid",
            mass,
            lambda mass: abs(mass - 1) < _MASS_TOLERANCE,
            "1 (use float64, or write its quantile function as a Pushforward)",
        )
        self._set_parameters(size, nan_mask=lax.stop_gradient(validated_mass) * 0)

    def compute_quantile(self, z: Array) -> Array:
        with numpyro_compat.use_standard_promotion():
            interpolate = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")
            return self.bijection(interpolate(z, self.normal_scores, self.nodes)) + self.nan_mask


@jit_retracing
def _tabulate_quantiles(distribution: Any) -> _QuantileGrid:
    """Integrate the density on a sinh-spaced grid, and compute each node's normal score."""
    from numpyro.distributions import biject_to

    with numpyro_compat.use_standard_promotion():
        bijection = biject_to(distribution.support)

        def compute_log_density(u: Array) -> Array:
            x = bijection(u)
            return distribution.log_prob(x) + bijection.log_abs_det_jacobian(u, x)

        draws = lax.stop_gradient(
            bijection.inv(distribution.sample(jax.random.key(0), (_PILOT_DRAW_COUNT,)))
        )
        lower_quartile, median, upper_quartile = jnp.sort(draws, axis=0)[_QUARTILE_INDICES]
        coordinates = jnp.expand_dims(
            jnp.linspace(-_GRID_RADIUS, _GRID_RADIUS, _NODE_COUNT), range(1, draws.ndim)
        )
        nodes = median + (upper_quartile - lower_quartile) * jnp.sinh(coordinates)
        is_valid = abs(lax.stop_gradient(compute_log_density(nodes))) < _MAX_ABS_LOG_DENSITY
        # Where x rounds to the boundary of the support, its density is not the density at u.
        round_trip_error = abs(bijection.inv(bijection(nodes)) - nodes)
        is_valid &= round_trip_error < 1 + _ROUND_TRIP_RTOL * abs(nodes)
        integrand = jnp.exp(compute_log_density(jnp.where(is_valid, nodes, median)))
        integrand = jnp.where(
            is_valid, integrand * (upper_quartile - lower_quartile) * jnp.cosh(coordinates), 0.0
        )
    masses = integrand * (2 * _GRID_RADIUS / (_NODE_COUNT - 1))
    cdf, survival = (lax.cumsum(masses, reverse=reverse) - masses / 2 for reverse in (False, True))
    total_mass, is_lower_tail = masses.sum(axis=0), cdf < survival
    tail_probabilities = jnp.maximum(
        jnp.where(is_lower_tail, cdf, survival) / total_mass[None], _MIN_TAIL_PROBABILITY
    )
    normal_scores = jnp.where(is_lower_tail, 1.0, -1.0) * lower_quantile(
        jnp.log(tail_probabilities)
    )
    return _QuantileGrid(
        bijection, jnp.moveaxis(normal_scores, 0, -1), jnp.moveaxis(nodes, 0, -1), total_mass
    )
