"""The truncated Karhunen-Loeve expansion of a covariance kernel, as a prior."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from posterax.numerics import covariance
from posterax.priors.base import Prior
from posterax.priors.series import Series
from posterax.tracing.program import jit_retracing
from posterax.tracing.user_code import call_scalar
from posterax.utils import validation
from posterax.utils.pytree import as_pytree_function
from posterax.utils.xla import matmul

_MAX_NODE_COUNT = 2048  # bounds the cost of the dense eigendecomposition
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
_EIGENVALUE_CUTOFF_EPS = 4  # in machine epsilons of the largest eigenvalue: below is rounding error
_KERNEL_BATCH_SIZE = 128  # rows of the kernel matrix in memory at once


class KarhunenLoeve(Series):
    """The leading terms of a Karhunen-Loeve expansion, at equally weighted points.

        x = mean + sum_j sqrt(lambda_j) xi_j e_j

    With more than 2048 points, the eigenfunctions are computed on a subsample of 2048 and extended
    by the Nystrom formula, so the cost is linear. More terms append coordinates to the white noise.

    Args:
        kernel: the covariance function, a JAX function of two points.
        points: the evaluation points, one per index of the first axis.
        terms: the number of terms, at most 2048. The attribute `scales` holds sqrt(lambda_j).
        mean: a scalar or one value per point.
        coefficients: the scalar prior of each xi_j. The default is standard normal.

    Examples:
        >>> prior = KarhunenLoeve(jnp.minimum, (np.arange(200) + 0.5) / 200, terms=2)
        >>> [round(float(1 / scale / np.pi), 3) for scale in prior.scales]
        [0.5, 1.5]
    """

    def __init__(
        self,
        kernel: Callable[[Array, Array], Array],
        points: ArrayLike,
        terms: int,
        *,
        mean: ArrayLike = 0.0,
        coefficients: Prior | None = None,
    ) -> None:
        kernel, points = (
            as_pytree_function("kernel", kernel),
            validation.as_finite("points", points),
        )
        if points.ndim == 0:
            raise ValueError("points has shape (): expected one point per index of a leading axis")
        nodes = points
        if len(points) > _MAX_NODE_COUNT:
            # A stratified subsample, with irrational offsets to avoid aliasing with a grid.
            positions = (
                np.arange(_MAX_NODE_COUNT) + np.arange(_MAX_NODE_COUNT) * _INVERSE_GOLDEN_RATIO % 1
            )
            nodes = points[(positions * len(points) / _MAX_NODE_COUNT).astype(np.int32)]
        if validation.as_count("terms", terms) > len(nodes):
            raise ValueError(f"terms must be at most {len(nodes)}, got {terms}")
        gram = _evaluate_kernel_matrix(kernel, nodes, nodes, None)
        eigenvalues, basis = covariance.compute_leading_eigenpairs(
            "the kernel matrix", gram, int(terms)
        )
        if len(points) > len(nodes):
            is_resolved = (
                eigenvalues
                > _EIGENVALUE_CUTOFF_EPS * jnp.finfo(eigenvalues.dtype).eps * eigenvalues[0]
            )
            inverse_eigenvalues = jnp.where(
                is_resolved, 1 / jnp.where(is_resolved, eigenvalues, 1.0), 0.0
            )
            basis = _evaluate_kernel_matrix(
                kernel, points, nodes, basis * inverse_eigenvalues[None]
            )
        scales = jnp.sqrt(jnp.where(eigenvalues > 0, eigenvalues, 1.0) / len(nodes)) * jnp.sign(
            eigenvalues
        )
        super().__init__(basis * len(nodes) ** 0.5, scales, mean=mean, coefficients=coefficients)


@jit_retracing
def _evaluate_kernel_matrix(
    kernel: Callable[[Array, Array], Array], points: Array, nodes: Array, right_factor: Array | None
) -> Array:
    """Compute kernel(points, nodes), multiplied by `right_factor` unless that is None."""

    def compute_row(point: Array) -> Array:
        entries = jax.vmap(partial(call_scalar, "kernel", kernel, point))(nodes)
        return entries if right_factor is None else matmul(entries, right_factor)

    return lax.map(compute_row, points, batch_size=min(len(points), _KERNEL_BATCH_SIZE))
