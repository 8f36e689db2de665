"""Lag detection: the particle filter's errors are calibrated, or it fails at the lag's onset."""

import jax
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from posterax import filtering
from tests.inference.problems import KEY, identity

STEPS = np.arange(40)
GRID = np.linspace(-6, 10, 1601)
NOISES = {
    "gaussian": (pax.noise.Gaussian(0.5), stats.norm(0, 0.5)),
    "laplace": (pax.noise.Laplace(0.4), stats.laplace(0, 0.4)),
}
SCENARIOS = {
    "shift": [size * (STEPS >= 20) for size in (0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 3, 5)],
    "trend": [slope * STEPS for slope in (0.02, 0.05, 0.08, 0.1, 0.12, 0.15, 0.2)],
    "outlier": [size * (STEPS == 20) for size in (1, 2, 3, 4, 5, 6, 8)],
}
RANDOM_WALK = filtering.Transition(lambda x, t: x, pax.noise.Gaussian(0.1))


def build_model(noise="gaussian"):
    return pax.StateSpaceModel(pax.priors.Normal(), RANDOM_WALK, identity, NOISES[noise][0])


def filter_on_grid(ys, noise="gaussian"):
    """Compute the filtered means and the log evidence, in float64."""
    spacing = GRID[1] - GRID[0]
    kernel = stats.norm.pdf(GRID[:, None], GRID, 0.1) * spacing
    masses, means, log_evidence = stats.norm.pdf(GRID) * spacing, [], 0
    for y in ys:
        masses = masses * NOISES[noise][1].pdf(y - GRID)
        log_evidence += np.log(masses.sum())
        masses /= masses.sum()
        means.append(masses @ GRID)
        masses = kernel @ masses
    return np.array(means), log_evidence


@pytest.mark.parametrize(("size", "log_evidence"), [(5, -138.50), (3, -58.94)])
@pytest.mark.thorough
def test_level_shift_fails_at_its_step(size, log_evidence):
    ys = size * (STEPS >= 20)
    exact = filtering.kalman_filter(build_model(), ys)
    assert abs(exact.log_evidence - log_evidence) < 0.01
    assert abs(filter_on_grid(ys)[1] - log_evidence) < 0.01
    with pytest.raises(pax.InferenceError, match=r"at step 2[01], .* lag") as error:
        pax.particle_filter(build_model(), ys, key=KEY)
    post = error.value.posterior
    assert np.all((abs(post.mean - exact.mean) < 5 * post.mcse)[: post.failed_step])
    assert not filtering.particle_smoother(build_model(), ys, key=KEY, throw=False).reliable


@pytest.mark.thorough
def test_online_filter_detects_lag():
    ys, state = 3.0 * (STEPS >= 20), filtering.init(build_model(), key=KEY)
    means = filter_on_grid(ys)[0]
    with pytest.raises(pax.InferenceError, match=r"at step 2[0-3], .* lag"):
        for y, mean in zip(ys, means, strict=True):
            state, post = filtering.step(state, y)
            assert abs(post.mean[0] - mean) < 5 * post.mcse[0]


@pytest.mark.thorough
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_accepted_estimates_are_calibrated(scenario, noise):
    model, z_scores, evidence_z_scores = build_model(noise), [], []
    for index, ys in enumerate(SCENARIOS[scenario]):
        means, log_evidence = filter_on_grid(ys, noise)
        for key in jax.random.split(jax.random.fold_in(KEY, index), 50):
            post = pax.particle_filter(model, ys, key=key, num_particles=2**14, throw=False)
            z_scores.append(((post.mean - means) / post.mcse)[20:])
            evidence_z_scores.append((post.log_evidence - log_evidence) / post.log_evidence_se)
    assert np.isfinite(evidence_z_scores).sum() >= 140
    assert np.sum(np.abs(z_scores) > 5) < 0.003 * np.isfinite(z_scores).sum()
    for values in z_scores, evidence_z_scores:
        assert 0.8 < np.sqrt(np.nanmean(np.square(values))) < 1.25


@pytest.mark.thorough
def test_simulated_series_are_not_rejected():
    model = build_model()
    posts = [
        pax.particle_filter(model, model.simulate(data_key, 40)[1], key=key, throw=False)
        for data_key, key in jax.random.split(KEY, (200, 2))
    ]
    assert np.mean([post.reliable for post in posts]) > 0.99


@pytest.mark.thorough
def test_ten_dimensional_series_is_calibrated_and_not_rejected():
    transition = filtering.Transition(lambda x, t: 0.9 * x, pax.noise.Gaussian(0.5))
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=10), transition, identity, pax.noise.Gaussian(2.2)
    )
    ys = model.simulate(KEY, 100)[1]
    expected = filtering.kalman_filter(model, ys).mean
    posts = [pax.particle_filter(model, ys, key=key) for key in jax.random.split(KEY, 5)]
    assert 0.8 < np.std([(post.mean - expected) / post.mcse for post in posts]) < 1.25
