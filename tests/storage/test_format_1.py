"""Stored files of format 1, checked against closed forms. They must never be regenerated.

The default problem is `SCALAR_PROBLEM`, x ~ N(0, 1) with unit noise, at y = 1.
"""

from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from posterax import filtering
from tests import references
from tests.filtering.models import FILTERED, SMOOTHED, LinearGaussianChain
from tests.inference.problems import SCALAR_PROBLEM, identity

EXPECTED = references.ReferencePosterior(0.5, 0.5**0.5, stats.norm(0, 2**0.5).logpdf(1))


def load_stored(name):
    return pax.load(Path(__file__).with_name("format_1") / f"{name}.npz")


def test_exact_posterior():
    post = load_stored("exact")
    references.assert_within_errors(post, EXPECTED)
    assert_allclose(post.quantile(1e-4), stats.norm(*EXPECTED[:2]).ppf(1e-4), rtol=1e-5)


def test_sampled_posterior_prints_plots_and_exports():
    post = load_stored("solve")
    references.assert_within_errors(post, EXPECTED)
    assert repr(post).startswith("Posterior by importance sampling from the prior")
    assert_allclose(post.unconverged.mean, 0.5, atol=4.5 * post.mcse)
    assert pax.to_xarray(post).attrs["method"] == "importance"
    pax.plot.marginals(post)
    pyplot.close("all")


def test_importance_runs_merge():
    """Two runs of 100,000 draws, with f(x) = {"powers": Powers(x, x**2)}."""
    first, second = load_stored("importance")
    merged = first.merge(second)
    assert merged.num_draws == 200_000
    references.assert_within_errors(merged.part("powers").part(0), EXPECTED)
    assert abs(merged.mean["powers"].square - 0.75) < 4.5 * merged.mcse["powers"].square


def test_failed_run():
    """`min_ess` exceeds the 100,000 draws. The expected ESS fraction is sqrt(3) / 2 exp(-1/6)."""
    post = load_stored("failed")
    assert_allclose(post.ess / 1e5, 3**0.5 / 2 * np.exp(-1 / 6), rtol=0.01)
    assert np.isnan(post.log_evidence) and "UNRELIABLE" in repr(post)
    with pytest.raises(pax.InferenceError) as caught:
        post.check()
    assert caught.value.status == pax.Status.COLLAPSED


def test_batches():
    """y is 1, -1 and, for `weigh` on a table of 2,000 prior quantiles, -9999."""
    table, batch = load_stored("weigh"), load_stored("solve_batch")
    for post in table, batch:
        assert_allclose(np.asarray(post.mean)[:2], [0.5, -0.5], atol=1e-3)
        assert_allclose(np.asarray(post.log_evidence)[:2], EXPECTED.log_evidence, atol=1e-3)
        assert np.all(np.asarray(post.p_value)[:2] > 0.1)
    assert table.reliable.tolist() == [True, True, False] == (~table.poor_fit).tolist()
    assert "2 of 3 rows reliable" in repr(table) and "2 of 2 rows reliable" in repr(batch)


def test_series():
    """The smoother and the ensemble filter of `LinearGaussianChain` on `YS`."""
    post, estimate = load_stored("series"), load_stored("ensemble_estimate")
    for name, expected in SMOOTHED._asdict().items():
        assert_allclose(getattr(post, name), expected, atol=2e-5)
    assert "25 steps" in repr(post)
    assert np.all(abs(estimate.mean - FILTERED.mean) < 0.25 * FILTERED.std)
    assert len(estimate.members) == 1000


def test_filter_state():
    """1,024 particles of `LinearGaussianChain` after three steps."""
    state = load_stored("filter_state")
    with pytest.raises(TypeError, match=r"call filtering\.resume"):
        filtering.forecast(state, 1)
    scalar_model = pax.StateSpaceModel(
        SCALAR_PROBLEM.prior, lambda key, x, t: x, identity, SCALAR_PROBLEM.noise
    )
    with pytest.raises(ValueError, match=r"saved particles are .*\[2\].*model is .*\[\]"):
        filtering.resume(state, scalar_model)
    resumed = filtering.resume(state, LinearGaussianChain().model())
    assert resumed.t == 3
    for replicate in jax.device_get(resumed.replicates):
        particles = np.moveaxis(replicate.states, resumed.config.particle_axis, 0)
        estimates = references.compute_weighted_estimates(replicate.log_weights, particles)
        assert np.all(abs(estimates["mean"] - FILTERED.mean[2]) < 0.3 * FILTERED.std[2])


def test_laplace_approximation():
    result = load_stored("laplace")
    assert_allclose([result.mode.x, result.log_evidence], EXPECTED[::2], atol=1e-4)
    assert stats.kstest(result.draws.values, stats.norm(*EXPECTED[:2]).cdf).pvalue > 1e-3


def test_fit():
    """The evidence N(5; 0, sd^2 + 3^2) is largest at the prior sd 4."""
    result = load_stored("fit")
    assert result.problem is None
    assert_allclose([np.exp(result.parameters), result.posterior.mean], [4, 3.2], rtol=1e-3)


def test_convergence():
    """The prior mean is 1 / level, at the levels 2, 4 and 8."""
    study = load_stored("convergence")
    assert_allclose([post.mean for post in study.posteriors], [3 / 4, 5 / 8, 9 / 16], rtol=1e-5)
    for change, expected in zip(study.changes, (-1 / 8, -1 / 16), strict=True):
        assert abs(change.mean.value - expected) <= 4.5 * change.mean.error + 1e-5
    assert "Level 8 is" in repr(study)


def test_distances():
    """Between the posteriors at y = 1 and y = 2."""
    variation, stability = load_stored("distances")
    for value, error in variation.hellinger, stability.hellinger:
        assert np.all(abs(value - (1 - np.exp(-1 / 16)) ** 0.5) < 4.5 * error)


def test_sequence():
    """The risk is that of the true value 2."""
    moments, risk = load_stored("sequence")
    assert_allclose(np.ravel(moments), EXPECTED[:2], rtol=1e-6)
    assert_allclose(risk, [1, 0.25, 0.5], rtol=1e-6)


def test_calibration():
    result = load_stored("calibration")
    assert result.passed and stats.kstest(result.ranks, "uniform").pvalue > 1e-3
    assert "200 simulations" in repr(result)


def test_float64(float64):
    """The prior mean and y are shifted by 1e9."""
    assert_allclose(load_stored("float64").mean - 1e9, 0.5, atol=1e-6)
