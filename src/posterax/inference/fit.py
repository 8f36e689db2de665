"""Empirical Bayes: maximize the marginal likelihood over prior and noise parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from posterax.inference import linear_gaussian
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solve import solve
from posterax.model.problem import Data, Problem
from posterax.numerics.lbfgs import maximize
from posterax.numerics.low_rank_gaussian import RANK, find_leading_directions
from posterax.priors import Normal
from posterax.results.posterior import Posterior
from posterax.results.status import InferenceError, Status
from posterax.tracing.program import jit_retracing
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, PyTree, as_pytree_function, is_traced
from posterax.utils.xla import matmul

_GAIN_TOLERANCE = 0.01  # nats: converged if further steps could gain less
_MIN_GRADIENT_Z_SCORE = 2  # a smaller gradient is indistinguishable from Monte Carlo error
_GRADIENT_SOLVE_TOL = 0.05  # `tol` of the `solve` call behind each gradient estimate
_INITIAL_STEP_SIZE, _MAX_STEP_SIZE = 0.3, 2.0  # for parameters of order one
_STEP_DECREASE, _STEP_INCREASE = 0.5, 1.3  # Rprop's eta- and eta+

type ProblemBuilder = Callable[[PyTree], Problem]


class Fit(NamedTuple):
    """The result of `fit`.

    Attributes:
        parameters: the parameters that maximize the evidence.
        problem: `build(parameters)`.
        posterior: the posterior of `problem`.
    """

    parameters: PyTree
    problem: Problem
    posterior: Posterior


def fit(
    build: ProblemBuilder,
    parameters: PyTree,
    y: Data,
    *,
    key: Array,
    max_steps: int = 200,
    **options: Any,
) -> Fit:
    """Find a local maximum of the evidence of `build(parameters)` (empirical Bayes).

    A linear Gaussian problem is optimized by L-BFGS on its exact evidence. Any other problem is
    optimized by Rprop, with one `solve` per step to estimate the gradient by Fisher's identity:

        grad log p(y | parameters) = E[grad log p(y | z, parameters) | y]

    Args:
        build: a differentiable JAX function from parameters to a problem.
        parameters: the initial value, a number, array or pytree. Parameters are unconstrained and
            should be of order one, so pass the logarithm of a scale.
        y: the data, as for `solve`.
        key: a JAX random key.
        max_steps: the maximum number of optimizer steps.
        options: keyword arguments for the final `solve`, at the optimal parameters.

    Returns:
        A `Fit` with the optimal `parameters`, their `problem` and its `posterior`.

    Raises:
        InferenceError: if the evidence is not finite or has not converged after `max_steps`.

    Examples:
        >>> import posterax as pax
        >>> def build(log_sd):
        ...     prior = pax.priors.Gaussian(0, jnp.exp(log_sd))
        ...     return pax.Problem(prior, [[1]], pax.noise.Gaussian(3))
        >>> best = fit(build, 0.0, [5.0], key=jax.random.key(0))
        >>> round(float(jnp.exp(best.parameters)), 2)
        4.0
    """
    build, max_steps = (
        as_pytree_function("build", build),
        validation.as_count("max_steps", max_steps),
    )
    start = jax.tree.map(
        partial(validation.as_finite, "parameters"),
        validation.as_array_tree("parameters", parameters),
    )
    problem = build(start)
    inputs = InferenceInputs.from_arguments(problem, y, None, key)
    if problem.prior.is_reweighted:
        raise TypeError("fit maximizes the evidence, which a Reweighted prior leaves unnormalized")
    if is_traced((inputs, start)):
        raise TypeError("fit cannot run under jit, vmap or grad")
    data = None if y is None else inputs.problem.unravel_data(inputs.y)
    if linear_gaussian.is_linear_gaussian(inputs.problem):
        optimum, is_converged = _maximize_exact_evidence(build, start, data, max_steps)
    else:
        optimum, is_converged = _maximize_by_rprop(build, start, data, inputs.key, max_steps)
    if not is_converged:
        raise InferenceError(
            f"the evidence is not finite, or has not converged after max_steps={max_steps}, at "
            f"parameters={optimum}. Change the initial parameters, scale them to order one, or "
            "increase max_steps.",
            Status.NOT_CONVERGED,
        )
    problem = build(optimum)
    return Fit(optimum, problem, solve(problem, y, key=key, **options))


@jit_retracing
def _maximize_exact_evidence(
    build: ProblemBuilder, start: PyTree, y: PyTree, max_steps: int
) -> tuple[PyTree, Array]:
    """Run L-BFGS on the closed-form evidence. Return the parameters and a convergence flag."""
    position, unflatten = ravel_pytree(start)

    def compute_log_evidence(position: Array) -> Array:
        problem, flat_y = build(unflatten(position)).flatten_with_data(y)
        return linear_gaussian.LinearGaussianPosterior.from_problem(problem, flat_y).log_evidence

    position, is_converged = maximize(lambda _: compute_log_evidence, position, max_steps)
    return unflatten(position), is_converged


def _maximize_by_rprop(
    build: ProblemBuilder, start: PyTree, y: PyTree, key: Array, max_steps: int
) -> tuple[PyTree, bool]:
    """Run Rprop on Monte Carlo gradients. Return the parameters and a convergence flag."""
    import optax

    optimizer = optax.rprop(
        _INITIAL_STEP_SIZE,
        eta_minus=_STEP_DECREASE,
        eta_plus=_STEP_INCREASE,
        min_step_size=0.0,
        max_step_size=_MAX_STEP_SIZE,
    )
    position, unflatten = ravel_pytree(start)
    state, update = optimizer.init(position), np.zeros(position.size, position.dtype)
    is_bracketed = np.zeros(position.size, bool)
    for step_key in jax.random.split(key, max_steps):
        parameters = unflatten(position)
        problem, flat_y = build(parameters).flatten_with_data(y)
        problem = _reparametrize_by_white_noise(problem)
        draws = solve(problem, flat_y, key=step_key, tol=_GRADIENT_SOLVE_TOL, progress=False).draws
        assert draws is not None
        gradient, standard_error = jax.device_get(
            _estimate_gradient(build, parameters, y, draws.values, draws.log_weights)
        )
        if not np.isfinite(gradient).all():
            break
        is_bracketed |= gradient * update < 0
        # Optax returns each update one call late, and skips a step after a sign change. Each call
        # costs a `solve`, so take its step sizes and apply them at once (the Rprop- variant).
        _, state = optimizer.update(-gradient, optax.tree.set(state, prev_updates=-update))
        step_sizes = np.asarray(optax.tree.get(state, "step_sizes"))
        max_distance = np.where(is_bracketed, 2 * step_sizes, _MAX_STEP_SIZE)
        is_insignificant = abs(gradient) < _MIN_GRADIENT_Z_SCORE * standard_error
        if np.all(is_insignificant | (abs(gradient) * max_distance < _GAIN_TOLERANCE)):
            return parameters, True
        update = np.sign(gradient) * step_sizes
        position = position + update
    return unflatten(position), False


class _PredictionField(FrozenPyTree):
    """The function from white noise z to the field `name` of `problem.predict(z)`."""

    static = ("name",)

    def __init__(self, problem: Problem, name: str) -> None:
        self.problem, self.name = problem, name

    def __call__(self, z: Array) -> PyTree:
        return getattr(self.problem.predict(z), self.name)


def _reparametrize_by_white_noise(problem: Problem) -> Problem:
    """Return the equivalent problem whose unknown is the prior's white noise, for flat data."""
    noise = problem.noise if problem.has_fixed_noise else _PredictionField(problem, "noise")
    prior, forward = Normal(size=problem.prior.dim), _PredictionField(problem, "signal")
    return problem._replace(prior=prior, forward=forward, noise=noise, layout=None)


