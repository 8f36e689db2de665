"""Whitening transforms, with exact marginalization of missing channels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy, BoolScalar
from posterax.numerics import covariance
from posterax.runtime import platform
from posterax.utils import validation
from posterax.utils.pytree import FrozenPyTree, get_array_module
from posterax.utils.xla import any_across_vmap, apply_operator, matmul


class Operator(NamedTuple):
    """A matrix-free linear operator."""

    apply: Callable[[Array], Array]  # a pytree function of a batch of rows
    gain: Array  # the norms of its columns
    output_mask: Array  # the outputs that can be nonzero


class Whitener(NamedTuple):
    """Whitens the observed channels of a residual, and ignores the others."""

    observed: Array
    operator: Any  # a vector of inverse scales, a matrix, or an `Operator`
    log_det: Array  # of the colouring map, over the observed channels

    def __call__(self, residuals: Array, axis: int) -> Array:
        """Whiten flattened `residuals` that are batched along `axis`."""
        residuals = jnp.where(jnp.expand_dims(self.observed, axis), residuals, 0.0)
        if not isinstance(self.operator, Operator) and self.operator.ndim == 1:
            return jnp.expand_dims(self.operator, axis) * residuals
        # An infinite signal has zero likelihood: keep inf - inf out of the product.
        max_residual = math.sqrt(jnp.finfo(residuals.dtype).max)
        residuals = jnp.where(jnp.isinf(residuals), max_residual, residuals)
        if not isinstance(self.operator, Operator):
            return apply_operator(self.operator, residuals, axis)
        return self.operator.apply(residuals.T).T if axis else self.operator.apply(residuals)

    def sum_channels(self, terms: Array, axis: int) -> Array:
        """Sum over observed channels: by a matrix product on the CPU, else by a sum that fuses."""
        mask = self.output_mask.astype(terms.dtype)
        if platform.is_cpu():
            return apply_operator(mask, terms, axis)
        return (jnp.expand_dims(mask, axis) * terms).sum(axis=1 - axis)

    @property
    def output_mask(self) -> Array:
        """The whitened residuals that can be nonzero."""
        return self.operator.output_mask if isinstance(self.operator, Operator) else self.observed

    @property
    def dimension(self) -> Array:
        return jnp.sum(self.observed, dtype=jnp.int32)

    def compute_gains(self) -> Array:
        """Compute the norm of the whitened response to a unit change in each channel."""
        if isinstance(self.operator, Operator):
            return jnp.broadcast_to(self.operator.gain, self.observed.shape)
        return self.operator if self.operator.ndim == 1 else jnp.linalg.norm(self.operator, axis=0)

    def estimate_rounding_error(self, signal: Array) -> Array:
        """Estimate the std, in nats, that rounding `signal` adds to a log-likelihood."""
        gain = self.operator.gain if isinstance(self.operator, Operator) else self.operator
        signal = jnp.where(self.observed, signal.ravel(), 0.0)
        # A gain is squared only after the product, as it may be 1e20 or more.
        standardized = (gain * (signal[None] if gain.ndim == 2 else signal)).ravel()
        return jnp.sqrt(matmul(standardized, standardized)) * jnp.finfo(gain.dtype).eps / 4


class Whitening(FrozenPyTree, ABC):
    """An invertible linear map between a noise and its standardized form."""

    missing_data_rule: ClassVar[str | None] = None  # see `Noise`

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        return True

    @property
    def workspace_size(self) -> int:
        """The number of array elements that a `Whitener` stores, beyond O(1) per channel."""
        return 0

    @abstractmethod
    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise unless the whitening is compatible with a signal of `shape`."""

    @abstractmethod
    def colour_noise(self, white: Array) -> Array:
        """Map a flat standardized vector to noise: the inverse of whitening."""

    @abstractmethod
    def build_whitener(self, observed: Array) -> Whitener:
        """Build the whitener of the marginal distribution of the `observed` channels."""


class NonDiagonalWhitening(Whitening):
    """A whitening whose matrix is not diagonal."""

    @abstractmethod
    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        """Whiten complete residuals along the last axis. NumPy inputs are whitened in float64."""

    def get_array_module(self, rows: ArrayOrNumPy) -> ModuleType:
        return jnp if isinstance(rows, Array) else get_array_module(self)


class DiagonalWhitening(Whitening):
    """Divides each channel by its scale."""

    def __init__(self, scale: ArrayLike) -> None:
        self.scale = validation.as_positive("scale", scale)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_scalar_or_shape("the noise's scale", self.scale, shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        return self.scale.ravel() * white

    def build_whitener(self, observed: Array) -> Whitener:
        if self.scale.ndim == 0:
            scale, count = self.scale, jnp.sum(observed, dtype=jnp.int32).astype(float)
            return Whitener(observed, jnp.full(observed.size, 1 / scale), count * jnp.log(scale))
        scale = jnp.where(observed, self.scale.ravel(), 1.0)
        return Whitener(observed, 1 / scale, jnp.sum(jnp.log(scale)))


class DenseWhitening(NonDiagonalWhitening):
    """Applies the inverse Cholesky factor of a dense covariance."""

    def __init__(self, cov: ArrayLike) -> None:
        self.factor = covariance.cholesky("cov", cov)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_square("the noise's cov", self.factor, shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        return matmul(self.factor, white)

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        return compute_coefficients(self.factor, rows, self.get_array_module(rows))

    @property
    def workspace_size(self) -> int:
        return self.factor.size

    def build_whitener(self, observed: Array) -> Whitener:
        def compute_marginal_factor() -> Array:
            """Give missing channels unit variance. QR avoids squaring the condition number."""
            observed_rows = jnp.where(observed[:, None], self.factor, 0.0)
            stacked = jnp.concatenate(
                [observed_rows.T, jnp.diag((~observed).astype(observed_rows.dtype))]
            )
            return jnp.linalg.qr(stacked, mode="r").T

        factor = lax.cond(any_across_vmap(~observed), compute_marginal_factor, lambda: self.factor)
        inverse = solve_triangular(factor, jnp.eye(observed.size), lower=True)
        return Whitener(observed, inverse, jnp.sum(jnp.log(abs(factor.diagonal()))))


def compute_coefficients(columns: Array, rows: ArrayOrNumPy, xp: ModuleType) -> Any:
    """Compute the coefficients of `rows` in the basis `columns`."""
    inverse = xp.linalg.inv(xp.asarray(columns, float))
    return (matmul if xp is jnp else xp.matmul)(rows, inverse.T)
