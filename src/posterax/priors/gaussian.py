"""The finite-dimensional Gaussian prior."""

import math

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from posterax.numerics import covariance
from posterax.priors.base import Prior
from posterax.utils import validation
from posterax.utils.xla import matmul


class Gaussian(Prior):
    """A Gaussian prior with a diagonal or dense covariance.

    Args:
        mean: an array of the unknown's shape, or a scalar that is broadcast to it.
        scale: the standard deviation, a scalar or one value per entry.
        cov: the covariance of the flattened entries, instead of `scale`. It may be singular.

    Examples:
        >>> Gaussian([1, 2], scale=0.5)([2, -2]).tolist()
        [2.0, 1.0]
    """

    def __init__(
        self, mean: ArrayLike = 0.0, scale: ArrayLike | None = None, *, cov: ArrayLike | None = None
    ) -> None:
        validation.check_scale_or_cov(scale, cov)
        mean = validation.as_finite("mean", mean)
        self.scale = validation.as_positive("scale", scale) if cov is None else None
        self.cov_factor = None if cov is None else covariance.compute_square_root("cov", cov)
        shape = mean.shape
        if self.scale is not None:
            shape = shape or self.scale.shape
            validation.check_scalar_or_shape("scale", self.scale, shape, "mean")
        elif self.cov_factor is not None:
            shape = shape or self.cov_factor.shape[:1]
            validation.check_square("cov", self.cov_factor, shape, "mean")
        self.mean = jnp.broadcast_to(mean, shape)
        self.dim = validation.as_count("the size of mean", math.prod(shape))

    def transform(self, z: Array) -> Array:
        if self.scale is not None:
            return self.mean + self.scale * z.reshape(self.mean.shape)
        assert self.cov_factor is not None
        return self.mean + matmul(self.cov_factor, z).reshape(self.mean.shape)

    def propagate_variance(self, variances: Array) -> Array:
        if self.scale is not None:
            return self.scale**2 * variances.reshape(self.mean.shape)
        assert self.cov_factor is not None
        return matmul(self.cov_factor**2, variances).reshape(self.mean.shape)
