"""Accuracy, calibration, failure statuses and input validation of each method of `solve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from benchmarks import calibration
from posterax.inference.solver.annealing import find_beta_increment
from tests import references
from tests.inference.problems import KEY, SCALAR_PROBLEM, identity

STANDARD_NORMAL = pax.priors.Gaussian(0, 1)


def build_scalar_problem(forward, scale, noise=pax.noise.Gaussian):
    return pax.Problem(STANDARD_NORMAL, forward, noise(scale))


def assert_tolerances_met(post, tol=0.03):
    assert np.all(post.mcse <= tol * post.std * 1.0001) and post.log_evidence_se <= 0.1001


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["laplace", "two modes", "no gradient"])
def test_errors_and_ranks_are_calibrated(name):
    """`python -m benchmarks.calibration` is the full version."""
    problem, method = calibration.build_problem(name)
    scores, std_ratios, post = calibration.compute_z_scores(name, problem, method, key_count=30)
    assert post.method == ("pcn" if name == "no gradient" else "adaptive")
    assert 0.7 < calibration.compute_rms(np.hstack(scores)) < 1.3
    assert all(0.55 < calibration.compute_rms(part) < 1.5 for part in scores)
    np.testing.assert_allclose(std_ratios, 1, atol=0.02)
    assert calibration.compute_rank_p_value(problem, method, trial_count=20) > 0.002


@pytest.mark.parametrize(
    ("log_likelihood", "expected"),
    [([0, -1, -2, -100], 0.962424), ([0, -1e15, -1e15, -1e15], 1.866264e-15)],
)
def test_beta_increment_reaches_target_ess(log_likelihood, expected):
    np.testing.assert_allclose(
        find_beta_increment(jnp.array(log_likelihood, float), jnp.ones(()), 2), expected, 1e-5
    )


@pytest.mark.thorough
def test_evidence_is_accurate_across_phase_transition():
    """From the prior, particles stay on a plateau after a narrow peak dominates the mass."""
    peaked_noise = pax.noise.Custom(lambda y, x: 600 * jnp.exp(-jnp.sum((y - x) ** 2) / 3))
    problem = pax.Problem(pax.priors.Normal(size=12), identity, peaked_noise)
    post = pax.solve(problem, np.zeros(12), key=KEY, f=lambda x: x @ x)
    squares = np.linspace(1e-6, 1, 20001)
    log_weights = stats.chi2(12).logpdf(squares) + 600 * np.exp(-squares / 3)
    expected = references.compute_weighted_estimates(log_weights, squares)
    references.assert_within_errors(
        post,
        references.ReferencePosterior(expected["mean"], expected["std"], expected["log_evidence"]),
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "method"),
    [("nonlinear", "hmc"), ("nonlinear", "tempering"), ("two modes", "tempering")],
)
def test_markov_chain_methods_are_calibrated(name, method):
    scores, std_ratios, post = calibration.compute_z_scores(
        name, calibration.build_problem(name)[0], method, key_count=12
    )
    assert post.method == method
    assert all(0.5 < calibration.compute_rms(part) < 1.5 for part in scores)
    np.testing.assert_allclose(std_ratios, 1, atol=0.03)


def test_single_nonzero_weight_does_not_stall_tempering():
    assert find_beta_increment(jnp.array([0, -np.inf, -np.inf, -np.inf]), jnp.ones(()), 0.5) == 1


class LowerBoundConstraint(pax.noise.Noise):
    def log_density(self, y, signal):
        return jnp.where(signal > y, 0.0, -jnp.inf)

    def sample(self, key, signal):
        return signal


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "y"), [("auto", 1.0), ("pcn", 1.0), ("auto", 3.2)])
def test_hard_constraint_matches_truncated_normal(method, y):
    post = pax.solve(
        pax.Problem(STANDARD_NORMAL, identity, LowerBoundConstraint()), y, key=KEY, method=method
    )
    distribution = stats.truncnorm(y, np.inf)
    references.assert_within_errors(
        post,
        references.ReferencePosterior(distribution.mean(), distribution.std(), stats.norm.logsf(y)),
    )
    assert_tolerances_met(post)


@pytest.mark.thorough
def test_all_zero_weights_fail_early():
    post = pax.solve(
        pax.Problem(STANDARD_NORMAL, identity, LowerBoundConstraint()), 50.0, key=KEY, throw=False
    )
    assert post.status == pax.Status.NO_LIVE_WEIGHT.value and post.num_draws < 10**6


@pytest.mark.parametrize("method", ["exact", "importance", "hmc", "tempering", "pcn"])
def test_every_method_matches_conjugate_posterior_and_evidence(method):
    problem = pax.Problem(pax.priors.Gaussian(100, 1), identity, pax.noise.Gaussian(1))
    post = pax.solve(problem, 101.0, key=KEY, method=method, tol=0.01)
    assert post.method == method
    references.assert_within_errors(post, references.ReferencePosterior(100.5, 0.5**0.5, -1.515512))
    assert_tolerances_met(post, 0.01)
    without_data = pax.solve(problem, np.nan, key=KEY, method=method)
    references.assert_within_errors(without_data, references.ReferencePosterior(100, 1, 0))


@pytest.mark.sweep
def test_unknown_noise_scale_with_hierarchical_prior():
    y = 0.3 + 0.01 * np.random.default_rng(0).normal(size=40)
    prior = pax.priors.Pushforward(
        lambda z: {"level": jnp.exp(z[1] / 4) * z[0], "sd": jnp.exp(2 * z[1] - 2), "z": z}, 2
    )
    problem = pax.Problem(
        prior, lambda x: jnp.full(40, x["level"]), lambda x: pax.noise.Gaussian(x["sd"])
    )
    post = pax.solve(problem, y, key=KEY, f=lambda x: x["z"])

    def compute_log_likelihood(z):
        sd, level = np.exp(2 * z[:, 1] - 2), np.exp(z[:, 1] / 4) * z[:, 0]
        squares = 40 * (y.var() + (y.mean() - level) ** 2)
        return -squares / (2 * sd**2) - 20 * np.log(2 * np.pi * sd**2)

    references.assert_within_errors(
        post, references.integrate_on_grid(compute_log_likelihood, 2, 2001, 2.0)
    )


@pytest.mark.sweep
def test_centring_preserves_precision_with_laplace_outlier():
    problem = build_scalar_problem(
        lambda x: jnp.stack([x, x, jnp.tanh(x)]), 0.002, pax.noise.Laplace
    )
    post = pax.solve(problem, [0.5, 0.503, 1e5], key=KEY)

    def compute_log_likelihood(z):
        return (np.tanh(z) - abs(0.5 - z) - abs(0.503 - z))[:, 0] / 0.002

    reference = references.integrate_on_grid(compute_log_likelihood, 1, 200_001, 1.0)
    assert abs(post.mean - reference.mean) < 4 * post.mcse
    np.testing.assert_allclose(post.std, reference.std, rtol=0.15)


@pytest.mark.thorough
def test_model_without_reverse_mode_derivative():
    def find_root(x):
        return jax.lax.while_loop(
            lambda r: abs(r**3 + r - x) > 1e-5,
            lambda r: r - (r**3 + r - x) / (3 * r**2 + 1),
            x,
        )

    post = pax.solve(build_scalar_problem(find_root, 0.002), 1.0, key=KEY)
    assert post.method == "adaptive" and abs(post.mean - 2) < 4 * post.mcse + 1e-4
    np.testing.assert_allclose(post.std, 0.008, rtol=0.1)
    with pytest.raises(ValueError, match="needs gradients"):
        pax.solve(build_scalar_problem(find_root, 0.002), 1.0, key=KEY, method="tempering")


@pytest.mark.thorough
def test_many_coefficients_with_few_informed_directions():
    locations, noise = np.random.default_rng(0).uniform(size=12), pax.noise.Gaussian(0.02)
    problem, y = pax.examples.deconvolution(
        locations, None, noise, coefficients=600, saturating=False, key=KEY
    )
    post = pax.solve(problem, y, key=KEY, method="tempering")
    prior_cov = np.diag(1 / (1.0 + np.arange(600)) ** 2)
    matrix = np.asarray(problem.forward.matrix, float)
    reference = references.solve_linear_gaussian(matrix, y, 0.02**2 * np.eye(12), prior_cov)
    references.assert_within_errors(post, reference)


@pytest.mark.sweep
def test_failures_report_their_cause_and_new_data_do_not_recompile(compilations):
    problem = build_scalar_problem(jnp.sqrt, 0.002)
    with pytest.raises(pax.InferenceError, match="NaN"):
        pax.solve(problem, 1.0, key=KEY)
    post = pax.solve(problem, 1.0, key=KEY, drop_nan=True)
    assert abs(post.mean - 1) < 4 * post.mcse + 1e-4 and post.num_nan > 0
    key = jax.random.key(1)  # JAX compiles for this too, once its caches have been cleared
    compilations.clear()
    pax.solve(build_scalar_problem(jnp.sqrt, 0.003), 0.8, key=key, drop_nan=True)
    assert not compilations
    for options in {"budget": 3000}, {"budget": 10**5, "method": "importance"}:
        with pytest.raises(pax.InferenceError, match="budget") as error:
            pax.solve(problem, 1.0, key=KEY, drop_nan=True, **options)
        assert np.isnan(error.value.posterior.mean)


@pytest.mark.sweep
def test_solve_under_jit_and_vmap():
    problem, ys = build_scalar_problem(jnp.exp, 0.001), jnp.array([0.5, 2.0, np.inf])
    post = jax.jit(jax.vmap(lambda y: pax.solve(problem, y, key=KEY)))(ys)
    assert post.status.tolist() == [0, 0, pax.Status.INVALID_INPUT]
    assert np.all(abs(post.mean[:2] - np.log([0.5, 2])) < 4 * post.mcse[:2] + 2e-5)
    np.testing.assert_allclose(post.std[:2], [0.002, 0.0005], rtol=0.1)
    with pytest.raises(TypeError, match="only the exact method"):
        jax.grad(lambda y: pax.solve(problem, y, key=KEY).mean)(1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nuts"}, "method must be one of"),
        ({"method": "exact", "problem": build_scalar_problem(jnp.exp, 1)}, "linear"),
        ({"tol": 0}, "tol must be positive"),
        ({"budget": 0}, "budget"),
        ({"evidence_tol": 0}, "evidence_tol must be positive"),
        ({"evidence_tol": "best"}, "evidence_tol must be a number"),
        ({"y": [1, 2]}, "y has shape"),
        ({"y": [1, 2], "method": "pcn"}, "y has shape"),
    ],
)
def test_solve_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pax.solve(**{"problem": SCALAR_PROBLEM, "y": 1.0, "key": KEY} | options)
