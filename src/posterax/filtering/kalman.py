"""The Kalman filter and smoother, in square-root form.

A state is mean + factor @ z, with white noise z. The update is `solve`'s exact linear Gaussian
method on z, and the prediction an orthogonal transform, so no covariance is inverted or subtracted.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from posterax.filtering.diagnostics import measure_state_rounding
from posterax.inference import linear_gaussian, precision
from posterax.inference.inputs import resolve_keep_count
from posterax.inference.linear_gaussian import LinearGaussianPosterior
from posterax.model.problem import Problem
from posterax.model.state_space import (
    StateSpaceModel,
    Transition,
    trace_model,
    validate_observations,
)
from posterax.numerics.compensated import CompensatedSum
from posterax.priors.base import Pushforward
from posterax.results.posterior import check_if_concrete
from posterax.results.series import SeriesPosterior
from posterax.results.status import Status, compute_status
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.stats.accumulator import Estimates, compute_unit, safe_sqrt
from posterax.tracing.cache import jit_model
from posterax.tracing.linearity import is_affine
from posterax.utils import validation
from posterax.utils.pytree import PyTree, ravel_tree, unravel_tree
from posterax.utils.xla import matmul

_ROUNDING_ERROR_FACTOR = 4  # a safety margin: standard error / estimated rounding error


class _Gaussian(NamedTuple):
    """The Gaussian mean + factor @ z, for white noise z."""

    mean: Array
    factor: Array

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation."""
        unit = compute_unit(abs(self.factor).max(axis=1))
        return self.mean, safe_sqrt(jnp.sum((self.factor / unit[:, None]) ** 2, axis=1)) * unit


class _FilterStep(NamedTuple):
    """One filter step. The predicted state is affine in white z, the filtered one in white w."""

    filtered: _Gaussian
    update: _Gaussian  # this step's z, in terms of w
    rotation: Array  # its transpose turns w and the disturbance into the next z
    log_evidence: Array
    rounding: Array
    status: Array


class _BackwardState(NamedTuple):
    """The smoothed posterior of a step's z, and draws from it in columns."""

    posterior: _Gaussian
    draws: Array


class _SmoothedStates(NamedTuple):
    mean: Array
    std: Array
    draws: Array


def kalman_filter(
    model: StateSpaceModel,
    ys: Any,
    *,
    key: Array | None = None,
    keep: int | None = None,
    throw: bool = True,
) -> SeriesPosterior:
    """Compute the exact filtered posteriors and evidence of a linear Gaussian model.

    The result is differentiable in the model and the data.

    Args:
        model: with a Gaussian `Transition`, Gaussian noise that does not depend on the state, and
            only operations that are linear in the state.
        ys, keep, throw: as for `particle_filter`.
        key: for the kept draws. By default a fixed key.

    Returns:
        A `SeriesPosterior` of p(x_t | y_0, ..., y_t), with one row for each step t.

    Examples:
        >>> import posterax as pax
        >>> transition = Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> post = kalman_filter(model, [float("nan"), 0.5, -0.3, 1.2, 0.8, -0.1])
        >>> f"{post.mean[-1]:.4f} {post.log_evidence:.4f}"
        '0.2623 -6.0463'
    """
    return _run_kalman(model, ys, key, keep, throw, is_smoother=False)


def kalman_smoother(
    model: StateSpaceModel,
    ys: Any,
    *,
    key: Array | None = None,
    keep: int | None = None,
    throw: bool = True,
) -> SeriesPosterior:
    """Compute the exact smoothed posteriors and evidence of a linear Gaussian model.

    Args:
        model, ys, key, keep, throw: as for `kalman_filter`.

    Returns:
        A `SeriesPosterior` of p(x_t | all the data), whose `draws` are whole paths.

    Examples:
        >>> import posterax as pax
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
        >>> noise = pax.noise.Gaussian(0.7)
        >>> model = StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> ys = [jnp.nan, 0.5, -0.3, 1.2, 0.8, -0.1]
        >>> f"{kalman_smoother(model, ys).mean[-1]:.4f}"
        '0.2623'
    """
    return _run_kalman(model, ys, key, keep, throw, is_smoother=True)


