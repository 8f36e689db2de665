"""The Kalman filter, smoother and ensemble filter against exact references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import posterax as pax
from posterax.filtering import Transition, ensemble_kalman_filter, kalman_filter, kalman_smoother
from tests.filtering.models import (
    FILTERED,
    OBSERVATION_MATRIX,
    TRANSITION_MATRIX,
    YS,
    LinearGaussianChain,
)
from tests.inference.problems import KEY, identity


@pytest.mark.thorough
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("is_singular", [False, True])
def test_filter_and_smoother_are_exact(channel_count, is_singular):
    chain, ys, transition = (
        LinearGaussianChain(OBSERVATION_MATRIX[:channel_count]),
        YS[:, :channel_count],
        None,
    )
    if is_singular:
        chain = chain._replace(
            transition_cov=np.outer([0.3, 0.5], [0.3, 0.5]),
            transition_matrix=TRANSITION_MATRIX * [1, 0],
        )
        transition = Transition(chain.transition_matrix, pax.priors.Series([[0.3], [0.5]]))
    for method, reference in (
        (kalman_filter, chain.compute_filtered(ys)),
        (kalman_smoother, chain.compute_smoothed(ys)),
    ):
        post = method(chain.model(transition), ys)
        for actual, expected in zip(
            (post.mean, post.std, post.log_evidence), reference, strict=True
        ):
            assert_allclose(actual, expected, atol=2e-5)
    assert np.all(abs(post.draws.mean - reference.mean) < 4.5 * reference.std / 2000**0.5)
    assert_allclose(post.draws.std, reference.std, rtol=0.08)


def test_filter_is_accurate_in_float32_with_diffuse_prior_and_small_noise():
    random_walk = Transition(lambda x, t: x, pax.noise.Gaussian(1e-5))
    model = pax.StateSpaceModel(
        pax.priors.Normal(0, 1e3), random_walk, identity, pax.noise.Gaussian(1e-5)
    )
    assert_allclose(kalman_filter(model, [0, 1e-5]).std, [1e-5, (2 / 3) ** 0.5 * 1e-5], rtol=1e-4)


def test_log_evidence_gradient_matches_finite_difference():
    def compute_log_evidence(factor):
        return kalman_filter(
            LinearGaussianChain(transition_matrix=factor * TRANSITION_MATRIX).model(), YS
        ).log_evidence

    low, high = (
        LinearGaussianChain(transition_matrix=factor * TRANSITION_MATRIX)
        .compute_smoothed(YS)
        .log_evidence
        for factor in (0.9999, 1.0001)
    )
    assert_allclose(jax.grad(compute_log_evidence)(1.0), (high - low) / 2e-4, rtol=1e-3)


def test_filter_rejects_nonlinear_model():
    model = LinearGaussianChain().model(Transition(lambda x, t: jnp.sin(x), pax.noise.Gaussian(1)))
    with pytest.raises(ValueError, match="use particle_filter"):
        kalman_filter(model, YS)


def test_large_ensemble_matches_kalman_filter():
    result = ensemble_kalman_filter(LinearGaussianChain().model(), YS, key=KEY, num_members=20_000)
    assert np.all(abs(result.mean - FILTERED.mean) < 0.06 * FILTERED.std)
    assert_allclose(result.std, FILTERED.std, rtol=0.03)
    assert_allclose(result.log_evidence, FILTERED.log_evidence, atol=0.2)


@pytest.mark.thorough
def test_high_dimensional_ensemble_filter_requires_localization():
    """1,000 independent random walks, whose steady-state filter variance is (sqrt(5) - 1) / 2."""
    random_walk, locations = Transition(lambda x, t: x, pax.noise.Gaussian(1)), np.arange(1000)
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=1000), random_walk, identity, pax.noise.Gaussian(1)
    )
    states, ys = model.simulate(KEY, 10)
    options = {"key": jax.random.key(1), "num_members": 40}
    result = ensemble_kalman_filter(
        model, ys, locations=(locations, locations), radius=1, **options
    )
    variances = np.mean((result.mean - states)[5:] ** 2), np.mean(result.std[5:] ** 2)
    assert_allclose(variances, (5**0.5 - 1) / 2, rtol=0.08)
    with pytest.raises(
        pax.InferenceError, match=r"at step \d, the ensemble Kalman filter diverged"
    ):
        ensemble_kalman_filter(model, ys, **options)
