"""Priors on simplices, spheres, ordered vectors and integers, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from posterax import priors
from posterax.priors.discrete import INVALID_DRAW

Z = np.random.default_rng(0).normal(size=(4000, 4))


def transform_rows(prior, z=Z):
    return np.asarray(jax.jit(jax.vmap(prior))(z[:, : prior.dim]))


def test_dirichlet_has_beta_marginals_and_sums_to_one():
    concentration = np.array([0.2, 30, 2, 0.5])
    draws = transform_rows(priors.Dirichlet(concentration))
    assert_allclose(draws.sum(axis=1), 1, atol=1e-6)
    for column, a in zip(draws.T, concentration, strict=True):
        assert stats.kstest(column, stats.beta(a, concentration.sum() - a).cdf).pvalue > 1e-3


@pytest.mark.thorough
def test_dirichlet_gradient_in_concentration_matches_finite_difference():
    def compute_reference(a):
        first, second = stats.beta([a[0], a[1]], [a[1] + a[2], a[2]]).ppf(special.ndtr(Z[0, :2]))
        return (1 - first) * second

    a = np.array([2.0, 0.7, 3.0])
    gradient = jax.jit(jax.grad(lambda a: priors.Dirichlet(a)(Z[0, :2])[1]))(a)
    expected = [
        (compute_reference(a + h) - compute_reference(a - h)) / 2e-5 for h in np.eye(3) / 1e5
    ]
    assert_allclose(gradient, expected, 1e-3)


def test_ordered_entries_are_order_statistics_with_the_sorted_density():
    prior = priors.Ordered(priors.Normal(1, 2), 4)
    draws = transform_rows(prior, np.concatenate([Z, 10 * Z]))
    assert np.isfinite(draws).all() and (np.diff(draws) >= 0).all()
    for k, column in enumerate(stats.norm(1, 2).cdf(draws[:4000].T)):
        assert stats.kstest(column, stats.beta(k + 1, 4 - k).cdf).pvalue > 1e-3
    determinant = np.linalg.det(jax.jit(jax.jacfwd(prior))(Z[0]))
    expected = stats.norm.pdf(Z[0]).prod() / (24 * stats.norm(1, 2).pdf(draws[0]).prod())
    assert_allclose(determinant, expected, 5e-3)


def test_sphere_has_uniform_coordinates_and_a_gradient_at_zero():
    prior = priors.UniformSphere(3)
    draws = transform_rows(prior)
    assert_allclose(np.linalg.norm(draws, axis=1), 1, atol=1e-6)
    assert stats.kstest(draws @ [0.6, 0, 0.8], stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert_allclose(jax.jit(jax.jacrev(prior))(jnp.zeros(3)), np.diag([0, 1, 1]))


def test_discrete_priors_invert_their_distribution_functions():
    weights = np.array([[0, 2, 0, 5, 3, 0], [1e-9, 1, 1, 1, 1, 1e-9]])
    prior = priors.Joint(k=priors.Categorical(weights), n=priors.DiscreteUniform(-2, [3, -2]))
    draws, levels = jax.jit(jax.vmap(prior))(2 * Z), special.ndtr(2 * Z)
    assert draws["k"].dtype == draws["n"].dtype == np.int32
    cdf = weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True)
    assert_array_equal(draws["k"], (levels[:, :2, None] > cdf).sum(axis=-1))
    assert_array_equal(draws["n"], np.floor(levels[:, 2:] * [6, 1]) - 2)


def test_invalid_traced_parameters_give_invalid_integers():
    @jax.jit
    def draw(value):
        return priors.Categorical(jnp.stack([value, 2.0]))([0]), priors.DiscreteUniform(0, value)(
            [0]
        )

    assert_array_equal(draw(-1.0), [INVALID_DRAW] * 2)
