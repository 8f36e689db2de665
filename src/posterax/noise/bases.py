"""Whitening in a basis (a matrix or Fourier) in which the noise coefficients are independent."""

import math
from abc import abstractmethod
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.noise.base import ArrayOrNumPy, BoolScalar
from posterax.noise.whitening import (
    DiagonalWhitening,
    NonDiagonalWhitening,
    Operator,
    Whitener,
    Whitening,
    compute_coefficients,
)
from posterax.utils import validation
from posterax.utils.pytree import is_traced
from posterax.utils.xla import matmul


def build_basis_whitening(scale: ArrayLike, basis: ArrayLike | None) -> Whitening:
    """Build the whitening for `basis`: None (the channels), a square matrix or 'fourier'."""
    if basis is None:
        return DiagonalWhitening(scale)
    if not isinstance(basis, str):
        return MatrixWhitening(basis, scale)
    if basis != "fourier":
        raise ValueError(f"basis must be a square matrix or 'fourier', got {basis!r}")
    return FourierWhitening(scale)


class BasisWhitening(NonDiagonalWhitening):
    """A change of basis. It requires that all channels are observed, or none."""

    missing_data_rule = "with a basis, the data must be complete"

    def can_marginalize(self, observed: ArrayOrNumPy) -> BoolScalar:
        return observed.all() | ~observed.any()

    @abstractmethod
    def build_operator(self, size: int) -> tuple[Array | Operator, Array]:
        """Return the whitening operator for `size` observed channels, and its log-determinant."""

    def build_whitener(self, observed: Array) -> Whitener:
        operator, log_det = self.build_operator(observed.size)
        log_det = jnp.where(observed.any(), log_det, 0.0)
        return Whitener(
            observed, operator, jnp.where(self.can_marginalize(observed), log_det, np.nan)
        )


class MatrixWhitening(BasisWhitening):
    """The basis of a matrix's columns, each multiplied by its scale."""

    def __init__(self, basis: ArrayLike, scale: ArrayLike) -> None:
        basis, scale = validation.as_finite("basis", basis), validation.as_positive("scale", scale)
        if basis.ndim != 2 or basis.shape[0] != basis.shape[1]:
            raise ValueError(f"basis has shape {basis.shape}: expected a square matrix")
        validation.check_scalar_or_shape("scale", scale, basis.shape[1:], "a row of basis")
        if not is_traced(basis) and np.linalg.matrix_rank(basis) < len(basis):
            raise ValueError("the columns of basis must be linearly independent")
        self.columns = basis * scale.reshape(1, -1)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        validation.check_square("the noise's basis", self.columns, shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        return matmul(self.columns, white)

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        return compute_coefficients(self.columns, rows, self.get_array_module(rows))

    def build_operator(self, size: int) -> tuple[Array | Operator, Array]:
        return jnp.linalg.inv(self.columns), jnp.linalg.slogdet(self.columns)[1]


class FourierWhitening(BasisWhitening):
    """1, sqrt(2) cos t, sqrt(2) sin t, sqrt(2) cos 2t, ... at equally spaced t in [0, 2 pi)."""

    def __init__(self, scale: ArrayLike) -> None:
        self.scale = validation.as_positive("scale", scale)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 1:
            raise ValueError(f"the signal has shape {shape}: the Fourier basis needs a vector")
        validation.check_scalar_or_shape("the noise's scale", self.scale, shape, "the signal")

    def colour_noise(self, white: Array) -> Array:
        size = white.size
        coefficients = self.scale * white / _compute_normalization(size, jnp)
        pairs = jnp.concatenate(
            [coefficients[:1], jnp.pad(coefficients[1:], (1, 1 - size % 2))]
        ).reshape(-1, 2)
        return jnp.fft.irfft(lax.complex(pairs[:, 0], -pairs[:, 1]), size, norm="forward")

    def whiten_rows(self, rows: ArrayOrNumPy) -> Any:
        xp, size = self.get_array_module(rows), rows.shape[1]
        spectrum = xp.fft.rfft(rows, norm="forward")
        pairs = xp.stack([spectrum.real, -spectrum.imag], axis=-1).reshape(len(rows), -1)
        coefficients = xp.concatenate([pairs[:, :1], pairs[:, 2 : size + 1]], axis=1)
        return (
            coefficients * (_compute_normalization(size, xp) / xp.asarray(self.scale, float))[None]
        )

    def build_operator(self, size: int) -> tuple[Array | Operator, Array]:
        gain = jnp.sqrt(jnp.mean(self.scale**-2) / size)
        log_det = size * (jnp.mean(jnp.log(self.scale)) + math.log(size) / 2)
        return Operator(
            Partial(FourierWhitening.whiten_rows, self), gain, jnp.ones(size, bool)
        ), log_det


def _compute_normalization(size: int, xp: ModuleType) -> Any:
    """Return the sqrt(2) normalization of each coefficient, or 1 for the DC and Nyquist terms."""
    index = xp.arange(size)
    return xp.where((index == 0) | (index == size - 1 + size % 2), 1.0, 2**0.5)
