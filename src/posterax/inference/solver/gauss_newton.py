"""Matrix-free Gauss-Newton, which moves prior draws to the region of the posterior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.curvature import compute_residual_weights
from posterax.inference.solver.target import Particles, Target
from posterax.noise.whitened import WhitenedLikelihood
from posterax.numerics.conjugate_gradients import Preconditioner, solve_rows
from posterax.utils.pytree import select_rows

_MAX_STEP_COUNT, _MAX_ITERATION_COUNT, _MAX_HALVING_COUNT = 32, 24, 6
_MAX_STEP = 1.0  # prior sds in any coordinate, so that the model gets no extreme input
_STEP_COST = _MAX_ITERATION_COUNT + _MAX_HALVING_COUNT + 1  # the most evaluations of each row


class _Descent(NamedTuple):
    particles: Particles
    decrease: Array  # the largest of the last step
    cost: Array  # evaluations of each row


def descend_from_draws(
    target: Target, draws: Particles, scale: Array, budget: Array
) -> tuple[Array, Array]:
    """Minimize |z - draw|^2 / 2 - log_likelihood(z) for each draw. Also return the evaluations.

    Directions that the data do not inform keep their prior spread. `scale` approximates the
    posterior sds, and preconditions the linear solves.
    """
    likelihood, (count, dim) = target.likelihood, draws.z.shape
    assert isinstance(likelihood, WhitenedLikelihood)
    preconditioner = Preconditioner(scale, jnp.zeros((1, dim)), jnp.ones(1))
    max_cost = jnp.minimum(budget / count, _MAX_STEP_COUNT * _STEP_COST)

    def compute_residuals(z: Array) -> Array:
        return likelihood.whitener(target.inputs.y.reshape(1, -1) - target.predict(z), 0)

    def compute_decrease(old: Particles, new: Particles) -> Array:
        penalty = jnp.sum((new.z - old.z) * (new.z + old.z - 2 * draws.z), axis=1) / 2
        return new.log_likelihood - old.log_likelihood - penalty

    def take_step(descent: _Descent) -> _Descent:
        old = descent.particles
        assert old.gradient is not None
        residuals, push_forward = jax.linearize(compute_residuals, old.z)
        pull_back = jax.vjp(compute_residuals, old.z)[1]
        weights = jax.vmap(lambda row: compute_residual_weights(target, row))(residuals)
        solution = solve_rows(
            lambda rows: rows + pull_back(weights * push_forward(rows))[0],
            preconditioner,
            old.gradient - (old.z - draws.z),
            1.0,
            _MAX_ITERATION_COUNT,
        )
        step = jnp.nan_to_num(solution.rows)
        step /= jnp.maximum(abs(step).max(axis=1, keepdims=True) / _MAX_STEP, 1)

        def halve_step(carry: tuple[Array, Particles, Array]) -> tuple[Array, Particles, Array]:
            index, best, is_accepted = carry
            trial = target.create_particles(old.z + step * 0.5**index)
            is_new = ~is_accepted & (compute_decrease(old, trial) > 0)
            return index + 1, select_rows(is_new, trial, best), is_accepted | is_new

        trial_count, new, _ = lax.while_loop(
            lambda carry: (carry[0] < _MAX_HALVING_COUNT) & ~carry[2].all(),
            halve_step,
            (jnp.zeros(()), old, jnp.zeros(count, bool)),
        )
        cost = descent.cost + solution.iteration_count.astype(float) + trial_count + 1
        return _Descent(new, jnp.nanmax(compute_decrease(old, new)), cost)

    def should_continue(descent: _Descent) -> Array:
        """The log density of a posterior draw is dim / 2 below the mode's in any case."""
        return (descent.decrease > dim / 2) & (descent.cost + _STEP_COST <= max_cost)

    initial = _Descent(draws, jnp.full((), jnp.inf, float), jnp.zeros(()))
    result = lax.while_loop(should_continue, take_step, initial)
    return result.particles.z, result.cost * count
