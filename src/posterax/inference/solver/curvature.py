"""Local Gaussian approximations of the posterior.

Each update works in the whitened coordinates of the previous Gaussian, so float32 resolves
condition numbers far beyond its precision after a few updates.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from posterax.inference.solver.objective import (
    Objective,
    compute_potential,
    count_gradient_cost,
    get_rank,
)
from posterax.inference.solver.target import Target, sanitize_gradient
from posterax.noise.whitened import WhitenedLikelihood, WhitenedNoise
from posterax.numerics.low_rank_gaussian import DenseGaussian
from posterax.utils.xla import fast_matmul

_MIN_RESIDUAL = 1.0  # noise scales: it bounds the weight of a residual at a cusp of the density
_MAX_SCALE = 2.0  # prior sds, where the log-likelihood is convex
_SECANT_SCALE = 0.5  # posterior sds
_REFIT_STEP_COUNT = 3
_REFIT_DAMPING = 0.7
_REFIT_PAIRS_PER_RANK, _MIN_REFIT_PAIRS = 3, 64  # antithetic pairs, with gradients
_MIN_FINITE_DIFFERENCE_PAIRS = 16  # fewer, as each gradient costs 2 rank + 1 evaluations
_JITTER_FACTOR = 8  # times the rounding error of the precision matrix's diagonal


def has_gauss_newton(target: Target) -> bool:
    noise = target.inputs.problem.noise
    return target.has_forward_mode and isinstance(noise, WhitenedNoise) and noise.is_regular


def count_update_cost(target: Target) -> int:
    rank = get_rank(target)
    return rank + 1 if has_gauss_newton(target) else 2 * rank * count_gradient_cost(target)


def count_refit_cost(target: Target) -> int:
    return _REFIT_STEP_COUNT * 2 * _count_refit_pairs(target) * count_gradient_cost(target)


def update_curvature(objective: Objective, gaussian: DenseGaussian) -> DenseGaussian:
    """The Gaussian with the curvature at `gaussian.mean`."""
    if has_gauss_newton(objective.target):
        updated = _update_by_gauss_newton(objective, gaussian)
    else:
        design = _SECANT_SCALE * _build_design(gaussian.mean.size, gaussian.mean.size)
        updated = _update_by_regression(objective, gaussian, design, 1.0)[0]
    return updated.select_if_valid(True, gaussian)


def refit_gaussian(objective: Objective, initial: DenseGaussian) -> DenseGaussian:
    """A few natural-gradient steps of Gaussian variational inference, if they raise the ELBO.

    The curvature is averaged over the Gaussian, so it reflects cusps and curved ridges.
    """
    design = _build_design(_count_refit_pairs(objective.target), initial.mean.size)

    def take_step(gaussian: DenseGaussian, index: Array) -> tuple[DenseGaussian, Array]:
        updated, step, elbo = _update_by_regression(
            objective, gaussian, design, _REFIT_DAMPING, index
        )
        return updated._replace(mean=gaussian.mean + step), elbo

    gaussian, elbos = lax.scan(take_step, initial, jnp.arange(_REFIT_STEP_COUNT))
    return gaussian.select_if_valid(elbos[-1] > elbos[0], initial)


def compute_residual_weights(target: Target, residual: Array) -> Array:
    """The weights of iteratively reweighted least squares, for one whitened residual."""
    likelihood, noise = target.likelihood, target.inputs.problem.noise
    assert isinstance(likelihood, WhitenedLikelihood) and isinstance(noise, WhitenedNoise)
    profile = noise.profile(residual.size, likelihood.whitener.dimension)
    misfit = jnp.maximum(jnp.sum(noise.penalty(residual)), jnp.finfo(float).eps)
    residual = jnp.maximum(abs(residual), _MIN_RESIDUAL)
    slope = -jax.grad(lambda misfit: profile.log_density(misfit))(misfit)
    return abs(slope * jax.grad(lambda r: jnp.sum(noise.penalty(r)))(residual) / residual)


def _update_by_gauss_newton(objective: Objective, gaussian: DenseGaussian) -> DenseGaussian:
    target, subspace = objective
    problem, likelihood, rank = target.inputs.problem, target.likelihood, gaussian.mean.size
    assert isinstance(likelihood, WhitenedLikelihood)

    point = subspace.embed(gaussian.mean[None])[0]
    signal, push_forward = jax.linearize(lambda z: problem.predict(z).signal.ravel(), point)
    batch_size = min(rank, target.chunk_size)
    columns = lax.map(push_forward, subspace.embed(gaussian.factor.T), batch_size=batch_size)
    columns = sanitize_gradient(likelihood.whitener(columns, 0))

    residual = likelihood.whitener((target.inputs.y.ravel() - signal)[None], 0)[0]
    weights = compute_residual_weights(target, residual)
    rows = jnp.concatenate([columns * jnp.sqrt(weights)[None], gaussian.factor.T], axis=1)
    precision = fast_matmul(rows, rows.T)
    jitter = (
        _JITTER_FACTOR * rank**0.5 * jnp.finfo(precision.dtype).eps * jnp.diag(precision.diagonal())
    )
    lower = lax.linalg.cholesky(precision + jitter, symmetrize_input=False)
    return DenseGaussian(
        gaussian.mean,
        solve_triangular(lower, gaussian.factor.T, lower=True).T,
        fast_matmul(lower.T, gaussian.inverse),
        gaussian.log_det - jnp.log(lower.diagonal()).sum(),
    )


def _update_by_regression(
    objective: Objective,
    gaussian: DenseGaussian,
    design: np.ndarray,
    damping: float,
    shift: Array | int = 0,
) -> tuple[DenseGaussian, Array, Array]:
    """Regress gradients on antithetic points. Also returns a Newton step and the ELBO before it."""
    white = jnp.roll(jnp.asarray(design, float), shift, axis=1)
    offsets = fast_matmul(white, gaussian.factor.T)
    points = gaussian.mean[None] + jnp.concatenate([offsets, -offsets])
    values, gradients = objective.differentiate(points)
    above, below = jnp.split(points - gradients, 2)
    scores = fast_matmul((above - below) / 2, gaussian.factor)
    slopes = fast_matmul(white.T, scores) / float(np.sum(design[:, 0] ** 2))
    # Each off-diagonal entry has two estimates, and one from an uninformed direction is exact.
    variances = jnp.mean((scores - white) ** 2, axis=0) + jnp.finfo(float).eps
    weighted = slopes * (variances[:, None] / (variances[:, None] + variances[None]))
    eigenvalues, axes = jnp.linalg.eigh(weighted + weighted.T, symmetrize_input=False)
    directions = fast_matmul(gaussian.factor, axes)
    eigenvalues = jnp.maximum(abs(eigenvalues), jnp.sum(directions**2, axis=0) / _MAX_SCALE**2)
    score = fast_matmul((above + below).mean(axis=0) / 2, directions)
    step = jnp.clip(-damping * score * lax.rsqrt(eigenvalues), -1, 1) * lax.rsqrt(eigenvalues)
    elbo = gaussian.log_det - compute_potential(points, values).mean()
    updated = gaussian.rescale_axes(axes, eigenvalues ** (-damping / 2))
    updated = updated.rescale_axes(axes.T, jnp.ones_like(eigenvalues))  # back to the previous axes
    return updated, fast_matmul(directions, step), elbo


def _count_refit_pairs(target: Target) -> int:
    rank = get_rank(target)
    if target.use_gradients:
        return max(_REFIT_PAIRS_PER_RANK * rank, _MIN_REFIT_PAIRS)
    return max(rank, _MIN_FINITE_DIFFERENCE_PAIRS)


@functools.cache
def _build_design(count: int, rank: int) -> np.ndarray:
    """Fixed pseudo-random rows whose second moment is exactly the identity."""
    return np.linalg.qr(np.random.default_rng(0).normal(size=(count, rank)))[0] * count**0.5
