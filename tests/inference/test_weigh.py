"""`weigh` on concrete arrays: estimates against brute force, lazy inputs and input validation."""

import chex
import h5py
import jax
import numpy as np
import pytest
from scipy import special, stats

import posterax as pax
from tests import references
from tests.inference import tables
from tests.inference.problems import (
    KEY,
    NONLINEAR_Y,
    build_nonlinear_problem,
    compute_nonlinear_reference,
)
from tests.noise.catalogue import NOISES

SIGNALS, VALUES = tables.make_table(5003)
YS = tables.sample_observations(SIGNALS, 21, 0.5)
YS_WITH_MISSING = np.where(np.arange(YS.size).reshape(YS.shape) % 7 == 2, np.nan, YS)
NOISE = pax.noise.Gaussian(0.5)
EXPECTED = tables.compute_estimates(
    tables.compute_log_likelihoods(tables.normal_log_density, SIGNALS, YS, 0.5), VALUES
)
NOISE_MODELS = {
    "gaussian": (pax.noise.Gaussian, tables.normal_log_density),
    "laplace": (pax.noise.Laplace, tables.laplace_log_density),
    "cauchy": (lambda scale: pax.noise.SubGaussian(1, scale), tables.cauchy_log_density),
}


def compute_reference(noise_case, ys):
    is_observed = ~np.isnan(ys)
    log_likelihoods = (
        noise_case.log_density((y - SIGNALS)[:, mask], mask)
        for y, mask in zip(ys, is_observed, strict=True)
    )
    return tables.compute_estimates(log_likelihoods, VALUES)


@pytest.mark.sweep
@pytest.mark.parametrize("noise_case", NOISES.values(), ids=NOISES)
def test_every_noise_model_matches_brute_force_with_missing_values(noise_case):
    ys = YS_WITH_MISSING if (True, False, True) in noise_case.observed_masks else YS
    posterior = pax.weigh(SIGNALS, VALUES, noise_case.build(), ys)
    expected = compute_reference(noise_case, ys)
    tables.assert_estimates_close(posterior, expected, 1e-3)
    np.testing.assert_allclose(posterior.log_evidence_se, expected["log_evidence_se"], rtol=5e-3)
    assert (posterior.num_draws == len(SIGNALS)).all()


@pytest.mark.parametrize("name", ["gaussian", "stable-1"])
def test_float64_matches_brute_force(name, float64):
    posterior = pax.weigh(SIGNALS, VALUES, NOISES[name].build(), YS)
    assert posterior.mean.dtype == np.float64
    tables.assert_estimates_close(posterior, compute_reference(NOISES[name], YS), 1e-8)


@pytest.mark.parametrize("name", NOISE_MODELS)
def test_per_observation_and_per_channel_scales_match_brute_force(name):
    build_noise, log_density = NOISE_MODELS[name]
    scale = np.random.default_rng(2).uniform(0.3, 2, YS.shape)
    for noise_scale in scale, scale[:, :1]:
        expected = tables.compute_estimates(
            tables.compute_log_likelihoods(log_density, SIGNALS, YS_WITH_MISSING, noise_scale),
            VALUES,
        )
        tables.assert_estimates_close(
            pax.weigh(SIGNALS, VALUES, build_noise(noise_scale), YS_WITH_MISSING), expected, 1e-3
        )


def test_single_observation_has_no_batch_axis_and_matches_reference_posterior():
    problem = build_nonlinear_problem(NOISES["laplace"].build())
    signals, values = problem.tabulate(KEY, 50_001)
    posterior = pax.weigh(signals, values, problem.noise, NONLINEAR_Y)
    chex.assert_shape([posterior.mean, posterior.ess], [(2,), ()])
    assert "weigh" in repr(posterior)
    references.assert_within_errors(posterior, compute_nonlinear_reference(NOISES["laplace"]))


