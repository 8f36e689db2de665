"""The flat noise of joint data, against SciPy's densities of the parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import posterax as pax
from posterax.noise.joint import JointNoise, join_noises
from posterax.noise.radial import is_gaussian
from posterax.noise.whitening import DiagonalWhitening
from posterax.utils.data_layout import DataLayout
from tests.noise.catalogue import BROWNIAN, NOISES, SCALE

LAYOUT = DataLayout("signals", {"a": np.zeros(3), "b": np.zeros(3)})
Y = np.array([0.3, np.nan, 2.0, -0.4, 0.9, 1.1])


def join_catalogue_rows(*names):
    return join_noises([NOISES[name].build() for name in names], LAYOUT)


@pytest.mark.parametrize(
    ("names", "expected_type"),
    [
        (("gaussian", "gaussian-channels"), pax.noise.Gaussian),
        (("gaussian-cov", "stationary"), pax.noise.Gaussian),
        (("laplace", "laplace-fourier"), pax.noise.Laplace),
        (("independent-t", "cauchy-basis"), JointNoise),
        (("student", "general"), JointNoise),
    ],
)
def test_centred_likelihood_is_the_sum_over_parts_on_both_batch_axes(names, expected_type):
    noise, signals = join_catalogue_rows(*names), np.random.default_rng(0).normal(size=(5, 6))
    assert type(noise) is expected_type
    expected = sum(
        NOISES[name].log_density((y - part)[:, ~np.isnan(y)], ~np.isnan(y))
        for name, y, part in zip(names, np.split(Y, 2), np.split(signals, 2, 1), strict=True)
    )

    @jax.jit
    def evaluate_on_both_axes(noise, y, signals):
        likelihood = noise.centre_likelihood(y, signals[0])
        batches = likelihood.evaluate_batch(signals, 0), likelihood.evaluate_batch(signals.T, 1)
        return likelihood.offset + jnp.stack(batches)

    assert_allclose(evaluate_on_both_axes(noise, Y, signals), [expected, expected], rtol=1e-5)


def test_parts_of_one_family_keep_its_kernel():
    assert isinstance(join_catalogue_rows("gaussian", "stable-2").whitening, DiagonalWhitening)
    assert is_gaussian(join_catalogue_rows("brownian", "gaussian"))
    assert type(join_catalogue_rows("independent-t", "independent-t")) is pax.noise.IndependentT
    assert type(join_catalogue_rows("student", "student")) is JointNoise  # one factor for each part


def test_block_whitening_inverts_the_block_covariance():
    whitening = join_catalogue_rows("brownian", "gaussian-channels").whitening
    factor = np.asarray(jax.jit(jax.vmap(whitening.colour_noise))(np.eye(6)), float)
    assert_allclose(factor.T @ factor, linalg.block_diag(BROWNIAN, np.diag(SCALE**2)), atol=1e-6)
    assert_allclose(whitening.whiten_rows(factor), np.eye(6), atol=1e-6)


def test_mixed_parts_are_sampled_independently_with_their_own_scales():
    noise = join_noises([pax.noise.Laplace(1), pax.noise.Gaussian(3)], LAYOUT)
    keys = jax.random.split(jax.random.key(0), 40_000)
    samples = np.asarray(jax.vmap(lambda key: noise.sample(key, np.zeros(6)))(keys))
    assert_allclose(samples.std(axis=0), np.repeat([2**0.5, 3], 3), rtol=0.03)
    assert_allclose(np.corrcoef(samples.T), np.eye(6), atol=0.03)


def test_rounding_errors_of_mixed_parts_add_in_quadrature():
    noise = join_noises([pax.noise.Laplace(1), pax.noise.Gaussian(0.5)], LAYOUT)
    error = jax.jit(lambda y: noise.centre_likelihood(y, y).estimate_rounding_error())
    expected = 1e6 * (3 * 1 + 3 * 4) ** 0.5 * np.finfo(np.float32).eps / 4
    assert_allclose(error(np.full(6, 1e6)), expected, rtol=1e-5)
