"""The budget, the evidence tolerance, the checkpoint and the progress bar of `solve`."""

import shutil

import numpy as np
import pytest

import posterax as pax
from benchmarks.hard_posteriors import CASES, build_ridge
from posterax.runtime import progress
from tests.inference.problems import KEY
from tests.references import CHECKPOINT_DIRECTORY

SMALL_MODE = CASES["small mode"]()


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["auto", "tempering"])
def test_budget_bounds_the_calls_of_the_model(method):
    calls = []

    def compute_parabola(x):
        calls.append(None)
        return x[1] - x[0] ** 2

    black_box = pax.BlackBox(
        compute_parabola, (), adjoint=lambda x, w: np.array([-2 * x[0], 1]) * w
    )
    problem = pax.Problem(pax.priors.Normal(size=2), black_box, pax.noise.Gaussian(0.02))
    for budget in 100, 3000, 30_000, 45_000, 90_000:
        calls.clear()
        options = {"method": method, "budget": budget, "tol": 0.002, "throw": False}
        post = pax.solve(problem, -0.5, key=KEY, progress=False, **options)
        assert post.status == pax.Status.BUDGET_SPENT.value
        assert len(calls) <= post.num_draws <= budget


@pytest.mark.thorough
def test_failure_reports_its_criterion_and_keeps_the_estimates():
    for options, message in [
        ({"budget": 1500}, "mode search had not finished"),
        ({"budget": 20_000, "evidence_tol": 1e-4}, "log_evidence_se is .* above evidence_tol"),
        ({"budget": 20_000, "tol": 1e-4}, "mcse / std is .* above tol"),
    ]:
        with pytest.raises(pax.InferenceError, match=message) as error:
            SMALL_MODE.solve(0, **options)
        post = error.value.posterior
        assert post.num_draws <= options["budget"] and np.isnan(post.mean)
    estimates = post.unconverged
    assert abs(estimates.mean - SMALL_MODE.mean) < 4 * estimates.mcse
    assert abs(estimates.draws.mean - SMALL_MODE.mean) < 4 * estimates.draws.mcse


def test_evidence_tolerance_is_binding_or_skipped():
    assert SMALL_MODE.solve(0, evidence_tol=0.002).log_evidence_se <= 0.002
    assert SMALL_MODE.solve(0, evidence_tol=None).log_evidence_se > 0.002


@pytest.mark.thorough
def test_inaccurate_evidence_is_reported_without_failure():
    """Bridge sampling from a Gaussian overlaps little with several thin ridges."""
    problem = pax.Problem(
        pax.priors.Normal(size=8), lambda x: x[4:] - x[:4] ** 2, pax.noise.Gaussian(0.1)
    )
    ridge, y = build_ridge(0.1), np.full(4, -0.5)
    post, skipped = (
        pax.solve(problem, y, key=KEY, progress=False, evidence_tol=tol) for tol in ("auto", None)
    )
    assert skipped.num_draws <= post.num_draws < 4.5 * skipped.num_draws
    assert np.all(abs(post.mean - np.repeat(ridge.mean, 4)) < 4.5 * post.mcse)
    assert not abs(post.log_evidence - 4 * ridge.log_evidence) > 4 * post.log_evidence_se
    assert ("set evidence_tol" in repr(post)) != bool(post.log_evidence_se <= 0.1)


@pytest.mark.parametrize(
    ("name", "method", "budgets"),
    [
        ("small mode", "auto", [1500, 30_000]),
        pytest.param("wide ridge", "auto", [300_000], marks=pytest.mark.thorough),
        pytest.param("wide ridge", "tempering", [200_000], marks=pytest.mark.thorough),
    ],
)
def test_checkpoint_resumes_with_a_larger_budget(name, method, budgets, tmp_path):
    case, options = CASES[name](), {"checkpoint": tmp_path / "run.npz", "method": method}
    options["tol"] = 0.003 if name == "small mode" else 0.02
    for budget in budgets:
        assert not case.solve(0, budget=budget, throw=False, **options).reliable
    evaluation_count = case.solve(0, budget=100, throw=False, **options).num_draws
    assert budgets[-1] / 2 < evaluation_count <= budgets[-1]
    post = case.solve(0, **options)
    assert np.all(abs(np.hstack(case.compute_scores(post))) < 4)
    repeated = case.solve(0, budget=100, **options)
    assert repeated.num_draws == post.num_draws and np.all(repeated.mean == post.mean)


def test_checkpoint_rejects_other_inputs(tmp_path):
    path = tmp_path / "run.npz"
    SMALL_MODE.solve(0, checkpoint=path)
    for case, seed in (SMALL_MODE, 1), (SMALL_MODE._replace(y=4.1), 0):
        with pytest.raises(pax.CheckpointError, match="another problem"):
            case.solve(seed, checkpoint=path)


@pytest.mark.sweep
def test_checkpoint_rejects_a_model_that_differs_only_at_a_mode(tmp_path):
    def build_problem(shift):
        forward = lambda x: (x - 1) ** 2 + shift * (x > 2.9)  # noqa: E731
        return pax.Problem(
            SMALL_MODE.problem.prior, pax.BlackBox(forward, ()), SMALL_MODE.problem.noise
        )

    pax.solve(build_problem(0), 4.0, key=KEY, checkpoint=tmp_path / "run.npz")
    with pytest.raises(pax.CheckpointError, match="another problem"):
        pax.solve(build_problem(0.1), 4.0, key=KEY, checkpoint=tmp_path / "run.npz")


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["adaptive", "hmc", "tempering"])
def test_stored_checkpoint_resumes(method, tmp_path):
    """Each file holds an unfinished run in that method's stage, in format 2."""
    case = CASES["folded scale"]() if method != "hmc" else CASES["wide ridge"]()
    path = shutil.copy(CHECKPOINT_DIRECTORY / f"format_2_solve_{method}.npz", tmp_path)
    options = {"method": method, "tol": 0.01, "keep": 0, "checkpoint": path}
    assert case.solve(0, budget=100, throw=False, **options).num_draws > 5000
    assert np.all(abs(np.hstack(case.compute_scores(case.solve(0, **options)))) < 4)


@pytest.mark.thorough
def test_progress_bar_shows_the_stage_the_ess_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_is_interactive", lambda: True)

    pax.solve(SMALL_MODE.problem, SMALL_MODE.y, key=KEY, tol=0.0005)
    frames = capsys.readouterr().err.split("\r")
    assert any("importance sampling, ESS " in frame and "<00:" in frame for frame in frames)
