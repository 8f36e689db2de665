"""The counter-based generator: Threefry, Box-Muller and 64-bit draw indices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import posterax as pax
from posterax.rng.counter import DrawIndex, box_muller, threefry


def sample_normals(dim, n, seed=0):
    return np.asarray(pax.priors.Gaussian(np.zeros(dim), 1).sample(jax.random.key(seed), n), float)


def test_threefry_matches_jax():
    key, words = (jax.random.bits(jax.random.key(n), (2, n), jnp.uint32) for n in (1, 100))
    assert_array_equal(threefry(*key[:, 0], *words), threefry_2x32(tuple(key[:, 0]), words))


def test_draws_are_independent_standard_normals():
    z = sample_normals(5, 400_000)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    assert stats.binomtest(int(np.sum(abs(z) > 4)), z.size, 2 * stats.norm.sf(4)).pvalue > 1e-3
    features = np.hstack([z[1:], z[:-1], abs(z[1:]), sample_normals(5, 400_000, seed=1)[1:]])
    tolerance = 4.5 * 3**0.5 / np.sqrt(len(z))  # corr(z, |z|) has the largest standard error
    assert abs(np.corrcoef(features.T) - np.eye(20)).max() < tolerance


def test_draws_are_prefix_stable_in_count_and_dimension():
    assert_allclose(sample_normals(40, 100)[:7, :5], sample_normals(5, 7), atol=1e-6)


def test_box_muller_is_finite_and_nonzero_at_extreme_words():
    words = jnp.array([0, -1, 2**31 - 1, -(2**31)], jnp.int32)
    z = np.array(box_muller(*jnp.meshgrid(words, words)))
    assert_allclose([z.min(), z.max()], [-6.66, 6.66], atol=0.01)
    assert (z != 0).all()


def test_draw_index_carries_across_32_bits():
    index = DrawIndex.from_int(2**32 - 2).make_range(4)
    assert (index.high.tolist(), index.low.tolist()) == ([0, 0, 1, 1], [2**32 - 2, 2**32 - 1, 0, 1])
