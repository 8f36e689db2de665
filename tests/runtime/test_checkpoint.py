"""Checkpoints of `importance` and `weigh`: resumption, validation, locking and write errors."""

import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import posterax as pax
from posterax.inference.table import eager_driver
from posterax.runtime import checkpoint
from posterax.runtime.executor import ThreadExecutor
from tests import references
from tests.inference import tables
from tests.inference.problems import KEY, NONLINEAR_Y, SCALAR_PROBLEM, build_nonlinear_problem
from tests.references import CHECKPOINT_DIRECTORY

PROBLEM = build_nonlinear_problem(pax.noise.Laplace(0.5))
SIGNALS, VALUES = tables.make_table(20_003)
YS = tables.sample_observations(SIGNALS, 40, 0.3)
YS[5, 0] = 1e6  # so that a second pass is needed
pytestmark = pytest.mark.filterwarnings("ignore:The model does not explain 1 of 40 rows")

KILL_DURING_WRITE_SCRIPT = """
import os, signal, sys
from posterax.runtime import checkpoint
from tests.runtime.test_checkpoint import run_importance
checkpoint._SAVE_INTERVAL_SECONDS, checkpoint._MAX_SAVE_TIME_FRACTION = 0, 1e9
syncs = []
os.fsync = lambda _: syncs.append(0) or len(syncs) == 5 and os.kill(os.getpid(), signal.SIGKILL)
run_importance(sys.argv[1])
"""


def run_importance(path, problem=PROBLEM, y=NONLINEAR_Y, **options):
    return pax.importance(
        problem, y, checkpoint=path, **{"key": KEY, "num_draws": 300_001} | options
    )


def run_weigh(path, signals=SIGNALS, ys=YS, noise=PROBLEM.noise):
    return pax.weigh(signals, VALUES, noise, ys, keep=5, checkpoint=path)


@pytest.fixture
def updates(monkeypatch):
    """The inputs of each step that an executor runs."""
    recorded, update = [], ThreadExecutor.update

    def record_update(self, inputs):
        recorded.extend(inputs)
        return update(self, inputs)

    monkeypatch.setattr(ThreadExecutor, "update", record_update)
    return recorded


def count_draws(updates):
    return sum(int(stop.low) - int(start.low) for start, stop in updates)


@pytest.mark.thorough
def test_importance_resumes_after_sigkill(tmp_path, updates):
    path = tmp_path / "run.npz"
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, path])
    assert killed.returncode == -signal.SIGKILL and 0 < np.load(path)["position"][0] < 300_001
    remaining = 300_001 - np.load(path)["position"][0]
    resumed = run_importance(path)
    assert count_draws(updates) == remaining
    uninterrupted = run_importance(None)
    assert resumed.num_draws == 300_001
    assert_allclose(
        [resumed.mean, resumed.mcse], [uninterrupted.mean, uninterrupted.mcse], rtol=1e-5
    )
    assert_array_equal(resumed.draws.values, uninterrupted.draws.values)
    updates.clear()
    assert_array_equal(run_importance(path).mean, resumed.mean)
    assert not updates


@pytest.mark.thorough
def test_weigh_resumes_from_every_position(tmp_path, monkeypatch, updates):
    monkeypatch.setattr(eager_driver, "_BLOCK_ELEMENTS", 15_000)
    monkeypatch.setattr(eager_driver, "_BATCH_ELEMENTS", 2**10)
    uninterrupted, save, interrupted_positions = run_weigh(None), checkpoint.Checkpoint.save, []

    block_count = len(updates)
    updates.clear()

    def save_and_stop(self, position, state, force, compute_checks):
        save(self, position, state, True, compute_checks)
        if not force and position not in interrupted_positions:
            interrupted_positions.append(position)
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    monkeypatch.setattr(checkpoint.Checkpoint, "save", save_and_stop)
    for _ in range(200):
        try:
            resumed = run_weigh(tmp_path / "run.npz")
            break
        except KeyboardInterrupt:
            continue
    assert len(interrupted_positions) > 10 and len(updates) == block_count
    jax.tree.map(assert_array_equal, resumed, uninterrupted)


