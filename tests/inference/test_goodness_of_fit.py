"""Goodness-of-fit p-values of `weigh` and `solve_batch`, and their warning."""

import jax
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from tests.inference.problems import KEY

ROW_COUNT = 400


def simulate_rows(compute_signal, xs, rng):
    """Return data with missing channels, and a scale for each row."""
    signals, scales = compute_signal(xs), rng.uniform(0.05, 0.2, (len(xs), 1))
    ys = signals + scales * rng.normal(size=signals.shape)
    ys[:, 1:][rng.random(ys[:, 1:].shape) < 0.3] = np.nan
    return ys, scales


def test_warning_threshold_is_corrected_for_the_batch():
    x = np.random.default_rng(0).normal(size=(5000, 1))
    post = pax.weigh(x, x, pax.noise.Gaussian(0.5), [[1], [0], [-1]])
    post._replace(p_value=np.array([4e-4, np.nan, 1])).check()
    with pytest.warns(pax.UnreliableWarning, match="1 of 3 rows, first row 2"):
        post._replace(p_value=np.array([4e-4, np.nan, 3e-4])).check()
    expected = 2 * stats.norm.sf((6 - x.max()) / 0.5)
    post = pax.weigh(x, x, pax.noise.Gaussian(0.5), [[6], [np.nan], [np.inf]], throw=False)
    np.testing.assert_allclose(post.p_value, [expected, np.nan, np.nan], 1e-3)


@pytest.mark.thorough
def test_weigh_is_conservative_and_counts_unexplained_rows():
    def compute_signal(depths):
        return np.outer(depths, [0.3, 1, 0.5, 0.1])

    rng = np.random.default_rng(0)
    depths = rng.uniform(0, 3, 100_000)
    ys, scales = simulate_rows(compute_signal, rng.uniform(0, 3, ROW_COUNT), rng)
    table = compute_signal(depths), depths, pax.noise.Gaussian(scales)
    post = pax.weigh(*table, ys)
    assert stats.kstest(post.p_value, "uniform", alternative="greater").pvalue > 0.01
    assert "0 of 400 rows fit poorly" in repr(post)
    ys[3, 1], ys[7], ys[9] = -9999, compute_signal(5), ys[9] + [2, 0, 0, 0]
    with pytest.warns(pax.UnreliableWarning, match="3 of 400 rows, first row 3") as records:
        post = pax.weigh(*table, ys)
    assert len(records) == 1 and np.flatnonzero(post.poor_fit).tolist() == [3, 7, 9]
    assert post.reliable[9] and "POOR FIT" in repr(post.row(9))


@pytest.mark.thorough
def test_solve_batch_is_uniform_and_resumes(tmp_path):
    rng, matrix = np.random.default_rng(0), np.array([[1.0], [2.0], [-1.0]])
    ys, scales = simulate_rows(lambda xs: xs @ matrix.T, rng.normal(size=(ROW_COUNT, 1)), rng)
    ys[0], ys[1] = [0, 5, 0], np.nan
    problem = pax.Problem(pax.priors.Gaussian([0], 1), matrix, pax.noise.Gaussian(scales))
    options = {"key": KEY, "checkpoint": tmp_path / "rows.npz"}
    with pytest.warns(pax.UnreliableWarning, match="explain 1 of 400 rows, first row 0"):
        post = pax.solve_batch(problem, ys, **options)
    assert post.reliable.all() and post.draws is None and np.isnan(post.p_value[1])
    assert stats.kstest(post.p_value[2:], "uniform").pvalue > 0.01
    resumed = pax.solve_batch(problem, ys, throw=False, **options)
    np.testing.assert_array_equal(resumed.p_value, post.p_value)
    assert jax.jit(lambda post: post.poor_fit)(post).sum() == 1
