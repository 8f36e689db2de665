"""Posteriors with small modes, plateaus, steep boundaries and ridges, against quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from benchmarks import hard_posteriors
from benchmarks.hard_posteriors import CASES
from tests.inference.problems import KEY

# These may need Markov chains.
EXPENSIVE_CASES = {"Poisson process", "ridge", "wide ridge", "banana"}


def mark_case(name):
    mark = pytest.mark.thorough if name in EXPENSIVE_CASES else pytest.mark.sweep
    return pytest.param(name, marks=[] if name == "small mode" else mark)


@pytest.mark.parametrize("name", [mark_case(name) for name in CASES])
def test_z_scores_are_calibrated_over_keys(name):
    case = CASES[name]()
    posts = [post for seed in range(20) if (post := case.solve(seed, throw=False)).reliable]
    assert len(posts) >= 19
    means, evidences = zip(*map(case.compute_scores, posts), strict=True)
    for scores in np.array(means), np.array(evidences):
        assert abs(scores).max() < 4.5 and 0.5 < np.sqrt(np.mean(scores**2)) < 1.5
    np.testing.assert_allclose(np.mean([post.std for post in posts], axis=0), case.std, rtol=0.05)
    assert name in EXPENSIVE_CASES or max(post.num_draws for post in posts) < 200_000


def test_summary_lists_the_modes_and_their_masses():
    post = CASES["small mode"]().solve(0, tol=0.005)
    small_mass = 1 / (1 + np.exp(4))  # the prior's densities at 3 and -1, as both slopes are 4
    assert post.num_modes == 2
    np.testing.assert_allclose(post.mode_masses[:3], [1 - small_mass, small_mass, 0], atol=2e-3)
    headline, _, modes, *_ = repr(post).splitlines()
    assert f"by adaptive importance sampling: {post.num_draws:,} evaluations" in headline
    assert modes.startswith("2 modes found, of masses 0.98")


@pytest.mark.sweep
def test_plateau_fails_if_no_signal_fits_the_data():
    case = CASES["plateau"]()
    problem = pax.Problem(
        case.problem.prior,
        lambda x: hard_posteriors.read_sensors(x, width=1e-9),
        case.problem.noise,
    )
    with pytest.raises(pax.InferenceError, match="constant over nearly all of the prior") as error:
        pax.solve(problem, case.y, key=KEY, progress=False)
    assert error.value.status == pax.Status.NOT_CONVERGED
    post = pax.solve(problem, [0.03, -0.06, 0.05], key=KEY)  # noise explains these
    assert np.all(abs(post.mean - 0.5) < 4 * post.mcse) and post.num_draws < 10_000


@pytest.mark.sweep
def test_prior_sampling_reports_missed_mass():
    with pytest.raises(pax.InferenceError, match="part of the posterior was missed"):
        CASES["distant peak"]().solve(0, method="importance")


@pytest.mark.sweep
def test_modes_are_found_without_gradients():
    case = CASES["small mode"]()
    problem = pax.Problem(
        case.problem.prior, pax.BlackBox(lambda x: (x - 1) ** 2, ()), case.problem.noise
    )
    for seed in range(5):
        means, evidence = case.compute_scores(case._replace(problem=problem).solve(seed))
        assert abs(means).max() < 4 and abs(evidence) < 4


@pytest.mark.thorough
def test_modes_beyond_mixture_capacity_fall_back_to_smc():
    problem = pax.Problem(
        pax.priors.Gaussian(0.5, 1), lambda x: jnp.sin(60 * x), pax.noise.Gaussian(0.01)
    )
    reference = hard_posteriors.integrate_scalar(
        lambda x: stats.norm.logpdf(0.3, np.sin(60 * x), 0.01), 0.5
    )
    case = hard_posteriors.Case(problem, 0.3, *reference)
    post = case.solve(0)
    assert post.method == "tempering" and "too many modes" in repr(post)
    assert np.all(abs(np.hstack(case.compute_scores(post))) < 4)


@pytest.mark.sweep
def test_diffrax_default_adjoint_is_used():
    import diffrax

    times = np.array([0.5, 1.0])

    def solve_decay(rate):
        term, save = diffrax.ODETerm(lambda t, u, _: -rate * u), diffrax.SaveAt(ts=times)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.125, 1.0, saveat=save, max_steps=8
        ).ys

    y = np.exp(-0.7 * times)
    reference = hard_posteriors.integrate_scalar(
        lambda x: stats.norm.logpdf(y, np.exp(-np.outer(x, times)), 0.005).sum(axis=1)
    )
    case = hard_posteriors.Case(
        pax.Problem(pax.priors.Normal(), solve_decay, pax.noise.Gaussian(0.005)), y, *reference
    )
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        post = case.solve(0)
    assert post.method == "adaptive" and np.all(abs(np.hstack(case.compute_scores(post))) < 4)


@pytest.mark.thorough
def test_ridge_that_chains_cannot_cross_is_sampled_from_the_prior():
    problem = pax.Problem(
        pax.priors.Normal(size=2), lambda x: jnp.exp(x[0]) * x[1], pax.noise.Gaussian(0.001)
    )
    reference = hard_posteriors.integrate_scalar(
        lambda x: stats.norm.logpdf(1, scale=np.hypot(np.exp(x), 0.001))
    )
    case = hard_posteriors.Case(problem, 1.0, *reference, hard_posteriors.get_first)
    post = case.solve(0)
    assert post.method == "importance" and np.all(abs(np.hstack(case.compute_scores(post))) < 4)


@pytest.mark.thorough
def test_chains_in_separate_modes_are_not_accepted():
    problem = pax.Problem(pax.priors.Gaussian(0.4, 1), lambda x: x**2, pax.noise.Gaussian(0.01))
    with pytest.raises(pax.InferenceError, match="had not mixed"):
        pax.solve(problem, 2.25, key=KEY, method="hmc")
