"""In float32, results are accurate or fail with `LOW_PRECISION`, naming the quantity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from posterax import filtering
from tests import references
from tests.inference.problems import KEY, SCALAR_PROBLEM, identity

DAYS = 2459000 + np.arange(40.0)
EXPOSURES, COUNTS = np.array([1, 2, 1e7, 1e7]), np.array([0, 3, 10_000_000, 10_006_325])
METHODS = {
    "solve": lambda problem, y, **options: pax.solve(problem, y, key=KEY, **options),
    "importance": lambda problem, y, **options: pax.importance(problem, y, key=KEY, **options),
}
parametrize_method = pytest.mark.parametrize("run_method", METHODS.values(), ids=METHODS)


def raises_low_precision(quantity):
    return pytest.raises(pax.InferenceError, match=f"{quantity}.*Use float64")


def predict_light_curve(epoch, xp=jnp):
    return 5 * xp.sin(2 * np.pi * (DAYS - epoch) / 7)


def build_count_problem(noise):
    return pax.Problem(pax.priors.Gamma(2, 1), lambda x: x * EXPOSURES, noise)


@parametrize_method
@pytest.mark.thorough
def test_rounding_of_the_unknown_fails(run_method):
    prior = pax.priors.Uniform(2458998, 2459002)
    problem = pax.Problem(prior, predict_light_curve, pax.noise.Gaussian(0.2))
    with raises_low_precision("the unknown x"):
        run_method(problem, predict_light_curve(2459000.3, np))


@parametrize_method
def test_unknown_that_rounds_to_a_constant_fails(run_method):
    problem = pax.Problem(pax.priors.Normal(1.7e9, 10), lambda x: x - 1.7e9, pax.noise.Gaussian(10))
    with raises_low_precision("the unknown x"):
        run_method(problem, 30.0, f=lambda x: x - 1.7e9)


def test_rounding_of_an_output_fails():
    with raises_low_precision(r"reported value time\[1\]"):
        METHODS["importance"](
            SCALAR_PROBLEM, 1.0, f=lambda x: {"a": x, "time": jnp.stack([x, 1.7e9 + x])}
        )


@pytest.mark.thorough
def test_outputs_that_are_constant_up_to_rounding_pass():
    def compute_outputs(x):
        depths = 100 + 37.3 * jnp.cumsum(jax.nn.softmax(x * jnp.arange(7.0)))
        return depths, jnp.exp(-((x - jnp.linspace(0, 6, 200)) ** 2) / 0.005)

    assert_allclose(
        METHODS["importance"](SCALAR_PROBLEM, 1.0, f=compute_outputs).mean[0][-1], 137.3, rtol=1e-6
    )


@parametrize_method
@pytest.mark.thorough
def test_cancellation_in_a_custom_likelihood_fails(run_method):
    problem = build_count_problem(pax.noise.Custom(jax.scipy.stats.poisson.logpmf))
    with raises_low_precision("custom log-likelihood"):
        run_method(problem, COUNTS, **{"min_ess": 1} if run_method is METHODS["importance"] else {})


@parametrize_method
@pytest.mark.thorough
def test_underflow_in_forward_fails(run_method):
    problem = pax.Problem(
        pax.priors.Normal(1e-19, 2e-20), lambda q: q**2 * 1e30 * 1e8, pax.noise.Gaussian(0.3)
    )
    with raises_low_precision("inside forward"):
        run_method(problem, 1.2)


@pytest.mark.thorough
def test_rounding_in_a_filter_fails():
    transition = filtering.Transition(lambda x, t: x, pax.noise.Gaussian(10))
    prior, noise = pax.priors.Normal(1.7e9, 10), pax.noise.Gaussian(10)
    model = pax.StateSpaceModel(prior, transition, lambda x: x - 1.7e9, noise)
    for run_method in pax.particle_filter, filtering.kalman_filter, filtering.particle_smoother:
        with raises_low_precision("the unknown x"):
            run_method(model, [30.0, 20.0, np.nan], key=KEY)


@parametrize_method
@pytest.mark.thorough
def test_poisson_is_accurate_at_ten_million_counts(run_method):
    post = run_method(build_count_problem(pax.noise.Poisson()), COUNTS)
    shape, rate = 2 + COUNTS.sum(), 1 + EXPOSURES.sum()
    references.assert_within_errors(
        post, references.ReferencePosterior(shape / rate, shape**0.5 / rate, -30.155)
    )


def test_poisson_density_and_samples_match_scipy():
    counts = np.array([0, 1, 2, 7, 15, 16, 17, 100, 1e4, 1e7])[:, None]
    rates = np.float32((counts + 1) * (1 + np.linspace(-0.9, 3, 40) / np.sqrt(counts + 1)))
    noise, counts = pax.noise.Poisson(), np.broadcast_to(counts, rates.shape)
    actual = jax.vmap(noise.log_density)(counts.ravel(), rates.ravel())
    assert_allclose(actual, stats.poisson.logpmf(counts, np.float64(rates)).ravel(), 2e-6, 1e-5)
    assert noise.log_density([0, 1], [0, 1]) == -1 and noise.log_density(1, 0) == -np.inf
    for rate in 3.0, 2e4, 1e7:
        draws = np.asarray(noise.sample(KEY, np.full(20_000, rate)), float)
        jitter = np.random.default_rng(0).uniform(size=draws.size)
        levels = stats.poisson.cdf(draws - 1, rate) + jitter * stats.poisson.pmf(draws, rate)
        assert stats.kstest(levels, "uniform").pvalue > 1e-3
    with pytest.raises(ValueError, match="whole number of counts"):
        noise.log_density([1.5], [1.0])


@pytest.mark.thorough
def test_poisson_with_missing_data_in_weigh_and_the_filter():
    rates, noise = np.linspace(0.99, 1.01, 20_001), pax.noise.Poisson()
    ys = np.array([COUNTS, [np.nan, np.nan, 1e7, np.nan]])
    post = pax.weigh(rates[:, None] * EXPOSURES, rates, noise, ys)
    totals = np.array([EXPOSURES.sum(), 1e7])
    assert_allclose(post.mean, (1 + np.nansum(ys, axis=1)) / totals, atol=2e-6)
    assert_allclose(post.std, np.sqrt(np.nansum(ys, axis=1)) / totals, rtol=0.01)
    model = pax.StateSpaceModel(pax.priors.Gamma(2, 1), lambda key, x, t: x, identity, noise)
    post = pax.particle_filter(model, [3, np.nan, 5], key=KEY, num_particles=2**14)
    assert np.all(abs(post.mean - np.array([5 / 2, 5 / 2, 10 / 3])) < 4 * post.mcse)


@pytest.mark.thorough
def test_weigh_preserves_precision_of_float64_values():
    z = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    values = {"float": 1.7e9 + 10 * z, "integer": np.int64(1.7e9 + 1e3 * z)}
    post = pax.weigh(z, values, SCALAR_PROBLEM.noise, [1.0, 0.0, -1.0])
    assert_allclose([post.std["float"], post.std["integer"] / 100], 7.071, rtol=1e-3)
    assert np.all(abs(np.float64(post.mean["float"]) - 1.7e9 - [5, 0, -5]) <= post.mcse["float"])
    with raises_low_precision("reported value x"):
        pax.weigh(z, 1e-44 * z, SCALAR_PROBLEM.noise, 1.0)
    for unresolved in 1.7e9 + 10 * z, 1e-44 * z:
        with pytest.raises(ValueError, match="lose their spread"):
            pax.Ensemble(unresolved)


@pytest.mark.thorough
def test_std_is_accurate_for_magnitudes_from_1e_minus_36_to_1e36():
    magnitudes = np.float32([1e-36, 1e-30, 1e-20, 1, 1e20, 1e30, 1e36])

    def compute_outputs(x):
        return magnitudes * (x + 5)

    problem = SCALAR_PROBLEM._replace(noise=pax.noise.Laplace(1e4))
    z = np.random.default_rng(0).normal(size=20_000)
    model = pax.StateSpaceModel(problem.prior, lambda key, x, t: x, identity, problem.noise)
    stds = [
        *(run_method(problem, 0.0, f=compute_outputs).std for run_method in METHODS.values()),
        pax.solve(SCALAR_PROBLEM, np.nan, key=KEY, f=compute_outputs).std,
        pax.weigh(z, magnitudes * (z[:, None] + 5), problem.noise, np.zeros(3)).std[0],
        pax.Ensemble(magnitudes * (z[:, None] + 5)).std,
        pax.particle_filter(model, [0.0], key=KEY, f=compute_outputs, num_particles=2**14).std[0],
    ]
    assert_allclose(np.float64(stds) / magnitudes, 1, rtol=0.06)


@parametrize_method
def test_subnormal_noise_covariance_is_supported(run_method):
    noise = pax.noise.Gaussian(cov=1e-40 * np.eye(2))
    problem = pax.Problem(pax.priors.Gaussian([0, 0], 1e-20), identity, noise)
    post = run_method(problem, [1e-20, np.nan])
    assert np.all(abs(post.mean - np.array([5e-21, 0])) < 4 * post.mcse)
    assert_allclose(post.std, [7.071e-21, 1e-20], rtol=0.01)


def test_cancellation_in_a_custom_likelihood_fails_in_weigh():
    rates, noise = np.linspace(0.99, 1.01, 20_001), pax.noise.Custom(jax.scipy.stats.poisson.logpmf)
    with raises_low_precision("custom log-likelihood"):
        pax.weigh(rates[:, None] * EXPOSURES, rates, noise, COUNTS, min_ess=1)
    assert pax.weigh(rates[:, None] * EXPOSURES / 1e4, rates, noise, [0, 0, 1000, 990]).reliable
