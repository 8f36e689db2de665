"""Diagnosis of `NAN_LIKELIHOOD`: find a prior draw at which the model is NaN, and the cause."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.inference.inputs import InferenceInputs
from posterax.model.problem import Problem
from posterax.results.posterior import Posterior
from posterax.results.status import InferenceError, Status
from posterax.rng.counter import DrawIndex, derive_stream, map_draws
from posterax.tracing.cache import jit_model
from posterax.utils.pytree import PyTree, is_traced, ravel_tree
from posterax.utils.xla import next_power_of_two

_MIN_CHUNK_SIZE, _MAX_CHUNK_COUNT = 256, 4096  # bound the dispatch overhead
_MAX_CHUNK_ELEMENTS = 2**18  # bounds the memory, and takes precedence
_MAX_PRINTED_ELEMENTS = 20  # NumPy abbreviates a longer array in the error message


def raise_on_nan(
    posterior: Posterior,
    inputs: InferenceInputs,
    original_problem: Problem,
    draw_factor: int,
    source: Callable[..., PyTree] = map_draws,
) -> None:
    """If the status is `NAN_LIKELIHOOD`, raise an error that names an offending x, if one is found.

    The run only counts NaN draws, which has no overhead. This searches `draw_factor` times as many
    prior draws as the run made. `original_problem` is the problem before its user code was traced.
    """
    if is_traced(posterior.status) or int(posterior.status) != Status.NAN_LIKELIHOOD:
        return
    draw_count = draw_factor * max(int(posterior.num_draws), 1)
    chunk_size = next_power_of_two(max(draw_count // _MAX_CHUNK_COUNT, _MIN_CHUNK_SIZE))
    chunk_size = max(
        1, min(chunk_size, _MAX_CHUNK_ELEMENTS // (original_problem.prior.dim + inputs.y.size))
    )
    for start in range(0, draw_count, chunk_size):
        has_nan, z = _find_nan_in_chunk(inputs, DrawIndex.from_int(start), chunk_size, source)
        if has_nan:
            break
    else:
        return
    x, cause = _diagnose_draw(inputs, original_problem, z)
    raise build_nan_error(posterior, x, cause)


def build_nan_error(posterior: Posterior, x: PyTree, cause: str) -> InferenceError:
    """Return the error for a NaN likelihood at `x`."""
    x = jax.tree.map(np.asarray, x)
    with np.printoptions(threshold=_MAX_PRINTED_ELEMENTS):
        message = f"{posterior.explain_failure()} At x = {jax.tree.map(str, x)}, {cause}."
    return InferenceError(message, Status.NAN_LIKELIHOOD, posterior, x)


def diagnose_unknown(problem: Problem, x: PyTree) -> str:
    """Return the cause of a NaN likelihood at `x`.

    The model runs on concrete values, so that noise constructors raise their validation errors.
    """
    if not np.isfinite(np.asarray(ravel_tree(x))).all():
        return "the unknown is not finite"
    try:
        _, signal, noise = problem.predict_from_unknown(x)
        if not np.isfinite(np.asarray(signal)).all():
            return "forward is not finite"
        noise.check_signal(signal)
    except ValueError as error:
        return f"the noise is invalid: {error}"
    return "the noise's log-density is NaN or +inf"


def _diagnose_draw(
    inputs: InferenceInputs, original_problem: Problem, z: Array
) -> tuple[PyTree, str]:
    x = inputs.problem.prior(z)
    try:
        original_problem.prior.transform(z)
    except ValueError as error:
        return x, f"the prior is invalid: {error}"
    return x, diagnose_unknown(original_problem, x)


@partial(jit_model, static_argnums=(2, 3))
def _find_nan_in_chunk(
    inputs: InferenceInputs, start: DrawIndex, chunk_size: int, source: Callable[..., PyTree]
) -> tuple[Array, Array]:
    """Return whether a chunk has a NaN or +inf log-likelihood, and the first such draw."""

    def check_draw(z: Array) -> tuple[Array, Array]:
        _, signal, noise = inputs.problem.predict(z)
        return ~(noise.log_density(inputs.y, signal) < jnp.inf), z

    is_nan, z = source(
        check_draw,
        derive_stream(inputs.key),
        start.make_range(chunk_size),
        inputs.problem.prior.dim,
    )
    return is_nan.any(), z[jnp.argmax(is_nan)]