@jit_retracing
def _estimate_gradient(
    build: ProblemBuilder, parameters: PyTree, y: PyTree, z: Array, log_weights: Array
) -> tuple[Array, Array]:
    """Estimate the gradient of the log evidence and its standard error from weighted draws `z`.

    The posterior score in z has mean zero, so it is regressed out as a control variate. For the
    parameters of a prior, this removes nearly all of the variance.
    """
    position, unflatten = ravel_pytree(parameters)

    def compute_log_likelihood(position: Array, z: Array) -> Array:
        problem, flat_y = build(unflatten(position)).flatten_with_data(y)
        _, signal, noise = problem.predict(z)
        return noise.log_density(flat_y, signal)

    compute_gradients = jax.vmap(jax.grad(compute_log_likelihood, (0, 1)), (None, 0))
    parameter_gradients, z_gradients = compute_gradients(position, z)
    weights = jax.nn.softmax(log_weights)
    has_weight = (weights > 0)[:, None]
    parameter_gradients = jnp.where(has_weight, parameter_gradients, 0.0)
    z_gradients = jnp.where(has_weight, z_gradients, 0.0)
    scores = z_gradients - z
    if z.shape[1] > RANK:
        scores = matmul(scores, find_leading_directions(z_gradients))
    sqrt_weights = jnp.sqrt(weights)[:, None]
    design_matrix = jnp.concatenate([sqrt_weights, sqrt_weights * scores], axis=1)
    q, r = jnp.linalg.qr(design_matrix)
    projection = matmul(q.T, sqrt_weights * parameter_gradients)
    residuals = sqrt_weights * parameter_gradients - matmul(q, projection)
    intercept = jax.scipy.linalg.solve_triangular(r, projection)[0]
    return intercept, _GRADIENT_SOLVE_TOL * jnp.linalg.norm(residuals, axis=0)
