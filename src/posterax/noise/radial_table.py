"""Piecewise polynomial tables of a radial log-density, built on the host and cached.

The variable is x = log((q + c) / n), for the misfit q in n dimensions. The shift c is the width of
the density's core, so the table is linear in q near zero and linear in log q in the tail.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.polynomial import chebyshev

MAX_PIECES = 64
DEGREE = 9
_TOLERANCE = 1e-10  # relative to n + |log p|
_MAX_ERROR = 1e-6  # accepted when all MAX_PIECES pieces are in use
_REFINEMENT_RATIO = 1000  # a pass bisects pieces within this factor of the largest error
_LAST_KNOT = 1024  # exceeds the log of the largest float64

_NODES = chebyshev.chebpts2(DEGREE + 1)
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(_NODES, DEGREE))
_TO_MONOMIAL = np.linalg.inv(np.vander(_NODES, increasing=True))


class RadialDistribution(Hashable, Protocol):
    """A spherically symmetric distribution, defined in any number of dimensions."""

    @property
    def max_enumerated_size(self) -> int:
        """The largest size at which tables for all observed counts build in a few seconds."""

    def log_density(self, n: int, log_q: np.ndarray) -> np.ndarray:
        """Compute log p in `n` dimensions at squared norms exp(log_q), where -inf is q = 0."""

    def compute_log_core(self, n: int) -> float:
        """Compute the log of a q below which log p is nearly linear in q."""

    def describe_failure(self, n: int) -> str:
        """Return the error message for a table that does not reach the required accuracy."""


class _Refinement(NamedTuple):
    edges: np.ndarray  # (pieces, 2), ascending
    values: np.ndarray  # (pieces, DEGREE + 1), at `_NODES`
    max_error: float


@functools.lru_cache(maxsize=4096)
def build_table(distribution: RadialDistribution, n: int) -> np.ndarray:
    """Build the table: rows of knots, values at the knots, and coefficients of s^1..s^DEGREE.

    s runs from -1 to 1 across a piece. Of the MAX_PIECES + 1 columns, the unused ones have knots
    beyond the floating-point range.
    """
    table = np.zeros((DEGREE + 2, MAX_PIECES + 1))
    table[0] = _LAST_KNOT + np.arange(MAX_PIECES + 1)
    if n == 0:
        table[0, 0] = -_LAST_KNOT
        return table
    edges, values, error = _refine_pieces(distribution, n)
    if not error < _MAX_ERROR:
        raise ValueError(distribution.describe_failure(n))
    table[0, : len(edges)] = edges[:, 0]
    table[0, len(edges) :] -= len(edges)
    table[1, : len(edges) + 1] = [*values[:, 0], values[-1, -1]]
    table[2:, : len(edges)] = (_TO_MONOMIAL @ (values - values[:, :1]).T)[1:]
    return table


def _refine_pieces(distribution: RadialDistribution, n: int) -> _Refinement:
    """Bisect the pieces with the largest errors. Knots are dyadic, hence exact in float32."""
    start = math.floor(distribution.compute_log_core(n) - math.log(n))

    def evaluate_pieces(edges: np.ndarray) -> np.ndarray:
        x = edges[:, :1] + np.diff(edges) * (_NODES + 1) / 2
        with np.errstate(divide="ignore"):
            log_q = math.log(n) + x + np.log(-np.expm1(start - x))
        return distribution.log_density(n, log_q)

    powers = 4.0 ** np.arange(12)
    knots = np.concatenate([-powers[::-1], [0], powers])
    knots = np.append(start, knots[(knots > start) & (knots <= _LAST_KNOT)])
    edges = np.column_stack([knots[:-1], knots[1:]])
    values = evaluate_pieces(edges)
    while True:
        last_terms = abs((values - values[:, :1]) @ _TO_CHEBYSHEV[-2:].T).max(axis=1)
        error = last_terms / (n + abs(values).min(axis=1))
        split_indices = np.argsort(-error)[: MAX_PIECES - len(edges)]
        split_indices = split_indices[
            error[split_indices] > max(_TOLERANCE, error.max() / _REFINEMENT_RATIO)
        ]
        if not split_indices.size:
            order = np.argsort(edges[:, 0])
            return _Refinement(edges[order], values[order], error.max())
        left, right = edges[split_indices].T
        middle = (left + right) / 2
        halves = np.column_stack([np.append(left, middle), np.append(middle, right)])
        edges = np.concatenate([np.delete(edges, split_indices, axis=0), halves])
        values = np.concatenate([np.delete(values, split_indices, axis=0), evaluate_pieces(halves)])
