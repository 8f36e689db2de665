"""Tests of the plots: the plotted data are read from the axes and compared with closed forms."""

import subprocess
import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import posterax as pax
from posterax import filtering, plot

KEY, Y = jax.random.key(0), np.array([2.0, 0.0, -1.0])
PROBLEM = pax.Problem(pax.priors.Normal(size=3), np.eye(3), pax.noise.Gaussian(1))
STD, Z_95 = 0.5**0.5, stats.norm.ppf(0.95)


@pytest.fixture(autouse=True)
def render_and_close_figures():
    matplotlib.use("agg")
    yield
    for figure_number in pyplot.get_fignums():
        pyplot.figure(figure_number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def post():
    return pax.importance(PROBLEM, Y, key=KEY, num_draws=20_000, keep=20_000)


def get_band_bounds(band):
    x, y = band.get_paths()[0].vertices.T
    return np.array(
        [[y[x == coordinate].min(), y[x == coordinate].max()] for coordinate in np.unique(x)]
    ).T


def test_import_does_not_load_lazy_dependencies():
    lazy_modules = {
        "matplotlib",
        "arviz",
        "xarray",
        "numpyro",
        "optax",
        "scipy.special",
        "scipy.linalg",
    }
    code = f"import sys, posterax; sys.exit(list({lazy_modules} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_band_sorts_unordered_grid(post):
    provided_ax = pyplot.subplots()[1]
    ax = plot.band(post, [5, 1, 3], truth=Y, draws=4, ax=provided_ax)
    mean = Y[[1, 2, 0]] / 2
    assert ax is provided_ax and len(ax.lines) == 6
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [[1, 3, 5], mean], atol=0.04)
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), 2 * mean)
    np.testing.assert_allclose(
        get_band_bounds(ax.collections[0]), [mean - Z_95 * STD, mean + Z_95 * STD], atol=0.1
    )


def test_data_fit_draws_signal_and_predictive_bands(post):
    ax = plot.data_fit(post, PROBLEM, Y, key=KEY)
    for band, std in zip(ax.collections, (STD, 1.5**0.5), strict=True):
        np.testing.assert_allclose(
            get_band_bounds(band), Y / 2 + [[-Z_95 * std], [Z_95 * std]], atol=0.2
        )
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), Y)


def test_field_draws_truth_mean_and_std():
    mean = np.arange(6.0).reshape(2, 3)
    axes = plot.field(pax.Ensemble([0 * mean, 2 * mean]), truth=-mean, extent=(0, 3, 0, 2))
    images = [ax.images[0] for ax in axes]
    np.testing.assert_allclose([image.get_array() for image in images], [-mean, mean, mean])
    assert images[0].get_clim() == images[1].get_clim() == (-5, 5)


def test_marginals_and_pairs_use_weights(post):
    axes = plot.marginals(post, ["x[2]", "x[0]"], truth=Y)
    assert [ax.get_xlabel() for ax in axes] == ["x[2]", "x[0]"]
    density, edges, _ = axes[1].patches[0].get_data()
    np.testing.assert_allclose(
        density, stats.norm(1, STD).pdf((edges[1:] + edges[:-1]) / 2), atol=0.1
    )
    assert axes[0].lines[0].get_xdata()[0] == -1
    scatter = plot.pairs(post, truth=Y)[2, 0].collections[0]
    centre = np.average(scatter.get_offsets(), 0, scatter.get_sizes())
    np.testing.assert_allclose(centre, [1, -0.5], atol=0.05)
    assert len(plot.marginals(pax.Ensemble({"a": [[1] * 4] * 2, "b": [1, 2]}))) == 5


