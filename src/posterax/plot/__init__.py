"""Plots of results. They require matplotlib: install the `plot` extra.

Each function draws on the axes passed to it, or by default on the current or on new axes, and
returns them.
"""

from posterax.plot.diagnostics import convergence, ess, weights
from posterax.plot.functions import band, data_fit, field, series
from posterax.plot.scalars import marginals, pairs, ranks

__all__ = [
    "band",
    "convergence",
    "data_fit",
    "ess",
    "field",
    "marginals",
    "pairs",
    "ranks",
    "series",
    "weights",
]
