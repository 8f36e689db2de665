"""Contract tests: each built-in noise and prior against a reference, with each method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posterax as pax
from posterax.utils.pytree import ravel_tree
from tests import references
from tests.inference.problems import (
    KEY,
    NONLINEAR_Y,
    build_nonlinear_problem,
    compute_nonlinear_reference,
)
from tests.noise.catalogue import BROWNIAN, CIRCULANT, NOISES
from tests.priors.catalogue import PRIORS

DRAW_COUNT = 2**14
NOISE_COVS = {"brownian": BROWNIAN, "stationary": CIRCULANT}


@pytest.mark.sweep
@pytest.mark.parametrize("row", NOISES.values(), ids=NOISES)
def test_posterior_matches_quadrature_for_each_noise(row):
    problem, reference = build_nonlinear_problem(row.build()), compute_nonlinear_reference(row)
    references.assert_within_errors(
        pax.importance(problem, NONLINEAR_Y, key=KEY, num_draws=DRAW_COUNT), reference
    )
    references.assert_within_errors(
        pax.solve(problem, NONLINEAR_Y, key=KEY, method="tempering"), reference
    )


def compute_bounded_signal(x):
    return jnp.tanh(ravel_tree(x)[-2:].mean())


@pytest.mark.sweep
@pytest.mark.parametrize("row", PRIORS.values(), ids=PRIORS)
def test_posterior_matches_numpy_for_each_prior(row):
    """The prior's distribution has its own tests, so its draws weighted in NumPy are the oracle."""
    problem = pax.Problem(row.build(1.0), compute_bounded_signal, pax.noise.Gaussian(0.3))
    signals = np.asarray(problem.tabulate(jax.random.key(1), 400_000)[0])
    estimates = references.compute_weighted_estimates(
        -((0.6 - signals) ** 2) / 0.18 - np.log(0.18 * np.pi) / 2, signals
    )
    reference = references.ReferencePosterior(
        estimates["mean"], estimates["std"], estimates["log_evidence"]
    )
    for post in (
        pax.importance(problem, 0.6, key=KEY, f=compute_bounded_signal, num_draws=DRAW_COUNT),
        pax.weigh(signals[:DRAW_COUNT], signals[:DRAW_COUNT], problem.noise, 0.6),
        pax.solve(problem, 0.6, key=KEY, f=compute_bounded_signal),
    ):
        references.assert_within_errors(post, reference)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "prior",
    [
        pax.priors.Matern(8, 0.2),
        pax.priors.Matern(8, 0.2, boundary="neumann"),
        pax.priors.Besov(8, 1.5, p=2, moments=2),
        pax.priors.Discretized(pax.priors.BrownianBridge(8), 4, "linear"),
    ],
)
@pytest.mark.parametrize("name", ["brownian", "stationary"])
def test_structured_gaussian_problems_use_the_closed_form(prior, name):
    y, observed = np.array([0.3, np.nan, -0.2]), np.array([True, False, True])
    post = pax.solve(pax.Problem(prior, lambda x: x[:3], NOISES[name].build()), y, key=KEY)
    factor, cov = np.asarray(jax.jacfwd(prior)(jnp.zeros(prior.dim)), float), NOISE_COVS[name]
    reference = references.solve_linear_gaussian(
        np.eye(8)[[0, 2]], y[observed], cov[observed][:, observed], factor @ factor.T
    )
    assert post.method == "exact"
    for actual, expected in zip((post.mean, post.std, post.log_evidence), reference, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
