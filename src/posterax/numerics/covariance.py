"""Cholesky factors, square roots and eigendecompositions of covariance matrices.

A concrete matrix is validated and factored on the host in float64. Both square roots are computed
from the correlation matrix, so that mixed units lose no accuracy and no jitter is added.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.utils import validation
from posterax.utils.pytree import get_array_module, is_traced
from posterax.utils.xla import matmul

_SYMMETRY_TOLERANCE = 1e-4  # in correlation: far above float32 rounding, far below an input error
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-5  # relative: allows for a matrix computed in float32
_MIN_EIGENGAP_ULPS = 16  # closer eigenvalues are equal up to rounding


def cholesky(name: str, cov: Any) -> Array:
    """Return the lower triangular factor of a positive definite matrix."""
    std, correlation = _split_std_and_correlation(name, cov)
    if is_traced(correlation):
        return std[:, None] * jnp.linalg.cholesky(correlation)
    try:
        return validation.as_finite(name, std[:, None] * np.linalg.cholesky(correlation))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"{name} must be positive definite, but its correlation matrix has the eigenvalue "
            f"{np.linalg.eigvalsh(correlation)[0]:.3g}"
        ) from None


def compute_square_root(name: str, cov: Any) -> Array:
    """Return a factor F with F F' = cov, for a matrix that may be singular."""
    std, correlation = _split_std_and_correlation(name, cov)
    if is_traced(correlation):
        return std[:, None] * _compute_traced_root(correlation)
    eigenvalues, vectors = np.linalg.eigh(correlation)
    if not _is_semidefinite(eigenvalues):
        raise ValueError(
            f"{name} must be positive semidefinite, but its correlation matrix has the "
            f"eigenvalue {eigenvalues[0]:.3g}"
        )
    return validation.as_finite(
        name, std[:, None] * (vectors * np.sqrt(eigenvalues.clip(0))) @ vectors.T
    )


def compute_leading_eigenpairs(name: str, cov: Array, rank: int) -> tuple[Array, Array]:
    """Return the `rank` largest eigenvalues, clipped at zero, and their eigenvectors.

    The signs of the eigenvectors are normalized, so that they are reproducible.
    """
    std, correlation = _split_std_and_correlation(name, cov)
    matrix = std[:, None] * correlation * std[None, :]
    if is_traced(matrix):
        values, vectors = _compute_traced_eigenpairs(matrix, rank)
    else:
        values, vectors = _take_largest_eigenpairs(np.linalg.eigh(matrix), rank)
        if np.isnan(values[0]):
            raise ValueError(f"{name} must be positive semidefinite, but has a negative eigenvalue")
    values, vectors = jnp.asarray(values, float), jnp.asarray(vectors, float)
    sign_probe = 1 / jnp.arange(1, len(vectors) + 1, dtype=float)
    return values, vectors * jnp.where(matmul(sign_probe, vectors) < 0, -1.0, 1.0)[None]


def _take_largest_eigenpairs(spectrum: Any, rank: int) -> tuple[Any, Any]:
    values, vectors = spectrum
    values = get_array_module(values).where(_is_semidefinite(values), values.clip(0), np.nan)
    return values[::-1][:rank], vectors[:, ::-1][:, :rank]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_traced_eigenpairs(matrix: Array, rank: int) -> tuple[Array, Array]:
    return _take_largest_eigenpairs(jnp.linalg.eigh(matrix), rank)


@_compute_traced_eigenpairs.defjvp
def _compute_traced_eigenpairs_jvp(
    rank: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple:
    """Apply first-order perturbation theory, with no rotation within degenerate eigenspaces."""
    values, vectors = _take_largest_eigenpairs(jnp.linalg.eigh(primals[0]), len(primals[0]))
    coupling = matmul(vectors.T, matmul(tangents[0], vectors[:, :rank]))
    gaps = values[None, :rank] - values[:, None]
    is_separated = abs(gaps) > _MIN_EIGENGAP_ULPS * jnp.finfo(gaps.dtype).eps * values[0]
    vector_tangents = matmul(
        vectors, coupling * jnp.where(is_separated, 1 / jnp.where(is_separated, gaps, 1.0), 0.0)
    )
    return (values[:rank], vectors[:, :rank]), (coupling.diagonal(), vector_tangents)


def _split_std_and_correlation(name: str, cov: Any) -> tuple[Any, Any]:
    cov = validation.as_real(name, cov)
    if cov.ndim != 2 or cov.shape[0] != cov.shape[1] or cov.size == 0:
        raise ValueError(
            f"{name} must be a square matrix, got shape {cov.shape}; "
            "for independent entries pass their standard deviations as scale"
        )
    cov = cov.astype(float)
    xp = cov.__array_namespace__()
    variance = cov.diagonal()
    std = xp.sqrt(xp.where(variance > 0, variance, 1.0))
    correlation = cov / std[:, None] / std[None, :]
    if not is_traced(cov) and not np.isfinite(cov).all():
        raise ValueError(f"{name} must be finite, but it contains NaN or infinity")
    is_symmetric = abs(correlation - correlation.T).max() <= _SYMMETRY_TOLERANCE
    if is_traced(cov):
        return std * jnp.where(is_symmetric & (variance >= 0).all(), 1.0, jnp.nan), correlation
    if not is_symmetric:
        raise ValueError(f"{name} must be symmetric, but it differs from its transpose")
    if (variance < 0).any():
        raise ValueError(f"{name} must be positive, but its diagonal contains {variance.min():.3g}")
    return std, (correlation + correlation.T) / 2


def _is_semidefinite(eigenvalues: Any) -> Any:
    """Test ascending `eigenvalues` for non-negativity up to rounding."""
    return eigenvalues[0] >= -_NEGATIVE_EIGENVALUE_TOLERANCE * eigenvalues[-1]


def _compute_root_spectrum(matrix: Array) -> tuple[Array, Array]:
    eigenvalues, vectors = jnp.linalg.eigh(matrix)
    return jnp.sqrt(jnp.where(_is_semidefinite(eigenvalues), eigenvalues.clip(0), jnp.nan)), vectors


@jax.custom_jvp
def _compute_traced_root(matrix: Array) -> Array:
    roots, vectors = _compute_root_spectrum(matrix)
    return matmul(vectors * roots[None, :], vectors.T)


@_compute_traced_root.defjvp
def _compute_traced_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Solves S dS + dS S = dC, which stays finite where eigenvalues repeat or vanish."""
    roots, vectors = _compute_root_spectrum(primals[0])
    sums = roots[:, None] + roots[None, :]
    is_resolved = sums > jnp.sqrt(jnp.finfo(sums.dtype).eps) * roots[-1]
    inverse_sums = jnp.where(is_resolved, 1 / jnp.where(is_resolved, sums, 1.0), 0.0)
    rotated = inverse_sums * matmul(matmul(vectors.T, tangents[0]), vectors)
    return _compute_traced_root(primals[0]), matmul(matmul(vectors, rotated), vectors.T)
