"""The maximum a posteriori (MAP) estimate and the Laplace approximation, in white noise space."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.inference.inputs import InferenceInputs, resolve_keep_count
from posterax.model.problem import Data, Problem
from posterax.noise.base import validate_data_and_signal
from posterax.numerics.conjugate_gradients import MAX_ITERATION_COUNT, Operator, solve_rows
from posterax.numerics.lbfgs import maximize
from posterax.numerics.low_rank_gaussian import RANK
from posterax.numerics.preconditioning import fit_preconditioner
from posterax.results.ensemble import Ensemble
from posterax.results.status import InferenceError, Status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.runtime.jaxpr_analysis import has_reverse_only_rule
from posterax.tracing.cache import jit_model
from posterax.utils import validation
from posterax.utils.pytree import PyTree, is_traced
from posterax.utils.xla import fast_matmul, matmul

_START_JITTER = 0.01  # prior sds; by symmetry, the origin is often a saddle point
_MAX_DENSE_DIM = 1024  # above this, only products with the Hessian are computed
_BATCH_ELEMENTS = 2**15  # of the draws that are solved for together
_SOLVE_TOLERANCE = 0.01  # posterior sds
_MIN_DRAW_COUNT = 64  # for the check and the determinant
_FIRST_DIFFERENCE_STEP = 0.01  # prior sds
_DIFFERENCE_STEP = 0.2  # posterior sds, from the first curvature estimate
_CHECK_STEP_COUNT = 16  # random steps that compare the likelihood with its quadratic model
_CHECK_STEPS_PER_SD = 10  # short enough that cubic terms are negligible
_MAX_QUADRATIC_ERROR, _MAX_QUADRATIC_ERROR_PER_DIM = 0.1, 0.01  # nats; a kink exceeds their sum


class Mode(NamedTuple):
    """A local maximum of the posterior density of the white noise.

    Attributes:
        x: the unknown, `prior(z)`.
        z: the white noise at the maximum.
        log_likelihood: `log p(y | x)`.
    """

    x: PyTree
    z: Array
    log_likelihood: Array


class LaplaceApproximation(NamedTuple):
    """The Gaussian in z with the posterior's curvature at a mode. It has no error estimate.

    Attributes:
        mode: the mean of the Gaussian.
        log_evidence: the Laplace estimate of `log p(y)`.
        draws: equally weighted draws of `f(x)`.
    """

    mode: Mode
    log_evidence: Array
    draws: Ensemble


def map_estimate(
    problem: Problem, y: Data, *, start: ArrayLike | None = None, max_steps: int = 5000
) -> Mode:
    """Find the maximum a posteriori estimate by L-BFGS.

        z = argmax log p(y | prior(z)) - |z|^2 / 2

    A mode depends on the parametrization. This is the mode in the prior's white noise z, which is
    also the mode in x only if the prior is Gaussian. It is a local maximum, reached from `start`.

    Args:
        problem: the prior, forward model and noise. The likelihood must be differentiable.
        y: the data, as for `solve`.
        start: the initial white noise. By default a point near the origin.
        max_steps: the maximum number of L-BFGS steps.

    Returns:
        A `Mode` with `x`, `z` and `log_likelihood`.

    Raises:
        InferenceError: if L-BFGS does not converge. Under `jit` the result is NaN instead.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian(0, 1), lambda x: x, pax.noise.Gaussian(1))
        >>> round(float(map_estimate(problem, 1.0).x), 3)
        0.5
    """
    inputs = InferenceInputs.from_arguments(problem, y, None, jax.random.key(0))
    dim = problem.prior.dim
    start = _START_JITTER * jax.random.normal(inputs.key, (dim,)) if start is None else start
    start = validation.as_finite("start", start)
    if start.shape != (dim,):
        raise ValueError(
            f"start has shape {start.shape}: expected {(dim,)}, the prior's white noise"
        )
    mode = _find_mode(inputs, start, validation.as_count("max_steps", max_steps))
    _require_finite(
        mode.log_likelihood,
        "no mode was found: the density is not finite at start, or L-BFGS has not converged after "
        f"max_steps={max_steps}. Change start, increase max_steps, or use solve, which needs no "
        "mode.",
    )
    return mode


def laplace_approximation(
    problem: Problem,
    y: Data,
    *,
    key: Array,
    mode: Mode | None = None,
    f: Callable[[PyTree], PyTree] | None = None,
    keep: int | None = None,
) -> LaplaceApproximation:
    """Approximate the posterior of the white noise z by a Gaussian at a mode.

        z | y ~ N(mode.z, (I + H)^-1),    H = -Hessian of log p(y | prior(z)) at mode.z

    The likelihood must be twice differentiable at the mode, which Laplace noise is not. Above 1024
    dimensions no matrix is formed, and the determinant in the evidence is estimated from the draws.

    Args:
        problem: the prior, forward model and noise.
        y: the data, as for `solve`.
        key: a JAX random key.
        mode: a result of `map_estimate`. By default `map_estimate(problem, y)`.
        f: the output, a JAX function of x. By default x itself.
        keep: the number of draws. By default 2000, or fewer for a very large z.

    Returns:
        A `LaplaceApproximation` with `mode`, `log_evidence` and `keep` `draws` of `f(x)`.

    Raises:
        InferenceError: if the quadratic model is invalid. Under `jit` the result is NaN instead.

    Examples:
        >>> import posterax as pax
        >>> problem = pax.Problem(pax.priors.Gaussian(0, 1), lambda x: x, pax.noise.Gaussian(1))
        >>> result = laplace_approximation(problem, 1.0, key=jax.random.key(0))
        >>> f"{result.log_evidence:.2f}"
        '-1.52'
    """
    inputs, keep = (
        InferenceInputs.from_arguments(problem, y, f, key),
        resolve_keep_count(validation.as_optional_count("keep", keep), problem.prior.dim),
    )
    mode = map_estimate(problem, y) if mode is None else mode
    approximation = _compute_laplace_approximation(inputs, mode, keep)
    _require_finite(
        approximation.log_evidence,
        "the Hessian at the mode does not describe the posterior: it is not negative definite, or "
        "the likelihood has a kink. Use solve.",
    )
    return approximation


def _require_finite(value: Array, message: str) -> None:
    if not is_traced(value) and not jnp.isfinite(value):
        raise InferenceError(message, Status.NOT_CONVERGED)


def _build_centred_log_likelihood(
    inputs: InferenceInputs, centre: Array
) -> Callable[[Array], Array]:
    """Return the log-likelihood of z minus that of `centre`, which avoids cancellation nearby."""
    problem, y = inputs.problem, inputs.y
    _, signal, noise = problem.predict(centre)
    likelihood = problem.centre_likelihood(
        y, noise, validate_data_and_signal(y, signal, "the result of forward")[1]
    )

    def compute_log_likelihood(z: Array) -> Array:
        return problem.compute_log_weights(
            likelihood, problem.compute_likelihood_input(y, problem.predict(z))[None], 0
        )[0]

    return compute_log_likelihood


@jit_model
def _find_mode(inputs: InferenceInputs, start: Array, max_steps: Array) -> Mode:
    """Run L-BFGS from `start`. The result is NaN if it does not converge."""

    def build_objective(centre: Array) -> Callable[[Array], Array]:
        log_likelihood = _build_centred_log_likelihood(inputs, centre)
        return lambda z: log_likelihood(z) - matmul(z - centre, z + centre) / 2

    z, is_converged = maximize(build_objective, start, max_steps)
    z *= jnp.where(is_converged, 1.0, jnp.nan)
    x, signal, noise = inputs.problem.predict(z)
    return Mode(x, z, noise.log_density(inputs.y, signal))


def _build_hessian_product(
    function: Callable[[Array], Array], z: Array
) -> Callable[[Array], Array]:
    """Return the Hessian-vector product of `function` at `z`.

    It uses central differences if the model supports only reverse mode, as diffrax does.
    """
    gradient = jax.grad(function)
    if not has_reverse_only_rule(jax.make_jaxpr(function)(z)):
        return jax.linearize(gradient, z)[1]

    def compute_product(vector: Array) -> Array:
        def refine_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            step = state[0]
            product = (gradient(z + step * vector) - gradient(z - step * vector)) / (2 * step)
            precision = matmul(vector, vector) + abs(matmul(vector, product))
            return _DIFFERENCE_STEP * jax.lax.rsqrt(precision), product

        first_step = _FIRST_DIFFERENCE_STEP / jnp.linalg.norm(vector)
        return jax.lax.fori_loop(0, 2, refine_step, (first_step, jnp.zeros_like(z)))[1]

    return compute_product


def _sample_dense(
    curvature: Operator, rng: CounterRNG, count: int, dim: int
) -> tuple[Array, Array]:
    """Return draws of N(0, (I + curvature)^-1), and the log determinant of its square root."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(curvature(jnp.eye(dim)))
    stds = jax.lax.rsqrt(1 + eigenvalues)
    factor = eigenvectors * stds[None]
    return fast_matmul(rng.draw_normals(count, dim), factor.T), jnp.log(stds).sum()


