"""The particle filter and smoother: calibration, online use, failures and JAX transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from posterax import filtering
from posterax.filtering import Transition
from posterax.rng import prng_impl
from tests import references
from tests.filtering.models import (
    FILTERED,
    INITIAL_MEAN,
    SMOOTHED,
    TRANSITION_COV,
    TRANSITION_MATRIX,
    YS,
    LinearGaussianChain,
    assert_matches_reference,
)
from tests.inference.problems import (
    KEY,
    NONLINEAR_Y,
    compute_nonlinear_reference,
    identity,
    nonlinear_forward,
)
from tests.noise.catalogue import NOISES

MODEL, TRANSITION_FACTOR = LinearGaussianChain().model(), np.linalg.cholesky(TRANSITION_COV)


def run_filter(model=MODEL, ys=YS, seed=0, **options):
    return pax.particle_filter(
        model, ys, key=jax.random.key(seed), **{"num_particles": 8192} | options
    )


def sample_transition(key, x, t):
    return TRANSITION_MATRIX @ x + TRANSITION_FACTOR @ jax.random.normal(key, (2,))


def keep_state(key, x, t):
    return x


@pytest.mark.thorough
@pytest.mark.parametrize("transition", [None, sample_transition])
def test_errors_are_calibrated_and_scale_as_inverse_sqrt_particle_count(transition):
    error_stds = []
    for size in 2048, 32768:
        posts = [
            run_filter(LinearGaussianChain().model(transition), seed=seed, num_particles=size)
            for seed in range(50)
        ]
        errors = np.array([post.mean - FILTERED.mean for post in posts])
        z_scores = [
            (post.log_evidence - FILTERED.log_evidence) / post.log_evidence_se for post in posts
        ]
        assert 0.85 < np.sqrt(np.mean((errors / [post.mcse for post in posts]) ** 2)) < 1.15
        assert 0.7 < np.sqrt(np.mean(np.square(z_scores))) < 1.3
        error_stds.append(errors.std())
    assert_allclose(error_stds[0] / error_stds[1], 4, rtol=0.12)
    assert_matches_reference(posts[0], FILTERED)


@pytest.mark.thorough
def test_log_evidence_se_is_calibrated_on_long_series():
    ys = np.asarray(MODEL.simulate(KEY, 600)[1])
    exact = filtering.kalman_filter(MODEL, ys).log_evidence
    posts = [run_filter(ys=ys, seed=seed, min_ess=5) for seed in range(40)]
    z_scores = [(post.log_evidence - exact) / post.log_evidence_se for post in posts]
    assert 0.7 < np.sqrt(np.mean(np.square(z_scores))) < 1.3


def build_nearly_static_model(scale):
    """Build a model and data. The first state entry is nearly static, and drives the second."""
    transition = Transition([[1, 0], [1, 0.5]], pax.noise.Gaussian([scale, 1]))
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=2), transition, [[0, 1]], pax.noise.Gaussian(1)
    )
    return model, np.asarray(model.simulate(KEY, 500)[1])


@pytest.mark.thorough
def test_mcse_is_calibrated_when_lineages_span_batches():
    """Near the failure threshold, where z-scores without the correction have an rms of 1.4."""
    model, ys = build_nearly_static_model(3e-3)
    exact = filtering.kalman_filter(model, ys[:200]).mean
    posts = [run_filter(model, ys[:200], seed, throw=False) for seed in range(150)]
    z_scores = np.array([(post.mean - exact) / post.mcse for post in posts])[:, 100:, 0]
    assert 0.5 < np.isfinite(z_scores).mean() < 0.9
    assert 0.8 < np.sqrt(np.nanmean(z_scores**2)) < 1.25


@pytest.mark.thorough
@pytest.mark.parametrize("f", [None, lambda x: x[1]])
def test_path_degeneracy_raises(f):
    model, ys = build_nearly_static_model(1e-6)
    with pytest.raises(pax.InferenceError, match="few ancestors") as error:
        run_filter(model, ys[:300], num_particles=4096, f=f)
    assert error.value.posterior.failed_step > 20
    assert run_filter(build_nearly_static_model(0.3)[0], ys[:300], num_particles=4096, f=f).reliable


@pytest.mark.thorough
def test_initial_error_decays_and_transition_bias_persists():
    def compute_mean_errors(**changes):
        post = run_filter(LinearGaussianChain(**changes).model(), num_particles=32768)
        assert_matches_reference(post, LinearGaussianChain(**changes).compute_filtered(YS))
        return np.linalg.norm(post.mean - FILTERED.mean, axis=1)

    initial_errors, small_errors, large_errors = (
        compute_mean_errors(initial_mean=INITIAL_MEAN + 1),
        compute_mean_errors(transition_matrix=TRANSITION_MATRIX - 0.05),
        compute_mean_errors(transition_matrix=TRANSITION_MATRIX - 0.1),
    )
    assert initial_errors[-8:].mean() < initial_errors[0] / 10
    assert_allclose(large_errors[-8:].mean() / small_errors[-8:].mean(), 2, rtol=0.2)


@pytest.mark.thorough
def test_online_steps_match_full_series_and_forecast_matches_reference():
    full_series, state = (
        run_filter(),
        filtering.init(MODEL, key=jax.random.key(0), num_particles=8192),
    )
    state, prefix = filtering.step(state, YS[:20])
    for y in YS[20:]:
        state, post = filtering.step(state, y)
    assert_allclose(prefix.mean, full_series.mean[:20], atol=1e-5)
    assert_allclose(
        [post.mean[0], post.mcse[0]], [full_series.mean[-1], full_series.mcse[-1]], atol=1e-5
    )
    assert_allclose(post.log_evidence, full_series.log_evidence, rtol=1e-6)
    predicted = LinearGaussianChain().compute_smoothed(np.vstack([YS, np.full((3, 3), np.nan)]))
    assert_matches_reference(
        filtering.forecast(state, 3),
        predicted._replace(mean=predicted.mean[-3:], std=predicted.std[-3:]),
    )
    assert np.all(abs(full_series.draws.mean - FILTERED.mean[-1]) < 0.1) and "25 steps" in repr(
        full_series
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["laplace", "stable-1-cov", "subordinated", "restricted", "custom"]
)
def test_static_state_matches_inverse_problem_for_each_noise(name):
    model = pax.StateSpaceModel(
        pax.priors.Normal(size=2), keep_state, nonlinear_forward, NOISES[name].build()
    )
    post = run_filter(model, [[np.nan] * 3, NONLINEAR_Y], resample_below=0)
    last = post._replace(mean=post.mean[1], std=post.std[1], mcse=post.mcse[1], ess=post.ess[1])
    references.assert_within_errors(last, compute_nonlinear_reference(NOISES[name]))


@pytest.mark.thorough
def test_integer_pytree_state_with_state_dependent_noise():
    """A hidden Markov chain of two regimes, against the forward algorithm."""

    def switch_regime(key, x, t):
        flips = jax.random.poisson(key, 0.2).astype(jnp.int32)
        return {"regime": (x["regime"] + flips) % 2, "step": t}

    initial = pax.priors.Pushforward(
        lambda z: {"regime": jnp.int32(z[0] > 0), "step": jnp.int32(0)}, 1
    )
    model = pax.StateSpaceModel(
        initial,
        switch_regime,
        lambda x: 0.0,
        lambda x: pax.noise.Gaussian(1 + 2 * x["regime"].astype(float)),
    )
    ys, flip = np.array([0.2, 4.0, -2.5, 0.1, 0.3]), -np.expm1(-0.4) / 2
    probabilities, means, evidence = np.full(2, 0.5), [], 0.0
    for y in ys:
        joint = probabilities * stats.norm(0, [1, 3]).pdf(y)
        means, evidence = [*means, joint[1] / joint.sum()], evidence + np.log(joint.sum())
        probabilities = ((1 - flip) * joint + flip * joint[::-1]) / joint.sum()
    post = run_filter(model, ys)
    assert np.all(abs(post.mean["regime"] - np.array(means)) < 5 * post.mcse["regime"])
    assert abs(post.log_evidence - evidence) < 4 * post.log_evidence_se
    assert_allclose(post.mean["step"], np.arange(5), atol=1e-5)


@pytest.mark.thorough
def test_outlier_under_laplace_noise_loses_no_precision():
    model = pax.StateSpaceModel(pax.priors.Normal(), keep_state, identity, pax.noise.Laplace(1))
    post = run_filter(model, [1e8])
    assert abs(post.mean[0] - 1) < 4 * post.mcse[0]


@pytest.mark.thorough
def test_resampling_is_exact_at_sixteen_million_particles():
    model = pax.StateSpaceModel(pax.priors.Normal(), keep_state, identity, pax.noise.Gaussian(1))
    state = filtering.init(model, key=KEY, num_particles=2**24, resample_below=1)
    state, post = filtering.step(state, 1.0)
    replicate = state.replicates[0]
    ancestors = np.asarray(jax.jit(type(replicate).resample)(replicate, state.config)[1])
    expected = special.softmax(np.asarray(replicate.log_weights, float)) * 2**23
    assert np.sum(abs(np.bincount(ancestors, minlength=2**23) - expected) > 1.0001) <= 1
    assert abs(post.mean[0] - 0.5) < 4 * post.mcse[0] < 1e-3


@pytest.mark.thorough
def test_failure_reports_step_and_preserves_earlier_estimates():
    ys = YS.copy()
    ys[7] = 30
    with pytest.raises(pax.InferenceError, match="at step 7, the particles collapsed") as error:
        run_filter(ys=ys)
    post = error.value.posterior
    assert np.isfinite(post.mean[:7]).all() and np.isnan(post.mean[7:]).all()
    state, _ = filtering.step(
        filtering.init(MODEL, key=KEY, num_particles=8192), ys[:20], throw=False
    )
    with pytest.raises(pax.InferenceError, match="already failed at step 7"):
        filtering.step(state, ys[20])
    with pytest.raises(pax.InferenceError, match="at step 1, the likelihood is NaN"):
        run_filter(LinearGaussianChain().model(lambda key, x, t: jnp.sqrt(x)))


@pytest.mark.thorough
def test_filter_supports_jit_vmap_and_grad():
    factors, batched_ys = jnp.array([1.0, 0.8]), np.stack([YS, -YS])

    def filter_scaled_model(factor, ys):
        return run_filter(
            LinearGaussianChain(transition_matrix=factor * TRANSITION_MATRIX).model(), ys
        )

    posts = jax.jit(jax.vmap(filter_scaled_model))(factors, batched_ys).check()
    assert_matches_reference(jax.tree.map(lambda leaf: leaf[0], posts), FILTERED)
    assert_matches_reference(
        jax.tree.map(lambda leaf: leaf[1], posts),
        LinearGaussianChain(transition_matrix=0.8 * TRANSITION_MATRIX).compute_filtered(-YS),
    )
    low, high = (
        LinearGaussianChain(transition_matrix=factor * TRANSITION_MATRIX)
        .compute_smoothed(YS)
        .log_evidence
        for factor in (0.4999, 0.5001)
    )
    gradient = jax.jit(jax.grad(lambda factor: filter_scaled_model(factor, YS).log_evidence))(0.5)
    assert_allclose(gradient, (high - low) / 2e-4, rtol=0.05)


@pytest.mark.thorough
def test_filter_supports_vmap_over_closure_parameters():
    def compute_log_evidence(factor):
        return run_filter(
            LinearGaussianChain().model(lambda key, x, t: sample_transition(key, factor * x, t))
        ).log_evidence

    expected = [
        LinearGaussianChain(transition_matrix=factor * TRANSITION_MATRIX)
        .compute_smoothed(YS)
        .log_evidence
        for factor in (1, 0.5)
    ]
    assert_allclose(jax.vmap(compute_log_evidence)(jnp.array([1, 0.5])), expected, atol=0.4)


@pytest.mark.thorough
def test_memory_is_constant_in_series_length_and_new_data_do_not_recompile(compilations):
    def measure_temp_bytes(steps):
        compiled = (
            jax.jit(lambda ys: run_filter(ys=ys, num_particles=2**17).log_evidence)
            .lower(np.zeros((steps, 3)))
            .compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(400) < 1.2 * measure_temp_bytes(20)
    run_filter()
    compilations.clear()
    run_filter(LinearGaussianChain(transition_matrix=0.9 * TRANSITION_MATRIX).model(), -YS, seed=1)
    assert len(compilations) == 0


@pytest.mark.thorough
def test_smoothing_is_calibrated():
    posts = [
        filtering.particle_smoother(
            MODEL, YS, key=jax.random.key(i), num_particles=2**14, min_ess=10
        )
        for i in range(12)
    ]
    z_scores = np.array([(post.mean - SMOOTHED.mean) / post.mcse for post in posts])
    assert 0.8 < np.sqrt(np.mean(z_scores**2)) < 1.3
    assert_matches_reference(posts[0], SMOOTHED)
    exact = filtering.kalman_smoother(MODEL, YS)
    increment_stds = (np.diff(post.draws.values, axis=1).std(axis=0) for post in (posts[0], exact))
    assert_allclose(*increment_stds, rtol=0.12)


@pytest.mark.parametrize(
    "draw", [jax.random.normal, lambda key, shape: jax.random.gamma(key, 2.0, shape)]
)
def test_unrolled_prng_matches_jax_default(draw):
    unrolled_key = jax.random.wrap_key_data(
        jax.random.key_data(KEY), impl=prng_impl._UNROLLED_THREEFRY
    )
    assert_allclose(
        *(draw(jax.random.split(key)[1], (3, 2)) for key in (unrolled_key, KEY)), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: run_filter(ys=YS[:, :2]), ValueError, "ys has shape"),
        (lambda: run_filter(ys=YS[0]), ValueError, "one row for each step"),
        (lambda: run_filter(resample_below=2), ValueError, "resample_below"),
        (
            lambda: run_filter(LinearGaussianChain().model(lambda key, x, t: x[0])),
            ValueError,
            "shapes and dtypes of the state",
        ),
        (lambda: run_filter(MODEL.problem), TypeError, "StateSpaceModel"),
        (lambda: Transition(TRANSITION_MATRIX, 0.1), TypeError, "a noise or a prior"),
        (lambda: filtering.step(None, YS[0]), TypeError, "from init"),
        (
            lambda: filtering.particle_smoother(
                LinearGaussianChain().model(sample_transition), YS, key=KEY
            ),
            ValueError,
            "density",
        ),
    ],
)
def test_filter_rejects_invalid_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
