"""Systematic resampling is unbiased, and exact in float32 for millions of draws."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from posterax.stats.resampling import resample_systematic

resample = jax.jit(resample_systematic, static_argnums=2)


def test_equal_weights_are_selected_once_and_zero_weights_never():
    log_weights = np.r_[np.zeros(5_000_000), np.full(2_000_000, -np.inf)]
    assert_array_equal(resample(np.uint32(2**31), log_weights, 5_000_000), np.arange(5_000_000))


def test_counts_are_within_one_of_expected_for_16_million_draws():
    size = 2**24
    log_weights = np.random.default_rng(0).standard_normal(size, np.float32)
    counts = np.bincount(resample(np.uint32(2**31), log_weights, size), minlength=size)
    expected = size * special.softmax(log_weights.astype(float))
    assert np.sum(abs(counts - expected) > 1.001) <= 1  # the maximum weight absorbs the rounding


def test_counts_are_unbiased():
    weights = np.array([0.02, 0.5, 0.13, 0.35])
    phases = jax.random.bits(jax.random.key(0), (20_000,))
    indices = jax.vmap(lambda phase: resample(phase, np.log(weights), 3))(phases)
    assert_allclose(np.bincount(np.ravel(indices)) / indices.size, weights, atol=0.005)
