"""Interoperability with the arrays, distributions and solvers of other libraries."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import posterax as pax
from posterax.inference.table import eager_driver
from posterax.utils import validation
from tests.inference import tables
from tests.inference.problems import KEY, SCALAR_PROBLEM

MASKED = np.ma.array([[1.0, -9999.0], [3.0, 4.0]], mask=[[0, 1], [0, 0]], fill_value=-9999)
SIGNALS, VALUES = tables.make_table(20_003)
YS = tables.sample_observations(SIGNALS, 40, 0.3)
NOISE = pax.noise.Gaussian(0.5)


@pytest.fixture
def dataset(tmp_path):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "data.nc", "w") as dataset:
        yield dataset


def create_variable(dataset, name, array, **options):
    dimensions = [dataset.createDimension(f"{name}{i}", n) for i, n in enumerate(array.shape)]
    variable = dataset.createVariable(name, array.dtype, dimensions, **options)
    variable[:] = array
    return variable


def test_masked_entries_become_nan_for_every_container(dataset, tmp_path):
    import dask.array
    import h5py
    import pandas as pd
    import xarray as xr
    import zarr

    expected, grid = MASKED.filled(np.nan), np.linspace(-5, 9, 4001)
    lazy = dask.array.from_array(MASKED, chunks=1)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        containers = [
            create_variable(dataset, "y", MASKED, fill_value=-9999),
            lazy,
            xr.DataArray(lazy),
            xr.DataArray(MASKED),
            list(MASKED),
            [[1, np.ma.masked], (3, 4)],
            MASKED.astype(">i4"),
            pd.DataFrame({"a": [1, 3], "b": pd.array([None, 4], "Int64")}),
            file.create_dataset("y", data=expected, dtype=">f8"),
            zarr.array(expected),
        ]
        for ys in containers:
            assert_array_equal(validation.as_observations("y", ys), expected)
            post = pax.weigh(np.stack([grid, grid], 1), grid, NOISE, ys)
            assert_allclose(post.mean, [1, 3.5], atol=1e-4)


def test_pandas_columns_are_read_by_position():
    import pandas as pd

    grid = np.linspace(-4, 4, 2001)
    column = pd.Series(grid, index=grid[::-1], dtype="Float64")
    assert_allclose(pax.weigh(column, column, NOISE, 1.0, keep=5).mean, 1, atol=1e-4)


@pytest.mark.thorough
def test_source_is_read_from_one_thread_at_a_time(monkeypatch):
    monkeypatch.setattr(eager_driver, "_BLOCK_ELEMENTS", 15_000)
    lock = threading.Lock()

    class Source:
        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype

        def __getitem__(self, index):
            assert lock.acquire(blocking=False), "two reads overlap"
            time.sleep(0.002)
            lock.release()
            return self.array[index]

    post = pax.weigh(Source(SIGNALS), Source(VALUES), NOISE, YS)
    assert_array_equal(post.mean, pax.weigh(SIGNALS, VALUES, NOISE, YS).mean)


@pytest.mark.thorough
def test_weigh_reads_compressed_netcdf_variables(dataset):
    signals = np.random.default_rng(0).normal(size=(400_000, 8)).astype(np.float32)
    variable = create_variable(dataset, "signals", signals, zlib=True)
    ys = 0.1 * signals[:200]
    post = pax.weigh(variable, variable, SCALAR_PROBLEM.noise, ys)
    assert np.all(abs(post.mean - ys / 2) < 5.5 * post.mcse)


@pytest.mark.thorough
def test_big_endian_arrays_are_accepted():
    values = VALUES.astype(">f4")
    post = pax.weigh(SIGNALS.astype(">f8"), values, NOISE, YS, keep=5)
    assert_allclose(post.mean, pax.weigh(SIGNALS, VALUES, NOISE, YS, keep=5).mean, atol=1e-5)
    assert_allclose(pax.Ensemble(values).mean, VALUES.mean(axis=0), atol=1e-5)


def test_weigh_rejects_ambiguous_scale_shape():
    grid, ys, scale = np.linspace(-4, 4, 2001), np.eye(2), np.array([0.3, 0.6])
    signals = np.stack([grid, grid], 1)
    with pytest.raises(ValueError, match=r"\(1, 2\) for a scale for each channel, or \(2, 1\)"):
        pax.weigh(signals, grid, pax.noise.Gaussian(scale), ys)
    for reshaped_scale, expected in (scale[None], [0.8, 0.2]), (scale[:, None], [0.5, 0.5]):
        post = pax.weigh(signals, grid, pax.noise.Gaussian(reshaped_scale), ys)
        assert_allclose(post.mean, expected, atol=1e-4)


def test_from_numpyro_supports_transformed_and_expanded_noise():
    import numpyro.distributions as dist
    from scipy import stats

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        shift = dist.transforms.AffineTransform(-1.0, 1.0)
        shifted = pax.noise.from_numpyro(dist.TransformedDistribution(dist.Exponential(1.0), shift))
        expanded = pax.noise.from_numpyro(dist.Logistic(0, jnp.array([1.0, 2.0])).expand((3, 2)))
    assert shifted.log_density(-3.0, 0.0) == -np.inf and shifted.log_density(1.0, 0.0) == -2
    y = expanded.sample(KEY, np.zeros((3, 2)))
    expected = stats.logistic.logpdf(y, scale=[1, 2]).sum()
    assert np.unique(y).size == 6
    assert_allclose(expanded.log_density(y, np.zeros((3, 2))), expected, rtol=1e-5)


@pytest.mark.sweep
def test_methods_run_under_an_ambient_mesh():
    transition = pax.filtering.Transition(lambda x, t: x, NOISE)
    model = pax.StateSpaceModel(
        SCALAR_PROBLEM.prior, transition, SCALAR_PROBLEM.forward, SCALAR_PROBLEM.noise
    )
    grid = np.linspace(-4, 5, 2001)
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        posts = [
            pax.importance(SCALAR_PROBLEM, 1.0, key=KEY, num_draws=10**5),
            pax.solve(SCALAR_PROBLEM, 1.0, key=KEY, method="tempering"),
            pax.weigh(grid, grid, NOISE, [0.5, 0.5, 0.5]),
            pax.particle_filter(model, [1.0], key=KEY, num_particles=4096),
        ]
    assert all(np.all(abs(post.mean - 0.5) < 4 * post.mcse) for post in posts)


@pytest.mark.thorough
def test_black_box_keeps_float64_inside_enable_x64():
    with jax.enable_x64(True):
        box = pax.BlackBox(lambda x: 1 + 1e-12 * x, ())
        problem = pax.Problem(pax.priors.Normal(), box, pax.noise.Gaussian(1e-12))
        post = pax.importance(problem, 1 + 1e-12, key=KEY, num_draws=10**4)
        assert abs(post.mean - 0.5) < 4 * post.mcse


@pytest.mark.thorough
def test_sizes_are_bounded_or_rejected():
    first, second = (
        pax.importance(SCALAR_PROBLEM, 1.0, key=key, num_draws=1e4, keep=2e8)
        for key in jax.random.split(KEY)
    )
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(first)) < 10**6
    assert len(first.draws) == 10**4 and len(first.merge(second).draws) == 2 * 10**4
    model = pax.StateSpaceModel(
        SCALAR_PROBLEM.prior, lambda key, x, t: x, SCALAR_PROBLEM.forward, NOISE
    )
    for call in (
        lambda: SCALAR_PROBLEM.tabulate(KEY, 1e12),
        lambda: pax.particle_filter(model, [0.0], key=KEY, num_particles=1e12),
        lambda: pax.solve(SCALAR_PROBLEM, 1.0, key=KEY, num_particles=1e12),
        lambda: pax.solve(SCALAR_PROBLEM, 1.0, key=KEY, keep=2e8),
    ):
        with pytest.raises(ValueError, match=r"must be at most [\d,]+, got"):
            call()


@pytest.mark.thorough
def test_laplace_approximation_supports_default_diffrax_adjoint():
    import diffrax

    times = np.float32([0.5, 1.0, 2.0])

    def solve_ode(x):
        term = diffrax.ODETerm(lambda t, y, args: -jnp.exp(x[0]) * y)
        saveat = diffrax.SaveAt(ts=times)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, 2 + x[1], saveat=saveat).ys

    def solve_exactly(x):
        return (2 + x[1]) * jnp.exp(-jnp.exp(x[0]) * times)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        actual, expected = (
            pax.laplace_approximation(
                pax.Problem(pax.priors.Normal(size=2), forward, pax.noise.Gaussian(0.01)),
                [1.2, 0.75, 0.26],
                key=KEY,
            )
            for forward in (solve_ode, solve_exactly)
        )
    assert_allclose(actual.log_evidence, expected.log_evidence, atol=0.01)
    assert_allclose(actual.draws.std, expected.draws.std, rtol=0.01)
