"""Tests of the discretization convergence study against quadrature and closed forms."""

import operator

import jax
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from tests import references
from tests.inference.problems import KEY

LOCATIONS, Y = np.array([0.23, 0.61, 0.9]), np.array([0.5, -0.1, 0.7])


def make_brownian_basis(terms):
    frequencies = (np.arange(terms) + 0.5) * np.pi
    return 2**0.5 * np.sin(np.outer(LOCATIONS, frequencies)) / frequencies


def make_problem_builder(noise):
    return lambda terms: pax.Problem(
        pax.priors.Series(make_brownian_basis(terms)), np.eye(3), noise
    )


def compute_quadrature_reference(terms, log_density):
    """Integrate over at most three Gaussian coordinates, for any number of terms."""
    left_vectors, singular_values, _ = np.linalg.svd(
        make_brownian_basis(terms), full_matrices=False
    )
    z = np.stack(np.meshgrid(*[np.linspace(-5, 5, 121)] * singular_values.size), axis=-1).reshape(
        -1, singular_values.size
    )
    x, log_prior = z @ (left_vectors * singular_values).T, stats.norm.logpdf(z).sum(axis=1)
    result = references.compute_weighted_estimates(log_density(Y - x) + log_prior, x)
    return (
        result["mean"],
        result["std"],
        result["log_evidence"] + singular_values.size * np.log(121 / 12),
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("noise", "log_density"),
    [
        (pax.noise.Gaussian(0.5), lambda r: stats.norm(0, 0.5).logpdf(r).sum(axis=1)),
        (pax.noise.Laplace(0.5), lambda r: stats.laplace(0, 0.5).logpdf(r).sum(axis=1)),
        (pax.noise.SubGaussian(1, 0.5), stats.multivariate_t(shape=np.eye(3) / 8, df=1).logpdf),
    ],
    ids=["gaussian", "laplace", "sub-gaussian"],
)
def test_series_truncations_converge(noise, log_density):
    levels = [2, 8, 32, 128]
    study = pax.convergence(make_problem_builder(noise), levels, Y, key=KEY, tol=0.015)
    exact = [compute_quadrature_reference(terms, log_density) for terms in levels]
    for change, before, after in zip(study.changes, exact, exact[1:], strict=False):
        for estimate, old, new in zip(change[:3], before, after, strict=True):
            assert np.all(abs(estimate.value - (new - old)) < 4 * estimate.error + 5e-4)
    last_change, post = study.changes[-1], study.posteriors[-1]
    assert study.verdict == "fine enough" and study.uniformly_integrable and study.rate > 0.5
    assert last_change.coupled
    assert np.all(last_change.wasserstein < study.changes[0].wasserstein / 3)
    assert post.method == "exact" or np.all(last_change.mean.error < post.mcse / 3)


@pytest.mark.thorough
def test_convergence_detects_change_in_std_when_mean_is_constant():
    study = pax.convergence(
        make_problem_builder(pax.noise.Gaussian(0.5)), [1, 2, 4], 0 * Y, key=KEY
    )
    assert study.verdict == "not fine enough" and "not fine enough" in repr(study)
    assert study.sizes.value[-1, 0] < 1e-4 and study.sizes.value[-1, 1] > 0.1


@pytest.mark.thorough
def test_standard_errors_of_coupled_changes_are_calibrated():
    build, log_density = make_problem_builder(pax.noise.Laplace(0.5)), stats.laplace(0, 0.5).logpdf
    before, after = (
        compute_quadrature_reference(n, lambda r: log_density(r).sum(axis=1)) for n in (2, 8)
    )
    z_scores = []
    for seed in range(30):
        (change,) = pax.convergence(build, [2, 8], Y, key=jax.random.key(seed), tol=0.015).changes
        triples = zip(change[:3], before, after, strict=True)
        z_scores.append(np.hstack([(e.value - (new - old)) / e.error for e, old, new in triples]))
    assert 0.7 < np.sqrt(np.mean(np.square(z_scores))) < 1.3


def get_endpoint(path):
    return path[-1]


@pytest.mark.thorough
def test_total_variation_prior_converges_to_gaussian():
    def build(steps):
        prior = pax.priors.TotalVariation(steps, steps**0.5)
        return pax.Problem(prior, get_endpoint, pax.noise.Gaussian(0.5))

    for steps, mean, mode in [
        (1, 0.77343, 0.75),
        (4, 0.85859, 0.5),
        (64, 0.88712, 0),
        (1024, 8 / 9, 0),
    ]:
        problem = build(steps)
        post = pax.importance(problem, 1.0, key=KEY, f=get_endpoint, num_draws=2 * 10**5)
        assert abs(post.mean - mean) < 4 * post.mcse

        # A monotone path has the least total variation for a given endpoint.
        endpoints, ramp = np.arange(-4, 25) / 20, np.arange(1, steps + 1) / steps
        costs = 2 * (1 - endpoints) ** 2 - jax.vmap(problem.prior.log_density)(
            np.outer(endpoints, ramp)
        )
        assert endpoints[np.argmin(costs)] == pytest.approx(mode)


def test_escaping_mass_is_not_uniformly_integrable():
    def build(level):
        prior = pax.priors.Joint(
            observed=pax.priors.Normal(), unobserved=pax.priors.Normal(0, level)
        )
        return pax.Problem(prior, operator.itemgetter("observed"), pax.noise.Gaussian(1))

    study = pax.convergence(build, [4, 8, 16], 1.0, key=KEY)
    assert not study.uniformly_integrable and study.verdict == "not fine enough"


@pytest.mark.parametrize(
    ("levels", "message"), [([4], "two or more"), ([4, 2], "increasing"), ([2, 4], "pass an f")]
)
def test_convergence_rejects_invalid_levels(levels, message):
    def build(steps):
        return pax.Problem(pax.priors.NestedBrownian(steps), get_endpoint, pax.noise.Gaussian(1))

    with pytest.raises(ValueError, match=message):
        pax.convergence(build, levels, 1.0, key=KEY)
