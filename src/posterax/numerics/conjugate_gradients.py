"""Preconditioned conjugate gradients for a batch, with Lanczos quadrature from its coefficients.

For an operator A and a preconditioner S, the iteration is a Lanczos process on M = S' A S. Scalar
recurrences (van den Eshof and Sleijpen 2004) extend it to every shifted system M + s, and so to

    log M = integral (1 / (1 + s) - 1 / (M + s)) ds
    M^(-1/2) = integral s^(-1/2) / (M + s) ds / pi

No basis is stored, so memory does not grow with the iterations. The solvers of JAX and Lineax do
not expose the coefficients, and matfree's Lanczos has a static depth with no convergence test.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from posterax.utils.xla import fast_matmul

type Operator = Callable[[Array], Array]  # symmetric and positive definite, applied to each row

MAX_ITERATION_COUNT = 20_000
_MIN_SQUARED_FACTOR = 1e4  # machine epsilons

# The trapezoidal rule in log s, whose error is exp(-2 pi^2 / spacing).
_LOG_SHIFTS = np.exp(np.arange(-30.0, 30.0))
_EIGENVALUE_GRID = 1.25 ** np.arange(-90.0, 6.0)  # for a lower bound on the spectrum of M
_ROOT_SPACING = 2.25
_ROOT_SHIFTS = np.exp(_ROOT_SPACING * np.arange(-11.0, 11.0))


class Preconditioner(NamedTuple):
    """S = diag(scale) (I + basis' diag(factors - 1) basis), where `basis` has orthonormal rows."""

    scale: Array
    basis: Array
    factors: Array

    @property
    def log_det(self) -> Array:
        return jnp.log(self.scale).sum() + jnp.log(self.factors).sum()

    def apply_square(self, rows: Array) -> Array:
        """Multiply by S S', which approximates the inverse of the operator."""
        # One pass with very small squared factors loses them to rounding, and so the determinant.
        is_safe = self.factors.min() ** 2 > _MIN_SQUARED_FACTOR * jnp.finfo(rows.dtype).eps
        rows = self._rescale_basis(self.scale[None] * rows, jnp.where(is_safe, 1.0, self.factors))
        factors = jnp.where(is_safe, self.factors**2, self.factors)
        return self.scale[None] * self._rescale_basis(rows, factors)

    def apply_inverse_transpose(self, rows: Array) -> Array:
        return self._rescale_basis(rows, 1 / self.factors) / self.scale[None]

    def _rescale_basis(self, rows: Array, factors: Array) -> Array:
        def rescale_rows() -> Array:
            # The CPU copies a right operand on each call, which fragments the heap if it is large.
            coordinates = fast_matmul(self.basis, rows.T)
            return rows + fast_matmul(self.basis.T, coordinates * (factors - 1)[:, None]).T

        return lax.cond((factors != 1).any(), rescale_rows, lambda: rows)


class Solution(NamedTuple):
    """For each right-hand side b, with v = S' b."""

    rows: Array  # A^-1 b, or S M^(-1/2) v
    log_forms: Array  # v' log(M) v
    min_eigenvalues: Array  # just below the smallest eigenvalue of M that the iteration has found
    iteration_count: Array
    is_converged: Array  # false too if the operator is not positive definite


class _ShiftState(NamedTuple):
    """Of shape (shifts, rows)."""

    offset: Array  # of the shifted pivot from the unshifted one
    ratio: Array  # of the shifted residual to the unshifted one

    @staticmethod
    def from_shifts(shifts: np.ndarray, row_count: int) -> "_ShiftState":
        offset = jnp.tile(jnp.asarray(shifts, float)[:, None], (1, row_count))
        return _ShiftState(offset, jnp.ones_like(offset))

    def advance(self, shifts: np.ndarray, alpha: Array, beta: Array) -> tuple["_ShiftState", Array]:
        """Also return the ratio of each shifted step size to `alpha`."""
        damping = 1 / (1 + alpha[None] * self.offset)
        offset = jnp.asarray(shifts, float)[:, None] + beta[None] * self.offset * damping
        return _ShiftState(offset, self.ratio * damping), damping


class _State(NamedTuple):
    solution: Solution
    residual: Array
    direction: Array
    energy: Array  # the squared residual in the norm of S S'
    is_active: Array
    log_state: _ShiftState
    grid_state: _ShiftState  # with NaN above the smallest eigenvalue
    root_state: _ShiftState | None
    root_directions: Array | None


def solve_rows(
    operator: Operator,
    preconditioner: Preconditioner,
    rows: Array,
    tolerance: Array | float,
    max_iterations: Array | int,
    use_square_root: bool = False,
    min_eigenvalue: Array | float = 0.0,
) -> Solution:
    """Iterate until the residual of every row has a Euclidean norm of at most `tolerance`.

    Given the `min_eigenvalue` of M, a row also stops once its residual has shrunk by the factor
    `tolerance`, both overall and along that slowest direction. That suffices for a random draw.
    """
    grid = jnp.asarray(_EIGENVALUE_GRID, float)[:, None]

    def dot_rows(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, axis=1)

    def take_step(state: _State) -> _State:
        solution, is_active = state.solution, state.is_active
        product = operator(state.direction)
        curvature = dot_rows(state.direction, product)
        alpha = jnp.where(is_active, state.energy / curvature, 0.0)
        alpha = jnp.where(alpha >= 0, alpha, jnp.nan)
        residual = state.residual - alpha[:, None] * product
        preconditioned = preconditioner.apply_square(residual)
        energy = dot_rows(residual, preconditioned)
        beta = jnp.where(is_active, energy / state.energy, 0.0)

        # The first step has a closed form, and the later ones are free of cancellation.
        log_state, damping = state.log_state.advance(_LOG_SHIFTS, alpha, beta)
        terms = jnp.asarray(_LOG_SHIFTS, float)[:, None] * damping * state.log_state.ratio**2
        decrement = jnp.where(solution.iteration_count == 0, jnp.log(alpha), alpha * terms.sum(0))
        log_forms = solution.log_forms - jnp.where(is_active, state.energy * decrement, 0.0)

        update, root_state, root_directions = state.direction, None, None
        if state.root_state is not None and state.root_directions is not None:
            root_state, damping = state.root_state.advance(_ROOT_SHIFTS, alpha, beta)
            weights = jnp.asarray(np.sqrt(_ROOT_SHIFTS) * _ROOT_SPACING / np.pi, float)
            update = jnp.sum((weights[:, None] * damping)[..., None] * state.root_directions, 0)
            root_directions = root_state.ratio[..., None] * preconditioned[None]
            root_directions += (beta[None] * damping**2)[..., None] * state.root_directions

        grid_state, damping = state.grid_state.advance(-_EIGENVALUE_GRID, alpha, beta)
        grid_state = grid_state._replace(ratio=jnp.where(damping > 0, grid_state.ratio, jnp.nan))
        is_below = ~jnp.isnan(grid_state.ratio)
        reduction = jnp.where(is_below & (grid <= min_eigenvalue), grid_state.ratio, 0.0).max(0)
        is_reduced = (reduction * tolerance >= 1) & (energy <= tolerance**2 * initial_energy)
        squared_norm = jnp.where(is_reduced, 0.0, dot_rows(residual, residual))
        solution = Solution(
            solution.rows + alpha[:, None] * update,
            log_forms,
            jnp.where(is_below, grid, 0.0).max(axis=0),
            solution.iteration_count + 1,
            squared_norm <= tolerance**2,
        )
        return _State(
            solution,
            residual,
            preconditioned + beta[:, None] * state.direction,
            energy,
            squared_norm > tolerance**2,
            log_state,
            grid_state,
            root_state,
            root_directions,
        )

    def should_continue(state: _State) -> Array:
        return state.is_active.any() & (state.solution.iteration_count < max_iterations)

    direction, row_count = preconditioner.apply_square(rows), len(rows)
    initial_energy, zeros = dot_rows(rows, direction), jnp.zeros(row_count)
    initial = _State(
        Solution(jnp.zeros_like(rows), zeros, zeros, jnp.int32(0), initial_energy == 0),
        rows,
        direction,
        initial_energy,
        initial_energy > 0,
        _ShiftState.from_shifts(_LOG_SHIFTS, row_count),
        _ShiftState.from_shifts(-_EIGENVALUE_GRID, row_count),
        _ShiftState.from_shifts(_ROOT_SHIFTS, row_count) if use_square_root else None,
        jnp.tile(direction[None], (_ROOT_SHIFTS.size, 1, 1)) if use_square_root else None,
    )
    return lax.while_loop(should_continue, take_step, initial).solution
