"""The function-space noises of Lasanen's section 5, against closed forms and at large sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from posterax import noise
from tests import references
from tests.inference.problems import KEY, identity

RNG = np.random.default_rng(0)


def draw_samples(model, size, sample_count):
    sample_batch = jax.vmap(lambda key: model.sample(key, jnp.zeros(size)))
    return np.asarray(sample_batch(jax.random.split(KEY, sample_count)), float)


def test_brownian_log_ratio_matches_cameron_martin_formula():
    t = np.arange(1, 1001) / 1000
    ratio = noise.Brownian(t).log_ratio(np.sin(3 * t), t**2)
    norm = np.sum(np.diff(t**2, prepend=0) ** 2) * 1000
    assert_allclose(ratio + norm / 2, -1.0444206533, rtol=1e-5)


def test_stationary_2d_matches_dense_gaussian_with_missing_channels():
    lags = np.meshgrid(np.fft.fftfreq(6), np.fft.fftfreq(5), indexing="ij")
    spectrum = 1 / (0.1 + lags[0] ** 2 + 3 * lags[1] ** 2)
    kernel, indices = np.fft.ifft2(spectrum).real, np.indices((6, 5)).reshape(2, -1)
    cov = kernel[tuple(indices[:, :, None] - indices[:, None, :])]
    y, observed = RNG.normal(size=30), RNG.uniform(size=30) > 0.3
    actual = noise.Stationary(spectrum).log_density(
        np.where(observed, y, np.nan).reshape(6, 5), 0 * kernel
    )
    assert_allclose(
        actual,
        stats.multivariate_normal(cov=cov[observed][:, observed]).logpdf(y[observed]),
        rtol=1e-5,
    )


def test_diffusion_samples_and_girsanov_factor_match_sde():
    model = noise.Diffusion(np.arange(1, 257) / 256, lambda t, e: 2 * e / (1 + e**2))
    squares = draw_samples(model, 256, 40_000)[:, -1] ** 2
    assert abs(squares.mean() - 2.28) < 4 * stats.sem(squares) + 0.01
    paths = draw_samples(model.noise, 256, 2000)
    closed_form = np.log1p(paths[:, -1] ** 2) - np.mean(1 / (1 + paths**2), axis=1)
    assert_allclose(
        np.std(jax.vmap(model.compute_log_factor)(paths) - closed_form), 0.93 / 16, rtol=0.1
    )


@pytest.mark.parametrize("size", [8, 9])
def test_fourier_basis_matches_dense_basis(size):
    t, r = 2 * np.pi * np.arange(size) / size, RNG.normal(size=size)
    harmonics = [2**0.5 * function(k * t) for k in range(1, 5) for function in (np.cos, np.sin)]
    basis = np.column_stack([np.ones(size), *harmonics][:size])
    basis /= np.sqrt(np.mean(basis**2, axis=0))
    scale = np.linspace(0.5, 2, size)
    fft_noise, dense_noise = (
        noise.Laplace(scale, basis=basis_argument) for basis_argument in ("fourier", basis)
    )
    expected = stats.laplace(0, scale).logpdf(r @ basis / size).sum() - size / 2 * np.log(size)
    assert_allclose(fft_noise.log_density(r, 0 * r), expected, rtol=1e-5)
    assert_allclose(fft_noise.sample(KEY, r), dense_noise.sample(KEY, r), atol=1e-5)


@pytest.mark.parametrize("n", [1, 16, 10**6])
@pytest.mark.parametrize(
    ("mixing", "exact_log_density"),
    [
        (
            stats.gengamma(2, -2, scale=2**0.5),
            lambda n, q: (
                special.gammaln(2 + n / 2)
                - n / 2 * np.log(4 * np.pi)
                - (2 + n / 2) * np.log1p(q / 4)
            ),
        ),
        (
            stats.loguniform(0.1, 10),
            lambda n, q: (
                special.gammaln(n / 2)
                - n / 2 * np.log(np.pi * q)
                + np.log(
                    (stats.chi2(n).cdf(100 * q) - stats.chi2(n).cdf(q / 100)) / (2 * np.log(100))
                )
            ),
        ),
    ],
)
def test_scale_mixture_matches_closed_form_in_low_and_high_dimensions(mixing, exact_log_density, n):
    q = n * np.array([0.02, 1, 7, 90], np.float32)
    actual = noise.ScaleMixture(mixing, 1).profile(n, jnp.int32(n)).log_density(q)
    expected = exact_log_density(n, q.astype(float))
    assert np.all(abs(actual - expected) < 2e-6 * (n + abs(expected)))


@pytest.mark.thorough
def test_unknown_scale_gives_student_t_posterior_in_any_units():
    y = RNG.normal(0.3, 0.5, 12)
    distribution = stats.t(11, y.mean(), stats.sem(y))
    for unit in 1.0, 1e7:
        prior = pax.priors.Uniform(-3 * unit, 3 * unit)
        problem = pax.Problem(prior, lambda x: jnp.full(12, x), noise.UnknownScale())
        signals, values = problem.tabulate(KEY, 10**5)
        for posterior in (
            pax.importance(problem, y * unit, key=KEY, num_draws=10**5),
            pax.solve(problem, y * unit, key=KEY, method="tempering"),
            jax.tree.map(
                lambda leaf: leaf[0], pax.weigh(signals, values, problem.noise, [y * unit] * 3)
            ),
        ):
            assert abs(posterior.mean / unit - distribution.mean()) < 4 * posterior.mcse / unit
            assert_allclose(posterior.std / unit, distribution.std(), rtol=0.1)


def test_plug_in_scale_inflates_posterior_std_by_snr():
    y = 10 + RNG.normal(size=4096)
    estimated_noise = noise.plug_in_scale(noise.Gaussian(1), y)
    posterior = pax.solve(
        pax.Problem(pax.priors.Normal(0, 100), np.ones((4096, 1)), estimated_noise), y, key=KEY
    )
    assert_allclose(posterior.std * 64, 101**0.5, rtol=0.01)


def test_plug_in_clock_recovers_variance_rate():
    t = np.arange(1, 16385) / 16384
    rate = np.exp(np.sin(2 * np.pi * t))
    y = np.cumsum(np.sqrt(rate / t.size) * RNG.normal(size=t.size))
    estimated_noise, clock = noise.plug_in_clock(t, y, 512)
    errors = np.diff(np.asarray(clock, float), prepend=0) * t.size / rate - 1
    assert 0.05 < np.sqrt(np.mean(errors**2)) < 0.1
    assert_allclose(
        estimated_noise.compute_misfit(jnp.asarray(y), jnp.zeros(t.size)), t.size, rtol=1e-4
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "build",
    [
        lambda t: noise.Brownian(t),
        lambda t: noise.StudentT(3, cov=noise.Brownian(t)),
        lambda t: noise.Subordinated(t, 100, 3, 2),
        lambda t: noise.Diffusion(t, lambda t, e: -e),
        lambda t: noise.Stationary(1 / (1 + 100 * np.fft.fftfreq(t.size) ** 2)),
        lambda t: noise.Cauchy(1.0),
        lambda t: noise.Laplace(1e-3, basis="fourier"),
    ],
)
def test_float32_log_ratio_is_accurate_with_a_million_channels(build):
    t = np.arange(1, 2**20 + 1) / 2**20
    y = np.asarray(build(t).sample(KEY, 0 * t))
    signal = (3e-3 * np.sin(5 * t)).astype(np.float32)
    float32_ratio = build(t).log_ratio(y, signal)
    with references.enable_float64():
        expected = float(build(t).log_density(y, signal) - build(t).log_density(y, 0 * signal))
    assert abs(float32_ratio - expected) < 2e-3


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["importance", "tempering"])
def test_custom_poisson_with_log_link_matches_conjugate_posterior(method):
    """The initial centre, signal = y, has a log-density too large in magnitude to be an offset."""
    counts = noise.Custom(lambda y, s: jax.scipy.stats.poisson.logpmf(y, jnp.exp(s)))
    problem = pax.Problem(pax.priors.Gamma(3, 10), lambda x: jnp.full(3, jnp.log(x)), counts)
    posterior, distribution = (
        pax.solve(problem, [41, np.nan, 50], key=KEY, method=method),
        stats.gamma(94, scale=1 / 2.1),
    )
    evidence = stats.nbinom(3, 0.1 / 2.1).logpmf(91) + stats.binom(91, 0.5).logpmf(41)
    references.assert_within_errors(
        posterior, references.ReferencePosterior(distribution.mean(), distribution.std(), evidence)
    )


def test_importance_handles_zero_density_at_centre():
    model = noise.Decomposable(lambda x: jax.scipy.stats.uniform.logpdf(x, 1, 1))
    problem = pax.Problem(pax.priors.Normal(size=2), identity, model)
    posterior, distribution = pax.importance(problem, [2, np.nan], key=KEY), stats.truncnorm(0, 1)
    expected = [distribution.mean(), 0], [distribution.std(), 1], np.log(stats.norm.cdf(1) - 0.5)
    references.assert_within_errors(
        posterior, references.ReferencePosterior(*map(np.array, expected))
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: noise.Brownian([0, 1]), ValueError, "steps of times from zero"),
        (lambda: noise.Diffusion([1, 3, 2], jnp.add), ValueError, "increasing"),
        (lambda: noise.Brownian([1, 2]).log_density([1.0], [0.0]), ValueError, "times has shape"),
        (lambda: noise.Stationary([1, 2, 3]), ValueError, "opposite frequency"),
        (lambda: noise.StudentT(0, 1), ValueError, "df must be positive"),
        (lambda: noise.ScaleMixture(stats.norm(), 1), ValueError, "mixing must be positive"),
        (lambda: noise.ScaleMixture(jnp.exp, 1), TypeError, "scipy.stats"),
        (lambda: noise.Subordinated([1, 2], 0, 1, 1), ValueError, "width"),
        (lambda: noise.plug_in_clock([1, 2], [1, 2], 2), ValueError, "at least 3"),
        (lambda: noise.Cauchy(1, basis=np.ones((2, 2))), ValueError, "independent"),
        (lambda: noise.Cauchy(1, basis="haar"), ValueError, "fourier"),
        (lambda: noise.Restricted(noise.Gaussian(1), jnp.isnan, 2), ValueError, "probability"),
        (lambda: noise.UnknownScale().sample(KEY, 0.0), TypeError, "improper"),
        (lambda: noise.Custom(jnp.add).sample(KEY, 0.0), TypeError, "sample="),
        (lambda: noise.Custom(jnp.dot).log_density([1, np.nan], [1, 1]), ValueError, "one term"),
        (lambda: noise.Custom(jnp.outer).log_density([1, 2], [1, 1]), ValueError, "has shape"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
