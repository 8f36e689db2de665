"""Predictive draws, pointwise log-likelihoods and leave-one-out, against closed forms."""

import arviz
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import posterax as pax
from posterax import noise
from posterax.noise.pointwise import compute_pointwise_log_density
from posterax.results.posterior import mark_transformed

KEY, TIMES = jax.random.key(0), np.arange(1.0, 9)
MATRIX = np.c_[np.ones(8), TIMES / 4 - 1]
COV = 0.6 ** abs(TIMES[:, None] - TIMES)
Y = np.array([0.3, -0.5, np.nan, 1.1, 0.4, 1.9, 1.2, 0.8])
OBSERVED = np.flatnonzero(~np.isnan(Y))
PRIOR = pax.priors.Normal(size=2)
PROBLEM = pax.Problem(PRIOR, MATRIX, noise.Gaussian(cov=COV))
SPECTRUM = 1 / (1 + (np.fft.fftfreq(8) / 0.2) ** 2)
CIRCULANT = np.fft.ifft(SPECTRUM).real[np.arange(8)[:, None] - np.arange(8)]


def compute_conditionals(build_distribution, cov):
    """log p(y_i | y_-i) for each observed channel, from a zero-mean distribution's marginals."""

    def compute_marginal(indices):
        return build_distribution(cov[np.ix_(indices, indices)]).logpdf(Y[indices])

    marginals = [compute_marginal(np.setdiff1d(OBSERVED, i)) for i in OBSERVED]
    return compute_marginal(OBSERVED) - np.array(marginals)


def build_normal(cov):
    return stats.multivariate_normal(cov=cov)


def sample_exact_posterior(cov, draw_count=20_000):
    matrix, precision = MATRIX[OBSERVED], np.linalg.inv(cov[np.ix_(OBSERVED, OBSERVED)])
    posterior_cov = np.linalg.inv(np.eye(2) + matrix.T @ precision @ matrix)
    mean = posterior_cov @ matrix.T @ precision @ Y[OBSERVED]
    draws = np.random.default_rng(0).multivariate_normal(mean, posterior_cov, draw_count)
    return pax.Ensemble(draws), mean, posterior_cov


def get_pointwise_elpd(data):
    result = arviz.loo(data, pointwise=True)
    return result.loo_i if arviz.__version__.startswith("0.") else result.elpd_i


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "build_distribution", "cov"),
    [
        (noise.StudentT(3, cov=COV), lambda cov: stats.multivariate_t(shape=cov, df=3), COV),
        (
            noise.SubGaussian(1, 2.0),
            lambda cov: stats.multivariate_t(shape=cov / 2, df=1),
            4 * np.eye(8),
        ),
        (noise.Brownian(TIMES), build_normal, np.minimum.outer(TIMES, TIMES)),
        (noise.Stationary(SPECTRUM), build_normal, CIRCULANT),
    ],
    ids=["student", "sub-gaussian", "brownian", "stationary"],
)
def test_pointwise_terms_are_conditional_densities(model, build_distribution, cov):
    terms = jax.jit(compute_pointwise_log_density)(model, jnp.asarray(Y + 1), jnp.ones(8))
    assert np.isnan(terms[2])
    np.testing.assert_allclose(
        terms[OBSERVED], compute_conditionals(build_distribution, cov), atol=1e-4
    )


def test_predictive_draws_have_exact_moments_under_jit():
    draws, mean, cov = sample_exact_posterior(COV)
    sample = jax.jit(lambda draws: pax.sample_predictive(PROBLEM, draws, key=KEY, num_draws=20_000))
    ys = np.asarray(sample(draws))
    np.testing.assert_allclose(ys.mean(axis=0), MATRIX @ mean, atol=0.04)
    np.testing.assert_allclose(np.cov(ys.T), MATRIX @ cov @ MATRIX.T + COV, atol=0.06)
    assert np.isnan(sample(draws._replace(log_weights=draws.log_weights * np.nan))).all()


