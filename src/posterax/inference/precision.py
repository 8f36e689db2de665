"""Rounding error estimates for the log-likelihood and the outputs, by stochastic arithmetic.

The model is evaluated at posterior draws with and without random perturbations of the size of
its rounding errors. The differences estimate the error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.inference.inputs import InferenceInputs
from posterax.model.problem import Prediction, Problem
from posterax.noise.base import Likelihood
from posterax.results.ensemble import Ensemble
from posterax.results.status import ImpreciseQuantity, Status, add_failure
from posterax.runtime.jaxpr_analysis import has_unbounded_cost
from posterax.stats.accumulator import Estimates
from posterax.stats.output_tails import OutputTails, get_order_statistic, widen_errors
from posterax.tracing.cache import jit_model
from posterax.tracing.perturbation import ROUNDING_STD_ULPS, call_perturbed
from posterax.tracing.program import find_program_keys
from posterax.tracing.user_code import as_real_arrays
from posterax.utils import validation
from posterax.utils.pytree import PyTree, ravel_tree

DRAW_COUNT = 9  # posterior draws at which rounding is measured
EVALUATION_COUNT = 4 * DRAW_COUNT + 2  # likelihood evaluations, including those for centring

_ERROR_RANK = 6  # the error is this order statistic, so two draws may lie at a discontinuity
_MAX_LIKELIHOOD_ERROR = 0.1  # nats
_MAX_OUTPUT_ERROR = 0.15  # posterior sds, which adds 1% to the sd
_AMPLIFICATIONS = (-2.0) ** np.arange(1, 17)  # extrapolate differences between posterior draws
_MIN_SIGNAL_TO_ERROR = 32  # a change of this many rounding errors is not caused by rounding
_SEED_MULTIPLIER = np.uint32(0x85EBCA6B)  # from MurmurHash3: spreads consecutive seeds
_MAX_BATCH_ELEMENTS = 2**22  # larger inputs are mapped sequentially, to bound memory
# In reverse order: perturbing one stage also changes the rounding in the later stages.
_STAGES = ImpreciseQuantity.LIKELIHOOD, ImpreciseQuantity.FORWARD, ImpreciseQuantity.UNKNOWN

type Transform = Callable[[PyTree, Array], PyTree]  # from a draw and a seed to a perturbed x


class OutputRounding(NamedTuple):
    """The per-output fields of a `RoundingReport`."""

    output_errors: Array
    is_varying: Array
    min_changes: Array


class RoundingReport(NamedTuple):
    """Estimated rounding errors. Reports for one model merge by their elementwise maximum."""

    likelihood_errors: Array  # from each of `_STAGES`, in nats
    output_errors: Array
    is_varying: Array  # false for an output that is constant up to rounding, such as a total
    min_changes: Array  # the smallest resolved change of each output, or zero

    @property
    def is_likelihood_imprecise(self) -> Array:
        return (self.likelihood_errors > _MAX_LIKELIHOOD_ERROR).any()

    def find_imprecise_quantity(self, std: Array) -> tuple[Array, Array]:
        """Return whether an error is too large, and its `ImpreciseQuantity` or output index."""
        errors = self.output_errors
        is_imprecise = self.is_varying & (errors > _MAX_OUTPUT_ERROR * std)
        is_imprecise &= errors > validation.MIN_RESOLVED_VALUE
        flags = jnp.concatenate([self.likelihood_errors > _MAX_LIKELIHOOD_ERROR, is_imprecise])
        codes = np.concatenate([_STAGES, np.arange(is_imprecise.size)], dtype=np.int32)
        return flags.any(), jnp.asarray(codes)[jnp.argmax(flags)]


@jax.jit(static_argnames="has_tails")
def check_outputs(
    estimates: Estimates,
    status: Array,
    report: RoundingReport,
    draws: Ensemble,
    has_tails: bool = True,
) -> tuple[Estimates, Array, Array]:
    """Check the rounding errors and, if `has_tails`, the tail of each output in `draws`.

    Returns:
        The estimates with widened errors, the status, and the imprecise quantity.
    """
    is_imprecise, quantity = report.find_imprecise_quantity(estimates.std)
    quantity = jnp.where(status == Status.OK.value, quantity, jnp.int32(ImpreciseQuantity.SIGNAL))
    status = add_failure(status, Status.LOW_PRECISION, is_imprecise)
    leaves = jax.tree.leaves(draws.values)
    is_event = np.concatenate(
        [np.full(leaf.shape[1:], leaf.dtype == bool).ravel() for leaf in leaves]
    )
    if has_tails:
        tails = OutputTails.from_draws(
            jax.vmap(ravel_tree)(draws.values), draws.log_weights, estimates.mcse
        )
        estimates = widen_errors(estimates, tails, jnp.where(is_event, 0.0, report.min_changes))
    estimates = estimates._replace(mcse=jnp.maximum(estimates.mcse, report.output_errors))
    return estimates, status, quantity


@jit_model
def measure_rounding(
    inputs: InferenceInputs, likelihood: Likelihood | None, z: Array
) -> RoundingReport:
    """Estimate the rounding errors at `DRAW_COUNT` posterior draws `z` of white noise.

    If `likelihood` is None, it is centred on the first draw.
    """
    inputs, likelihood, z = lax.stop_gradient((inputs, likelihood, z))
    if likelihood is None:
        _, signal, noise = inputs.problem.predict(z[0])
        likelihood = inputs.problem.centre_likelihood(inputs.y, noise, signal)

    def transform_draw(z: Array, seed: Array) -> PyTree:
        return call_perturbed(
            lambda z: as_real_arrays("the prior", inputs.problem.prior(z)), z, seed
        )

    errors = measure_likelihood_errors(inputs.problem, inputs.y, likelihood, transform_draw, z)
    return RoundingReport(errors, *measure_output_errors(inputs.compute_output, transform_draw, z))


def measure_likelihood_errors(
    problem: Problem, y: Array, likelihood: Likelihood, transform: Transform, draws: PyTree
) -> Array:
    """Return the rounding error of the log-likelihood from each of `_STAGES`, in nats."""
    # Built-in centred likelihoods are free of cancellation, so they are not perturbed.
    is_custom = not problem.has_fixed_noise or find_program_keys(likelihood)

    def compute_log_weight(draw: PyTree, seeds: Array) -> Array:
        def evaluate_likelihood(arguments: tuple[PyTree, Array]) -> Array:
            evaluated = problem.compute_likelihood_input(
                y, Prediction(*arguments, problem.get_noise(arguments[0]))
            )
            return problem.compute_log_weights(likelihood, evaluated[None], 0)[0]

        x = transform(draw, seeds[2])
        arguments = x, call_perturbed(problem.compute_signal, x, seeds[1])
        if is_custom:
            return call_perturbed(evaluate_likelihood, arguments, seeds[0])
        return evaluate_likelihood(arguments)

    stage_masks = np.eye(len(_STAGES) + 1, len(_STAGES), -1, np.uint32)
    log_weights = _map_perturbations(compute_log_weight, draws, stage_masks)
    return _estimate_error_sd(jnp.moveaxis(abs(log_weights[1:] - log_weights[:1]), 0, 1))


def is_likelihood_imprecise(likelihood: Likelihood, signal: Array) -> Array:
    """Return whether user code in `likelihood` has too large a rounding error at `signal`."""
    if not find_program_keys(likelihood):
        return jnp.array(False)
    likelihood, signal = lax.stop_gradient((likelihood, signal))
    seeds = np.arange(DRAW_COUNT + 1, dtype=np.uint32) * _SEED_MULTIPLIER
    log_weights = jax.vmap(lambda seed: call_perturbed(likelihood, signal, seed))(seeds)
    return _estimate_error_sd(abs(log_weights[1:] - log_weights[0])) > _MAX_LIKELIHOOD_ERROR


def measure_output_errors(
    output_fn: Callable[[PyTree], PyTree], transform: Transform, draws: PyTree
) -> OutputRounding:
    """Estimate the rounding error of each output. Extrapolated draws show which outputs vary."""

    def compute_values(draw: PyTree, seeds: Array) -> Array:
        return ravel_tree(call_perturbed(output_fn, transform(draw, seeds[0]), seeds[0]))

    def append_extrapolated(leaf: Array) -> Array:
        origin, others = leaf[:1], leaf[1:][np.arange(_AMPLIFICATIONS.size) // 2]
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            factors = np.expand_dims(_AMPLIFICATIONS.astype(leaf.dtype), tuple(range(1, leaf.ndim)))
            others = origin + factors * (others - origin)
        return jnp.concatenate([leaf, others])

    first, seed = jax.tree.map(lambda leaf: leaf[0], draws), jnp.uint32(0)
    jaxpr = jax.make_jaxpr(lambda x: output_fn(transform(x, seed)))(first)
    if not has_unbounded_cost(jaxpr):  # a data-dependent loop may not terminate at extreme inputs
        draws = jax.tree.map(append_extrapolated, draws)
    values, perturbed = _map_perturbations(compute_values, draws, np.array([[0], [1]], np.uint32))
    changes = abs(perturbed - values)
    errors = _estimate_error_sd(changes[:DRAW_COUNT])
    distances = abs(values - values[:1])
    is_resolved = distances > _MIN_SIGNAL_TO_ERROR * jnp.maximum(changes, errors[None])
    is_resolved &= distances < jnp.inf
    min_changes = jnp.where(is_resolved, distances, jnp.inf).min(axis=0)
    is_varying = min_changes < jnp.inf
    return OutputRounding(errors, is_varying, jnp.where(is_varying, min_changes, 0.0))


def _map_perturbations(
    function: Callable[[PyTree, Array], Array], draws: PyTree, masks: np.ndarray
) -> Array:
    """Map `function(draw, seeds)` over `masks` and `draws`. A mask selects the nonzero seeds."""
    leaves = jax.tree.leaves(draws)
    indices = np.tile(np.arange(len(leaves[0]), dtype=np.uint32), len(masks))
    seeds = np.repeat(masks, len(leaves[0]), 0) * ((indices[:, None] + 1) * _SEED_MULTIPLIER)

    def evaluate_row(row: tuple[Array, Array]) -> Array:
        return function(jax.tree.map(lambda leaf: leaf[row[0]], draws), row[1])

    is_small = len(masks) * sum(leaf.size for leaf in leaves) <= _MAX_BATCH_ELEMENTS
    rows = jnp.asarray(indices), jnp.asarray(seeds)
    results = jax.vmap(evaluate_row)(rows) if is_small else lax.map(evaluate_row, rows)
    return results.reshape(len(masks), -1, *results.shape[1:])


def _estimate_error_sd(changes: Array) -> Array:
    """Estimate the sd of the rounding error from `changes`, along their first axis."""
    return ROUNDING_STD_ULPS * get_order_statistic(
        jnp.where(changes < jnp.inf, changes, 0.0), _ERROR_RANK
    )
