"""Tests of conjugate gradients, Lanczos quadrature and the preconditioners."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from posterax.numerics.conjugate_gradients import solve_rows
from posterax.numerics.preconditioning import fit_preconditioner

DIM = 200
NORMALS = np.random.default_rng(0).normal(size=(DIM, DIM))
DECAY = 300 / np.arange(1, DIM + 1)
PROBES = np.sign(NORMALS[:4])


@jax.jit
def solve_probes(matrix):
    def apply_matrix(rows):
        return rows @ matrix

    preconditioner = fit_preconditioner(apply_matrix, DIM, 1e-3, 16).preconditioner
    rows = preconditioner.apply_inverse_transpose(PROBES.astype(matrix.dtype))
    return preconditioner, solve_rows(apply_matrix, preconditioner, rows, 1e-3, 1000, True)


@pytest.mark.parametrize(
    ("jacobian", "max_iterations"),
    [(np.diag(DECAY), 2), (3 * NORMALS[:20], 6), (NORMALS / 14 * DECAY, 40), (NORMALS, 100)],
    ids=["diagonal", "low rank", "graded", "dense"],
)
def test_matrix_functions_match_eigendecomposition(jacobian, max_iterations):
    matrix = np.eye(DIM) + jacobian.T @ jacobian
    preconditioner, solution = solve_probes(matrix)
    scale, basis, factors = (np.asarray(part, float) for part in preconditioner)
    root = scale[:, None] * (np.eye(DIM) + basis.T * (factors - 1) @ basis)
    eigenvalues, axes = np.linalg.eigh(root.T @ matrix @ root)
    assert solution.is_converged.all() and solution.iteration_count <= max_iterations
    assert_allclose(solution.log_forms, (PROBES @ axes) ** 2 @ np.log(eigenvalues), atol=0.02)
    assert_allclose(solution.rows, PROBES @ axes * eigenvalues**-0.5 @ axes.T @ root.T, atol=3e-3)
    assert_allclose(preconditioner.log_det, np.linalg.slogdet(root)[1], atol=0.01)


def test_indefinite_operator_does_not_converge():
    matrix = np.eye(DIM) - 2 * np.outer(NORMALS[0], NORMALS[0]) / np.sum(NORMALS[0] ** 2)
    assert not solve_probes(matrix)[1].is_converged.any()
