"""The evidence by bridge sampling (Meng and Wong 1996), between Markov chains and a reference.

With l the log ratio of the unnormalized posterior to the reference, and any constant c,

    Z = e^c E_reference[sigmoid(l - c)] / E_posterior[sigmoid(c - l)]

The error is least where c is log Z.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.mixture import Mixture
from posterax.numerics.low_rank_gaussian import LowRankGaussian
from posterax.rng.counter import CounterRNG

_MAX_ERROR = 0.5  # beyond it, the distributions overlap too little for the error to be estimated
_BISECTION_STEP_COUNT = 24
_BRACKET_MARGIN = 20  # nats beyond the posterior's log ratios, where the sigmoids saturate


class BridgeReference(NamedTuple):
    """Equal parts of the chains' Gaussian, and of the mixture, which has wider members."""

    gaussian: LowRankGaussian
    mixture: Mixture

    def sample(self, rng: CounterRNG, size: int, dim: int) -> Array:
        white, uniforms = rng.draw_normals(size, dim), 2 * rng.draw_uniforms(size)
        from_mixture = self.mixture.transform(white, uniforms)
        return jnp.where((uniforms > 1)[:, None], self.gaussian.transform(white)[0], from_mixture)

    def compute_log_ratio(self, z: Array) -> Array:
        """Return log reference(z) - log prior(z)."""
        log_ratio = -self.gaussian.transform(self.gaussian.whiten(z))[1]
        return jnp.logaddexp(log_ratio, self.mixture.evaluate(z)[0]) - math.log(2)


class BridgeSums(NamedTuple):
    """The constant c, and the two sums of each chain, which has its own reference draws."""

    constant: Array
    reference: Array
    posterior: Array

    @staticmethod
    def create_empty(chain_count: int) -> "BridgeSums":
        return BridgeSums(jnp.zeros(()), jnp.zeros(chain_count), jnp.zeros(chain_count))

    def add_log_ratios(self, log_ratios: Array, is_first: Array) -> "BridgeSums":
        """From l at draws of the reference and of the posterior, of shape (2, draws, chains)."""
        at_reference, at_posterior = log_ratios
        constant = jnp.where(is_first, _solve_constant(at_reference, at_posterior), self.constant)
        return BridgeSums(
            constant,
            jnp.where(is_first, 0.0, self.reference)
            + jax.nn.sigmoid(at_reference - constant).sum(0),
            jnp.where(is_first, 0.0, self.posterior)
            + jax.nn.sigmoid(constant - at_posterior).sum(0),
        )

    def estimate_log_evidence(self) -> tuple[Array, Array]:
        """Return the estimate and its standard error: both NaN if that exceeds `_MAX_ERROR`."""
        variance = sum((sums / sums.mean()).var(ddof=1) / sums.size for sums in self[1:])
        factor = jnp.where(variance < _MAX_ERROR**2, 1.0, jnp.nan)
        log_evidence = self.constant + jnp.log(self.reference.sum() / self.posterior.sum())
        return log_evidence * factor, jnp.sqrt(variance) * factor


def _solve_constant(at_reference: Array, at_posterior: Array) -> Array:
    """The c at which both sums are equal, by bisection."""

    def bisect_bounds(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        excess = jax.nn.sigmoid(at_reference - middle) - jax.nn.sigmoid(middle - at_posterior)
        is_below = excess.sum() > 0
        return jnp.where(is_below, middle, bounds[0]), jnp.where(is_below, bounds[1], middle)

    finite = jnp.where(at_posterior > -jnp.inf, at_posterior, at_posterior.max())
    bounds = finite.min() - _BRACKET_MARGIN, finite.max() + _BRACKET_MARGIN
    return lax.fori_loop(0, _BISECTION_STEP_COUNT, bisect_bounds, bounds)[0]
