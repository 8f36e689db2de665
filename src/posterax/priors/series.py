"""Random series priors in a user-supplied basis."""

import jax
from jax import Array
from numpy.typing import ArrayLike

from posterax.priors.adapter import as_prior
from posterax.priors.base import Prior
from posterax.priors.scalar import Normal
from posterax.utils import validation
from posterax.utils.xla import matmul


class Series(Prior):
    """A random series in a given basis.

        x = mean + sum_j scales[j] xi[j] basis[..., j]

    Args:
        basis: the basis functions evaluated on a grid, one per index of the last axis.
        scales: a scalar or one value per term, such as the square roots of the Karhunen-Loeve
            eigenvalues.
        mean: a scalar or one value per grid point.
        coefficients: the scalar prior of each xi, such as `Laplace()`, `Uniform(-1, 1)` or
            `Stable(1.5)`. The default is standard normal.

    Examples:
        >>> Series([[1, 0], [1, 1], [1, 2]], scales=[1, 0.5])([1, 2]).tolist()
        [1.0, 2.0, 3.0]
    """

    def __init__(
        self,
        basis: ArrayLike,
        scales: ArrayLike = 1.0,
        *,
        mean: ArrayLike = 0.0,
        coefficients: Prior | None = None,
    ) -> None:
        self.basis = validation.as_finite("basis", basis)
        if self.basis.ndim < 2 or self.basis.size == 0:
            raise ValueError(f"basis has shape {self.basis.shape}: expected (points, ..., terms)")
        self.coefficients = as_prior(
            "coefficients", Normal() if coefficients is None else coefficients
        )
        self.dim = self.basis.shape[-1] * self.coefficients.dim
        self.scales = validation.as_non_negative("scales", scales)
        self.mean = validation.as_finite("mean", mean)
        validation.check_scalar_or_shape(
            "scales", self.scales, self.basis.shape[-1:], "the basis's last axis"
        )
        validation.check_scalar_or_shape(
            "mean", self.mean, self.basis.shape[:-1], "one basis function"
        )

    def transform(self, z: Array) -> Array:
        xi = jax.vmap(self.coefficients.transform)(z.reshape(-1, self.coefficients.dim))
        if not isinstance(xi, Array) or xi.ndim != 1:
            raise ValueError("coefficients must be a scalar prior")
        return self.mean + matmul(self.basis, self.scales * xi)

    def propagate_variance(self, variances: Array) -> Array | None:
        rows = variances.reshape(-1, self.coefficients.dim)
        xi_variances = jax.vmap(self.coefficients.propagate_variance)(rows)
        if xi_variances is None:
            return None
        return matmul(self.basis**2, self.scales**2 * xi_variances)
