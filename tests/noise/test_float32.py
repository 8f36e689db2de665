"""Float32 precision of log-weights with many channels, large signals and outliers."""

import jax
import numpy as np
import pytest
from scipy import stats

import posterax as pax


def compute_log_weight_errors(noise, log_density, size, snr, outlier_size=0.0):
    """Compute the errors of centred log-weights, at signals with the posterior's spread."""
    rng = np.random.default_rng(0)
    centre = (snr * rng.normal(size=size)).astype(np.float32)
    y = (centre + rng.normal(size=size) + outlier_size * (rng.random(size) < 0.01)).astype(
        np.float32
    )
    signals = (centre + rng.normal(size=(16, size)) / np.sqrt(size)).astype(np.float32)
    actual = jax.jit(lambda y, c, s: noise.centre_likelihood(y, c).evaluate_batch(s, 0))(
        y, centre, signals
    )
    y = y.astype(float)
    return abs(actual - (log_density(y - signals) - log_density(y - centre)))


def compute_cauchy_log_density(r):
    return -(r.shape[-1] + 1) / 2 * np.log1p(2 * np.sum(r**2, axis=-1))


@pytest.mark.thorough
@pytest.mark.parametrize("size", [64, 4096, 10**6])
def test_centred_log_weights_are_accurate(size):
    for snr in (1, 1e4):
        gaussian = pax.noise.Gaussian(1), lambda r: stats.norm.logpdf(r).sum(-1)
        assert compute_log_weight_errors(*gaussian, size, snr).max() < 1e-4
    laplace = pax.noise.Laplace(1), lambda r: -abs(r).sum(-1)
    assert compute_log_weight_errors(*laplace, size, 100, outlier_size=1e6).max() < 1e-4
    assert (
        compute_log_weight_errors(
            pax.noise.SubGaussian(1, 1), compute_cauchy_log_density, size, 100
        ).max()
        < 1e-4
    )


def test_laplace_log_ratio_is_accurate_at_outlier_and_zero_residual():
    assert pax.noise.Laplace(1).log_ratio(1e8, 0.3) == pytest.approx(0.3)
    assert pax.noise.Laplace(1).log_ratio(0.0, 0.3) == pytest.approx(-0.3)


def test_badly_scaled_covariance_needs_no_jitter():
    std = np.array([1e-12, 1e6])
    cov = np.array([[1, 0.9], [0.9, 1]]) * np.outer(std, std)
    expected = (
        stats.multivariate_normal(cov=[[1, 0.9], [0.9, 1]]).logpdf([1, -1]) - np.log(std).sum()
    )
    assert pax.noise.Gaussian(cov=cov).log_density(std * [1, -1], [0, 0]) == pytest.approx(expected)
