"""The Gamma-process clock against the moments of the integrated Gamma process."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from posterax.priors.gamma_clock import GammaClock

TIMES = np.array([0.5, 1.2, 2.0])


def test_clock_has_the_moments_of_the_integrated_gamma_process():
    prior = GammaClock(TIMES, 1.5, shape=4, scale=0.5, intervals=16)
    clocks = np.asarray(prior.sample(jax.random.key(0), 100_000), float)
    assert (np.diff(clocks, prepend=0) >= 0.9999 * 1.5 * np.diff(TIMES, prepend=0)).all()
    assert_allclose(clocks.mean(axis=0), 1.5 * TIMES + 4 * 0.5 * TIMES**2 / 2, rtol=0.004)
    assert_allclose(clocks.var(axis=0), 4 * 0.5**2 * TIMES**3 / 3, rtol=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0.5], 1, 1, 1), "steps of times"),
        (([0, 1], 1, 1, 1), "times must be positive"),
        ((TIMES, 0, 1, 1), "initial_rate must be positive"),
        ((TIMES, 1, -1, 1), "shape must be positive"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        GammaClock(*arguments)
