"""Restarted L-BFGS, which converges to the limit of the working precision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from posterax.utils.pytree import PyTree

_HISTORY_SIZE = 32  # curvature pairs in the inverse Hessian approximation
_MAX_STEPS_PER_RESTART = 100  # before the objective is recentred
_IMPROVEMENT_TOLERANCE = 1e-5  # in nats, between two restarts


class _RestartState(NamedTuple):
    position: Array
    step_count: Array
    improvement: Array  # since the previous restart


class _StepState(NamedTuple):
    position: Array
    optimizer_state: PyTree
    step_count: Array  # since the last restart
    loss: Array
    has_improved: Array


def maximize(
    build_objective: Callable[[Array], Callable[[Array], Array]], start: Array, max_steps: Any
) -> tuple[Array, Array]:
    """Return a local maximizer, and whether the optimization converged.

    `build_objective(centre)` returns the objective up to a constant, most accurate near `centre`.
    Each restart recentres it at the current position, until one brings no improvement.
    """
    import optax

    optimizer = optax.lbfgs(memory_size=_HISTORY_SIZE)

    def run_restart(restart: _RestartState) -> _RestartState:
        centre = restart.position
        objective = build_objective(centre)

        def compute_loss(position: Array) -> Array:
            return -objective(position)

        def should_continue(state: _StepState) -> Array:
            step_limit = jnp.minimum(_MAX_STEPS_PER_RESTART, max_steps - restart.step_count)
            return state.has_improved & (state.step_count < step_limit)

        def take_step(state: _StepState) -> _StepState:
            position, optimizer_state = state.position, state.optimizer_state
            loss, gradient = optax.value_and_grad_from_state(compute_loss)(
                position, state=optimizer_state
            )
            update, optimizer_state = optimizer.update(
                gradient,
                optimizer_state,
                position,
                value=loss,
                grad=gradient,
                value_fn=compute_loss,
            )
            new_loss = optax.tree.get(optimizer_state, "value")
            has_improved = new_loss < loss
            return _StepState(
                position=jnp.where(has_improved, position + update, position),
                optimizer_state=optimizer_state,
                step_count=state.step_count + 1,
                loss=jnp.where(has_improved, new_loss, loss),
                has_improved=has_improved,
            )

        initial = _StepState(
            position=centre,
            optimizer_state=optimizer.init(centre),
            step_count=jnp.zeros_like(restart.step_count),
            loss=compute_loss(centre),
            has_improved=jnp.array(True),
        )
        final = lax.while_loop(should_continue, take_step, initial)
        return _RestartState(
            final.position, restart.step_count + final.step_count, initial.loss - final.loss
        )

    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        position, _, improvement = lax.while_loop(
            lambda state: (
                (state.improvement > _IMPROVEMENT_TOLERANCE) & (state.step_count < max_steps)
            ),
            run_restart,
            _RestartState(start, jnp.zeros_like(max_steps), jnp.full((), jnp.inf, float)),
        )
        gradient = jax.grad(build_objective(position))(position)
    return position, (improvement <= _IMPROVEMENT_TOLERANCE) & jnp.isfinite(gradient).all()
