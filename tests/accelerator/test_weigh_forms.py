"""Accelerator code paths of `weigh`, run on the default device, against float64 references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from scipy import special, stats

import posterax as pax
from posterax.inference.table import eager_driver
from posterax.inference.table.kd_tree import KDPartition
from tests import references
from tests.inference import tables
from tests.inference.test_weigh import NOISE, NOISE_MODELS, SIGNALS, VALUES, YS, YS_WITH_MISSING

pytestmark = pytest.mark.usefixtures("accelerator_forms")
thorough_param = partial(pytest.param, marks=pytest.mark.thorough)
ALL_NOISE_MODELS = NOISE_MODELS | {
    "student": (
        partial(pax.noise.StudentT, 3),
        lambda r: stats.multivariate_t(shape=np.eye(r.shape[1]), df=3).logpdf(r),
    ),
    "independent-t": (partial(pax.noise.IndependentT, 3), lambda r: stats.t(3).logpdf(r).sum(1)),
}


@pytest.mark.parametrize(
    ("name", "channel_count", "output_count"),
    [
        ("gaussian", 26, 3),  # fused
        ("cauchy", 3, 2),  # misfits by product, moments fused
        ("laplace", 50, 14),  # misfits in passes, moments by product
        thorough_param("gaussian", 61, 40),
        thorough_param("student", 40, 8),
        thorough_param("independent-t", 13, 1),
    ],
)
def test_each_kernel_matches_float64_with_missing_values_scales_and_weights(
    name, channel_count, output_count
):
    build_noise, log_density = ALL_NOISE_MODELS[name]
    rng = np.random.default_rng(0)
    signals, parameters = tables.make_table(70_001 if channel_count < 30 else 9001, channel_count)
    values = np.tanh(parameters @ rng.normal(size=(2, output_count))) + 100
    ys = tables.sample_observations(signals, 70, 0.5)
    ys[rng.random(ys.shape) < 0.2] = np.nan
    ys[:, 0] = signals[:70, 0]
    scale = rng.uniform(0.3, 0.6, ys.shape) * channel_count**0.5
    log_weights = np.where(parameters[:, 1] > 0.7, -np.inf, 3 * parameters[:, 0] - 1e9)
    posterior = pax.weigh(signals, values, build_noise(scale), ys, log_weights=log_weights)
    log_likelihoods = tables.compute_log_likelihoods(log_density, signals, ys[::9], scale[::9])
    tables.assert_estimates_close(
        posterior.row(slice(0, None, 9)),
        tables.compute_estimates(log_likelihoods, values, log_weights),
        1e-3,
    )
    residuals = np.nan_to_num((ys[0] - signals[log_weights > -np.inf]) / scale[0])
    min_misfit = np.sum(build_noise(1).penalty(jnp.asarray(residuals, float)), axis=1).min()
    np.testing.assert_allclose(posterior.best_misfit[0], min_misfit, rtol=1e-4, atol=1e-4)


def test_wide_value_range_and_narrow_posterior_need_no_refinement(monkeypatch):
    signals, parameters = tables.make_table(100_003, channel_count=6, parameter_count=1)
    values = np.column_stack([parameters, 10 ** (9 * parameters), 1e-25 * parameters])
    ys = tables.sample_observations(signals, 21, 1e-3)
    monkeypatch.setattr(eager_driver, "REFINEMENT_PASSES", 0)
    posterior = pax.weigh(signals, values, pax.noise.Gaussian(1e-3), ys, min_ess=3)
    log_likelihoods = tables.compute_log_likelihoods(tables.normal_log_density, signals, ys, 1e-3)
    tables.assert_estimates_close(posterior, tables.compute_estimates(log_likelihoods, values))


@pytest.mark.thorough
def test_outlier_is_refined_and_failed_observation_is_isolated(multiple_blocks):
    ys, clipped = YS.copy(), YS.copy()
    ys[::2, 0], clipped[::2, 0], ys[1, 1] = 1e6, 2, np.inf
    posterior = pax.weigh(SIGNALS, VALUES, pax.noise.Laplace(0.5), ys, throw=False)
    expected = tables.compute_estimates(
        tables.compute_log_likelihoods(tables.laplace_log_density, SIGNALS, clipped, 0.5), VALUES
    )
    expected["log_evidence"] -= abs(ys - clipped).sum(axis=1) / 0.5
    assert np.flatnonzero(posterior.status).tolist() == [1]
    tables.assert_estimates_close(posterior, expected, selection=np.asarray(posterior.reliable))


@pytest.mark.thorough
def test_kept_draws_are_distributed_by_weight(multiple_blocks):
    """Binning by row index modulo 16 tests the sampling within a group of rows."""
    log_weights = 0.2 * (np.arange(len(SIGNALS)) % 16)
    posterior = pax.weigh(SIGNALS, VALUES, NOISE, YS, log_weights=log_weights, keep=4000)
    np.testing.assert_array_equal(
        posterior.draws.values, VALUES[posterior.indices].astype(np.float32)
    )
    row_indices, value_bins = np.arange(len(SIGNALS)), np.digitize(VALUES[:, 0], [-0.3, 0, 0.3])
    for bins in row_indices % 16, value_bins * 8 + row_indices * 8 // row_indices.size:
        log_likelihoods = tables.compute_log_likelihoods(
            tables.normal_log_density, SIGNALS, YS, 0.5
        )
        for log_likelihood, indices in zip(
            log_likelihoods, np.asarray(posterior.indices), strict=True
        ):
            expected = 4000 * np.bincount(bins, special.softmax(log_likelihood + log_weights))
            observed = np.bincount(bins[indices], minlength=expected.size)
            assert stats.chisquare(observed, expected).pvalue > 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", NOISE_MODELS)
def test_value_and_gradient_under_jit_match_float64(name):
    build_noise, log_density = NOISE_MODELS[name]
    ys, direction = YS_WITH_MISSING[:5], np.random.default_rng(3).normal(size=SIGNALS.shape)

    def compute_sum(signals, scale):
        posterior = pax.weigh(signals, VALUES, build_noise(scale), ys)
        return posterior.log_evidence.sum() + posterior.mean.sum() + posterior.std.sum()

    def compute_reference(step):
        log_likelihoods = tables.compute_log_likelihoods(
            log_density, SIGNALS + step * direction, ys, 0.5 + step
        )
        result = tables.compute_estimates(log_likelihoods, VALUES)
        return sum(result[field].sum() for field in ("log_evidence", "mean", "std"))

    value_and_grad = jax.jit(jax.value_and_grad(compute_sum, (0, 1)))
    value, (signal_gradient, scale_gradient) = value_and_grad(SIGNALS, 0.5)
    expected = (compute_reference(1e-6) - compute_reference(-1e-6)) / 2e-6
    np.testing.assert_allclose(value, compute_reference(0), rtol=1e-4)
    np.testing.assert_allclose(
        np.sum(signal_gradient * direction) + scale_gradient, expected, rtol=5e-3
    )


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [jax.jit, partial(jax.jvp, primals=(1.0,), tangents=(1.0,))])
def test_transformation_may_close_over_device_arrays(transform):
    signals, values, ys = (jnp.asarray(array, float) for array in (SIGNALS, VALUES, YS))
    labels, cov = jnp.asarray(VALUES[:, 0] > 0, jnp.int32), references.make_covariance(3) / 4
    noise, log_weights = pax.noise.Gaussian(cov=cov), values[:, 0]

    def compute_mean(factor):
        outputs = factor * values, pax.classes(labels, 2)
        return pax.weigh(signals, outputs, noise, ys, log_weights=log_weights).mean[0]

    mean = transform(compute_mean)(1.0) if transform is jax.jit else transform(compute_mean)[1]
    log_likelihoods = (stats.multivariate_normal(y, cov).logpdf(SIGNALS) for y in YS)
    np.testing.assert_allclose(
        mean, tables.compute_estimates(log_likelihoods, VALUES, VALUES[:, 0])["mean"], atol=1e-4
    )


@pytest.mark.thorough
def test_device_arrays_are_not_copied_to_the_host(monkeypatch, multiple_blocks):
    """The host may read the sample of 256 rows, and one scalar for each observation."""
    cov = references.make_covariance(3) / 4
    arrays = [jnp.asarray(array, float) for array in (SIGNALS, VALUES, np.tile(YS, (20, 1)))]
    noise, log_weights, sizes = pax.noise.Gaussian(cov=cov), jnp.asarray(VALUES[:, 0], float), []

    def record_size(convert):
        def wrapper(array, *args, **kwargs):
            sizes.append(array.size if isinstance(array, ArrayImpl) else 0)
            return convert(array, *args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", record_size(np.asarray))
        patch.setattr(ArrayImpl, "__array__", record_size(ArrayImpl.__array__))
        posterior = pax.weigh(*arrays[:2], noise, arrays[2], log_weights=log_weights, keep=3)
    assert max(sizes) == 256 * 3
    log_likelihoods = (stats.multivariate_normal(y, cov).logpdf(SIGNALS) for y in YS)
    tables.assert_estimates_close(
        posterior.row(slice(21)),
        tables.compute_estimates(log_likelihoods, VALUES, VALUES[:, 0]),
        1e-3,
    )


@pytest.mark.parametrize(
    ("name", "message"), [("signals", "row 4321"), ("values", "row 4321"), ("log_weights", "NaN")]
)
def test_weigh_rejects_non_finite_device_array(name, message):
    arrays = {"signals": SIGNALS, "values": VALUES, "log_weights": VALUES[:, 0]}
    arrays = {key: jnp.asarray(array, float) for key, array in arrays.items()}
    arrays[name] = arrays[name].at[4321].set(jnp.nan)
    with pytest.raises(ValueError, match=f"{name} must be finite.*{message}"):
        pax.weigh(noise=NOISE, ys=YS, **arrays)


def test_device_kd_order_sorts_collinear_points_by_leaf_and_puts_overlap_last():
    points = np.outer(np.random.default_rng(0).permutation(1000) - 500, [1, 2]).astype(np.float32)
    order = KDPartition.from_sample(points, np.ones(2)).compute_order(jnp.asarray(points), 960, 64)
    assert sorted(order[:960].tolist()) == list(range(960))
    leaves = np.sort(points[order[:960], 0].reshape(-1, 64))
    assert np.array_equal(np.sort(leaves, axis=0).ravel(), np.sort(points[:960, 0]))


@pytest.mark.thorough
def test_large_memmap_table_is_sorted_on_device(tmp_path, monkeypatch):
    signals, values = tables.make_table(10**6, channel_count=6, parameter_count=1)
    np.save(tmp_path / "signals.npy", np.float32(signals))
    memmap, ys = (
        np.load(tmp_path / "signals.npy", "r"),
        tables.sample_observations(signals, 2100, 1e-3),
    )
    monkeypatch.setattr("posterax.runtime.platform._get_memory_bytes", lambda: 2**32)
    monkeypatch.setattr(eager_driver, "_BLOCK_ELEMENTS", 2**20)
    sort, sorted_lengths = KDPartition._sort_by_level, []
    monkeypatch.setattr(
        KDPartition,
        "_sort_by_level",
        lambda self, points, *rest: sorted_lengths.append(len(points)) or sort(self, points, *rest),
    )
    posterior = pax.weigh(memmap, values, pax.noise.Gaussian(1e-3), ys, keep=20)
    assert max(sorted_lengths) >= 500_000
    log_likelihoods = tables.compute_log_likelihoods(
        tables.normal_log_density, np.float64(memmap), ys[::300], 1e-3
    )
    tables.assert_estimates_close(
        posterior.row(slice(0, None, 300)), tables.compute_estimates(log_likelihoods, values)
    )
    assert np.median(abs(posterior.draws.mean - posterior.mean) / posterior.std) < 0.3
