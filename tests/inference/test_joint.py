"""Joint data in every method, against the closed-form posterior and sums over a table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import posterax as pax
from posterax.noise import Gaussian, Laplace, Poisson

KEY, PRIOR = jax.random.key(0), pax.priors.Normal(size=2)
# The insertion order of the keys differs from their sorted order.
MATRICES = {"seismic": np.array([[1.0, 0.5], [0.0, 1.0]]), "gravity": np.array([[1.0, -1.0]])}
COV = np.array([[0.5, 0.3], [0.3, 0.8]])
Y = {"seismic": np.array([0.7, -0.2]), "gravity": np.array([1.1])}


def compute_signals(x):
    return {key: jnp.asarray(matrix, float) @ x for key, matrix in MATRICES.items()}


def build_problem(scale=0.6):
    noise = {"seismic": Gaussian(cov=COV), "gravity": Gaussian(scale)}
    return pax.Problem(PRIOR, compute_signals, noise)


def compute_exact_posterior(y, scale=0.6):
    """Return the posterior mean and the log evidence."""
    data = np.r_[y["seismic"], y["gravity"]]
    observed, matrix = ~np.isnan(data), np.concatenate(list(MATRICES.values()))
    cov = (matrix @ matrix.T + linalg.block_diag(COV, scale**2))[observed][:, observed]
    mean = matrix[observed].T @ np.linalg.solve(cov, data[observed])
    return mean, stats.multivariate_normal(cov=cov).logpdf(data[observed])


def test_gaussian_parts_are_solved_exactly_with_missing_values():
    for y in Y, Y | {"seismic": np.array([np.nan, -0.2])}, Y | {"gravity": np.array([np.nan])}:
        post = pax.solve(build_problem(), y, key=KEY)
        assert post.method == "exact"
        for actual, expected in zip(
            (post.mean, post.log_evidence), compute_exact_posterior(y), strict=True
        ):
            assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: {"seismic": Gaussian(cov=COV), "gravity": Laplace(jnp.exp(x[0]))},
        {"seismic": Gaussian(cov=COV), "gravity": lambda x: Laplace(jnp.exp(x[0]))},
    ],
    ids=["function of x", "dict with a function"],
)
def test_noise_may_depend_on_x_under_a_reweighted_prior(noise):
    prior, x = pax.priors.Reweighted(PRIOR, lambda x: -abs(x[1])), np.array([0.3, -0.4])
    expected = stats.norm.logpdf(x).sum() - 0.4 + stats.laplace(0.7, np.exp(0.3)).logpdf(1.1)
    expected += stats.multivariate_normal(MATRICES["seismic"] @ x, COV).logpdf(Y["seismic"])
    assert_allclose(pax.Problem(prior, MATRICES, noise).log_density(x, Y), expected, rtol=1e-5)


def test_simulate_and_tabulate_return_dicts_of_any_shapes():
    def forward(x):
        return {"image": jnp.outer(x, jnp.arange(3.0)), "total": x.sum()}

    problem = pax.Problem(PRIOR, forward, {"image": Gaussian(1e-4), "total": Laplace(1e-4)})
    x, y = problem.simulate(KEY)
    signals, xs = problem.tabulate(KEY, 4)
    assert_allclose(y["image"], np.outer(x, np.arange(3)), atol=1e-3)
    assert_allclose(y["total"], np.sum(np.asarray(x)), atol=1e-2)
    assert_allclose(signals["total"], np.sum(np.asarray(xs), axis=1), atol=1e-6)
    restored = problem.unravel_data(np.asarray(problem.validate_data(signals)))
    assert_allclose(restored["image"], signals["image"])


@pytest.mark.thorough
def test_importance_with_mixed_parts_matches_quadrature():
    noise = {"counts": Poisson(), "level": Laplace(0.8)}
    problem = pax.Problem(pax.priors.Normal(), lambda x: {"counts": jnp.exp(x), "level": x}, noise)
    post = pax.importance(problem, {"counts": 3, "level": 0.2}, key=KEY, num_draws=10**5)
    x = np.linspace(-6, 6, 4001)
    density = stats.norm.pdf(x) * stats.poisson(np.exp(x)).pmf(3) * stats.laplace(x, 0.8).pdf(0.2)
    assert abs(post.mean - np.average(x, weights=density)) < 4 * post.mcse
    assert abs(post.log_evidence - np.log(np.trapezoid(density, x))) < 4 * post.log_evidence_se


ROW_SCALES = np.array([[0.4], [0.9], [1.5]])
YS = {"seismic": np.array([[0.7, -0.2], [np.nan, 1.0], [0.1, 0.3]]), "gravity": 1 - ROW_SCALES}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("seismic_noise", "seismic_distribution", "scale"),
    [
        (Gaussian(0.7), stats.norm(0, 0.7), ROW_SCALES),
        (Laplace(0.7), stats.laplace(0, 0.7), ROW_SCALES),
        (Gaussian(cov=0.49 * np.eye(2)), stats.norm(0, 0.7), 0.6),
    ],
    ids=["diagonal", "mixed", "block"],
)
def test_weigh_matches_the_sum_over_the_table(seismic_noise, seismic_distribution, scale):
    xs = np.random.default_rng(0).normal(size=(2000, 2))
    signals = {key: xs @ matrix.T for key, matrix in MATRICES.items()}
    post = pax.weigh(signals, xs, {"seismic": seismic_noise, "gravity": Gaussian(scale)}, YS)
    log_weights = np.nansum(
        seismic_distribution.logpdf(YS["seismic"][:, None] - signals["seismic"]), axis=-1
    ) + stats.norm(signals["gravity"].T, scale).logpdf(YS["gravity"])
    assert_allclose(post.mean, special.softmax(log_weights, axis=1) @ xs, atol=1e-4)
    assert_allclose(post.log_evidence, special.logsumexp(log_weights, 1) - np.log(2000), atol=1e-4)


@pytest.mark.thorough
def test_solve_batch_accepts_a_scale_for_each_row_of_a_part():
    post = pax.solve_batch(build_problem(ROW_SCALES), YS, key=KEY)
    for index, (scale,) in enumerate(ROW_SCALES):
        mean, log_evidence = compute_exact_posterior({key: YS[key][index] for key in YS}, scale)
        assert_allclose(post.mean[index], mean, atol=1e-5)
        assert_allclose(post.log_evidence[index], log_evidence, atol=1e-5)


@pytest.mark.thorough
def test_fit_maximizes_the_evidence_of_joint_data():
    y, scales = Y | {"gravity": np.array([4.0])}, np.linspace(1, 5, 401)
    best = pax.fit(lambda log_scale: build_problem(jnp.exp(log_scale)), 0.0, y, key=KEY)
    expected = scales[np.argmax([compute_exact_posterior(y, scale)[1] for scale in scales])]
    assert_allclose(np.exp(best.parameters), expected, rtol=0.02)


def solve_with(y=Y, forward=MATRICES, **noise):
    noise = {"seismic": Gaussian(1), "gravity": Gaussian(1)} | noise
    return pax.solve(pax.Problem(PRIOR, forward, noise), y, key=KEY)


def weigh_with(ys=YS, noise=None, **signals):
    signals = {"seismic": np.zeros((9, 2)), "gravity": np.zeros((9, 1))} | signals
    return pax.weigh(signals, np.zeros(9), noise or build_problem().noise, ys)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: solve_with({"seismic": [1, 2], "g": [1]}),
            ValueError,
            r"missing \['gravity'\], unexpected \['g'\]",
        ),
        (
            lambda: solve_with(magnetic=Gaussian(1)),
            ValueError,
            r"noise must .* unexpected \['magnetic'\]",
        ),
        (lambda: solve_with(gravity=0.1), TypeError, r"noise\['gravity'\] must be a noise"),
        (
            lambda: solve_with(np.zeros(3)),
            TypeError,
            r"y must be a dict with the keys \['gravity', 'seismic'\]",
        ),
        (
            lambda: solve_with(Y | {"seismic": [1, 2, 3]}),
            ValueError,
            r"y\['seismic'\] has shape \(3,\): expected \(2,\)",
        ),
        (
            lambda: solve_with(Y | {"gravity": [[1], [2]]}),
            ValueError,
            r"leading axes {'gravity': \(2,\)",
        ),
        (
            lambda: solve_with(Y | {"gravity": [np.inf]}),
            ValueError,
            r"y\['gravity'\] must be finite",
        ),
        (lambda: solve_with(YS), ValueError, "use solve_batch"),
        (lambda: solve_with(forward=np.eye(2)), TypeError, "forward must return a dict"),
        (
            lambda: solve_with(seismic=Gaussian([1, 2, 3])),
            ValueError,
            "in part 'seismic', the noise's scale",
        ),
        (
            lambda: solve_with(gravity=Poisson()),
            ValueError,
            "in part 'gravity', y must be a whole number",
        ),
        (
            lambda: pax.solve(pax.Problem(PRIOR, MATRICES, Gaussian(1)), Y, key=KEY),
            TypeError,
            "noise must be",
        ),
        (
            lambda: pax.solve(pax.Problem(PRIOR, MATRICES, Gaussian(1)), [1, 2, 3], key=KEY),
            TypeError,
            "noise must be a dict",
        ),
        (
            lambda: weigh_with(gravity=np.zeros((8, 1))),
            ValueError,
            "parts of signals have the leading axes",
        ),
        (lambda: weigh_with(np.zeros((3, 3))), TypeError, "ys must be a dict"),
        (lambda: weigh_with(noise=Gaussian(1)), TypeError, "noise must be a dict"),
        (
            lambda: pax.weigh(np.zeros((9, 3)), np.zeros(9), Gaussian(1), YS),
            TypeError,
            "signals must be a dict",
        ),
        (
            lambda: pax.solve_batch(build_problem(), Y, key=KEY),
            ValueError,
            "expected one axis of rows",
        ),
        (
            lambda: pax.solve_batch(build_problem(), {"gravity": [[1]]}, key=KEY),
            ValueError,
            r"ys must .* missing \['seismic'\]",
        ),
    ],
)
def test_disagreeing_keys_and_shapes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.thorough
def test_weigh_with_a_checkpoint_accepts_counts(tmp_path):
    rates = np.linspace(0.5, 6.5, 100)
    signals, y = {"counts": rates}, {"counts": 3}
    post = pax.weigh(signals, rates, {"counts": Poisson()}, y, checkpoint=tmp_path / "weigh.npz")
    assert_allclose(post.mean, np.average(rates, weights=stats.poisson(rates).pmf(3)), rtol=1e-5)
