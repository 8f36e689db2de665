"""The Poisson coefficient inversion benchmark of Aristoff and Bangerth (SIAM Review 65, 2023).

The equation is discretized by bilinear finite elements on a 32 x 32 mesh. Static condensation
eliminates the interior nodes of each of the 8 x 8 cells once, on the host. The remaining system is
block tridiagonal in the strips (rows of cells). Its unknowns are the edge nodes, on the vertical
cell edges within a strip, and the line nodes, on the horizontal mesh lines between strips.
"""

import functools
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from numpy.typing import ArrayLike

from posterax import noise, priors
from posterax.examples.base import Example, build_example
from posterax.model.problem import Problem

_CELLS_PER_SIDE = 8
_ELEMENTS_PER_CELL = 4  # along each axis
_LINE_SIZE = 31  # free nodes on a mesh line
_EDGE_NODE_COUNT = (_CELLS_PER_SIDE - 1) * (_ELEMENTS_PER_CELL - 1)  # per strip
_STRIP_SIZE = _EDGE_NODE_COUNT + 2 * _LINE_SIZE
_SENSORS_PER_SIDE = 13
_SENSOR_COUNT = _SENSORS_PER_SIDE**2
_SENSOR_INTERVALS = _SENSORS_PER_SIDE + 1

type _Unknowns = tuple[Array, Array]  # the edge nodes of each strip, and the nodes of each line


def poisson(measurements: ArrayLike | None = None, *, key: Array | None = None) -> Example:
    """Build the problem of inferring the coefficient theta of a Poisson equation.

        -div(theta grad u) = 10 on the unit square,    u = 0 on its boundary

    theta is constant on each cell of an 8 x 8 grid, with index ix + 8 iy. The prior is
    ln theta ~ N(4, 2), and the noise is N(0, 0.05).

    Args:
        measurements: 169 values, u(i / 14, j / 14) at index 13 (i - 1) + (j - 1), or None to
            simulate them with `key`.
        key: a JAX random key, only if `measurements` is None.

    Returns:
        An `Example` with 64 unknowns and 169 channels.

    Examples:
        >>> poisson(key=jax.random.key(0)).y.shape
        (169,)
    """
    problem = Problem(
        priors.Pushforward(_compute_coefficient, _CELLS_PER_SIDE**2),
        _compute_measurements,
        noise.Gaussian(0.05),
    )
    return build_example(problem, measurements, key)


class _CondensedSystem(NamedTuple):
    """The operators of one strip. Its unknowns are its edge nodes, lower line and upper line."""

    stiffness: np.ndarray  # (cells in a strip, unknowns, unknowns), for theta = 1
    load: np.ndarray  # (unknowns,)
    node_observation: np.ndarray  # (measurements, strips * unknowns)
    cell_observation: np.ndarray  # (measurements, cells), to be divided by theta


def _compute_coefficient(z: Array) -> Array:
    return jnp.exp(4 + 2 * z)


def _compute_measurements(theta: Array) -> Array:
    system = jax.tree.map(lambda array: jnp.asarray(array, float), _build_condensed_system())
    theta_by_strip = theta.reshape(_CELLS_PER_SIDE, _CELLS_PER_SIDE)
    solve = _build_cholesky_solver(
        jnp.tensordot(lax.stop_gradient(theta_by_strip), system.stiffness, 1)
    )

    def apply_stiffness(unknowns: _Unknowns) -> _Unknowns:
        forces = jnp.einsum("cij,sj->sci", system.stiffness, _gather_strips(unknowns))
        return _assemble_strips(jnp.sum(theta_by_strip[..., None] * forces, axis=1))

    load = _assemble_strips(jnp.broadcast_to(system.load, (_CELLS_PER_SIDE, _STRIP_SIZE)))
    solution = lax.custom_linear_solve(
        apply_stiffness, load, lambda _, rhs: solve(rhs), symmetric=True
    )
    node_values = _gather_strips(solution).ravel()
    return system.node_observation @ node_values + system.cell_observation @ (1 / theta)


def _gather_strips(unknowns: _Unknowns) -> Array:
    """Arrange the global unknowns as one row per strip, with zeros on the domain's boundary."""
    lines = jnp.pad(unknowns[1], ((1, 1), (0, 0)))
    return jnp.concatenate([unknowns[0], lines[:-1], lines[1:]], axis=1)


def _assemble_strips(strip_values: Array) -> _Unknowns:
    """Sum per-strip values into global unknowns: the transpose of `_gather_strips`."""
    edge_nodes, below, above = jnp.split(
        strip_values, [_EDGE_NODE_COUNT, _EDGE_NODE_COUNT + _LINE_SIZE], axis=1
    )
    return edge_nodes, above[:-1] + below[1:]


