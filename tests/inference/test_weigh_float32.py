"""`weigh` in float32, where an expanded square, a shared shift or a naive sum would cancel."""

import jax
import numpy as np
import pytest
from scipy import linalg

import posterax as pax
from tests import references
from tests.inference import tables
from tests.inference.test_weigh import NOISE, NOISE_MODELS, SIGNALS, VALUES, YS

DENSE_SIGNALS, DENSE_VALUES = tables.make_table(400_003, channel_count=6, parameter_count=1)
SUBSET = slice(None, None, 13)


def select_observations(posterior, selection):
    return jax.tree.map(lambda leaf: leaf[selection], posterior)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NOISE_MODELS)
@pytest.mark.parametrize(("snr", "observation_count"), [(30, 600), (1e4, 600), (1e4, 14)])
def test_high_snr_matches_float64(name, snr, observation_count):
    build_noise, log_density = NOISE_MODELS[name]
    ys = tables.sample_observations(DENSE_SIGNALS, observation_count, 1 / snr)
    ys[SUBSET, 1] = np.nan
    posterior = pax.weigh(DENSE_SIGNALS, DENSE_VALUES, build_noise(1 / snr), ys, min_ess=3, keep=50)
    log_likelihoods = tables.compute_log_likelihoods(log_density, DENSE_SIGNALS, ys[::47], 1 / snr)
    tables.assert_estimates_close(
        select_observations(posterior, slice(None, None, 47)),
        tables.compute_estimates(log_likelihoods, DENSE_VALUES),
    )
    assert np.median(abs(posterior.draws.mean - posterior.mean) / posterior.std) < 0.3


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_full_covariance_at_high_snr_matches_float64(transform):
    factor = linalg.cholesky(references.make_covariance(6), lower=True) / 3e3
    signals, values = (np.float32(array[:100_000]) for array in (DENSE_SIGNALS, DENSE_VALUES))
    ys = np.float32(tables.sample_observations(signals, 40, 1 / 3e3))
    noise = pax.noise.Gaussian(cov=factor @ factor.T)
    posterior = transform(lambda s, y: pax.weigh(s, values, noise, y, min_ess=3))(signals, ys)
    inverse_factor = np.linalg.inv(factor)
    log_likelihoods = (
        tables.normal_log_density((y - np.float64(signals)) @ inverse_factor.T)
        + np.log(inverse_factor.diagonal()).sum()
        for y in ys[SUBSET]
    )
    tables.assert_estimates_close(
        select_observations(posterior, SUBSET), tables.compute_estimates(log_likelihoods, values)
    )


@pytest.mark.thorough
def test_distant_clusters_with_weights_favouring_high_misfit_match_float64():
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(30_000, 3)) + rng.integers(-9, 9, (30_000, 1)) * [1e3, -700, 400]
    log_weights = np.where(signals[:, 0] % 1e3 < 500, -60.0, 0.0)
    ys = tables.sample_observations(signals, 300, 1)
    posterior = pax.weigh(
        signals, signals, pax.noise.Gaussian(1), ys, log_weights=log_weights, min_ess=1
    )
    log_likelihoods = list(
        tables.compute_log_likelihoods(tables.normal_log_density, signals, ys[SUBSET], 1.0)
    )
    tables.assert_estimates_close(
        select_observations(posterior, SUBSET),
        tables.compute_estimates(log_likelihoods, signals, log_weights),
    )
    min_misfit = -2 * np.max(log_likelihoods, axis=1) - 3 * np.log(2 * np.pi)
    np.testing.assert_allclose(posterior.best_misfit[SUBSET], min_misfit, atol=0.01)


@pytest.mark.thorough
def test_wide_value_range_and_extreme_units_match_float64():
    values = np.column_stack([10 ** (9 * VALUES[:, 0]), 1e-25 * VALUES[:, 1], 1e22 * VALUES[:, 1]])
    values = np.column_stack([values, np.where(VALUES[:, 0] > -0.99, 300.0, 0) + VALUES[:, 1]])
    ys = tables.sample_observations(SIGNALS, 21, 0.1)
    posterior = pax.weigh(SIGNALS, values, pax.noise.Gaussian(0.1), ys, min_ess=3)
    log_likelihoods = tables.compute_log_likelihoods(tables.normal_log_density, SIGNALS, ys, 0.1)
    tables.assert_estimates_close(posterior, tables.compute_estimates(log_likelihoods, values))


@pytest.mark.parametrize("outlier", [1e6, -9.9e30])
@pytest.mark.filterwarnings("ignore:The model does not explain")
def test_laplace_outlier_preserves_precision_of_other_channels(outlier):
    ys, clipped = YS.copy(), YS.copy()
    ys[::2, 0], clipped[::2, 0] = outlier, 2 * np.sign(outlier)
    posterior = pax.weigh(SIGNALS, VALUES, pax.noise.Laplace(0.5), ys)
    expected = tables.compute_estimates(
        tables.compute_log_likelihoods(tables.laplace_log_density, SIGNALS, clipped, 0.5), VALUES
    )
    expected["log_evidence"] -= abs(ys - clipped).sum(axis=1) / 0.5
    tables.assert_estimates_close(posterior, expected)


def test_large_offset_is_subtracted_in_float64_and_flagged_in_float32():
    expected = tables.compute_estimates(
        tables.compute_log_likelihoods(tables.normal_log_density, SIGNALS, YS, 0.5), VALUES
    )
    tables.assert_estimates_close(pax.weigh(SIGNALS + 1e7, VALUES, NOISE, YS + 1e7), expected)
    posterior = pax.weigh(
        np.float32(SIGNALS + 1e7), VALUES, NOISE, np.float32(YS + 1e7), throw=False
    )
    assert (posterior.status == pax.Status.LOW_PRECISION.value).all()


@pytest.mark.thorough
@pytest.mark.parametrize(("alpha", "channel_count"), [(0.3, 2), (1.5, 40), (1.95, 200)])
def test_piecewise_linear_profile_matches_stable_density(alpha, channel_count):
    signals, values = tables.make_table(3000, channel_count)
    ys = tables.sample_observations(signals, 16, np.geomspace(0.01, 30, 16)[:, None])
    posterior = pax.weigh(signals, values, pax.noise.SubGaussian(alpha, 1.0), ys, min_ess=0)
    log_q = np.log(((ys[:, None] - signals) ** 2).sum(axis=-1))
    log_likelihoods = pax.noise.stable_density.StableDistribution(alpha).log_density(
        channel_count, log_q
    )
    tables.assert_estimates_close(
        posterior, tables.compute_estimates(log_likelihoods, values), 5e-3
    )
