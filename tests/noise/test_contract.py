"""Contract tests for every noise in the catalogue, and validation of noise arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from tests.noise.catalogue import COV, NOISES

Y, SIGNAL, ALL_OBSERVED = np.array([0.3, -1.1, 2.0]), np.array([0.1, 0.4, -0.6]), np.ones(3, bool)
parametrize_noises = pytest.mark.parametrize("row", NOISES.values(), ids=NOISES)


@parametrize_noises
def test_log_density_and_log_ratio_match_reference_with_missing_channels(row):
    noise = row.build()
    for observed in map(np.array, (ALL_OBSERVED, *row.observed_masks)):
        y = np.where(observed, Y, np.nan)
        expected = row.log_density((Y - SIGNAL)[observed], observed)
        assert_allclose(noise.log_density(y, SIGNAL), expected, rtol=3e-6)
        assert_allclose(
            noise.log_ratio(y, SIGNAL), expected - row.log_density(Y[observed], observed), atol=1e-5
        )
    assert noise.log_density(np.full(3, np.nan), SIGNAL) == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", [name for name, row in NOISES.items() if (True, False, True) not in row.observed_masks]
)
def test_unsupported_missing_patterns_are_rejected(name):
    noise, y = NOISES[name].build(), np.array([0.3, np.nan, 2.0])
    with pytest.raises(ValueError, match="cannot marginalize"):
        noise.log_density(y, SIGNAL)
    assert np.isnan(jax.jit(noise.log_density)(y, SIGNAL))
    with pytest.warns(pax.UnreliableWarning, match="marginalize"):
        posterior = pax.weigh(np.zeros((40, 3)), np.zeros(40), noise, [Y, Y, y])
    assert posterior.reliable.tolist() == [True, True, False]


@parametrize_noises
def test_log_density_matches_reference_in_float64(row, float64):
    assert_allclose(
        row.build().log_density(Y, SIGNAL), row.log_density(Y - SIGNAL, ALL_OBSERVED), rtol=1e-9
    )


@pytest.mark.sweep
@parametrize_noises
def test_samples_match_density(row):
    noise, keys = row.build(), jax.random.split(jax.random.key(0), 40_000)
    residuals = np.asarray(jax.vmap(lambda key: noise.sample(key, SIGNAL))(keys)) - SIGNAL
    if row.first_marginal is not None:
        assert stats.kstest(residuals[:, 0], row.first_marginal.cdf).pvalue > 1e-3
    # Joint check: importance ratios of a narrower density to this one have mean 1.
    narrow_log_density = stats.norm(0, 0.35).logpdf(residuals).sum(axis=1)
    ratios = np.exp(narrow_log_density - row.log_density(residuals, ALL_OBSERVED))
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios)


@pytest.mark.sweep
@parametrize_noises
def test_gradients_match_finite_differences_under_jit_and_vmap(row):
    def compute_log_density(scale_factor, shift, y):
        return row.build(scale_factor).log_density(y, SIGNAL + shift)

    ys = np.stack(
        [np.where(observed, Y, np.nan) for observed in (ALL_OBSERVED, *row.observed_masks[:1])]
    )
    gradients = jax.jit(jax.vmap(jax.grad(compute_log_density, (0, 1)), (None, None, 0)))(
        1.0, 0.0, ys
    )
    for i, observed in enumerate(~np.isnan(ys)):
        r, h = (Y - SIGNAL)[observed], 1e-5
        scale_difference = row.log_density(r * (1 - h), observed) - row.log_density(
            r * (1 + h), observed
        )
        shift_difference = row.log_density(r - h, observed) - row.log_density(r + h, observed)
        assert_allclose(
            gradients[0][i], scale_difference / (2 * h) - observed.sum(), rtol=1e-4, atol=1e-5
        )
        assert_allclose(gradients[1][i], shift_difference / (2 * h), rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
@parametrize_noises
def test_centred_likelihood_matches_reference_on_both_batch_axes(row):
    signals = np.random.default_rng(0).normal(size=(50, 3)) * 3
    likelihood = jax.jit(
        lambda noise: noise.centre_likelihood(jnp.asarray(Y), jnp.asarray(SIGNAL))
    )(row.build())
    expected = row.log_density(Y - signals, ALL_OBSERVED) - likelihood.offset
    for axis, batch in enumerate([signals, signals.T]):
        actual = jax.jit(lambda batch, axis=axis: likelihood.evaluate_batch(batch, axis))(batch)
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pax.noise.Gaussian(0), ValueError, "scale must be positive"),
        (lambda: pax.noise.Laplace([1, -1]), ValueError, r"scale must be positive.*index \[1\]"),
        (lambda: pax.noise.Laplace(np.nan), ValueError, "scale must be positive"),
        (lambda: pax.noise.Gaussian(1e-60), ValueError, "in float32"),
        (lambda: pax.noise.Gaussian("wide"), TypeError, "scale must be"),
        (lambda: pax.noise.Gaussian(), TypeError, "one of scale and cov"),
        (lambda: pax.noise.Gaussian(1, cov=COV), TypeError, "one of scale and cov"),
        (lambda: pax.noise.Gaussian(cov=[[1, 0.5], [0, 1]]), ValueError, "cov must be symmetric"),
        (lambda: pax.noise.Gaussian(cov=[[1, 2], [2, 1]]), ValueError, "cov must be positive"),
        (lambda: pax.noise.Gaussian(cov=[1, 2]), ValueError, "cov must be a square"),
        (lambda: pax.noise.SubGaussian(0, 1), ValueError, "alpha"),
        (lambda: pax.noise.SubGaussian(2.1, 1), ValueError, "alpha"),
        (lambda: pax.noise.Gaussian(1).log_density(Y, [0.0]), ValueError, "y has shape"),
        (lambda: pax.noise.Gaussian(1).log_ratio(Y[:, None], Y), ValueError, "y has shape"),
        (lambda: pax.noise.Gaussian([1.0]).log_density(Y, Y), ValueError, "scale has shape"),
        (lambda: pax.noise.Gaussian(cov=np.eye(2)).log_density(Y, Y), ValueError, "cov has shape"),
        (lambda: pax.noise.Laplace(1).log_density([np.inf], [0]), ValueError, "y must be finite"),
        (lambda: pax.noise.Laplace(1).log_density([1j], [0]), TypeError, "y must be real"),
        (lambda: pax.noise.Laplace(1).sample(0, Y), TypeError, "key must be"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_invalid_traced_scale_gives_nan():
    assert np.isnan(jax.jit(lambda scale: pax.noise.Gaussian(scale).log_density(Y, Y))(-1.0))


def test_noise_classes_with_equal_fields_do_not_share_compiled_code():
    log_density = jax.jit(lambda noise: noise.log_density(1.0, 0.0))
    assert_allclose(log_density(pax.noise.Gaussian(1)), stats.norm.logpdf(1), rtol=1e-6)
    assert_allclose(log_density(pax.noise.Laplace(1)), stats.laplace.logpdf(1), rtol=1e-6)
