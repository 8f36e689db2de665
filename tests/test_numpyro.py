"""NumPyro distributions as priors and noises, and `Problem.log_density` in external samplers."""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

import posterax as pax
from tests import references

KEY = jax.random.key(0)
Z = np.linspace(-5, 5, 41)


def build_bimodal_mixture():
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.5, 0.5])), dist.Normal(jnp.array([-9.0, 9.0]), jnp.ones(2))
    )


DISTRIBUTIONS = {
    "Normal": (lambda: dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "LogNormal": (lambda: dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "Laplace": (lambda: dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
    "Uniform": (lambda: dist.Uniform(0.0, 3.0), stats.uniform(0, 3)),
    "HalfNormal": (lambda: dist.HalfNormal(2.0), stats.halfnorm(0, 2)),
    "HalfCauchy": (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
    "Gamma": (lambda: dist.Gamma(0.5, 4.0), stats.gamma(0.5, scale=0.25)),
    "Exponential": (lambda: dist.Exponential(1e6), stats.expon(scale=1e-6)),
    "InverseGamma": (lambda: dist.InverseGamma(3.0, 2.0), stats.invgamma(3, scale=2)),
    "Beta": (lambda: dist.Beta(0.7, 5.0), stats.beta(0.7, 5)),
    "StudentT": (lambda: dist.StudentT(3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    "Cauchy": (lambda: dist.Cauchy(0.0, 2.0), stats.cauchy(0, 2)),
    "Gumbel": (lambda: dist.Gumbel(50.0, 2.0), stats.gumbel_r(50, 2)),
    "TruncatedNormal": (lambda: dist.TruncatedNormal(0.0, 1.0, low=-1.0), stats.truncnorm(-1, 99)),
}


@pytest.fixture(autouse=True)
def standard_promotion_rules():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.sweep
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_prior_quantiles_match_scipy(name):
    build, reference = DISTRIBUTIONS[name]
    prior = pax.priors.from_numpyro(build().expand([Z.size]))
    low, high = (
        np.where(z < 0, reference.ppf(special.ndtr(z)), reference.isf(special.ndtr(-z)))
        for z in (Z - 0.003, Z + 0.003)
    )
    x = np.asarray(prior(Z), float)
    assert np.all((low - 2e-7 * abs(low) <= x) & (x <= high + 2e-7 * abs(high)))


@pytest.mark.thorough
def test_prior_preserves_modes_and_batched_parameters():
    draws = np.asarray(pax.priors.from_numpyro(build_bimodal_mixture()).sample(KEY, 20_000))
    assert stats.kstest(abs(draws), stats.norm(9).cdf).pvalue > 0.01
    assert abs(np.mean(draws > 0) - 0.5) < 0.015
    shapes = np.array([1.0, 2.0, 7.0])
    prior = pax.priors.from_numpyro(dist.Beta(shapes, 2.0).expand([2, 3]).to_event(2))
    np.testing.assert_allclose(prior(np.zeros(6)), [stats.beta(shapes, 2).median()] * 2, 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build", "reference"),
    [
        (lambda: dist.Bernoulli(logits=1.0), stats.bernoulli(special.expit(1))),
        (lambda: dist.Binomial(5, 0.3), stats.binom(5, 0.3)),
        (lambda: dist.Categorical(np.full(3, 1 / 3)), stats.randint(0, 3)),
        (lambda: dist.DiscreteUniform(-1, 3), stats.randint(-1, 4)),
        (lambda: dist.FoldedDistribution(dist.StudentT(1.0, 0, 2.0)), stats.halfcauchy(0, 2)),
    ],
)
def test_discrete_and_folded_priors_match_scipy(build, reference):
    prior = pax.priors.from_numpyro(build().expand([Z.size]))
    np.testing.assert_allclose(prior(Z), reference.ppf(special.ndtr(Z)), 1e-5)


def test_dirichlet_and_projected_normal_convert_to_priors():
    prior = pax.priors.Joint(
        fractions=dist.Dirichlet(np.array([2.0, 5.0])), direction=dist.ProjectedNormal(np.ones(2))
    )
    x = prior([0, 2, 3])
    np.testing.assert_allclose(x["fractions"][0], stats.beta(2, 5).median(), 1e-5)
    np.testing.assert_allclose(x["direction"], [0.6, 0.8], 1e-5)


def test_prior_is_differentiable_in_its_parameters():
    def compute_median(shape):
        return pax.priors.from_numpyro(dist.Weibull(1.0, shape))(jnp.zeros(1))

    expected_gradient = -np.log(np.log(2)) / 4 * np.log(2) ** 0.5  # of log(2)^(1 / shape)
    np.testing.assert_allclose(jax.jit(jax.grad(compute_median))(2.0), expected_gradient, 0.01)


def test_normal_distributions_use_exact_method():
    cov, matrix, y = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([[1.0, 2.0], [0.5, -1.0]]), [1, 2]
    problem = pax.Problem(dist.MultivariateNormal(jnp.ones(2), cov), matrix, dist.Normal(0, 0.5))
    posterior = pax.solve(problem, y, key=KEY)
    expected = references.solve_linear_gaussian(matrix, np.array(y), np.eye(2) / 4, cov, 1.0)
    assert posterior.method == "exact"
    np.testing.assert_allclose(
        [*posterior.mean, posterior.log_evidence], [*expected.mean, expected[2]], 1e-4
    )


@pytest.mark.thorough
def test_joint_prior_with_unknown_noise_variance_matches_closed_form():
    """The normal-inverse-gamma model, whose evidence is a Student-t density."""
    prior = pax.priors.Joint(variance=dist.InverseGamma(3.0, 2.0), white=dist.Normal())
    y = np.array([1.0, 2.5, 1.5])
    problem = pax.Problem(
        prior,
        lambda x: jnp.full(3, x["white"] * jnp.sqrt(x["variance"])),
        lambda x: dist.Normal(0, jnp.sqrt(x["variance"])),
    )
    posterior = pax.importance(problem, y, key=KEY, num_draws=10**5)
    evidence = stats.multivariate_t(np.zeros(3), (np.eye(3) + 1) * 2 / 3, df=6).logpdf(y)
    assert abs(posterior.log_evidence - evidence) < 4 * posterior.log_evidence_se
    variance = (2 + (y @ y - y.sum() ** 2 / 4) / 2) / 3.5
    assert abs(posterior.mean["variance"] - variance) < 4 * posterior.mcse["variance"]


@pytest.mark.thorough
def test_solve_with_tabulated_prior_matches_quadrature():
    posterior = pax.solve(
        pax.Problem(dist.Beta(2.0, 5.0), jnp.sqrt, dist.Laplace(0, 0.002)), 0.6, key=KEY
    )
    x = np.linspace(0.3, 0.42, 20_001)
    density = stats.beta(2, 5).pdf(x) * stats.laplace(0.6, 0.002).pdf(np.sqrt(x))
    evidence = integrate.trapezoid(density, x)
    assert posterior.method == "adaptive"
    assert abs(posterior.log_evidence - np.log(evidence)) < 4 * posterior.log_evidence_se
    assert abs(posterior.mean - np.average(x, weights=density)) < 4 * posterior.mcse


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("build", "reference"),
    [
        *DISTRIBUTIONS.values(),
        (lambda: dist.Normal(0, jnp.array([1.0, 2.0, 3.0])), stats.norm(0, [1, 2, 3])),
        (lambda: dist.StudentT(3.0, 0, 2.0), stats.t(3, 0, 2)),
    ],
)
def test_noise_density_and_samples_match_residual_distribution(build, reference):
    noise, residual = pax.noise.from_numpyro(build()), reference.ppf([0.2, 0.5, 0.9])
    y, signal = 2 * residual, residual
    np.testing.assert_allclose(
        noise.log_density(y, signal), reference.logpdf(residual).sum(), 1e-4, 1e-4
    )
    y[1] = np.nan
    observed = reference.logpdf(residual)[::2].sum()
    np.testing.assert_allclose(noise.log_density(y, signal), observed, 1e-4, 1e-4)
    draws = jax.vmap(noise.sample, (0, None))(jax.random.split(KEY, 2000), jnp.zeros(3))
    assert stats.kstest(reference.cdf(np.asarray(draws, float)).ravel(), "uniform").pvalue > 1e-3


def test_weigh_supports_one_sided_noise():
    x = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    posterior = pax.weigh(x[:, None], x, dist.Exponential(1.0), [0.0])
    np.testing.assert_allclose(posterior.mean, stats.truncnorm(-99, -1, loc=1).mean(), atol=1e-3)


def test_multivariate_normal_noise_supports_nonzero_mean():
    cov = np.array([[2.0, 1.0], [1.0, 3.0]])
    for bias in 0.0, 0.5:
        noise = pax.noise.from_numpyro(dist.MultivariateNormal(jnp.full(2, bias), cov))
        expected = stats.multivariate_normal([bias] * 2, cov).logpdf([1, -1])
        np.testing.assert_allclose(noise.log_density([2, 0], [1, 1]), expected, 1e-5)


@pytest.mark.parametrize(
    ("convert", "build", "message"),
    [
        (pax.priors.from_numpyro, lambda: dist.Poisson(1.0), "not a proper continuous univariate"),
        (pax.priors.from_numpyro, lambda: dist.LKJ(3), "univariate distribution"),
        (pax.priors.from_numpyro, lambda: dist.Beta(0.05, 0.05), "mass of Beta"),
        (pax.priors.from_numpyro, stats.norm, "expected a NumPyro distribution"),
        (pax.noise.from_numpyro, lambda: dist.Poisson(1.0), "Custom"),
    ],
)
def test_from_numpyro_rejects_unsupported_distributions(convert, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(build())


PROBLEM = pax.Problem(pax.priors.Normal(1, 2), lambda x: x * jnp.ones(2), pax.noise.Gaussian(1))
Y = np.array([3.0, np.nan])  # so the posterior is N(2.6, 0.8)


def test_log_density_integrates_to_evidence():
    z = np.linspace(-4, 4, 801)
    density = np.exp(jax.vmap(partial(PROBLEM.log_density, y=Y))(z[:, None]))
    np.testing.assert_allclose(integrate.trapezoid(density, z), stats.norm(1, 5**0.5).pdf(3), 1e-5)
    with pytest.raises(ValueError, match="z has shape"):
        PROBLEM.log_density(np.zeros(2), Y)


def sample_with_numpyro(log_density):
    mcmc = MCMC(NUTS(potential_fn=lambda z: -log_density(z)), num_warmup=200, num_samples=4000)
    mcmc.progress_bar = False
    mcmc.run(KEY, init_params=jnp.zeros(1))
    return mcmc.get_samples()


def sample_with_blackjax(log_density):
    kernel = blackjax.mala(log_density, 0.1)

    def take_step(state, key):
        return kernel.step(key, state)[0], state.position

    return jax.lax.scan(take_step, kernel.init(jnp.zeros(1)), jax.random.split(KEY, 8000))[1]


@pytest.mark.parametrize("sampler", [sample_with_numpyro, sample_with_blackjax])
def test_external_samplers_recover_posterior_moments(sampler):
    x = jax.vmap(PROBLEM.prior)(sampler(partial(PROBLEM.log_density, y=Y)))
    np.testing.assert_allclose([x.mean(), x.var()], [2.6, 0.8], atol=0.1)