@pytest.mark.parametrize(("centre", "std"), [(0.002, 1e-4), (0.002, 1e-3), (-3e5, 2e4)])
def test_tick_labels_do_not_overlap(centre, std):
    draws = pax.Ensemble(np.random.default_rng(0).normal(centre, std, (500, 2)))
    for ax in plot.pairs(draws)[1]:
        ax.figure.canvas.draw()
        low, high = ax.get_xlim()
        labels = [label for label in ax.get_xticklabels() if low <= label.get_position()[0] <= high]
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 2 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_weights_accepts_collapsed_run():
    failed = pax.importance(PROBLEM, 5 * Y, key=KEY, num_draws=20_000, keep=20_000, throw=False)
    x = np.asarray(PROBLEM.prior.sample(KEY, 20_000), float)
    weights = np.sort(stats.norm(5 * Y).pdf(x).prod(axis=1))[::-1]
    plotted_weights = plot.weights(failed).lines[0].get_ydata()
    np.testing.assert_allclose(plotted_weights[:20], weights[:20] / weights.sum(), 1e-3)
    with pytest.raises(pax.InferenceError, match="collapsed"):
        plot.band(failed)
    ax = plot.weights(pax.Ensemble([1, 2], np.log([1, 3])), ax=pyplot.subplots()[1])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.75, 0.25], 1e-6)


def test_ess_histogram_counts_failed_rows():
    x = np.random.default_rng(0).normal(size=(5000, 1))
    batch = pax.weigh(x, x, pax.noise.Gaussian(0.5), [[1], [40], [-1]], throw=False)
    assert [bars.datavalues.sum() for bars in plot.ess(batch).containers] == [2, 1]


@pytest.mark.thorough
def test_series_stops_at_failed_step():
    transition = filtering.Transition(lambda x, t: x, pax.noise.Gaussian(0.1))
    model = pax.StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, pax.noise.Gaussian(1))
    ys = jnp.array([2.0, 1.0, 90.0, 0.0])
    failed = pax.particle_filter(model, ys, key=KEY, num_particles=8192, throw=False)
    ax = plot.series(failed, 10 + np.arange(4), data=ys)
    np.testing.assert_allclose(
        get_band_bounds(ax.collections[0])[:, 0], [1 - Z_95 * STD, 1 + Z_95 * STD], atol=0.08
    )
    assert np.isnan(ax.lines[1].get_ydata()[2:]).all() and ax.lines[-1].get_xdata()[0] == 12
    ess_values = plot.ess(failed, ax=pyplot.subplots()[1]).lines[0].get_ydata()
    np.testing.assert_allclose(ess_values[0] / 8192, 3**0.5 / 2 * np.exp(-4 / 6), 0.05)


@pytest.mark.thorough
def test_convergence_plots_change_in_log_evidence():
    def build(terms):
        prior = pax.priors.Normal(0, 1 / np.arange(1, terms + 1))
        return pax.Problem(prior, jnp.sum, pax.noise.Gaussian(1))

    ax = plot.convergence(pax.convergence(build, [1, 2, 4], 4.0, key=KEY, f=jnp.sum))
    variances = 1 + np.cumsum(1 / np.arange(1, 5) ** 2)[[0, 1, 3]]
    (line,) = (line for line in ax.lines if line.get_label() == "log evidence")
    changes = np.diff(stats.norm(0, variances**0.5).logpdf(4))
    np.testing.assert_allclose(line.get_xydata().T, [[2, 4], changes], 1e-3)


@pytest.mark.parametrize(
    ("plot_fn", "message"),
    [
        (lambda post: plot.band(post, [1, 2]), "grid has shape"),
        (lambda post: plot.band(post, truth=[1, 2]), "truth has shape"),
        (plot.field, "2-D field"),
        (lambda post: plot.marginals(post, ["y"]), "no 'y'"),
        (lambda post: plot.marginals(post, truth=[1, 2]), "truth has the shapes"),
        (lambda post: plot.pairs(post, axes=pyplot.subplots(2)[1]), "expected 9"),
        (lambda _: plot.pairs(pax.Ensemble(np.eye(30))), "too many"),
        (lambda _: plot.data_fit(pax.Ensemble([1, 2]), PROBLEM, Y), "solve without f"),
        (plot.ess, "plot.weights"),
        (plot.series, "filter"),
    ],
)
def test_plots_reject_invalid_input(post, plot_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plot_fn(post)