def _build_cholesky_solver(matrices: Array) -> Callable[[_Unknowns], _Unknowns]:
    """Factorize by block Cholesky: every strip's edge nodes, then the lines from the bottom up."""

    def invert_cholesky(matrix: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
        return solve_triangular(
            lax.linalg.cholesky(matrix, symmetrize_input=False), identity, lower=True
        )

    edge_inverse_factors = invert_cholesky(matrices[:, :_EDGE_NODE_COUNT, :_EDGE_NODE_COUNT])
    coupling = edge_inverse_factors @ matrices[:, :_EDGE_NODE_COUNT, _EDGE_NODE_COUNT:]
    schur_complement = matrices[:, _EDGE_NODE_COUNT:, _EDGE_NODE_COUNT:] - coupling.mT @ coupling
    diagonal = (
        schur_complement[:-1, _LINE_SIZE:, _LINE_SIZE:]
        + schur_complement[1:, :_LINE_SIZE, :_LINE_SIZE]
    )

    def factorize_line(
        off_diagonal: Array, blocks: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        inverse_factor = invert_cholesky(blocks[0] - off_diagonal.T @ off_diagonal)
        return inverse_factor @ blocks[1], (inverse_factor, inverse_factor @ blocks[1])

    _, factors = lax.scan(
        factorize_line,
        jnp.zeros((_LINE_SIZE, _LINE_SIZE)),
        (diagonal, schur_complement[1:, :_LINE_SIZE, _LINE_SIZE:]),
    )

    def substitute_forward(update: Array, line: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        inverse_factor, off_diagonal, force = line
        intermediate = inverse_factor @ (force - update)
        return intermediate @ off_diagonal, intermediate

    def substitute_backward(above: Array, line: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        inverse_factor, off_diagonal, intermediate = line
        solution = (intermediate - off_diagonal @ above) @ inverse_factor
        return solution, solution

    def solve(rhs: _Unknowns) -> _Unknowns:
        intermediate = jnp.einsum("sij,sj->si", edge_inverse_factors, rhs[0])
        edge_updates = jnp.einsum("si,sij->sj", intermediate, coupling)
        forces = rhs[1] - edge_updates[:-1, _LINE_SIZE:] - edge_updates[1:, :_LINE_SIZE]
        _, intermediates = lax.scan(substitute_forward, jnp.zeros(_LINE_SIZE), (*factors, forces))
        _, lines = lax.scan(
            substitute_backward, jnp.zeros(_LINE_SIZE), (*factors, intermediates), reverse=True
        )
        intermediate -= jnp.einsum(
            "sij,sj->si", coupling, _gather_strips((intermediate, lines))[:, _EDGE_NODE_COUNT:]
        )
        return jnp.einsum("si,sij->sj", intermediate, edge_inverse_factors), lines

    return solve


@functools.cache
def _build_condensed_system() -> _CondensedSystem:
    nodes = list(product(range(_ELEMENTS_PER_CELL + 1), repeat=2))  # (y, x) within a cell
    is_boundary = np.array([bool({0, _ELEMENTS_PER_CELL} & set(node)) for node in nodes])
    matrix, load = np.zeros((len(nodes),) * 2), np.zeros(len(nodes))
    element = np.array([[4, -1, -1, -2], [-1, 4, -2, -1], [-1, -2, 4, -1], [-2, -1, -1, 4]]) / 6
    for y, x in product(range(_ELEMENTS_PER_CELL), repeat=2):
        corners = [nodes.index((y + dy, x + dx)) for dy, dx in product((0, 1), repeat=2)]
        matrix[np.ix_(corners, corners)] += element
        load[corners] += 10 / (2 * _CELLS_PER_SIDE * _ELEMENTS_PER_CELL) ** 2

    # Within a cell, u = extension @ (u on its boundary) + bubble / theta.
    inverse = np.linalg.inv(matrix[~is_boundary][:, ~is_boundary])
    extension = np.eye(len(nodes))[:, is_boundary]
    extension[~is_boundary] = -inverse @ matrix[~is_boundary][:, is_boundary]
    bubble = np.zeros(len(nodes))
    bubble[~is_boundary] = inverse @ load[~is_boundary]
    basis = np.zeros((_CELLS_PER_SIDE, len(nodes), _STRIP_SIZE))
    for cell, (column, (y, x)) in product(
        range(_CELLS_PER_SIDE), enumerate(np.array(nodes)[is_boundary])
    ):
        mesh_column = cell * _ELEMENTS_PER_CELL + x
        if 0 < mesh_column <= _LINE_SIZE:
            edge_index = (mesh_column // _ELEMENTS_PER_CELL - 1) * (_ELEMENTS_PER_CELL - 1) + y - 1
            unknown = (
                edge_index
                if y % _ELEMENTS_PER_CELL
                else _EDGE_NODE_COUNT + _LINE_SIZE * (y > 0) + mesh_column - 1
            )
            basis[cell, :, unknown] = extension[:, column]

    node_observation, cell_observation = (
        np.zeros((_SENSOR_COUNT, _CELLS_PER_SIDE, _STRIP_SIZE)),
        np.zeros((_SENSOR_COUNT, _CELLS_PER_SIDE, _CELLS_PER_SIDE)),
    )
    for k, (i, j) in enumerate(product(range(1, _SENSOR_INTERVALS), repeat=2)):
        (strip, cell), offset = np.divmod(np.array([j, i]) * _CELLS_PER_SIDE, _SENSOR_INTERVALS)
        shape_functions = np.maximum(
            1 - abs(np.array(nodes) - offset * _ELEMENTS_PER_CELL / _SENSOR_INTERVALS), 0
        ).prod(axis=1)
        node_observation[k, strip], cell_observation[k, strip, cell] = (
            shape_functions @ basis[cell],
            shape_functions @ bubble,
        )
    return _CondensedSystem(
        basis.mT @ matrix @ basis,
        (load @ basis).sum(axis=0),
        node_observation.reshape(_SENSOR_COUNT, -1),
        cell_observation.reshape(_SENSOR_COUNT, -1),
    )
