"""Simulation-based calibration: its ranks, its test of uniformity, its summary and its plot."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import posterax as pax
from posterax.checks.calibration import Calibration
from posterax.checks.ranks import compute_ranks, compute_uniformity_p_values

KEY = jax.random.key(0)


def build_problem(scale):
    return pax.Problem(pax.priors.Gaussian([0], 1), [[1]], pax.noise.Gaussian(scale))


def test_ranks_are_uniform_for_ties_few_draws_and_weights():
    rng = np.random.default_rng(0)
    values = rng.integers(3, size=(4000, 4))
    discrete = compute_ranks(values[:, 1:], np.zeros((4000, 3)), values[:, 0], rng)
    proposals = rng.normal(0, 2, (4000, 300))
    weighted = compute_ranks(proposals, -3 / 8 * proposals**2, rng.normal(size=4000), rng)
    assert stats.kstest([discrete, weighted], "uniform", axis=1).pvalue.min() > 0.01


def test_uniformity_test_is_valid_and_detects_bias_and_width():
    scores = np.random.default_rng(0).normal(size=(200, 2000))
    assert 0.02 < np.mean(compute_uniformity_p_values(stats.norm.cdf(scores)) < 0.05) < 0.06
    for distorted in scores + 0.4, 1.5 * scores, scores / 1.5:
        assert np.mean(compute_uniformity_p_values(stats.norm.cdf(distorted)) < 0.01) > 0.9


def test_failed_simulations_are_counted_and_left_out():
    status = np.repeat([pax.Status.OK, pax.Status.BUDGET_SPENT], [80, 20])
    ranks = np.where(status, np.nan, (np.arange(100) + 0.5) / 80)
    calibration = Calibration({"depth": ranks}, status)
    assert calibration.num_failed == 20 and calibration.p_value == 1 and not calibration.passed
    assert "20 failed {'BUDGET_SPENT': 20}" in repr(calibration) and " 90%" in repr(calibration)
    (ax,) = pax.plot.ranks(calibration, axes=Figure().subplots())
    assert ax.patches[1].get_data().values.tolist() == [20] * 4
    assert "FAILED" in repr(Calibration(ranks[80:], status[80:]))


@pytest.mark.thorough
def test_calibration_detects_an_understated_noise():
    problem = build_problem(0.5)
    assert pax.check_calibration(problem, key=KEY).passed
    calibration = pax.check_calibration(problem, key=KEY, simulator=build_problem(1.0))
    assert not calibration.passed and "not uniform" in repr(calibration)
    # The posterior mean is 0.8 y, and its variance 0.2; the true error has the variance 0.68.
    coverage = 1 - 2 * stats.norm.sf(stats.norm.ppf(0.95) * (0.2 / 0.68) ** 0.5)
    assert abs(np.mean(abs(2 * calibration.ranks - 1) < 0.9) - coverage) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_simulations": 5}, "at least 20"),
        ({"simulator": 1}, "simulator must be"),
        (
            {"simulator": pax.Problem(pax.priors.Normal(size=2), [[1, 1]], pax.noise.Gaussian(1))},
            "for simulator but",
        ),
    ],
)
def test_calibration_rejects_invalid_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pax.check_calibration(build_problem(0.5), key=KEY, **options)
