"""Preconditioned memoryless BFGS for a batch of starts, with one gradient for each step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.inference.solver.objective import Objective
from posterax.inference.solver.target import Particles, Target
from posterax.numerics.low_rank_gaussian import Subspace
from posterax.utils.pytree import select_rows
from posterax.utils.xla import fast_matmul

_MAX_STEP = 1.0  # prior sds in any coordinate, so that the model gets no extreme input
_MAX_RELATIVE_STEP = 0.25  # of the largest coordinate, if that exceeds `_MAX_STEP`
_MAX_BOOSTED_COORDINATE = 8.0  # prior sds, for a start whose exponent is not 1
_BACKTRACKING_RANGE = 0.05, 0.5  # bounds on the factor that shrinks a rejected step
_ROUND_LENGTH, _MAX_ROUND_COUNT = 6, 128  # steps between restarts, and restarts
_MAX_VIRIAL = 10  # the mean of z - mean(z) times the gradient, which is 1 under the posterior
_STEP_GROWTH = 4  # times the last step's length, without positive curvature


class DescentState(NamedTuple):
    points: Array
    log_likelihood: Array
    gradient: Array  # of the potential, in whitened coordinates
    direction: Array  # in whitened coordinates
    step_size: Array


class DescentInfo(NamedTuple):
    decrease: Array  # of each start's potential
    has_gradient: Array


def minimize_potential(
    objective: Objective, points: Array, factors: Array, exponents: Array, step_count: int
) -> tuple[DescentState, DescentInfo]:
    """Minimize |z|^2 / 2 - exponent log_likelihood(z) from each row of `points`.

    `factors` has one preconditioner for all the rows, or one for each, or is the diagonal of one.
    The first of the `step_count` steps only evaluates the starts.
    """
    transposed = factors if factors.ndim == 1 else factors.mT

    def take_step(state: DescentState, is_first: Array) -> tuple[DescentState, DescentInfo]:
        displacement = _multiply_rows(state.direction, transposed)
        limit = jnp.maximum(_MAX_STEP, abs(state.points).max(axis=1) * _MAX_RELATIVE_STEP)
        step_size = jnp.minimum(state.step_size, limit / abs(displacement).max(axis=1))
        trial = state.points + step_size[:, None] * displacement
        values, gradients = objective.differentiate(trial)
        gradient = _multiply_rows(trial - exponents[:, None] * gradients, factors)
        decrease = exponents * (values - state.log_likelihood)
        decrease -= _dot_rows(trial - state.points, trial + state.points) / 2
        is_in_range = (exponents == 1) | (abs(trial).max(axis=1) < _MAX_BOOSTED_COORDINATE)
        is_accepted = is_first | ((decrease > 0) & is_in_range)

        step = step_size[:, None] * state.direction
        direction = _compute_direction(gradient, step, gradient - state.gradient)
        accepted = DescentState(trial, values, gradient, direction, jnp.ones_like(step_size))
        # A rejected step shrinks to the minimum of the interpolating parabola.
        predicted = -_dot_rows(step, state.gradient)
        ratio = jnp.nan_to_num(predicted / (2 * (predicted - decrease))).clip(*_BACKTRACKING_RANGE)
        rejected = state._replace(step_size=step_size * ratio)

        info = DescentInfo(jnp.where(is_accepted & ~is_first, decrease, 0.0), jnp.any(gradients))
        return select_rows(is_accepted, accepted, rejected), info

    zeros, scalars = jnp.zeros_like(points), jnp.zeros_like(exponents)
    initial = DescentState(points, scalars, zeros, zeros, scalars)
    state, infos = lax.scan(take_step, initial, jnp.arange(step_count) == 0)
    return state, DescentInfo(infos.decrease.sum(axis=0), infos.has_gradient[0])


def descend_to_bulk(
    target: Target, draws: Particles, scale: Array, budget: Array
) -> tuple[Array, Array]:
    """Descend from prior draws until HMC can take over. Also return the evaluations.

    It stops well short of the mode, where the draws would coincide and lie on every kink.
    """
    assert draws.gradient is not None
    objective, (count, dim) = Objective(target, Subspace(None)), draws.z.shape
    max_round_count = jnp.minimum(budget / (count * _ROUND_LENGTH) - 1, _MAX_ROUND_COUNT)

    def is_distant(z: Array, gradient: Array) -> Array:
        virial = _dot_rows(z - z.mean(axis=0, keepdims=True), gradient).mean()
        return virial > _MAX_VIRIAL * dim

    def run_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, _ = minimize_potential(objective, carry[0], scale, jnp.ones(count), _ROUND_LENGTH)
        return state.points, is_distant(state.points, state.gradient / scale[None]), carry[2] + 1

    z, _, round_count = lax.while_loop(
        lambda carry: carry[1] & (carry[2] < max_round_count),
        run_round,
        (draws.z, is_distant(draws.z, draws.z - draws.gradient), jnp.zeros(())),
    )
    return z, round_count * (count * _ROUND_LENGTH)


def _compute_direction(gradient: Array, step: Array, gradient_change: Array) -> Array:
    """The BFGS direction of the last step. Without positive curvature, a longer gradient step."""
    curvature, norm = _dot_rows(step, gradient_change), _dot_rows(gradient_change, gradient_change)
    alpha, scale = _dot_rows(step, gradient) / curvature, curvature / norm
    beta = scale * (_dot_rows(gradient_change, gradient) - alpha * norm) / curvature
    direction = scale[:, None] * (alpha[:, None] * gradient_change - gradient)
    direction -= (alpha - beta)[:, None] * step
    growth = jnp.fmax(
        _STEP_GROWTH * jnp.sqrt(_dot_rows(step, step) / _dot_rows(gradient, gradient)), 1.0
    )
    is_valid = (curvature > 0) & jnp.isfinite(alpha + beta + scale)
    return jnp.nan_to_num(jnp.where(is_valid[:, None], direction, -growth[:, None] * gradient))


def _multiply_rows(rows: Array, matrices: Array) -> Array:
    if matrices.ndim == 1:
        return rows * matrices[None]
    if len(matrices) == 1:
        return fast_matmul(rows, matrices[0])
    return jnp.sum(rows[:, :, None] * matrices, axis=1)


def _dot_rows(left: Array, right: Array) -> Array:
    return jnp.sum(left * right, axis=1)