def test_predictive_rejects_draws_of_another_quantity():
    x = np.random.default_rng(0).normal(size=(5000, 1))
    batch = pax.weigh(x, x, noise.Gaussian(0.5), [[1], [40], [-1]], throw=False)
    batch = batch._replace(draws=pax.Ensemble(np.ones((3, 4, 2)), np.zeros((3, 4))))
    for result, message in [
        (pax.Ensemble([1.0, 2.0]), "shape.*solve without f"),
        (mark_transformed(batch, True).row(0), r"of f\(x\).*solve without f"),
        (batch.row(np.array([0, 2])), "select a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            pax.sample_predictive(PROBLEM, result, key=KEY)
    with pytest.raises(TypeError, match="together"):
        pax.to_arviz(batch.row(0), problem=PROBLEM)


@pytest.mark.thorough
def test_loo_matches_exact_refits_and_predictive_plots_draw():
    """Under the evidence's covariance, p(y_i | y_-i) is the prediction of the exact refit."""
    models, labels = {}, {"dims": {"y": ["time"]}, "coords": {"time": TIMES}}
    for name, cov in ("correlated", COV), ("wide", 9 * np.eye(8)):
        problem, draws = (
            pax.Problem(PRIOR, MATRIX, noise.Gaussian(cov=cov)),
            sample_exact_posterior(cov)[0],
        )
        data = models[name] = pax.to_arviz(draws, problem=problem, y=Y, **labels)
        expected = compute_conditionals(build_normal, MATRIX @ MATRIX.T + cov)
        np.testing.assert_allclose(get_pointwise_elpd(data), expected, atol=0.02)
    assert arviz.compare(models).index[0] == "correlated"
    np.testing.assert_array_equal(data.log_likelihood["time"], TIMES[OBSERVED])
    np.testing.assert_allclose(data.observed_data["y"], Y[OBSERVED], 1e-6)
    matplotlib.use("agg")
    if arviz.__version__.startswith("0."):
        arviz.plot_ppc(data, num_pp_samples=3, mean=False)
    else:
        arviz.plot_ppc_dist(data, num_samples=3, backend="matplotlib")
    pyplot.close("all")


@pytest.mark.thorough
def test_joint_data_keep_their_parts():
    def forward(x):
        return {"counts": jnp.exp(x), "image": jnp.outer(x, x), "total": x.sum()}

    noises = {"counts": noise.Poisson(), "image": noise.Laplace(2), "total": noise.Gaussian(3)}
    problem, draws = pax.Problem(PRIOR, forward, noises), pax.Ensemble([[0.0, 1.0]] * 2)
    y = {"counts": [2, 5], "image": [[1, np.nan], [0, 4]], "total": -1}
    data = pax.to_arviz(draws, problem=problem, y=y)
    expected = [
        *stats.poisson(np.exp([0, 1])).logpmf([2, 5]),
        *stats.laplace([0, 0, 1], 2).logpdf([1, 0, 4]),
        stats.norm(1, 3).logpdf(-1),
    ]
    np.testing.assert_allclose(data.log_likelihood["y"][0, 0], expected, 1e-5)
    assert data.log_likelihood["channel"][3] == "image[1, 0]"
    assert data.posterior_predictive["image"].shape == (1, 1000, 3)
    np.testing.assert_allclose(data.posterior_predictive["total"].std(), 3, 0.1)
    ys = pax.sample_predictive(problem, draws, key=KEY)
    np.testing.assert_allclose(ys["counts"].mean(axis=0), np.exp([0, 1]), 0.1)
    matplotlib.use("agg")
    axes = pax.plot.data_fit(draws, problem, y, {"counts": [10, 20]})
    assert [ax.get_title() for ax in axes] == list(y)
    np.testing.assert_allclose(axes[0].lines[0].get_xydata(), [[10, 1], [20, np.e]], 1e-5)
    pyplot.close("all")


def test_predictive_rejects_an_output_with_the_shape_of_x():
    problem = pax.Problem(pax.priors.Gaussian([0], 1), [[1]], noise.Gaussian(1))
    post = pax.solve(problem, [1.0], key=KEY, f=jnp.negative)
    with pytest.raises(ValueError, match="solve without f"):
        pax.sample_predictive(problem, post, key=KEY)


def test_export_omits_groups_that_the_noise_lacks():
    model = noise.Custom(lambda y, signal: jax.scipy.stats.norm.logpdf(y, signal).sum())
    with pytest.warns(UserWarning, match="omitted") as records:
        data = pax.to_arviz(
            pax.Ensemble([[0.0, 1.0]] * 2), problem=pax.Problem(PRIOR, MATRIX, model), y=TIMES
        )
    omitted = [str(record.message).split()[0] for record in records]
    assert omitted == ["log_likelihood", "posterior_predictive"] and "observed_data" in data
