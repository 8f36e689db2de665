"""The closed-form posterior of linear Gaussian problems, and the detection of affine maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posterax as pax
from posterax.inference import linear_gaussian
from posterax.inference.inputs import InferenceInputs
from posterax.rng.counter import CounterRNG, derive_stream
from posterax.tracing.linearity import is_affine
from tests.inference.problems import KEY, SCALAR_PROBLEM, build_linear_problem, identity


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)], ids=["more data", "more unknowns"])
def test_moments_draws_and_gradients_match_the_closed_form(shape):
    problem, y, compute_reference = build_linear_problem(*shape, missing=[1])
    post, expected = pax.solve(problem, y, key=KEY), compute_reference(y)
    assert post.method == "exact"
    for name in expected._fields:
        np.testing.assert_allclose(getattr(post, name), getattr(expected, name), 1e-4, 1e-5)
    assert np.all(abs(post.draws.mean - expected.mean) < 4.5 * expected.std / 2000**0.5)
    np.testing.assert_allclose(post.draws.std, expected.std, rtol=0.07)

    step = np.eye(len(y))[0] * 1e-6
    gradient = jax.grad(lambda y: pax.solve(problem, y, key=KEY).log_evidence)(jnp.asarray(y))
    difference = (
        compute_reference(y + step).log_evidence - compute_reference(y - step).log_evidence
    ) / 2e-6
    np.testing.assert_allclose(gradient[0], difference, rtol=1e-3)


def test_nonlinear_output_is_sampled_to_tolerance():
    post = pax.solve(SCALAR_PROBLEM, 1.0, key=KEY, f=jnp.exp, tol=0.01)
    assert post.method == "exact" and post.mcse <= 0.01 * post.std
    assert abs(post.mean - np.exp(0.75)) < 4 * post.mcse
    np.testing.assert_allclose(post.log_evidence, -1.515512, atol=1e-5)


@pytest.mark.parametrize("dim", [1, 3])
def test_tiny_variances_need_no_jitter(dim):
    def solve_scaled(prior_sd, noise_sd, y):
        prior = pax.priors.Gaussian(np.zeros(dim), prior_sd)
        return pax.solve(
            pax.Problem(prior, np.eye(1, dim), pax.noise.Gaussian(noise_sd)), [y], key=KEY
        )

    np.testing.assert_allclose(solve_scaled(1, 1e-5, 0.5).std[0] ** 2, 1e-10, rtol=1e-3)
    np.testing.assert_allclose(solve_scaled(1e-6, 1e-6, 1e-6).mean[0], 0.5e-6, rtol=1e-5)
    with pytest.raises(pax.InferenceError, match="float64"):
        solve_scaled(1, 1e-8, 0.5)


@pytest.mark.thorough
def test_memory_is_subquadratic_in_the_dimension():
    problem = pax.Problem(
        pax.priors.Brownian(np.arange(1, 16385)), lambda x: x[::2048], pax.noise.Gaussian(1)
    )
    compute_std = jax.jit(lambda y: pax.solve(problem, y, key=KEY, keep=0).std)
    assert compute_std.lower(jnp.zeros(8)).compile().memory_analysis().temp_size_in_bytes < 16384**2


@jax.jit
def compute_std(problem, y, noise_sd):
    problem = problem._replace(noise=pax.noise.Gaussian(noise_sd))
    gaussian = linear_gaussian.LinearGaussianPosterior.from_problem(problem, y)
    return gaussian.compute_output_moments(InferenceInputs(problem, y, None, KEY))[1]


@pytest.mark.thorough
def test_std_of_many_unknowns_and_its_gradient_match_the_closed_form():
    """Entries near the observations cancel at the smaller noise, and are recomputed by rows."""
    t, observed = np.arange(1, 3001) / 3000, np.array([299, 1500, 2998])
    problem = pax.Problem(
        pax.priors.Brownian(t), np.equal.outer(observed, range(3000)), pax.noise.Gaussian(1)
    )
    cov = np.minimum.outer(t, t[observed])

    def compute_reference(sd):
        gain = np.linalg.solve(cov[observed] + sd**2 * np.eye(3), cov.T)
        return np.sqrt(t - np.sum(cov * gain.T, axis=1))

    def compute_total(sd):
        std = compute_std(problem, jnp.zeros(3), sd)
        return jnp.log(std).sum(), std

    sds = np.array([0.3, 1e-3])
    differentiate_total = jax.jit(jax.vmap(jax.grad(compute_total, has_aux=True)))
    for sd, gradient, std in zip(sds, *differentiate_total(sds), strict=True):
        np.testing.assert_allclose(std, compute_reference(sd), 5e-4)
        difference = np.log(compute_reference(sd * 1.001) / compute_reference(sd * 0.999))
        np.testing.assert_allclose(gradient, difference.sum() / (sd / 500), 5e-3)


@pytest.mark.thorough
def test_std_of_many_outputs_from_few_tiny_unknowns_matches_the_closed_form():
    basis = np.random.default_rng(0).normal(size=(2000, 5))
    prior = pax.priors.Series(basis * 1e-22)
    problem = pax.Problem(prior, np.eye(2, 2000) * 1e22, pax.noise.Gaussian(1))
    cov = np.linalg.inv(np.eye(5) + basis[:2].T @ basis[:2] / 0.01)
    expected = 1e-22 * np.sqrt(np.sum(basis @ cov * basis, axis=1))
    np.testing.assert_allclose(compute_std(problem, jnp.zeros(2), 0.1), expected, 1e-4)


@pytest.mark.thorough
def test_draws_do_not_depend_on_batching(monkeypatch):
    monkeypatch.setattr(linear_gaussian, "_MAX_BATCH_ELEMENTS", 8)

    @jax.jit
    def sample_both_ways(inputs):
        gaussian = linear_gaussian.LinearGaussianPosterior.from_problem(inputs.problem, inputs.y)
        rng = CounterRNG(derive_stream(KEY), jnp.uint32(0))
        expected = jax.vmap(inputs.compute_output_from_z)(gaussian.sample(rng, 16))
        return linear_gaussian._sample_in_batches(gaussian, inputs, rng, 16), expected

    inputs = InferenceInputs.from_arguments(SCALAR_PROBLEM, 1.0, None, KEY)
    np.testing.assert_allclose(*sample_both_ways(inputs), atol=1e-6)


def test_cost_is_linear_for_few_outputs_or_known_prior_variance():
    def has_linear_cost(prior, f=None):
        problem = pax.Problem(prior, lambda x: x[:2], pax.noise.Gaussian(1))
        return linear_gaussian.has_linear_cost(
            InferenceInputs.from_arguments(problem, np.zeros(2), f, KEY)
        )

    normal, opaque = pax.priors.Normal(size=10**5), pax.priors.Pushforward(jnp.cumsum, 10**5)
    assert has_linear_cost(normal) and has_linear_cost(opaque, jnp.mean)
    assert not has_linear_cost(opaque) and not has_linear_cost(normal, jnp.cumsum)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (identity, True),
        (lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 2) / 3 + 1, True),
        (lambda x: jnp.convolve(x, jnp.ones(2))[np.array([0, 2])].mean(), True),
        (lambda x: jnp.where(np.arange(4) > 1, jnp.cumsum(x), 0.0).at[0].set(x[1]), True),
        (lambda x: x + (x > 6).astype(float), False),
        (lambda x: jnp.where(x > 6, 0.0, x), False),
        (lambda x: x.astype(int).astype(float), False),
        (lambda x: x @ x, False),
        (lambda x: 1 / x, False),
        (lambda x: x.at[0].multiply(x[1]), False),
        (jax.nn.relu, False),
    ],
)
def test_is_affine_accepts_only_provably_affine_functions(function, expected):
    assert is_affine(function, jnp.zeros(4)) == expected
