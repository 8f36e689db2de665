"""Gaussians that differ from N(0, I) in a subspace, and their fit to particles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from posterax.utils.xla import fast_matmul

RANK = 128  # the maximum dimension of the subspace
RANK_WITHOUT_GRADIENTS = 32  # positions alone determine fewer directions

_MIN_EIGENVALUE = 0.1  # a Gaussian target gives 1; the floor limits the inflation of a scale to 1.8
_MAX_NEWTON_STEP = 0.6  # the trust region of the mean, in standard deviations
_SCALE_SIGNIFICANCE = 1.5  # in units of the sampling error of the extreme singular values
_SHIFT_SIGNIFICANCE = 2  # in standard errors of the mean
_MIN_EXCESS_ESS = 16  # a fit needs an effective sample size this far above its dimension


class Subspace(NamedTuple):
    basis: Array | None  # orthonormal columns, or None for the whole space

    def project(self, rows: Array) -> Array:
        return rows if self.basis is None else fast_matmul(rows, self.basis)

    def embed(self, coordinates: Array) -> Array:
        return coordinates if self.basis is None else fast_matmul(coordinates, self.basis.T)

    def replace_coordinates(self, rows: Array, old: Array, new: Array) -> Array:
        return new if self.basis is None else rows + self.embed(new - old)


class DenseGaussian(NamedTuple):
    """N(mean, factor factor'). `inverse` and `log_det` are those of `factor`."""

    mean: Array
    factor: Array
    inverse: Array
    log_det: Array

    @staticmethod
    def create_isotropic(size: int, scale: float = 1.0) -> "DenseGaussian":
        identity, log_det = jnp.eye(size), size * jnp.log(jnp.full((), scale, float))
        return DenseGaussian(jnp.zeros(size), identity * scale, identity / scale, log_det)

    def replicate(self, count: int) -> "DenseGaussian":
        """Broadcast to `count` copies along a new first axis."""
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), self)

    def transform(self, whitened: Array) -> Array:
        return self.mean[None] + fast_matmul(whitened, self.factor.T)

    def whiten(self, rows: Array) -> Array:
        return fast_matmul(rows - self.mean[None], self.inverse.T)

    def rescale_axes(self, axes: Array, scales: Array) -> "DenseGaussian":
        """Scale by `scales` along `axes`, which are orthonormal in whitened coordinates."""
        factor, inverse = fast_matmul(self.factor, axes), fast_matmul(axes.T, self.inverse)
        log_det = self.log_det + jnp.log(scales).sum()
        return DenseGaussian(self.mean, factor * scales[None], inverse / scales[:, None], log_det)

    def match_moments(self, rows: Array, weights: Array) -> "DenseGaussian":
        """Fit the moments of rows with normalized `weights`, shrunk towards this Gaussian's."""
        shrinkage = 1 / (1 + 2 * self.mean.size * fast_matmul(weights, weights))
        shift, offsets = _centre_rows(self.whiten(rows), weights)
        variances, axes = jnp.linalg.eigh(fast_matmul(offsets.T, offsets))
        matched = self.rescale_axes(axes, jnp.sqrt(1 + shrinkage * (variances - 1)))
        return matched._replace(mean=self.transform(shrinkage * shift[None])[0])

    def select_if_valid(self, is_valid: Array | bool, fallback: "DenseGaussian") -> "DenseGaussian":
        is_valid = jnp.isfinite(sum(part.sum() for part in self)) & is_valid
        return jax.tree.map(lambda new, old: jnp.where(is_valid, new, old), self, fallback)


class LowRankGaussian(NamedTuple):
    """`dense` in the coordinates of `subspace`, and standard normal in its complement."""

    subspace: Subspace
    dense: DenseGaussian

    def transform(self, whitened: Array) -> tuple[Array, Array]:
        """Map standard normal rows to z, and return z and log N(z; 0, I) - log density(z)."""
        old = self.subspace.project(whitened)
        new = self.dense.transform(old)
        log_ratio = fast_matmul((old - new) * (old + new), jnp.full(old.shape[1], 0.5))
        return self.subspace.replace_coordinates(whitened, old, new), log_ratio + self.dense.log_det

    def whiten(self, z: Array) -> Array:
        old = self.subspace.project(z)
        return self.subspace.replace_coordinates(z, old, self.dense.whiten(old))


