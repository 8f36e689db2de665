"""Contract tests for every prior in the catalogue, and argument validation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posterax import priors
from posterax.utils.pytree import ravel_tree
from tests.priors.catalogue import BASIS, COV, PRIORS

parametrize_priors = pytest.mark.parametrize("case", PRIORS.values(), ids=PRIORS)


@pytest.mark.sweep
@parametrize_priors
def test_draws_match_reference_distribution(case):
    draws = np.asarray(
        jax.vmap(ravel_tree)(case.build(1.0).sample(jax.random.key(0), 40_000)), float
    )
    if case.marginal is not None:
        assert stats.kstest(draws[:4000, -1], case.marginal.cdf).pvalue > 1e-3
    if case.cov is not None:
        deviations = draws - case.mean
        assert np.all(abs(deviations.mean(axis=0)) <= 4.5 * stats.sem(deviations) + 1e-6)
        second_moments, fourth_moments = (
            deviations.T @ deviations / 40_000,
            deviations.T**2 @ deviations**2 / 40_000,
        )
        standard_errors = np.sqrt((fourth_moments - second_moments**2).clip(0)) / 200
        assert np.all(
            abs(second_moments - case.cov) <= 5 * standard_errors + 1e-6 * np.max(case.cov)
        )


@pytest.mark.sweep
@parametrize_priors
def test_transform_is_jittable_and_differentiable_in_scale(case):
    """Each case is a scale family, so the squared distance is quadratic in `scale`."""
    z = jax.random.normal(jax.random.key(1), (case.build(1.0).dim,))

    def compute_squared_distance(scale):
        prior = case.build(scale)
        return jnp.sum((ravel_tree(prior(z)) - ravel_tree(prior(-z / 2))) ** 2)

    value, gradient = jax.jit(jax.value_and_grad(compute_squared_distance))(1.0)
    assert_allclose(
        [value, gradient], float(compute_squared_distance(1.0)) * np.array([1, 2]), rtol=2e-3
    )


def test_brownian_resolves_time_steps_below_float32_spacing():
    path = priors.Brownian(1e6 + np.arange(1000) / 100)(np.r_[0, np.ones(999)])
    assert_allclose(path, np.arange(1000) / 10, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.Gaussian([0, 0], [1, 1, 1]), "scale has shape"),
        (lambda: priors.Gaussian([0, 0], cov=COV), "cov has shape"),
        (lambda: priors.Gaussian(0, -1), "scale must be positive"),
        (lambda: priors.Gaussian(np.nan, 1), "mean must be finite"),
        (lambda: priors.Gaussian(cov=[[1, 2], [2, 1]]), "cov must be positive semidefinite"),
        (lambda: priors.Brownian([1, 1, 2]), "steps of times"),
        (lambda: priors.Brownian([-1, 2]), "times must be"),
        (lambda: priors.Series(BASIS, [1, 2]), "scales has shape"),
        (lambda: priors.Series([1, 2]), "basis has shape"),
        (
            lambda: priors.Series(BASIS, coefficients=priors.Normal(size=2))(np.ones(6)),
            "a scalar prior",
        ),
        (lambda: priors.Uniform(2, 1), "high - low must be positive"),
        (lambda: priors.Normal([0, 0], [1, 1, 1]), "do not broadcast"),
        (lambda: priors.TruncatedNormal(0, 1, 3, 3), "high - low"),
        (lambda: priors.Gamma(0), "shape must be positive"),
        (lambda: priors.Stable(2.5), "alpha"),
        (lambda: priors.Matern(8, 0.5, padding=0), "padding must be positive"),
        (lambda: priors.Matern((2,) * 4, 0.1), "one to three axes"),
        (lambda: priors.Matern(8, 0.1, boundary="open"), "boundary must be"),
        (lambda: priors.Besov((4, 4, 4), 1), "one or two axes"),
        (lambda: priors.StudentT([1, 2]), "df has shape"),
        (lambda: priors.HalfStudentT(0), "df must be positive"),
        (lambda: priors.Dirichlet([1.0]), "two or more"),
        (lambda: priors.Dirichlet([1, 0]), "concentration must be positive"),
        (lambda: priors.UniformSphere(1), "size must be"),
        (lambda: priors.Ordered(priors.Normal(size=2), 2), "a scalar distribution"),
        (lambda: priors.Ordered(priors.Stable(1.5), 2), "a scalar distribution"),
        (lambda: priors.Categorical([0.5, -0.5]), "probabilities must be"),
        (lambda: priors.Categorical([0, 0]), "sum of probabilities"),
        (lambda: priors.DiscreteUniform(0, 2.5), "high must be an integer"),
        (lambda: priors.DiscreteUniform(3, 2), "high - low"),
        (lambda: priors.PositiveStable(1.5), "alpha"),
        (lambda: priors.SubGaussian(2.5, priors.Normal()), r"in \(0, 2\]"),
        (lambda: priors.Besov(8, 1, p=0.5), "between 1 and 2"),
        (lambda: priors.KarhunenLoeve(jnp.maximum, [1, 2, 3], 2), "semidefinite"),
        (lambda: priors.KarhunenLoeve(jnp.minimum, [1, 2, 3], 4), "terms must be at most 3"),
        (lambda: priors.LevelSet(priors.Normal(), [1, 0], [1, 2, 3]), "steps of thresholds"),
        (lambda: priors.Clipped(priors.Normal(), 1, 0), "high - low"),
        (lambda: priors.Discretized(priors.NestedBrownian(8), 3), "cells must divide"),
        (lambda: priors.Projected(priors.NestedBrownian(8), 9), "at most"),
        (lambda: priors.Joint(), "number of priors"),
        (lambda: priors.Pushforward(jnp.exp, 0), "dim must be"),
        (lambda: priors.Pushforward(jnp.exp, 2)([1, 2, 3]), "z has shape"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
