"""Path priors on a uniform time grid, with nested white noise.

Doubling `steps` appends coordinates to the white noise, and refines the same path. A draw holds the
values at the times duration * (1, ..., steps) / steps.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.priors.base import Prior
from posterax.priors.scalar import compute_laplace_quantile
from posterax.tracing.user_code import call_scalar
from posterax.utils import validation
from posterax.utils.pytree import as_pytree_function
from posterax.utils.xla import fast_cumsum

_MAX_STOPPED_PATH_ELEMENTS = 2**14  # bounds the memory of a batch of stopped paths


class NestedBrownian(Prior):
    """Brownian motion by Levy's midpoint construction, with covariance scale^2 min(s, t).

    Args:
        steps: the number of time steps.
        scale: the standard deviation at time 1.
        duration: the final time.

    Examples:
        >>> NestedBrownian(2)([1, 0]).round(4).tolist()
        [0.5, 1.0]
    """

    def __init__(self, steps: int, scale: ArrayLike = 1.0, *, duration: ArrayLike = 1.0) -> None:
        self.dim = validation.as_count("steps", steps)
        step_size = validation.as_positive_scalar("duration", duration) / self.dim
        self.step_sd = validation.as_positive_scalar("scale", scale) * jnp.sqrt(step_size)

    def transform(self, z: Array) -> Array:
        return fast_cumsum(self.step_sd * _compute_increments(z))

    def propagate_variance(self, variances: Array) -> Array:
        # The coarsest level has ramps. Each finer level has hat functions with disjoint supports.
        size = _count_coarsest_steps(self.dim)
        total = self._propagate_coarsest_variance(variances[:size])
        while size < self.dim:
            heights = np.arange(1, self.dim // size + 1)
            hat = jnp.asarray(np.minimum(heights, heights[-1] - heights) ** 2 / heights[-1], float)
            total, size = total + jnp.outer(variances[size : 2 * size], hat).ravel(), 2 * size
        return self.step_sd**2 * total

    def _propagate_coarsest_variance(self, variances: Array) -> Array:
        """Sum the squared ramps of the coarsest level, for a unit `step_sd`."""
        width = self.dim // variances.size
        ramp = jnp.arange(1, width + 1, dtype=float) / width
        before = jnp.pad(fast_cumsum(variances)[:-1], (1, 0))
        return width * (before[:, None] + jnp.outer(variances, ramp**2)).ravel()


class BrownianBridge(NestedBrownian):
    """Brownian motion conditioned to be zero at time `duration`.

        cov(s, t) = scale^2 (min(s, t) - s t / duration)

    Args:
        steps: the number of time steps.
        scale: the standard deviation of the unconditioned motion at time 1.
        duration: the final time.

    Examples:
        >>> BrownianBridge(2)([0, 1]).round(4).tolist()
        [0.5, 0.0]
    """

    def transform(self, z: Array) -> Array:
        path = super().transform(z)
        return path - path[-1] * (jnp.arange(1, self.dim + 1, dtype=float) / self.dim)

    def _propagate_coarsest_variance(self, variances: Array) -> Array:
        width = self.dim // variances.size
        t = jnp.arange(1, self.dim + 1, dtype=float).reshape(-1, width) / self.dim
        ramp = jnp.arange(1, width + 1, dtype=float)[None] / width
        before = jnp.pad(fast_cumsum(variances)[:-1], (1, 0))[:, None]
        after = jnp.pad(fast_cumsum(variances[::-1])[:-1], (1, 0))[::-1, None]
        parts = before * (1 - t) ** 2 + variances[:, None] * (ramp - t) ** 2 + after * t**2
        return width * parts.ravel()


class StochasticIntegral(Prior):
    """The Ito integral of `integrand(t, B_t)` dB_t, by the left-endpoint rule.

    Args:
        integrand: a JAX function from the time and the Brownian motion's value to a scalar.
        steps: the number of time steps.
        duration: the final time.

    Examples:
        >>> StochasticIntegral(lambda t, b: b, 2)([1, 0]).round(4).tolist()
        [0.0, 0.25]
    """

    def __init__(
        self, integrand: Callable[[Array, Array], Array], steps: int, *, duration: ArrayLike = 1.0
    ) -> None:
        self.integrand = as_pytree_function("integrand", integrand)
        self.dim = validation.as_count("steps", steps)
        self.step_size = validation.as_positive_scalar("duration", duration) / self.dim

    def transform(self, z: Array) -> Array:
        brownian_increments = jnp.sqrt(self.step_size) * _compute_increments(z)
        times, left_values = (
            self.step_size * jnp.arange(self.dim, dtype=float),
            fast_cumsum(brownian_increments)[:-1],
        )
        integrands = self._evaluate_integrand(times, jnp.pad(left_values, (1, 0)))
        return fast_cumsum(integrands * brownian_increments)

    def _evaluate_integrand(self, times: Array, path: Array) -> Array:
        return jax.vmap(partial(call_scalar, "integrand", self.integrand))(times, path)


class PathDependentIntegral(StochasticIntegral):
    """The Ito integral of `integrand(t, path)` dB_t, where `path` is B up to the time t.

    `path` holds B(min(s, t)) at s = duration * (0, ..., steps - 1) / steps. So `path[-1]` is B_t,
    and `path.max()` is the running maximum. The cost is quadratic in `steps`.

    Args:
        integrand: a JAX function from the time and the stopped path to a scalar.
        steps: the number of time steps.
        duration: the final time.

    Examples:
        >>> PathDependentIntegral(lambda t, path: path.max(), 2)([1, 0]).round(4).tolist()
        [0.0, 0.25]
    """

    def _evaluate_integrand(self, times: Array, path: Array) -> Array:
        def evaluate_step(step: tuple[Array, Array]) -> Array:
            time, value = step
            stopped_path = jnp.where(times < time, path, value)
            return call_scalar("integrand", self.integrand, time, stopped_path)

        batch_size = min(max(1, _MAX_STOPPED_PATH_ELEMENTS // self.dim), self.dim)
        return lax.map(evaluate_step, (times, path), batch_size=batch_size)


class TotalVariation(Prior):
    """A path u from zero, with density proportional to exp(-strength sum |Du|).

    It is not discretization invariant. With a fixed strength its variance diverges under
    refinement, and with strength = A sqrt(steps) it converges to Brownian motion of variance
    2 t / A^2. `Besov` preserves edges at any resolution.

    Args:
        steps: the number of time steps.
        strength: the inverse scale of the Laplace increments Du.

    Examples:
        >>> TotalVariation(4, strength=2.0).dim
        4
    """

    def __init__(self, steps: int, strength: ArrayLike) -> None:
        self.dim = validation.as_count("steps", steps)
        self.strength = validation.as_positive_scalar("strength", strength)

    def transform(self, z: Array) -> Array:
        return fast_cumsum(compute_laplace_quantile(_compute_increments(z)) / self.strength)

    def log_density(self, path: ArrayLike) -> Array:
        """Return the normalized log-density of `path`, a vector of length `steps`."""
        path = validation.as_finite("path", path)
        validation.check_same_shape("path", path.shape, (self.dim,), "a draw")
        variation = abs(jnp.diff(path, prepend=0.0)).sum()
        return self.dim * jnp.log(self.strength / 2) - self.strength * variation


def _count_coarsest_steps(step_count: int) -> int:
    """Return the largest odd divisor of `step_count`."""
    return step_count // (step_count & -step_count)


def _compute_increments(z: Array) -> Array:
    """Map `z` orthogonally to unit increments. Each doubling of `z` bisects every increment."""
    size = _count_coarsest_steps(z.size)
    increments = z[:size]
    while size < z.size:
        detail, size = z[size : 2 * size], 2 * size
        increments = jnp.stack(
            [increments + detail, increments - detail], axis=1
        ).ravel() / math.sqrt(2)
    return increments
