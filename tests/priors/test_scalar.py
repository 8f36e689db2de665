"""Scalar priors: quantiles, derivatives and characteristic functions against references."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posterax import priors

Z = np.array([-7.5, -5, -2.3, -0.4, 0, 1e-3, 1.1, 3, 5.5, 7.5])


def compute_reference_quantiles(distribution, z=Z):
    tail = stats.norm.cdf(-abs(z))
    return np.where(z < 0, distribution.ppf(tail), distribution.isf(tail))


@pytest.mark.parametrize(
    ("prior", "distribution"),
    [
        (priors.Uniform(0, 3), stats.uniform(0, 3)),
        (priors.Laplace(1, 2), stats.laplace(1, 2)),
        (priors.HalfNormal(), stats.chi(1)),
        (priors.HalfCauchy(5), stats.halfcauchy(0, 5)),
        (priors.StudentT(2.5, 1, 2), stats.t(2.5, 1, 2)),
        (priors.StudentT(1e7), stats.t(1e7)),
        (priors.HalfStudentT(1, 5), stats.halfcauchy(0, 5)),
        (priors.Gamma(0.5), stats.gamma(0.5)),
        (priors.Gamma(25, 0.25), stats.gamma(25, scale=0.25)),
        (priors.Gamma(1e6), stats.gamma(1e6)),
        (priors.TruncatedNormal(1, 2, -3, 4), stats.truncnorm(-2, 1.5, 1, 2)),
        (priors.TruncatedNormal(low=40), stats.truncnorm(40, np.inf)),
        (priors.TruncatedNormal(low=-9, high=-8), stats.truncnorm(-9, -8)),
    ],
)
def test_quantiles_and_derivatives_match_scipy_in_both_tails(prior, distribution):
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(lambda z: prior(z[None]))))(Z)
    expected = compute_reference_quantiles(distribution)
    # SciPy's quantiles can be inaccurate far in the upper tail.
    is_reference_accurate = np.isclose(distribution.sf(expected), stats.norm.sf(Z), 0.01, 0) | (
        Z < 7
    )
    assert_allclose(values[is_reference_accurate], expected[is_reference_accurate], rtol=2e-5)
    assert_allclose(
        derivatives[1:-1], (stats.norm.pdf(Z) / distribution.pdf(expected))[1:-1], rtol=2e-3
    )
    assert np.isfinite(jax.vmap(prior)(np.array([[-40.0], [40.0]]))).all()


def test_gamma_shape_gradient_matches_finite_difference():
    gradient = jax.jit(jax.grad(lambda shape: priors.Gamma(shape)([1.1])))(3.0)
    low, high = (
        compute_reference_quantiles(stats.gamma(shape), np.array(1.1)) for shape in (2.999, 3.001)
    )
    assert_allclose(gradient, (high - low) / 0.002, rtol=1e-4)


@pytest.mark.parametrize("alpha", [0.4, 1.5, 2.0])
def test_stable_draws_match_characteristic_function(alpha):
    draws = np.asarray(priors.Stable(alpha, 2.0).sample(jax.random.key(0), 200_000), float)
    for t in 0.1, 0.6:
        cosines = np.cos(t * draws)
        assert abs(cosines.mean() - np.exp(-((2 * t) ** alpha))) < 4 * stats.sem(cosines)


def test_half_t_matches_folded_t_quantiles():
    z = Z[1:-1]
    expected = 2 * stats.t(0.7).isf(stats.norm.sf(z) / 2)
    assert_allclose(priors.HalfStudentT(0.7, 2, size=z.size)(z), expected, rtol=2e-5)


@pytest.mark.thorough
def test_positive_stable_and_sub_gaussian_match_their_transforms():
    for alpha in 0.1, 0.75, 1.0:
        draws = np.asarray(priors.PositiveStable(alpha, 2.0).sample(jax.random.key(0), 200_000))
        for s in 0.1, 1.0:
            terms = np.exp(-s * draws.astype(float))
            assert abs(terms.mean() - np.exp(-((2 * s) ** alpha))) < 4 * stats.sem(terms) + 1e-6
    paths = priors.SubGaussian(1.0, priors.Brownian([1, 3])).sample(jax.random.key(0), 20_000)
    assert stats.kstest(np.diff(paths)[:, 0], stats.cauchy.cdf).pvalue > 1e-3
