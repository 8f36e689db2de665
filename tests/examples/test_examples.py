"""Example problems: posteriors and priors against references, and argument validation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from tests import references

KEY = jax.random.key(0)


@pytest.mark.thorough
def test_borehole_matches_unprojected_closed_form():
    depth, temperature, _ = pax.examples.simulated_log(KEY)
    scale = np.linspace(0.2, 0.05, depth.size)
    temperature[3] = np.nan
    posterior = pax.importance(*pax.examples.borehole(depth, temperature + 273.15, scale), key=KEY)

    # The unknowns are the 32 jumps, then T0 and G under very wide priors.
    depth, temperature, scale = (np.delete(column, 3) for column in (depth, temperature, scale))
    years = 500 - 500 / 32 * (np.arange(32) + 0.5)
    step_responses = special.erfc(depth[:, None] / (2 * np.sqrt(31.5576 * years)))
    matrix = np.column_stack([step_responses @ np.linalg.inv(np.tri(32)), np.ones(29), depth / 300])
    prior_cov = np.diag(np.full(34, 1e6))
    prior_cov[:32, :32] = 5 / 32 * np.tri(32) @ np.tri(32).T
    exact = references.solve_linear_gaussian(matrix, temperature, np.diag(scale**2), prior_cov)
    trend = matrix[:, 32:]
    log_volume = np.linalg.slogdet(2 * np.pi * 1e6 * trend.T @ trend)[1] / 2
    expected = references.ReferencePosterior(
        exact.mean[:32], exact.std[:32], exact.log_evidence + log_volume
    )
    references.assert_within_errors(posterior, expected)


def test_eight_schools_prior_matches_specification():
    draws = pax.examples.eight_schools([1, 2, 3], [9, 9, 9]).problem.prior.sample(KEY, 20_000)
    assert stats.kstest(draws["tau"], stats.halfcauchy(0, 5).cdf).pvalue > 1e-3
    assert_allclose(np.std((draws["theta"][:, 1] - draws["mu"]) / draws["tau"]), 1, atol=0.02)


def test_simulated_residuals_follow_noise_distribution():
    problem, _ = pax.examples.saturating_sensors(KEY, pax.noise.Laplace(0.1), 4, 5000)
    x, y = problem.simulate(KEY)
    assert stats.kstest(y - problem.forward(x), stats.laplace(0, 0.1).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([10, 20, 30], [1, 2]), "temperature has shape"),
        (([10, 20, 30], 1), "temperature has shape"),
        (([10, -20, 30], [1, 2, 3]), "depth must be"),
        (([10, 20, 30], [1, np.nan, 3]), "three depths"),
        (([10, 20, 30], [1, 2, 3], 0), "scale must be"),
    ],
)
def test_borehole_rejects_invalid_logs(arguments, message):
    with pytest.raises(ValueError, match=message):
        pax.examples.borehole(*arguments)