def _run_kalman(
    model: StateSpaceModel,
    ys: Any,
    key: Array | None,
    keep: int | None,
    throw: bool,
    is_smoother: bool,
) -> SeriesPosterior:
    model = trace_model(model)
    ys, key = validate_observations(model, ys), validation.as_key_or_default(key)
    keep = validation.as_optional_count("keep", keep, minimum=0)
    posterior = _compute_posterior(model, ys, key, keep, is_smoother)
    return check_if_concrete(posterior, throw)


@partial(jit_model, static_argnums=(3, 4))
def _compute_posterior(
    model: StateSpaceModel, ys: Array, key: Array, keep: int | None, is_smoother: bool
) -> SeriesPosterior:
    like = model.problem.prior(jnp.zeros(model.problem.prior.dim))
    steps, size = _filter_forward(model, ys, like), ravel_tree(like).size
    keep = resolve_keep_count(keep, size * (len(ys) if is_smoother else 1))
    if is_smoother:
        mean, std, draws = _smooth_backward(steps, key, keep)
    else:
        mean, std = jax.vmap(_Gaussian.compute_moments)(steps.filtered)
        white_noise = jax.random.normal(key, (keep, steps.filtered.factor.shape[2]))
        draws = mean[-1:] + matmul(white_noise, steps.filtered.factor[-1].T)
    log_evidence = _sum_compensated(steps.log_evidence)
    eps = jnp.finfo(mean.dtype).eps
    mcse = lax.stop_gradient(
        jnp.maximum(eps * abs(mean), _ROUNDING_ERROR_FACTOR * steps.rounding[:, None] * std)
    )
    error = lax.stop_gradient(
        jnp.maximum(
            eps * abs(log_evidence), _ROUNDING_ERROR_FACTOR * jnp.linalg.norm(steps.rounding)
        )
    )
    is_finite = jnp.isfinite(mean + std).all(axis=1) | (is_smoother & (steps.status != 0).any())
    last_filtered = jax.tree.map(lambda leaf: leaf[-1], steps.filtered)
    white_noise = jax.random.normal(key, (last_filtered.factor.shape[1], precision.DRAW_COUNT))
    rounding = measure_state_rounding(
        model,
        ys,
        unravel_tree(_transform_columns(last_filtered, white_noise).T, like),
        lambda x: x,
    )
    return SeriesPosterior.from_steps(
        Estimates(mean, std, mcse, jnp.full(len(ys), jnp.inf, float), log_evidence, error),
        compute_status({Status.NONFINITE_VALUES: ~is_finite}, steps.status),
        like,
        method="Kalman smoother" if is_smoother else "Kalman filter",
        rounding=rounding.find_imprecise_quantity(jnp.full(size, jnp.inf)),  # stds are exact
        is_causal=not is_smoother,
        draws=(unravel_tree(draws, like), jnp.zeros(keep)) if keep else None,
    )


def _sum_compensated(terms: Array) -> Array:
    def add_term(total: CompensatedSum, term: Array) -> tuple[CompensatedSum, None]:
        return total.add(CompensatedSum.from_value(term)), None

    return lax.scan(add_term, CompensatedSum.from_value(jnp.zeros(())), terms)[0].value


