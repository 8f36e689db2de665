"""Retracing of user code: changed closures, cache reuse, fingerprints and NaN diagnostics."""

import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import posterax as pax
from posterax import filtering
from posterax.tracing import cache
from tests.inference.problems import KEY, SCALAR_PROBLEM, identity

OTHER_KEY = jax.random.key(1)
NORMAL, NOISE = pax.priors.Gaussian(0, 1), pax.noise.Gaussian(0.5)
settings = SimpleNamespace(gain=1.0, array=np.ones(1))


@pytest.fixture(autouse=True)
def reset_settings():
    settings.gain, settings.array = 1.0, np.ones(1)


def scale_by_gain(x):
    return settings.gain * x


def compute_log_density(y, signal):
    return jax.scipy.stats.norm.logpdf(y, settings.gain * signal, 0.5)


def compute_posterior_mean(gain):
    """Return E[x | y = 1] for x ~ N(0, 1) and y = gain x + N(0, 0.5^2)."""
    return gain / (gain**2 + 0.25)


def run_importance(problem, y=1.0, **options):
    return pax.importance(problem, y, **{"key": KEY, "num_draws": 2**14} | options)


class ScaledPrior(pax.priors.Prior):
    def __init__(self):
        self.dim, self.unit, self.labels = 1, "metre", {"link": identity}

    def transform(self, z):
        return self.labels["link"](z[0]) * {"metre": settings.gain}[self.unit]


class ScaledNoise(pax.noise.Noise):
    def log_density(self, y, signal):
        return compute_log_density(y, signal)

    def sample(self, key, signal):
        raise NotImplementedError


@pytest.mark.parametrize(
    "problem",
    [
        pax.Problem(NORMAL, scale_by_gain, NOISE),
        pax.Problem(NORMAL, lambda x: (settings.array * x[None])[0], NOISE),
        pax.Problem(NORMAL, identity, pax.noise.Custom(compute_log_density)),
        pax.Problem(NORMAL, identity, lambda x: pax.noise.Custom(compute_log_density)),
    ],
    ids=["scalar", "array", "custom noise", "noise function"],
)
def test_changed_closure_updates_result_without_recompiling(problem, compilations):
    for gain in 1.0, 2.0:
        settings.gain = settings.array[0] = gain
        compilations.clear()
        post = run_importance(problem)
        assert abs(post.mean - compute_posterior_mean(gain)) < 4 * post.mcse
    assert not compilations


def test_changed_closure_propagates_to_solve_f_and_prior_subclass():
    problem = pax.Problem(ScaledPrior(), identity, NOISE)
    for settings.gain in 1.0, 2.0:
        gain = settings.gain
        post = jax.jit(lambda problem: pax.solve(problem, 1.0, key=KEY, f=scale_by_gain))(problem)
        assert_allclose(post.mean, gain**2 * compute_posterior_mean(gain), rtol=1e-5)
        assert_allclose(problem.prior([0.5]), gain / 2)
        assert_allclose(problem.log_density([1 / gain], 1.0), -0.5 / gain**2 - np.log(np.pi), 1e-5)


@pytest.mark.parametrize("noise", [ScaledNoise(), pax.noise.Custom(compute_log_density)])
def test_changed_closure_propagates_to_weigh(noise):
    grid = np.linspace(-4, 4, 2001)
    for settings.gain in 1.0, 2.0:
        assert_allclose(pax.weigh(grid, grid, noise, 1.0).mean, 1 / settings.gain, atol=1e-3)
        expected = stats.norm.logpdf(1, settings.gain, 0.5)
        assert_allclose(noise.log_density(1.0, 1.0), expected, 1e-5)


@pytest.mark.thorough
def test_filter_step_reads_current_closure_values(compilations):
    def transition(key, x, t):
        return x + settings.gain + 0.1 * jax.random.normal(key)

    model = pax.StateSpaceModel(NORMAL, transition, identity, NOISE)
    state, _ = filtering.step(filtering.init(model, key=KEY, num_particles=4096), np.nan)
    for settings.gain, expected in [(1.0, 1), (2.0, 3), (5.0, 8)]:
        compilations.clear()
        state, post = filtering.step(state, np.nan)
        assert abs(post.mean[0] - expected) < 0.1
    assert not compilations


def test_changed_derivative_rule_is_used():
    @jax.custom_jvp
    def forward(x):
        return x

    forward.defjvps(lambda tangent, result, x: settings.gain * tangent)
    problem = pax.Problem(NORMAL, forward, NOISE)
    for settings.gain in 1.0, 2.0:
        gradient = jax.grad(problem.log_density)(jnp.zeros(1), 1.0)
        assert_allclose(gradient, [4 * settings.gain], rtol=1e-5)