def test_fully_missing_observation_returns_prior():
    posterior = pax.weigh(SIGNALS, VALUES, NOISE, np.vstack([np.full(3, np.nan), YS[1:]]))
    np.testing.assert_allclose(posterior.mean[0], VALUES.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose([posterior.log_evidence[0], posterior.best_misfit[0]], 0, atol=1e-5)


@pytest.mark.parametrize("observation_count", [1, 21])
def test_log_weights_match_brute_force(observation_count):
    log_weights = np.where(VALUES[:, 1] > 0.7, -np.inf, 2 * VALUES[:, 0] - 1e9)
    ys = YS[:observation_count]
    posterior = pax.weigh(SIGNALS, VALUES, NOISE, ys, log_weights=log_weights)
    rows = tables.compute_log_likelihoods(tables.normal_log_density, SIGNALS, ys, 0.5)
    log_likelihoods = np.array(list(rows))
    expected = tables.compute_estimates(log_likelihoods, VALUES, log_weights)
    tables.assert_estimates_close(posterior, expected, 1e-3)
    posterior_weights = special.softmax(log_likelihoods + log_weights, axis=1)
    expected_se = np.linalg.norm(posterior_weights - special.softmax(log_weights), axis=1)
    np.testing.assert_allclose(posterior.log_evidence_se, expected_se, rtol=1e-3)
    misfits = (((ys[:, None] - SIGNALS[log_weights > -np.inf]) / 0.5) ** 2).sum(axis=-1)
    np.testing.assert_allclose(posterior.best_misfit, misfits.min(axis=1), atol=1e-4)


def test_dict_values_and_class_labels_match_brute_force():
    labels = np.digitize(VALUES[:, 0], [-0.3, 0.4])
    values = {"x": VALUES, "first": VALUES[:, 0], "kind": pax.classes(labels, 3)}
    posterior = pax.weigh(SIGNALS, values, NOISE, YS)
    log_likelihoods = tables.compute_log_likelihoods(tables.normal_log_density, SIGNALS, YS, 0.5)
    np.testing.assert_allclose(
        posterior.mean["kind"],
        tables.compute_estimates(log_likelihoods, np.eye(3)[labels])["mean"],
        atol=1e-5,
    )
    np.testing.assert_allclose(posterior.mean["x"], EXPECTED["mean"], atol=1e-5)
    np.testing.assert_allclose(posterior.std["first"], EXPECTED["std"][:, 0], atol=1e-5)


def test_weigh_accepts_matrix_and_scalar_signals():
    posterior = pax.weigh(SIGNALS[:, None], VALUES, NOISE, YS[:, None])
    tables.assert_estimates_close(posterior, EXPECTED, 1e-3)
    posterior = pax.weigh([0, 1, 2], [1, 2, 3], pax.noise.Laplace(1), 0, min_ess=1)
    np.testing.assert_allclose(
        [posterior.mean, posterior.mcse, posterior.ess], [1.42479, 0.346098, 1.958699], 1e-5
    )


@pytest.mark.thorough
@pytest.mark.parametrize("observation_count", [2, 21])
def test_kept_draws_are_distributed_by_weight(observation_count, small_blocks):
    posterior = pax.weigh(SIGNALS, VALUES, NOISE, YS[:observation_count], keep=4000, key=KEY)
    np.testing.assert_array_equal(
        posterior.draws.values, VALUES[posterior.indices].astype(np.float32)
    )
    log_likelihoods = tables.compute_log_likelihoods(
        tables.normal_log_density, SIGNALS, YS[:observation_count], 0.5
    )
    bins = np.digitize(VALUES[:, 0], [-0.3, 0, 0.3]) * 8 + np.arange(len(VALUES)) * 8 // len(VALUES)
    for log_weights, indices, median in zip(
        log_likelihoods, posterior.indices, posterior.quantile(0.5), strict=True
    ):
        weights = special.softmax(log_weights)
        observed = np.bincount(bins[indices], minlength=32)
        assert stats.chisquare(observed, 4000 * np.bincount(bins, weights)).pvalue > 1e-3
        assert abs(weights[VALUES[:, 1] <= median[1]].sum() - 0.5) < 0.04


@pytest.mark.thorough
def test_lazy_arrays_are_read_only_in_partial_slices(tmp_path, small_blocks):
    class SliceOnlyArray:
        def __init__(self, name, array):
            np.save(tmp_path / name, array)
            self.memmap = np.load(tmp_path / f"{name}.npy", mmap_mode="r")
            self.shape, self.dtype = array.shape, array.dtype

        def __getitem__(self, index):
            assert isinstance(index, slice) and len(self.memmap[index]) < len(self.memmap)
            return self.memmap[index]

    ys = np.tile(YS, (10, 1))
    signals, values = SliceOnlyArray("signals", SIGNALS), SliceOnlyArray("values", VALUES)
    posterior = pax.weigh(signals, values, NOISE, SliceOnlyArray("ys", ys), keep=3)
    tables.assert_estimates_close(jax.tree.map(lambda leaf: leaf[-21:], posterior), EXPECTED, 1e-3)
    np.testing.assert_array_equal(
        posterior.draws.values, VALUES[posterior.indices].astype(np.float32)
    )


def test_weigh_reads_hdf5_datasets(tmp_path):
    with h5py.File(tmp_path / "table.h5", "w") as file:
        file["signals"], file["values/x"], file["ys"] = SIGNALS, VALUES, YS
        posterior = pax.weigh(file["signals"], file["values"], NOISE, file["ys"])
    np.testing.assert_allclose(posterior.mean["x"], EXPECTED["mean"], atol=1e-5)


def test_new_data_and_scales_do_not_recompile(compilations):
    pax.weigh(SIGNALS, VALUES, NOISE, YS)
    compilations.clear()
    pax.weigh(SIGNALS[::-1], 2 * VALUES, pax.noise.Gaussian(0.7), YS + 0.1)
    assert not compilations


@pytest.mark.thorough
def test_failed_observations_do_not_affect_others():
    ys = YS.copy()
    ys[2, 0], ys[5], ys[7, 1] = np.inf, 300, 1e30
    with pytest.warns(pax.UnreliableWarning, match="3 of 21 rows") as warning_records:
        posterior = pax.weigh(SIGNALS, VALUES, NOISE, ys, keep=2)
    assert len(warning_records) == 1
    failed = np.array([2, 5, 7])
    assert posterior.status[failed].tolist() == [
        pax.Status.INVALID_INPUT,
        pax.Status.COLLAPSED,
        pax.Status.NO_LIVE_WEIGHT,
    ]
    assert np.isnan(posterior.mean[failed]).all()
    assert np.isnan(posterior.quantile(0.5)[failed]).all()
    assert (posterior.indices[failed] == -1).all()
    expected = (((300 - SIGNALS) / 0.5) ** 2).sum(axis=1).min()
    np.testing.assert_allclose(posterior.best_misfit[5], expected, rtol=1e-5)
    tables.assert_estimates_close(
        posterior, EXPECTED, 1e-3, selection=np.asarray(posterior.reliable)
    )
    with pytest.raises(pax.InferenceError, match="collapsed"):
        pax.weigh(SIGNALS, VALUES, NOISE, ys[5])


def copy_with_bad_entry(array, value):
    array = array.copy()
    array[4321, -1] = value
    return array


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"signals": copy_with_bad_entry(SIGNALS, np.nan)}, "signals must be finite.* row 4321"),
        ({"signals": copy_with_bad_entry(SIGNALS, np.nan), "ys": YS[0]}, "row 4321"),
        ({"signals": copy_with_bad_entry(SIGNALS, np.nan), "ys": [0, 0, np.nan]}, "row 4321"),
        ({"signals": copy_with_bad_entry(SIGNALS, np.inf), "ys": np.tile(YS, (9, 1))}, "row 4321"),
        ({"values": copy_with_bad_entry(VALUES, np.nan)}, "values must be finite.* row 4321"),
        ({"values": VALUES[1:]}, "expected 5003 rows"),
        ({"signals": SIGNALS[:0], "values": VALUES[:0]}, "not empty"),
        ({"ys": YS[:, :2]}, r"ys has shape \(21, 2\)"),
        ({"ys": YS[:0]}, "one or more rows"),
        ({"ys": [0, np.inf, 0]}, "ys must be finite"),
        ({"noise": pax.noise.Gaussian(np.ones(21))}, r"\(21, 1\) for each observation"),
        ({"noise": pax.noise.Gaussian(cov=np.eye(2))}, "cov has shape"),
        ({"log_weights": np.zeros(3)}, "log_weights has shape"),
        ({"log_weights": np.full(5003, np.nan)}, "log_weights must be finite"),
        ({"log_weights": np.full(5003, -np.inf)}, "all -inf"),
        ({"values": pax.classes(np.arange(5003), 4000)}, "from 0 to 3999"),
        ({"keep": -1}, "keep"),
    ],
)
def test_weigh_rejects_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        pax.weigh(**{"signals": SIGNALS, "values": VALUES, "noise": NOISE, "ys": YS} | overrides)
