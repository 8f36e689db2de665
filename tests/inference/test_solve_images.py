"""Tests of `solve` with many informed directions: matrix-free, marginalized and diagonal HMC."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from benchmarks import image_references
from posterax.inference.inputs import InferenceInputs
from posterax.inference.marginalization import MarginalModel
from posterax.inference.solver import options
from posterax.numerics.kinks import smooth_kinks
from posterax.utils.pytree import ravel_tree

KEY = jax.random.key(1)


def select_method(problem, y):
    inputs = InferenceInputs.from_arguments(problem, y, None, KEY)
    return options._select_method(inputs, "auto", options._inspect_problem(inputs).value)


@pytest.fixture(scope="module")
def sensors():
    """A random walk, read with correlated noise at 200 sensors, of which some are missing."""
    times, generator = np.linspace(0.01, 1, 300), np.random.default_rng(0)
    matrix = generator.normal(size=(200, 300)) / 20
    cov = 0.01 * (np.eye(200) + 0.5)
    problem = pax.Problem(pax.priors.Brownian(times), matrix, pax.noise.Gaussian(cov=cov))
    y = matrix @ np.sin(5 * times) + generator.multivariate_normal(np.zeros(200), cov)
    y[:10] = np.nan
    prior_cov, matrix = np.minimum.outer(times, times), matrix[10:]
    marginal = matrix @ prior_cov @ matrix.T + cov[10:, 10:]
    gain = np.linalg.solve(marginal, matrix @ prior_cov).T
    std = np.sqrt(np.diag(prior_cov - gain @ matrix @ prior_cov))
    return problem, y, gain @ y[10:], std, stats.multivariate_normal(cov=marginal).logpdf(y[10:])


def test_large_linear_problem_selects_conjugate_gradients():
    assert select_method(*pax.examples.deblurring(72, y=np.zeros((72, 72)))) == "cg"


def test_smoothed_kink_changes_only_the_derivative():
    def compute_log_density(signal, width):
        with smooth_kinks(width):
            return pax.noise.Laplace(1.0).log_density(jnp.zeros(2), signal)

    signal = jnp.array([0.1, -3.0])
    for width, slope in (None, -1), (jnp.array(0.4), -0.25), (jnp.array(0.2), -0.5):
        value, gradient = jax.value_and_grad(compute_log_density)(signal, width)
        assert_allclose([value, *gradient], [stats.laplace.logpdf(signal).sum(), slope, 1], 1e-6)


@pytest.mark.parametrize(
    ("forward", "noise_type", "expected"),
    [
        (lambda x: x["sd"] * x["field"], pax.noise.Gaussian, (0, 33)),
        (lambda x: x["field"], pax.noise.Laplace, None),
        (lambda x: jnp.tanh(x["field"]), pax.noise.Gaussian, None),
    ],
)
def test_hyperparameters_are_detected(forward, noise_type, expected):
    scalar = pax.priors.LogNormal()
    prior = pax.priors.Joint(sd=scalar, field=pax.priors.Normal(size=32), level=scalar)
    problem = pax.Problem(prior, forward, lambda x: noise_type(x["level"]))
    model = MarginalModel.from_inputs(
        InferenceInputs.from_arguments(problem, np.zeros(32), None, KEY)
    )
    assert (model and model.hyper_indices) == expected


@pytest.mark.thorough
def test_conjugate_gradients_match_dense_posterior_and_resume(sensors, tmp_path):
    problem, y, mean, std, log_evidence = sensors
    arguments = {"key": KEY, "method": "cg", "checkpoint": tmp_path / "run"}
    post = pax.solve(problem, y, key=KEY, method="cg")
    assert post.method == "cg"
    assert np.all(abs(post.mean - mean) < post.mcse) and np.all(post.mcse < 0.03 * std)
    assert_allclose(post.std, std, rtol=4.5 * 0.03)
    assert abs(post.log_evidence - log_evidence) < 4 * post.log_evidence_se < 0.4

    failed = pax.solve(problem, y, budget=post.num_draws - 200, throw=False, **arguments)
    assert failed.status == pax.Status.BUDGET_SPENT and np.isnan(failed.mean).all()
    assert failed.num_draws <= post.num_draws - 200
    assert_allclose(pax.solve(problem, y, **arguments).std, std, rtol=4.5 * 0.03)


@pytest.mark.thorough
def test_unconverged_linear_solve_fails(sensors):
    with pytest.raises(pax.InferenceError, match="linear solve had not converged"):
        pax.solve(*sensors[:2], key=KEY, method="cg", tol=1e-8)


@pytest.mark.thorough
def test_marginalized_deconvolution_matches_quadrature():
    problem, y = image_references.build_hierarchical(16)
    mean, std, log_evidence = image_references.solve_hierarchical(problem, y)
    post = pax.solve(problem, y, key=KEY)
    assert post.method == "adaptive" and post.num_draws < 50_000
    assert np.all(abs(ravel_tree(post.mean) - mean) < 4 * ravel_tree(post.mcse))
    assert_allclose(ravel_tree(post.std), std, rtol=0.12)
    assert abs(post.log_evidence - log_evidence) < 4 * post.log_evidence_se


@pytest.mark.thorough
def test_diagonal_chains_match_quadrature_under_laplace_noise():
    """The posterior factorizes, and every one of its 400 directions is informed."""
    generator, grid = np.random.default_rng(0), np.linspace(-6, 6, 12001)[:, None]
    y, scale = generator.normal(size=400), np.geomspace(0.02, 0.2, 400)
    problem = pax.Problem(pax.priors.Normal(size=400), lambda x: x, pax.noise.Laplace(scale))
    weights = np.exp(-(grid**2) / 2 - abs(grid - y) / scale)
    weights /= weights.sum(axis=0)
    mean = np.sum(weights * grid, axis=0)
    std = np.sqrt(np.sum(weights * (grid - mean) ** 2, axis=0))
    post = pax.solve(problem, y, key=KEY)
    z_scores = (post.mean - mean) / post.mcse
    assert post.method == "hmc" and np.isnan(post.log_evidence) and post.num_draws < 200_000
    assert abs(z_scores).max() < 4.5 and 0.85 < np.sqrt(np.mean(z_scores**2)) < 1.15
    assert abs(np.mean(post.std / std) - 1) < 0.01


@pytest.mark.thorough
def test_unknown_noise_level_of_an_image_matches_quadrature():
    """It is too large to marginalize, and its prior draws are a million nats from the data."""
    fixed, y = pax.examples.deblurring(32, key=jax.random.key(0))
    levels = np.geomspace(0.015, 0.025, 30)
    log_evidences = [image_references.solve_deblurring(fixed, y, level)[2] for level in levels]
    weights = special.softmax(log_evidences + stats.norm.logpdf(np.log(levels), -4))
    problem = pax.Problem(
        pax.priors.Joint(level=pax.priors.LogNormal(-4, 1), image=fixed.prior),
        lambda x: fixed.forward(x["image"]),
        lambda x: pax.noise.Gaussian(x["level"]),
    )
    post = pax.solve(problem, y, key=KEY, budget=10**6).part("level")
    assert abs(post.mean - weights @ levels) < 4 * post.mcse < 0.2 * post.std


@pytest.mark.thorough
def test_laplace_approximation_is_exact_for_a_linear_image():
    problem, y = pax.examples.deblurring(40, key=KEY)
    mean, std, log_evidence = image_references.solve_deblurring(problem, y)
    result = pax.laplace_approximation(problem, y, key=KEY)
    assert_allclose(result.mode.x, mean, atol=0.1 * std)
    assert_allclose(result.draws.std, std, rtol=0.08)
    assert_allclose(result.log_evidence, log_evidence, atol=0.2)


@pytest.mark.sweep
def test_chains_stranded_in_a_wrong_category_are_rejected():
    """Only the rare category fits, and a slight move out of it costs 1e7 nats."""
    slopes, offsets = jnp.array([[1, 1], [1e-4, 1e-4], [1, -1]]), jnp.array([0, 0.8, 0])
    prior = pax.priors.Joint(k=pax.priors.Categorical([0.5, 1e-4, 0.4999]), u=pax.priors.Normal())
    problem = pax.Problem(
        prior, lambda x: slopes[x["k"]] * x["u"] + offsets[x["k"]], pax.noise.Gaussian(1e-4)
    )
    post = pax.solve(problem, [0.8, 0.8], key=jax.random.key(2), budget=2e6, throw=False)
    assert not post.reliable or post.mean["k"] > 0.5
