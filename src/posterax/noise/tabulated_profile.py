"""Evaluation of a tabulated radial log-density on the device: binary search and a polynomial."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posterax.noise import radial_table


class TabulatedProfile(NamedTuple):
    """Piecewise polynomials in the position x = log((q + core) / dimension)."""

    dimension: Array
    knots: Array
    values: Array  # (2, knots): a float32 part and its remainder
    coefficients: Array  # (degree, knots)

    def log_density(self, q: Array) -> Array:
        x = self._compute_position(q)
        piece = self._find_piece(x)
        knot = self.knots[piece]
        increment = (x - knot) * self._compute_secant(piece, knot, x)
        value = self.values[0, piece] + (self.values[1, piece] + increment)
        return jnp.where(q == jnp.inf, -jnp.inf, value)

    def compute_difference(self, q0: Array, change: Array, q: Array) -> Array:
        """Accumulate the change from `q0` to `q` by pieces, without subtracting large values."""
        x0, x = self._compute_position(q0), self._compute_position(q)
        base = q0 + self._core
        is_near = abs(change) < base / 2
        relative = jnp.where(is_near, change, 0.0) / jnp.where(is_near, base, 1.0)
        distance = jnp.where(is_near, jnp.log1p(relative), x - x0)

        piece0, piece = self._find_piece(x0), self._find_piece(x)
        exit_knot = jnp.where(piece > piece0, piece0 + 1, piece0)
        entry_knot = jnp.where(piece < piece0, piece + 1, piece)
        x_exit = jnp.where(piece == piece0, x0, self.knots[exit_knot])
        x_entry = jnp.where(piece == piece0, x0, self.knots[entry_knot])
        high, low = (part[entry_knot] - part[exit_knot] for part in self.values)
        first = (x_exit - x0) * self._compute_secant(piece0, x0, x_exit)
        last = (distance - (x_entry - x0)) * self._compute_secant(piece, x_entry, x)
        return jnp.where(q == jnp.inf, -jnp.inf, first + (high + low) + last)

    @property
    def _core(self) -> Array:
        return self.dimension * jnp.exp(self.knots[0])

    def _compute_position(self, q: Array) -> Array:
        shifted = (q + self._core) / self.dimension
        # For small alpha the core underflows to 0.
        is_out_of_range = (shifted == 0) | (shifted == jnp.inf)
        return jnp.where(
            is_out_of_range, self.knots[0], jnp.log(jnp.where(is_out_of_range, 1.0, shifted))
        )

    def _find_piece(self, x: Array) -> Array:
        piece = jnp.zeros(x.shape, jnp.int32)
        for level in reversed(range(radial_table.MAX_PIECES.bit_length() - 1)):
            candidate = piece + 2**level
            piece = jnp.where(
                x >= self.knots.at[candidate].get(mode="promise_in_bounds"), candidate, piece
            )
        return piece

    def _compute_secant(self, piece: Array, start: Array, end: Array) -> Array:
        """Compute the secant slope of a piece from `start` to `end`, by a divided Horner scheme."""
        left, right = self.knots[piece], self.knots[piece + 1]
        inverse_half_width = 2 / (right - left)
        s, t = (start - left) * inverse_half_width - 1, (end - left) * inverse_half_width - 1
        horner = slope = jnp.zeros_like(t)
        for row in self.coefficients[::-1]:
            horner = horner * s + row[piece]
            slope = slope * t + horner
        return slope * inverse_half_width
