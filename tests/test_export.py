"""Tests of the conversions to xarray and ArviZ, including NetCDF round trips."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import posterax as pax
from posterax import filtering

KEY = jax.random.key(0)
PRIOR = pax.priors.Joint(level=pax.priors.Normal(), shape=pax.priors.Normal(size=(2, 3)))
PROBLEM = pax.Problem(PRIOR, lambda x: x["level"], pax.noise.Gaussian(0.5))
LABELS = {"dims": {"shape": ["side", "depth"]}, "coords": {"depth": [5.0, 10.0, 20.0]}}
MEAN, STD = 0.8, 0.2**0.5  # of the level, given y = 1


@pytest.fixture(scope="module")
def post():
    return pax.importance(PROBLEM, 1.0, key=KEY, num_draws=4000)


def round_trip_netcdf(data, directory):
    data.to_netcdf(directory / "result.nc", engine="h5netcdf")
    return xarray.load_dataset(directory / "result.nc", engine="h5netcdf")


def test_to_xarray_labels_dimensions_and_round_trips_netcdf(post, tmp_path):
    data = pax.to_xarray(post, **LABELS)
    xarray.testing.assert_identical(round_trip_netcdf(data, tmp_path), data)
    assert data["shape"].dims == ("draw", "side", "depth") and data.attrs["method"] == "importance"
    np.testing.assert_array_equal(data.shape_mcse.sel(depth=10), post.mcse["shape"][:, 1])
    assert data.reliable and data.num_draws == 4000 and data.log_evidence == post.log_evidence
    assert abs(data.level.weighted(np.exp(data.log_weight)).mean() - MEAN) < 0.05


def test_to_arviz_applies_weights_and_stores_diagnostics(post, tmp_path):
    data = pax.to_arviz(post, **LABELS)
    summary = arviz.summary(data, var_names="level", kind="stats")
    np.testing.assert_allclose(summary[["mean", "sd"]].to_numpy(float)[0], [MEAN, STD], atol=0.05)
    assert data.posterior["shape"].dims == ("chain", "draw", "side", "depth")
    data.to_netcdf(str(tmp_path / "draws.nc"))
    loaded = arviz.from_netcdf(str(tmp_path / "draws.nc"))
    assert loaded.posterior.attrs["ess"] == post.ess
    assert loaded.posterior.attrs["log_evidence"] == post.log_evidence
    np.testing.assert_array_equal(loaded["estimates"]["level_mcse"], post.mcse["level"])


def test_resampling_preserves_mean_and_does_not_inflate_ess(post):
    data = pax.to_arviz(pax.Ensemble([0, 10], np.log([0.9, 0.1])))
    np.testing.assert_allclose(data.posterior["x"].mean(), 1, atol=0.011)
    oversampled = pax.to_arviz(post, num_draws=50_000)
    assert arviz.ess(oversampled, var_names=["level"])["level"] < 1.5 * post.ess


@pytest.mark.thorough
def test_batch_export_preserves_rows_and_statuses(tmp_path):
    x = np.random.default_rng(0).normal(size=(5000, 1))
    batch = pax.weigh(x, x, pax.noise.Gaussian(0.5), [[1], [40], [-1]], keep=500, throw=False)
    data = round_trip_netcdf(
        pax.to_xarray(batch, dims="site", coords={"row": list("abc")}), tmp_path
    )
    assert data.x.dims == ("row", "draw", "site") and data.best_misfit.dims == ("row",)
    assert data.status.flag_meanings.split()[int(data.status.sel(row="b"))] == "COLLAPSED"
    with pytest.warns(pax.UnreliableWarning):
        means = pax.to_arviz(batch).posterior["x"].mean(["chain", "draw"], skipna=False)
    np.testing.assert_allclose(means[:, 0], [MEAN, np.nan, -MEAN], atol=0.08)
    with pytest.raises(pax.InferenceError, match="collapsed"):
        pax.to_arviz(batch.row(1))
    with pytest.raises(IndexError):
        batch.row(3)


@pytest.mark.thorough
def test_series_export_has_step_dimension():
    transition = filtering.Transition(0.9 * np.eye(2), pax.noise.Gaussian(0.5))
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=2), transition, np.eye(2), pax.noise.Gaussian(1)
    )
    ys = jnp.ones((5, 2))
    state, filtered = filtering.step(filtering.init(model, key=KEY, num_particles=2048), ys)
    data = pax.to_xarray(filtered, dims=["axis"])
    assert data.x_mean.dims == ("step", "axis") and data.x.dims == ("draw", "axis")
    assert data.ess.dims == ("step",) and not data.log_evidence.dims
    assert pax.to_xarray(filtering.forecast(state, 2)).step.values.tolist() == [5, 6]
    smoothed = filtering.kalman_smoother(model, ys)
    paths = pax.to_arviz(smoothed, dims=["axis"]).posterior["x"]
    assert paths.dims == ("chain", "draw", "step", "axis")
    np.testing.assert_allclose(paths.mean(["chain", "draw"]), smoothed.mean, atol=0.06)


@pytest.mark.parametrize(
    ("values", "labels", "message"),
    [
        ({"a": [1, 2], "a_mean": [3, 4]}, {}, "a_mean.*twice"),
        ({"draw": [1, 2]}, {}, "draw.*twice"),
        ([[1, 2]], {"dims": ["one", "two"]}, "numbers of axes"),
        ([[1, 2]], {"dims": {"y": ["one"]}}, "'y'"),
        ([[1, 2]], {"coords": {"depth": [1, 2]}}, "depth.*dimensions"),
    ],
)
def test_to_xarray_rejects_invalid_names(values, labels, message):
    with pytest.raises(ValueError, match=message):
        pax.to_xarray(pax.Ensemble(values), **labels)
