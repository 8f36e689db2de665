"""Sobol direction numbers, which are extended from SciPy's first points by their recurrence."""

import numpy as np
from numpy.testing import assert_array_equal
from scipy.stats import qmc

from posterax.rng import sobol


def test_extended_direction_numbers_match_scipy_in_every_dimension():
    dim, k = sobol._MAX_SOBOL_DIM, sobol._SAMPLED_DIRECTION_COUNT + 2
    engine = qmc.Sobol(dim, scramble=False, bits=32).fast_forward(2 ** (k + 1) - 1)
    expected = (engine.random()[0] * 2**32).astype(np.uint32)
    assert_array_equal(sobol._reverse_bits(sobol._compute_reversed_directions(dim))[k], expected)
