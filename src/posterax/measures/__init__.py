"""Tarantola's algebra of measures: images, reciprocal images and intersections.

A measure is a prior, an `Ensemble`, a `Discrete`, a `Density`, a `Set`, or a result of these
operations. All are probability measures up to a constant.
"""

from posterax.measures.algebra import conditional, image, intersection, reciprocal_image
from posterax.measures.estimates import (
    ConditionalExpectation,
    conditional_expectation,
    estimate,
    inverse_problem,
)
from posterax.measures.kinds import (
    COUNTING,
    LEBESGUE,
    Density,
    Discrete,
    EmptyIntersectionError,
    Relative,
    Set,
    Weighted,
)

__all__ = [
    "COUNTING",
    "LEBESGUE",
    "ConditionalExpectation",
    "Density",
    "Discrete",
    "EmptyIntersectionError",
    "Relative",
    "Set",
    "Weighted",
    "conditional",
    "conditional_expectation",
    "estimate",
    "image",
    "intersection",
    "inverse_problem",
    "reciprocal_image",
]
