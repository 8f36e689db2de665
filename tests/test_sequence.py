"""Tests of the Gaussian sequence model against reference values and simulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posterax import sequence


def make_exponents(p, a, b):
    return {"ill_posedness": p, "prior_smoothness": a, "smoothness": b}


def test_power_law_risk_matches_reference_values():
    risk = sequence.power_law_risk(0.01, **make_exponents(1, 1, 1))
    assert_allclose(
        [*risk, risk.total], [0.00995691, 0.00663794, 0.01659486, 0.03318972], rtol=5e-6
    )


def test_risk_and_tail_bound_match_simulation():
    rng, j = np.random.default_rng(0), np.arange(1.0, 101)
    truth, shape = j**-1.5, (4000, 100)
    y = truth / j + 0.01 * rng.normal(size=shape)
    mean, std = sequence.posterior(
        y, np.broadcast_to(1 / j, shape), np.broadcast_to(truth, shape), 0.01
    )
    squared_errors = np.sum((np.asarray(mean + std * rng.normal(size=shape)) - truth) ** 2, axis=1)
    risk = sequence.risk(truth, 1 / j, truth, 0.01)
    assert_allclose(squared_errors.mean(), risk.total, rtol=0.025)
    assert_allclose(risk.tail_bound(np.sqrt(2 * risk.total)), 0.5, rtol=1e-5)
    assert_allclose(np.mean(squared_errors > 2 * risk.total), 0.014, atol=0.007)


@pytest.mark.parametrize(
    ("exponents", "expected_exponent"),
    [
        ((1, 1, 1), 0.8),
        ((1, 2, 1), 0.5722),
        ((1, 0.5, 2), 0.5),
        ((0, 1, 1), 1.3333),
        ((2, 1, 1), 0.5714),
    ],
)
def test_risk_decays_at_contraction_rate(exponents, expected_exponent):
    larger_risk, smaller_risk = (
        sequence.power_law_risk(noise, **make_exponents(*exponents)).total for noise in (1e-5, 1e-6)
    )
    assert_allclose(np.log10(larger_risk / smaller_risk), expected_exponent, atol=0.012)
    assert_allclose(
        2 * sequence.contraction_rate(**make_exponents(*exponents)), expected_exponent, atol=1e-3
    )


def test_posterior_handles_small_noise_zero_gain_and_missing_value():
    mean, std = sequence.posterior([1, 1, np.nan], [1, 0, 1], 1, 1e-4)
    assert_allclose([mean, std], [[1, 0, 0], [1e-4, 1, 1]], rtol=1e-6)


def test_power_law_risk_rejects_too_few_terms():
    with pytest.raises(ValueError, match="increase terms"):
        sequence.power_law_risk(1e-6, **make_exponents(0, 1, 1), terms=100)
