"""Observation operators and noises that change with the step, and joint data, in every filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import posterax as pax
from posterax import filtering
from posterax.filtering import TimeVarying, Transition
from posterax.model.state_space import validate_observations
from tests import references
from tests.filtering.models import (
    FILTERED,
    OBSERVATION_MATRIX,
    YS,
    LinearGaussianChain,
    assert_matches_reference,
)
from tests.inference.problems import KEY, identity

STEP_COUNT, CHAIN, RNG = len(YS), LinearGaussianChain(), np.random.default_rng(1)
MATRICES = 0.7 * RNG.normal(size=(STEP_COUNT, 3, 2))
SCALES = RNG.uniform(0.6, 2.0, size=(STEP_COUNT, 3))
STATES = RNG.multivariate_normal(*CHAIN.compute_joint_moments(STEP_COUNT)).reshape(-1, 2)
VARYING_YS = np.einsum("tcu,tu->tc", MATRICES, STATES) + SCALES * RNG.normal(size=SCALES.shape)
VARYING_YS[np.isnan(YS)] = np.nan
RANDOM_WALK = Transition(lambda x, t: x, pax.noise.Gaussian(1))


def build_model(forward, noise):
    chain = CHAIN.model()
    return pax.StateSpaceModel(chain.problem.prior, chain.transition, forward, noise)


def build_varying_model(scales=SCALES):
    return build_model(TimeVarying(MATRICES), TimeVarying(pax.noise.Gaussian, scales))


def compute_smoothed(step_count=STEP_COUNT, scales=SCALES):
    """Condition the joint Gaussian of the first `step_count` states on their data."""
    (mean, cov), ys = CHAIN.compute_joint_moments(step_count), VARYING_YS[:step_count].ravel()
    is_observed = ~np.isnan(ys)
    matrix = linalg.block_diag(*MATRICES[:step_count])[is_observed]
    noise_cov = np.diag(scales[:step_count].ravel()[is_observed] ** 2)
    exact = references.solve_linear_gaussian(matrix, ys[is_observed], noise_cov, cov, mean)
    return exact._replace(mean=exact.mean.reshape(-1, 2), std=exact.std.reshape(-1, 2))


def compute_filtered():
    prefixes = [compute_smoothed(t + 1) for t in range(STEP_COUNT)]
    mean, std = (np.array([prefix[i][-1] for prefix in prefixes]) for i in (0, 1))
    return references.ReferencePosterior(mean, std, prefixes[-1].log_evidence)


def assert_is_exact(post, expected):
    for name, value in expected._asdict().items():
        assert_allclose(getattr(post, name), value, atol=3e-5)


def test_kalman_smoother_is_exact():
    post = filtering.kalman_smoother(build_varying_model(), VARYING_YS)
    assert_is_exact(post, compute_smoothed())


def test_large_ensemble_matches_closed_form():
    forward = TimeVarying(lambda x, t: jnp.asarray(MATRICES, float)[t] @ x)
    noise = TimeVarying(lambda row: pax.noise.Gaussian(row["scale"]), {"scale": SCALES})
    result = filtering.ensemble_kalman_filter(
        build_model(forward, noise), VARYING_YS, key=KEY, num_members=20_000
    )
    expected = compute_filtered()
    assert np.all(abs(result.mean - expected.mean) < 0.06 * expected.std)
    assert_allclose(result.std, expected.std, rtol=0.03)
    assert_allclose(result.log_evidence, expected.log_evidence, atol=0.2)


@pytest.mark.thorough
def test_saved_online_filter_matches_closed_form(tmp_path):
    """Both calls of `step` have the same length, so they share their compiled code."""
    model, expected, path = build_varying_model(), compute_filtered(), tmp_path / "state.npz"
    ys = np.concatenate([VARYING_YS, np.full((1, 3), np.nan)])  # a forecast beyond the values
    state, first = filtering.step(filtering.init(model, key=KEY), ys[:13])
    pax.save(path, state)
    resumed = filtering.resume(pax.load(path), model)
    second, uninterrupted = (filtering.step(start, ys[13:])[1] for start in (resumed, state))
    jax.tree.map(np.testing.assert_array_equal, second, uninterrupted)
    moments = {
        name: np.concatenate([getattr(first, name), getattr(second, name)[:-1]])
        for name in ("mean", "std", "mcse")
    }
    assert_matches_reference(second._replace(**moments), expected)
    assert_allclose(second.mean[-1], CHAIN.transition_matrix @ expected.mean[-1], atol=0.02)
    with pytest.raises(ValueError, match=r"y has data at step 25, but .* only 25 rows"):
        filtering.step(resumed, np.nan_to_num(ys[13:]))


@pytest.mark.thorough
def test_particle_smoother_matches_closed_form():
    post = filtering.particle_smoother(build_varying_model(), VARYING_YS, key=KEY)
    assert_matches_reference(post, compute_smoothed())


@pytest.mark.thorough
def test_kalman_filter_accepts_joint_data():
    forward = {"b": OBSERVATION_MATRIX[:2], "a": lambda x: 0.4 * x.sum()}
    constant = TimeVarying(pax.noise.Gaussian, np.full(STEP_COUNT, 0.8))
    model = build_model(forward, {"a": constant, "b": pax.noise.Gaussian(0.8)})
    assert_is_exact(filtering.kalman_filter(model, {"b": YS[:, :2], "a": YS[:, 2]}), FILTERED)
    with pytest.raises(ValueError, match=r"missing \['a'\]"):
        filtering.kalman_filter(model, {"b": YS[:, :2]})
    with pytest.raises(TypeError, match="must be a dict"):
        filtering.kalman_filter(model, YS)


def test_simulation_uses_the_operator_and_noise_of_each_step():
    gains, scales = RNG.normal(size=2000), np.exp(RNG.normal(size=2000))
    forward = {"a": TimeVarying(jnp.multiply, gains), "b": identity}
    noise = {"a": pax.noise.Gaussian(0.1), "b": TimeVarying(pax.noise.Gaussian, scales)}
    model = pax.StateSpaceModel(pax.priors.Normal(), RANDOM_WALK, forward, noise)
    states, ys = jax.device_get(model.simulate(KEY, 2000))
    for residuals in (ys["a"] - gains * states) / 0.1, (ys["b"] - states) / scales:
        assert stats.kstest(residuals, "norm").pvalue > 1e-3
    with pytest.raises(ValueError, match=r"steps is 2001, but .* only 2000 rows"):
        model.simulate(KEY, 2001)


def test_data_beyond_the_values_are_rejected():
    model = build_varying_model(SCALES[:-1])
    for run_filter in pax.particle_filter, filtering.kalman_filter:
        with pytest.raises(ValueError, match=r"ys has data at step 24, but .* only 24 rows"):
            run_filter(model, VARYING_YS, key=KEY)
    traced = jax.jit(lambda ys: validate_observations(model.trace_user_code(), ys))(VARYING_YS)
    assert np.isinf(traced).any(axis=1).tolist() == [False] * 24 + [True]


def test_kalman_filter_rejects_a_model_that_is_nonlinear_at_later_steps():
    forward = TimeVarying(lambda x, t: jnp.where(t > 1, jnp.sin(x), x))
    state_noise = TimeVarying(lambda t: lambda x: pax.noise.Gaussian(1 + x**2))
    for arguments in (forward, pax.noise.Gaussian(1)), (identity, state_noise):
        model = pax.StateSpaceModel(pax.priors.Normal(), RANDOM_WALK, *arguments)
        with pytest.raises(ValueError, match="use particle_filter"):
            filtering.kalman_filter(model, np.zeros(3))


def test_invalid_arguments_are_rejected():
    for arguments, message in (
        ((OBSERVATION_MATRIX,), r"expected a function, or matrices of shape \(steps,"),
        ((identity, 1.0), "one row for each step"),
        ((identity, (np.ones(2), np.ones(3))), "one row for each step"),
        ((identity, [1.0, np.nan]), r"values must be finite, got nan at index \[1\]"),
    ):
        with pytest.raises(ValueError, match=message):
            TimeVarying(*arguments)
    with pytest.raises(TypeError, match="needs a function that returns a noise"):
        build_model(OBSERVATION_MATRIX, TimeVarying(MATRICES))
    reweighted = pax.priors.Reweighted(pax.priors.Normal(), lambda x: -abs(x))
    with pytest.raises(TypeError, match="initial cannot be a Reweighted"):
        pax.StateSpaceModel(reweighted, RANDOM_WALK, identity, pax.noise.Gaussian(1))