def _sample_matrix_free(
    curvature: Operator, rng: CounterRNG, count: int, dim: int
) -> tuple[Array, Array]:
    """As `_sample_dense`, with each draw as a probe of the determinant. NaN unless all converge."""

    def apply_precision(rows: Array) -> Array:
        return rows + curvature(rows)

    size = min(count, max(1, _BATCH_ELEMENTS // dim))
    preconditioner = fit_preconditioner(apply_precision, dim, _SOLVE_TOLERANCE, size).preconditioner

    def sample_batch(is_converged: Array, start: Array) -> tuple[Array, PyTree]:
        rows = preconditioner.apply_inverse_transpose(rng.draw_normals(size, dim, start))
        limit = jnp.where(is_converged, MAX_ITERATION_COUNT, 0)
        solution = solve_rows(apply_precision, preconditioner, rows, _SOLVE_TOLERANCE, limit, True)
        return solution.is_converged.all(), (solution.rows, solution.log_forms)

    is_converged, batches = jax.lax.scan(sample_batch, jnp.array(True), jnp.arange(0, count, size))
    draws, log_forms = batches
    log_det = preconditioner.log_det - log_forms.mean() / 2
    return draws.reshape(-1, dim), jnp.where(is_converged, log_det, jnp.nan)


@partial(jit_model, static_argnums=2)
def _compute_laplace_approximation(
    inputs: InferenceInputs, mode: Mode, keep: int
) -> LaplaceApproximation:
    """The evidence and the log-weights are NaN if the quadratic model is invalid."""
    dim, log_likelihood = mode.z.size, _build_centred_log_likelihood(inputs, mode.z)
    hessian_product = _build_hessian_product(log_likelihood, mode.z)

    def apply_curvature(rows: Array) -> Array:
        return -jax.lax.map(hessian_product, rows, batch_size=min(len(rows), RANK))

    rng, count = CounterRNG(derive_stream(inputs.key), jnp.uint32(0)), max(keep, _MIN_DRAW_COUNT)
    sample = _sample_dense if dim <= _MAX_DENSE_DIM else _sample_matrix_free
    displacements, log_det = sample(apply_curvature, rng, count, dim)

    # Second differences over short steps match the Hessian, unless it misses a kink.
    steps = displacements[:_CHECK_STEP_COUNT] / _CHECK_STEPS_PER_SD
    losses = jax.vmap(lambda step: -log_likelihood(mode.z + step) - log_likelihood(mode.z - step))
    errors = losses(steps) + 2 * log_likelihood(mode.z) - (steps * apply_curvature(steps)).sum(1)
    direction_count = dim if dim <= _MAX_DENSE_DIM else RANK
    tolerance = _MAX_QUADRATIC_ERROR_PER_DIM * direction_count + _MAX_QUADRATIC_ERROR
    nan_mask = jnp.where((jnp.median(abs(errors)) < tolerance) & ~jnp.isnan(log_det), 1.0, jnp.nan)
    log_evidence = (mode.log_likelihood - matmul(mode.z, mode.z) / 2 + log_det) * nan_mask
    values = jax.vmap(inputs.compute_output_from_z)(mode.z[None] + displacements[:keep])
    return LaplaceApproximation(
        mode, log_evidence, Ensemble.create_unchecked(values, jnp.zeros(keep) * nan_mask)
    )