def test_equal_lambdas_do_not_recompile_or_leak(compilations):
    def solve_once():
        problem = pax.Problem(NORMAL, lambda x: jax.nn.relu(jnp.sinh(x)), NOISE)
        pax.solve(problem, 1.0, key=KEY, f=lambda x: 2 * x)
        return len(cache._programs)

    program_count = solve_once()
    compilations.clear()
    assert solve_once() == solve_once() == program_count and not compilations


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's memory maps")
def test_program_cache_bounds_memory_maps(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAM_COUNT", 4)
    map_counts = []
    for exponent in range(2, 26):
        prior = pax.priors.Pushforward(lambda z, exponent=exponent: z**exponent, 1)
        assert_allclose(prior([2.0]), [2.0**exponent])
        map_counts.append(Path("/proc/self/maps").read_bytes().count(b"\n"))
    # Growth is from the running minimum, as maps of earlier tests may be freed at any point.
    growth = map_counts - np.minimum.accumulate(map_counts)
    assert max(growth[-8:]) <= 6 * max(np.diff(map_counts))


@pytest.mark.thorough
def test_checkpoint_and_merge_detect_model_change_at_high_weight_draws(tmp_path):
    problem = pax.Problem(NORMAL, identity, NOISE)

    def run(threshold, slope=1.0, **options):
        changed = problem._replace(
            forward=jax.tree_util.Partial(lambda x: jnp.where(x > 2.9, slope * x, x))
        )
        return run_importance(changed, 3.0, f=lambda x: x > threshold, **options)

    first = run(2.5, checkpoint=tmp_path / "run.npz")
    assert run(2.5, checkpoint=tmp_path / "run.npz").mean == first.mean
    assert first.merge(run(2.5, key=OTHER_KEY)).num_draws == 2**15
    for changes in (3.0,), (2.5, 1.2):
        with pytest.raises(pax.CheckpointError, match="another problem"):
            run(*changes, checkpoint=tmp_path / "run.npz")
        with pytest.raises(pax.InferenceError, match="runs merge only"):
            first.merge(run(*changes, key=OTHER_KEY))


def test_weigh_checkpoint_detects_noise_change_at_high_weight_rows(tmp_path):
    def run(offset):
        noise = pax.noise.Custom(
            lambda y, s: -((y - s) ** 2) + jnp.where(abs(y - 1) < 0.1, offset, 0)
        )
        grid = np.linspace(-4, 4, 2001)
        return pax.weigh(grid, grid, noise, 1.0, checkpoint=tmp_path / "run.npz")

    assert run(0.0).mean == run(0.0).mean
    with pytest.raises(pax.CheckpointError, match="another problem"):
        run(1.0)


def test_result_with_custom_noise_merges_after_pickling():
    problem = pax.Problem(NORMAL, identity, pax.noise.Custom(compute_log_density))
    first = pickle.loads(pickle.dumps(run_importance(problem)))
    post = first.merge(run_importance(problem, key=OTHER_KEY))
    assert abs(post.mean - compute_posterior_mean(1)) < 4 * post.mcse < 4 * first.mcse


@pytest.mark.thorough
def test_nan_error_includes_offending_parameter():
    problem = pax.Problem(NORMAL, lambda x: jnp.sqrt(x + 2), NOISE)
    for method in run_importance, lambda problem: pax.solve(problem, 1.0, key=KEY):
        with pytest.raises(
            pax.InferenceError, match=r"At x = -\d.*forward is not finite"
        ) as exc_info:
            method(problem)
        assert exc_info.value.x < -2 and exc_info.value.status == pax.Status.NAN_LIKELIHOOD


@pytest.mark.thorough
def test_nan_error_includes_noise_or_prior_validation_message():
    with pytest.raises(pax.InferenceError, match="noise is invalid: scale must be positive"):
        run_importance(pax.Problem(NORMAL, identity, lambda x: pax.noise.Gaussian(x + 2)))
    prior = pax.priors.Hierarchical(NORMAL, lambda h: pax.priors.Normal(0, h + 2))
    with pytest.raises(pax.InferenceError, match="prior is invalid: scale must be positive"):
        run_importance(pax.Problem(prior, lambda x: x["value"], NOISE))
    with pytest.raises(pax.InferenceError, match="mean of Poisson counts, must be finite and not"):
        run_importance(SCALAR_PROBLEM._replace(noise=pax.noise.Poisson()))


@pytest.mark.thorough
def test_filter_nan_error_includes_offending_state():
    transition = filtering.Transition(lambda x, t: x - 3, pax.noise.Gaussian(0.1))
    model = pax.StateSpaceModel(
        pax.priors.Normal(10, 0.1), transition, jnp.sqrt, pax.noise.Gaussian(5)
    )
    for run in pax.particle_filter, filtering.particle_smoother:
        with pytest.raises(pax.InferenceError, match=r"step 4.*At x = -.*forward") as exc_info:
            run(model, np.ones(6), key=KEY, num_particles=4096)
        assert -3 < exc_info.value.x < -1


def test_program_digest_is_equal_across_processes():
    """Results from separate processes merge by it. A nested `jit` holds the ambient mesh."""
    script = (
        "import jax; from posterax.tracing.program_key import compute_key; "
        "print(compute_key(jax.make_jaxpr(jax.jit(lambda x: 2 * x))(1.0).jaxpr).digest.hex())"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