def _filter_forward(model: StateSpaceModel, ys: Array, like: PyTree) -> _FilterStep:
    problem, transition, size = model.problem, model.transition, ravel_tree(like).size
    disturbance_dim = (
        transition.get_white_noise_dim(like) if isinstance(transition, Transition) else None
    )

    def propagate(inputs: Array, t: Array) -> Array:
        assert isinstance(transition, Transition)
        return ravel_tree(
            transition.apply_white_noise(inputs[size:], unravel_tree(inputs[:size], like), t)
        )

    def build_problem(gaussian: _Gaussian, t: Array) -> Problem:
        prior = Pushforward(Partial(_compute_state, gaussian, like), size)
        return model.get_problem(t)._replace(prior=prior)

    if (
        not disturbance_dim
        or not linear_gaussian.is_linear_gaussian(
            build_problem(_Gaussian(jnp.zeros(size), jnp.eye(size)), jnp.int32(0))
        )
        or not (
            is_affine(problem.prior, jnp.zeros(problem.prior.dim))
            and is_affine(partial(propagate, t=jnp.int32(1)), jnp.zeros(size + disturbance_dim))
        )
    ):
        raise ValueError(
            "the Kalman filter needs a Gaussian initial state, a Transition with a Gaussian "
            "disturbance, Gaussian noise that does not depend on the state, and functions built "
            "only from linear operations: use particle_filter"
        )

    def filter_step(
        predicted: _Gaussian, inputs: tuple[Array, Array]
    ) -> tuple[_Gaussian, _FilterStep]:
        y, t = inputs
        exact = LinearGaussianPosterior.from_problem(build_problem(predicted, t), y)
        update = _Gaussian(exact.mean, jax.jacfwd(exact)(jnp.zeros(exact.noise_dim)))
        filtered = _compose_gaussians(predicted, update)
        linearization_point = jnp.concatenate([filtered.mean, jnp.zeros(disturbance_dim)])
        jacobian = jax.jacfwd(propagate)(linearization_point, t + 1)
        joint_factor = jnp.concatenate(
            [matmul(jacobian[:, :size], filtered.factor), jacobian[:, size:]], axis=1
        )
        rotation, triangular = jnp.linalg.qr(joint_factor.T)
        info = _FilterStep(
            filtered, update, rotation, exact.log_evidence, exact.rounding_error, exact.status
        )
        return _Gaussian(propagate(linearization_point, t + 1), triangular.T), info

    origin = jnp.zeros(problem.prior.dim)
    initial = _Gaussian(
        ravel_tree(like), _make_square(jax.jacfwd(lambda z: ravel_tree(problem.prior(z)))(origin))
    )
    return lax.scan(filter_step, initial, (ys, jnp.arange(len(ys), dtype=jnp.int32)))[1]


def _smooth_backward(steps: _FilterStep, key: Array, keep: int) -> _SmoothedStates:
    """Smooth from the last step to the first. After the last observation, z is white noise."""
    size, stream = steps.rotation.shape[2], derive_stream(key)

    def draw_white_noise(counter: Array, dim: int) -> Array:
        return CounterRNG(stream, counter).draw_normals(max(keep, 1), dim, axis=1)[:, :keep]

    def smoother_step(
        state: _BackwardState, inputs: tuple[_FilterStep, Array]
    ) -> tuple[_BackwardState, _SmoothedStates]:
        step, counter = inputs
        rotation = step.rotation[: step.update.factor.shape[1]]
        # The part of w that is independent of the next step's z.
        complement = jnp.eye(len(rotation), len(step.rotation)) - matmul(rotation, step.rotation.T)
        w_factor = jnp.concatenate([matmul(rotation, state.posterior.factor), complement], axis=1)
        w_posterior = _Gaussian(matmul(rotation, state.posterior.mean), w_factor)
        white_noise = draw_white_noise(counter, complement.shape[1])
        w = matmul(rotation, state.draws) + matmul(complement, white_noise)
        z_mean, z_factor = _compose_gaussians(step.update, w_posterior)
        state = _BackwardState(
            _Gaussian(z_mean, _make_square(z_factor)), _transform_columns(step.update, w)
        )
        mean, std = _compose_gaussians(step.filtered, w_posterior).compute_moments()
        return state, _SmoothedStates(mean, std, _transform_columns(step.filtered, w))

    counters = jnp.arange(len(steps.status) + 1, dtype=jnp.uint32)
    standard_normal = _Gaussian(jnp.zeros(size), jnp.eye(size))
    initial = _BackwardState(standard_normal, draw_white_noise(counters[0], size))
    smoothed = lax.scan(smoother_step, initial, (steps, counters[1:]), reverse=True)[1]
    return smoothed._replace(draws=jnp.moveaxis(smoothed.draws, 2, 0))


def _compute_state(gaussian: _Gaussian, like: PyTree, z: Array) -> PyTree:
    return unravel_tree(gaussian.mean + matmul(gaussian.factor, z), like)


def _transform_columns(gaussian: _Gaussian, columns: Array) -> Array:
    return gaussian.mean[:, None] + matmul(gaussian.factor, columns)


def _compose_gaussians(outer: _Gaussian, inner: _Gaussian) -> _Gaussian:
    """Return the distribution of `outer` when its z has the distribution `inner`."""
    return _Gaussian(
        outer.mean + matmul(outer.factor, inner.mean), matmul(outer.factor, inner.factor)
    )


def _make_square(factor: Array) -> Array:
    """Return a square matrix that factors the same covariance."""
    padding = len(factor) - factor.shape[1]
    return jnp.pad(factor, ((0, 0), (0, padding))) if padding >= 0 else jnp.linalg.qr(factor.T)[1].T
