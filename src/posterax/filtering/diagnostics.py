"""Diagnostics at a filter's own states: rounding error, and states with a NaN likelihood."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference import precision
from posterax.model.problem import Problem
from posterax.model.state_space import StateSpaceModel
from posterax.tracing.cache import jit_model
from posterax.tracing.perturbation import perturb_array
from posterax.utils.pytree import PyTree


def measure_state_rounding(
    model: StateSpaceModel,
    ys: Array,
    states: PyTree,
    output_fn: Callable[[PyTree], PyTree],
    first_step: Array | int = 0,
) -> precision.RoundingReport:
    """Measure rounding at `DRAW_COUNT` final states, with the last non-missing observation."""
    ys, states = lax.stop_gradient((ys, states))
    has_data = ~jnp.isnan(ys.reshape(len(ys), -1)).all(axis=1)
    row = len(ys) - 1 - jnp.argmax(has_data[::-1]).astype(jnp.int32)
    y, problem = ys[row], lax.stop_gradient(model.get_problem(first_step + row))
    _, signal, noise = problem.predict_from_unknown(jax.tree.map(lambda leaf: leaf[0], states))

    def perturb_state(x: PyTree, seed: Array) -> PyTree:
        return jax.tree.map(lambda leaf: perturb_array(leaf, seed), x)

    likelihood = problem.centre_likelihood(y, noise, signal)
    errors = precision.measure_likelihood_errors(problem, y, likelihood, perturb_state, states)
    outputs = precision.measure_output_errors(output_fn, perturb_state, states)
    return precision.RoundingReport(errors, *lax.stop_gradient(outputs))


def select_states(states: PyTree) -> PyTree:
    """Select `DRAW_COUNT` evenly spaced states from equally weighted ones on the first axis."""
    count = precision.DRAW_COUNT
    return jax.tree.map(
        lambda leaf: leaf[(2 * np.arange(count) + 1) * len(leaf) // (2 * count)], states
    )


def find_nan_state(problem: Problem, y: Array, populations: list[PyTree], axis: int) -> PyTree:
    """Return a particle whose likelihood is NaN or +inf, or None."""
    for states in populations:
        is_nan = np.asarray(_flag_nan_states(problem, y, states, axis))
        if is_nan.any():
            index = is_nan.argmax()
            return jax.tree.map(lambda leaf, index=index: jnp.take(leaf, index, axis), states)
    return None


@partial(jit_model, static_argnums=3)
def _flag_nan_states(problem: Problem, y: Array, states: PyTree, axis: int) -> Array:
    def is_nan(x: PyTree) -> Array:
        _, signal, noise = problem.predict_from_unknown(x)
        return ~(noise.log_density(y, signal) < jnp.inf)

    return jax.vmap(is_nan, axis)(states)