class DiagonalGaussian(NamedTuple):
    """N(mean, diag(scale)^2), with the methods of `LowRankGaussian`."""

    mean: Array
    scale: Array

    def transform(self, whitened: Array) -> tuple[Array, Array]:
        """The log ratio omits a constant."""
        z = self.mean[None] + self.scale[None] * whitened
        return z, jnp.sum((whitened - z) * (whitened + z), axis=1) / 2

    def whiten(self, z: Array) -> Array:
        return (z - self.mean[None]) / self.scale[None]


def fit_to_gradients(
    z: Array, gradients: Array, weights: Array, subspace: Subspace
) -> LowRankGaussian:
    """Fit a Gaussian to the particles by Fisher divergence, given log-likelihood gradients.

    Its covariance is the geometric mean of the particles' covariance and the inverse of their
    scores' covariance. That is exact for a Gaussian target, however few the particles.
    """
    z, gradients = subspace.project(z), subspace.project(gradients)
    centre, offsets = _centre_rows(z, weights)
    mean_score, scores = _centre_rows(gradients - z, weights)
    jitter = jnp.finfo(z.dtype).eps * jnp.eye(len(centre))
    r_factor = jnp.linalg.qr(jnp.concatenate([offsets, jitter]), mode="r")
    scores = fast_matmul(scores, r_factor.T)
    eigenvalues, axes = jnp.linalg.eigh(fast_matmul(scores.T, scores), symmetrize_input=False)
    scales = jnp.maximum(eigenvalues, _MIN_EIGENVALUE) ** -0.25
    factor = fast_matmul(r_factor.T, axes * scales[None])
    newton_step = jnp.clip(fast_matmul(mean_score, factor), -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
    dense = DenseGaussian(
        centre + fast_matmul(factor, newton_step),
        factor,
        solve_triangular(r_factor, axes / scales[None]).T,
        jnp.log(abs(r_factor.diagonal()) * scales).sum(),
    )
    return LowRankGaussian(subspace, _validate_fit(dense, weights))


def fit_to_positions(z: Array, weights: Array) -> LowRankGaussian:
    """Fit the particles' moments in the leading coordinates, where they exceed sampling error."""
    size = min(z.shape[1], RANK_WITHOUT_GRADIENTS)
    centre, offsets = _centre_rows(z[:, :size], weights)
    _, scales, axes = jnp.linalg.svd(offsets, full_matrices=False)
    standard_error = jnp.linalg.norm(weights)
    is_informed = abs(scales - 1) > _SCALE_SIGNIFICANCE * size**0.5 * standard_error
    scales = jnp.where(is_informed, jnp.maximum(scales, jnp.finfo(z.dtype).eps), 1.0)
    shifts = fast_matmul(axes, centre)
    is_shifted = abs(shifts) > _SHIFT_SIGNIFICANCE * standard_error
    dense = DenseGaussian(
        fast_matmul(jnp.where(is_informed | is_shifted, shifts, 0.0), axes),
        axes.T * scales[None],
        axes / scales[:, None],
        jnp.log(scales).sum(),
    )
    subspace = Subspace(None if size == z.shape[1] else jnp.eye(z.shape[1], size))
    return LowRankGaussian(subspace, _validate_fit(dense, weights))


def find_leading_directions(rows: Array) -> Array:
    """Approximate the `RANK` leading right singular vectors by a randomized range finder."""
    basis = jax.random.normal(jax.random.key(0), (len(rows), RANK))
    for matrix in rows.T, rows, rows.T:
        basis = jnp.linalg.qr(fast_matmul(matrix, basis))[0]
    return basis


def _centre_rows(rows: Array, weights: Array) -> tuple[Array, Array]:
    mean = fast_matmul(weights, rows)
    return mean, (rows - mean[None]) * jnp.sqrt(weights)[:, None]


def _validate_fit(dense: DenseGaussian, weights: Array) -> DenseGaussian:
    """Fall back to the standard normal unless the effective sample size exceeds the dimension."""
    size = dense.mean.size
    is_determined = fast_matmul(weights, weights) * (size + _MIN_EXCESS_ESS) < 1
    return dense.select_if_valid(is_determined, DenseGaussian.create_isotropic(size))
