"""Accelerator code paths of `importance` and `particle_filter`, run on the default device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import posterax as pax
from posterax.__main__ import main
from posterax.runtime import platform
from posterax.stats.accumulator import Accumulator
from posterax.stats.top_k import TopK
from tests import references
from tests.filtering.models import FILTERED, YS, LinearGaussianChain, assert_matches_reference
from tests.inference.problems import KEY, NONLINEAR_Y, build_nonlinear_problem, nonlinear_forward
from tests.noise.catalogue import NOISES

pytestmark = pytest.mark.usefixtures("accelerator_forms")


def test_importance_matches_cpu_draws_and_float64_reference():
    noise_case, draw_count = NOISES["laplace"], 300_001
    problem = build_nonlinear_problem(noise_case.build())
    posterior = pax.importance(problem, NONLINEAR_Y, key=KEY, num_draws=draw_count)
    with platform.use_accelerator_forms(False):
        z = np.asarray(problem.prior.sample(KEY, draw_count), float)
        cpu_draws = pax.importance(problem, NONLINEAR_Y, key=KEY, num_draws=draw_count).draws.values
    log_weights = noise_case.log_density(NONLINEAR_Y - nonlinear_forward(z, np), np.ones(3, bool))
    for name, expected in references.compute_weighted_estimates(log_weights, z).items():
        assert_allclose(getattr(posterior, name), expected, rtol=1e-4, err_msg=name)
    assert_allclose(np.sort(posterior.draws.values, axis=0), np.sort(cpu_draws, axis=0), atol=1e-5)


@pytest.mark.parametrize("dim", [1, 5, 64])
def test_normal_draws_match_cpu_implementation(dim):
    prior = pax.priors.Normal(size=dim)
    with platform.use_accelerator_forms(False):
        expected = prior.sample(KEY, 100)
    assert_allclose(prior.sample(KEY, 100), expected, atol=1e-6)


def test_fused_moments_match_float64_with_offsets_outliers_and_nan_at_zero_weight():
    rng = np.random.default_rng(0)
    log_weights = np.where(rng.random(100_003) < 0.2, -np.inf, rng.random(100_003)).astype("f4")
    values = (rng.normal(size=(100_003, 3)) + np.array([0, 1e4, 0])).astype("f4")
    values[log_weights.argmax(), 2] = 1e4
    expected = references.compute_weighted_estimates(log_weights, values)
    values[log_weights == -np.inf] = np.nan

    def compute_estimates(log_weights):
        result = Accumulator.from_draws(log_weights, jnp.asarray(values)).compute_estimates()
        return result.mean[0], result

    for name, expected_value in expected.items():
        assert_allclose(
            getattr(jax.jit(compute_estimates)(log_weights)[1], name), expected_value, 3e-5, 1e-6
        )
    gradient = jax.jit(jax.grad(compute_estimates, has_aux=True))(log_weights)[0]
    weights = np.exp(log_weights) / np.exp(log_weights).sum()
    assert_allclose(
        gradient, weights * np.nan_to_num(values[:, 0] - expected["mean"][0]), atol=1e-9
    )


@pytest.mark.parametrize("ordering", ["ties", "ascending"])
def test_top_k_candidate_selection_matches_stable_sort(ordering):
    scores = np.random.default_rng(0).integers(3000, size=2**16).astype("f4")
    scores = np.sort(scores) if ordering == "ascending" else scores
    entries = TopK(*map(jnp.asarray, (scores, scores, np.arange(2**16))))
    candidates = entries.select_candidates(100)
    top_k = TopK.empty(100, jnp.int32(0)).merge(candidates)
    assert candidates.scores.size < 2**12
    assert_array_equal(top_k.payload, np.argsort(-scores, kind="stable")[:100])


def test_particle_filter_matches_kalman_filter():
    assert_matches_reference(
        pax.particle_filter(LinearGaussianChain().model(), YS, key=KEY, num_particles=30_001),
        FILTERED,
    )


@pytest.mark.sweep
def test_particle_filter_gradient_matches_cpu_implementation():
    def compute_log_evidence(gain):
        def sample_transition(key, x, t):
            return 0.9 * x + 0.5 * jax.random.normal(key)

        model = pax.StateSpaceModel(
            pax.priors.Normal(), sample_transition, lambda x: gain * x, noise
        )
        return pax.particle_filter(model, ys, key=KEY, num_particles=2**14).log_evidence

    noise, ys = pax.noise.Gaussian(0.5), np.array([0.5, -0.3, 1.2, 0.8, -0.1])
    with platform.use_accelerator_forms(False):
        expected = jax.value_and_grad(compute_log_evidence)(1.0)
    assert_allclose(jax.value_and_grad(compute_log_evidence)(1.0), expected, rtol=0.02)


@pytest.mark.thorough
def test_command_line_log_evidence_matches_cpu_implementation(capsys):
    log_evidences = []
    for is_enabled in True, False:
        with platform.use_accelerator_forms(is_enabled):
            assert main(["--draws", "3e5", "--seed", "1"]) == 0
        log_evidences.append(np.float64(re.findall(r"log evidence (\S+)", capsys.readouterr().out)))
    assert log_evidences[0].size == 2
    assert_allclose(*log_evidences, atol=2e-3)
