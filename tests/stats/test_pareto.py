"""The Pareto k diagnostic on exact and degenerate tails."""

import jax
import numpy as np
import pytest

from posterax.stats.pareto import TAIL_SIZE, estimate_pareto_k


def fit_tail_shape(log_weights):
    largest = np.sort(log_weights)[::-1][: TAIL_SIZE + 1]
    return jax.jit(estimate_pareto_k)(largest, float(log_weights.size))


@pytest.mark.parametrize("shift", [0, -1500])
def test_pareto_k_recovers_tail_shape(shift):
    log_weights = -0.7 * np.log(1 - (np.arange(10_000) + 0.5) / 10_000)
    assert fit_tail_shape(log_weights + shift) == pytest.approx(0.690, abs=1e-3)


def test_pareto_k_is_infinite_for_degenerate_tails():
    assert fit_tail_shape(np.zeros(10_000)) == -np.inf
    assert fit_tail_shape(np.r_[0, -1, -2, np.full(9997, -np.inf)]) == np.inf
    assert fit_tail_shape(np.full(10_000, -np.inf)) == np.inf
