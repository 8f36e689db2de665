"""`solve_batch`: per-row results, escalation to Markov chains, checkpoints and validation."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from benchmarks.hard_posteriors import CASES, build_ridge, integrate_scalar
from benchmarks.solve_batch import build_sounding
from posterax.inference import solve_batch
from posterax.runtime import checkpoint
from tests import references
from tests.inference.problems import KEY
from tests.references import CHECKPOINT_DIRECTORY

PRIOR = pax.priors.Gaussian(0, 1)
YS = np.array([[0.5, 0.3], [2.0, np.nan], [np.nan, np.nan], [np.inf, 1.0], [1.2, 1.3]])
SCALES = np.array([[0.01], [0.1], [0.1], [0.1], [0.5]])


def predict_signal(x, xp=jnp):
    return xp.stack([xp.exp(x), x**2], axis=-1)


PROBLEM = pax.Problem(PRIOR, predict_signal, pax.noise.Gaussian(SCALES))


def compute_reference(y, scale):
    def compute_log_likelihood(x):
        return np.nansum(stats.norm.logpdf(y, predict_signal(x, np), scale), axis=1)

    return references.ReferencePosterior(*integrate_scalar(compute_log_likelihood))


def test_rows_have_their_own_scales_missing_values_and_status():
    with pytest.warns(pax.UnreliableWarning, match="1 of 5 rows failed"):
        post = pax.solve_batch(PROBLEM, YS, key=KEY)
    assert post.status.tolist() == [0, 0, 0, pax.Status.INVALID_INPUT, 0]
    for index in 0, 1, 2, 4:
        references.assert_within_errors(
            post.row(index), compute_reference(YS[index], SCALES[index])
        )
    assert post.draws is None and post.row(0).method == "adaptive"
    assert "4 of 5 rows reliable" in repr(post)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The model does not explain")
def test_checkpoint_skips_finished_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MAX_SAVE_TIME_FRACTION", 1e9)
    ys, options = np.tile(YS[[0, 1, 4]], (14, 1)), {"key": KEY, "checkpoint": tmp_path / "rows.npz"}
    problem = pax.Problem(PRIOR, predict_signal, pax.noise.Gaussian(0.1))
    expected = pax.solve_batch(problem, ys, key=KEY)
    chunk_sizes, find_rows = [], solve_batch.find_escalated_rows

    def interrupt_fourth_chunk(batch, chunk):
        chunk_sizes.append(len(chunk.status))
        if len(chunk_sizes) == 4:
            raise KeyboardInterrupt
        return find_rows(batch, chunk)

    monkeypatch.setattr(solve_batch, "find_escalated_rows", interrupt_fourth_chunk)
    with pytest.raises(KeyboardInterrupt):
        pax.solve_batch(problem, ys, **options)
    post = pax.solve_batch(problem, ys, **options)
    np.testing.assert_array_equal(post.mean, expected.mean)
    assert sum(chunk_sizes) - chunk_sizes[3] == len(ys)
    ys[-1, 0] += 0.1
    with pytest.raises(pax.CheckpointError, match="another problem"):
        pax.solve_batch(problem, ys, **options)


def build_parabola(row):
    def forward(x):
        return x[1] - row["curvature"] * x[0] ** 2

    return pax.Problem(pax.priors.Normal(size=2), forward, pax.noise.Gaussian(row["scale"]))


@pytest.mark.sweep
def test_only_rejected_rows_escalate_to_markov_chains():
    parameters = {"curvature": np.array([0.0, 1.0, 0.0]), "scale": np.array([0.01, 0.05, 0.2])}
    post = pax.solve_batch(build_parabola, [-0.5] * 3, key=KEY, parameters=parameters, keep=500)
    assert [post.row(index).method for index in range(3)] == ["adaptive", "hmc", "adaptive"]
    ridge = build_ridge(0.05)
    references.assert_within_errors(post.row(1), references.ReferencePosterior(*ridge[2:5]))
    for index in 0, 2:
        variance = np.array([[parameters["scale"][index] ** 2]])
        reference = references.solve_linear_gaussian(
            np.array([[0.0, 1]]), np.array([-0.5]), variance, np.eye(2)
        )
        references.assert_within_errors(post.row(index), reference)
    assert np.all(abs(post.draws.mean - post.mean) < 0.25 * post.std)
    limited = pax.solve_batch(
        build_parabola,
        [-0.5] * 3,
        key=KEY,
        parameters=parameters,
        keep=500,
        budget=50_000,
        throw=False,
    )
    assert limited.reliable.tolist() == [True, False, True] and limited.num_draws.max() <= 50_000


@pytest.mark.thorough
def test_small_modes_are_found_in_every_row():
    case = CASES["small mode"]()
    post = pax.solve_batch(case.problem, np.full(300, case.y), key=KEY)
    scores = (post.mean - case.mean) / post.mcse
    assert np.all(post.num_modes == 2) and 0.85 < np.sqrt(np.mean(scores**2)) < 1.15


@pytest.mark.thorough
@pytest.mark.parametrize("use_accelerator_forms", [False, True])
def test_intervals_have_nominal_coverage(use_accelerator_forms, request):
    if use_accelerator_forms:
        request.getfixturevalue("accelerator_forms")
    problem = pax.Problem(PRIOR, predict_signal, pax.noise.Laplace(0.05))
    xs, ys = jax.vmap(problem.simulate)(jax.random.split(KEY, 500))
    post = pax.solve_batch(
        problem, ys, key=KEY, f=lambda x: {"twice": 2 * x}, keep=500, progress=False
    )
    low, high = post.part("twice").interval(0.9)
    assert abs(np.mean((low < 2 * xs) & (2 * xs < high)) - 0.9) < 3 * np.sqrt(0.09 / 500)


def test_linear_gaussian_rows_are_exact():
    problem = pax.Problem(pax.priors.Gaussian([0], 1), [[1]], pax.noise.Gaussian([[1], [2]]))
    post = pax.solve_batch(problem, [[1.0], [-5.0]], key=KEY)
    np.testing.assert_allclose(
        [post.mean[:, 0], post.std[:, 0] ** 2], [[0.5, -1], [0.5, 0.8]], 1e-5
    )
    assert post.method == "exact"


@pytest.mark.parametrize(
    ("problem", "ys", "parameters", "message"),
    [
        (PROBLEM, np.zeros((0, 2)), None, "one or more rows"),
        (PROBLEM, YS[:3], None, "scale has shape"),
        (PROBLEM, np.zeros((5, 3)), None, r"\(3,\) but the result of forward has shape \(2,\)"),
        (PROBLEM, YS, np.zeros(5), "either a Problem"),
        (build_parabola, YS, None, "either a Problem"),
        (build_parabola, YS, {"scale": np.ones(4)}, "expected 5 rows"),
        (lambda row: None, YS, np.ones(5), "must return a posterax.Problem"),
    ],
)
def test_solve_batch_rejects_invalid_arguments(problem, ys, parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pax.solve_batch(problem, ys, key=KEY, parameters=parameters)


def test_weight_collapse_warning_suggests_solve_batch():
    grid = np.linspace(-1, 1, 50)
    with pytest.warns(pax.UnreliableWarning, match="solve_batch"):
        pax.weigh(grid, grid, pax.noise.Gaussian(1e-3), [0.1, 0.2])


@pytest.mark.thorough
def test_errors_cover_the_long_tails_of_soundings():
    """A resistive layer has a curved tail. Independent runs must agree within their errors."""
    problem = build_sounding()[0]
    ys = jax.vmap(problem.simulate)(jax.random.split(KEY, 400))[1]
    first, second = (
        pax.solve_batch(problem, ys, key=key, progress=False) for key in jax.random.split(KEY)
    )
    scores = (first.mean - second.mean) / np.hypot(first.mcse, second.mcse)
    assert 0.9 < np.sqrt(np.mean(scores**2)) < 1.1 and abs(scores).max() < 5


def test_stored_checkpoint_loads(tmp_path, monkeypatch):
    """The file holds the finished rows of `YS`, in format 2."""
    path = shutil.copy(CHECKPOINT_DIRECTORY / "format_2_solve_batch.npz", tmp_path)
    monkeypatch.delattr(solve_batch, "find_escalated_rows")  # so that no row can be solved again
    post = pax.solve_batch(PROBLEM, YS, key=KEY, throw=False, checkpoint=path)
    references.assert_within_errors(post.row(4), compute_reference(YS[4], SCALES[4]))