@pytest.mark.thorough
def test_weigh_restarts_when_batch_size_changes(tmp_path, monkeypatch):
    uninterrupted = run_weigh(tmp_path / "run.npz")
    monkeypatch.setattr(eager_driver, "_BATCH_ELEMENTS", 2**10)
    assert_allclose(run_weigh(tmp_path / "run.npz").mean, uninterrupted.mean, atol=1e-5)


def run_format_1_importance(path):
    return pax.importance(SCALAR_PROBLEM, 1.0, key=KEY, num_draws=10**5, keep=4, checkpoint=path)


def run_format_1_weigh(path):
    grid = np.arange(-4000, 4001) / 512
    return pax.weigh(grid, grid, SCALAR_PROBLEM.noise, [0.5, -1.0, 2.0], checkpoint=path)


def test_format_1_checkpoints_resume(tmp_path, updates):
    """The stored `importance` checkpoint is partial, and the `weigh` checkpoint is complete."""
    for name in "importance", "weigh":
        shutil.copy(CHECKPOINT_DIRECTORY / f"format_1_{name}.npz", tmp_path / name)
    remaining = 10**5 - np.load(tmp_path / "importance")["position"][0]
    post = run_format_1_importance(tmp_path / "importance")
    assert 0 < count_draws(updates) == remaining < 10**5
    updates.clear()
    references.assert_within_errors(post, references.ReferencePosterior(0.5, 0.5**0.5, -1.515512))
    assert post.num_draws == 10**5
    assert_allclose(run_format_1_weigh(tmp_path / "weigh").mean, [0.5, -1, 2], atol=1e-4)
    assert not updates


@pytest.mark.thorough
def test_incompatible_checkpoint_is_rejected_and_unmodified(tmp_path):
    path, table_path = tmp_path / "run.npz", tmp_path / "table.npz"
    run_importance(path), run_weigh(table_path)
    edited, original_bytes = SIGNALS.copy(), path.read_bytes()
    edited[12_345, 1] += 0.01
    for call in (
        lambda: run_importance(path, key=jax.random.key(1)),
        lambda: run_importance(path, y=NONLINEAR_Y + 0.1),
        lambda: run_importance(path, build_nonlinear_problem(pax.noise.Laplace(0.51))),
        lambda: run_importance(path, build_nonlinear_problem(pax.noise.Gaussian(0.5))),
        lambda: run_importance(path, f=jnp.tanh),
        lambda: run_importance(path, num_draws=10**6),
        lambda: run_importance(path, qmc=True),
        lambda: run_weigh(path),
        lambda: run_weigh(table_path, signals=edited),
        lambda: run_weigh(table_path, ys=YS[::-1]),
        lambda: run_weigh(table_path, noise=pax.noise.Gaussian(0.5)),
    ):
        with pytest.raises(pax.CheckpointError, match="another problem"):
            call()
    assert path.read_bytes() == original_bytes
    np.savez(table_path, **dict(np.load(path)) | {"format": 3})
    with pytest.raises(pax.CheckpointError, match="format version 3"):
        run_importance(table_path)
    for content in b"unrelated file", b"", original_bytes[:-100]:
        path.write_bytes(content)
        with pytest.raises(pax.CheckpointError, match="not a checkpoint"):
            run_importance(path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("run", [run_importance, run_weigh])
@pytest.mark.thorough
def test_failed_write_keeps_the_result(run, tmp_path, monkeypatch):
    syncs = []

    def fsync_with_full_disk(descriptor):
        syncs.append(descriptor)
        if len(syncs) > 1:
            raise OSError("No space left on device")

    monkeypatch.setattr(checkpoint.os, "fsync", fsync_with_full_disk)
    with pytest.warns(UserWarning, match="could not be written.*No space") as caught:
        post = run(tmp_path / "run.npz")
    assert sum("written" in str(warning.message) for warning in caught) == 1
    assert_allclose(post.mean, run(None).mean, rtol=1e-5)


def test_locked_checkpoint_is_rejected(tmp_path):
    path = tmp_path / "run.npz"
    with checkpoint.Checkpoint(path, "other", [], []):
        for run in run_importance, run_weigh:
            with pytest.raises(pax.CheckpointError, match="in use by another run"):
                run(path)
    path.unlink()
    assert run_importance(path).reliable
