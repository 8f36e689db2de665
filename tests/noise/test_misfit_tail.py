"""The tail probability of a misfit is uniform or conservative at the true signal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import posterax as pax
from posterax import noise
from posterax.noise.misfit_tail import compute_misfit_tail

ROW_COUNT, CHANNEL_COUNT = 20_000, 6
LEVELS = np.array([0.001, 0.01, 0.1, 0.5])
TIMES, MIXING = np.arange(1.0, CHANNEL_COUNT + 1), stats.lognorm(0.5)


def assert_valid(p_values, is_exact):
    rates = np.mean(np.asarray(p_values)[:, None] <= LEVELS, axis=0)
    errors = (rates - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / len(p_values))
    assert not np.isnan(p_values).any() and np.all((abs(errors) if is_exact else errors) < 4)


def build_student_case(df):
    def sample_terms(rng, shape):
        return stats.t(df).logpdf(0) - stats.t(df).logpdf(rng.standard_t(df, shape))

    return noise.IndependentT(df, 1), sample_terms, False


def build_mixture_sampler(variances):
    return lambda rng, shape: rng.normal(size=shape) ** 2 * variances(rng, (shape[0], 1))


# The noise, a NumPy sampler of each channel's misfit, and whether the tail is exact.
CASES = {
    "gaussian": (noise.Gaussian(2), lambda rng, shape: rng.normal(size=shape) ** 2, True),
    "laplace": (noise.Laplace(2), lambda rng, shape: abs(rng.laplace(size=shape)), True),
    "student": (
        noise.StudentT(3, 2),
        build_mixture_sampler(lambda rng, shape: 3 / rng.chisquare(3, shape)),
        True,
    ),
    "sub-gaussian": (
        noise.SubGaussian(1, 2),
        build_mixture_sampler(lambda rng, shape: 0.5 / rng.chisquare(1, shape)),
        False,
    ),
    "scale mixture": (
        noise.ScaleMixture(MIXING, 2),
        build_mixture_sampler(lambda rng, shape: MIXING.rvs(shape, rng) ** 2),
        False,
    ),
    **{f"independent t {df}": build_student_case(df) for df in (0.4, 1, 30)},
}


@pytest.mark.parametrize("name", CASES)
def test_tail_is_valid_with_missing_channels(name):
    model, sample_terms, is_exact = CASES[name]
    rng = np.random.default_rng(0)
    ys = np.where(rng.random((ROW_COUNT, CHANNEL_COUNT)) < 0.4, np.nan, 0)
    ys[:, 0] = 0
    misfits = np.nansum(sample_terms(rng, ys.shape) + ys, axis=1)
    assert_valid(compute_misfit_tail(model, ys, misfits), is_exact)
    assert compute_misfit_tail(model, ys[:1], [1e20]) < 1e-9


@pytest.mark.parametrize("rate", [0.05, 0.7, 3, 100])
def test_poisson_tail_is_conservative(rate):
    counts = np.arange(200.0)
    p_values = compute_misfit_tail(
        noise.Poisson(), counts[:, None], -stats.poisson(rate).logpmf(counts)
    )
    rates = (p_values[None] <= p_values[:, None]) @ stats.poisson(rate).pmf(counts)
    assert np.all(rates <= p_values * 1.001 + 1e-30) and p_values[-1] < 1e-12


def test_subordinated_tail_is_conservative():
    """The increments of each block of two steps have a bivariate Student-t distribution."""
    block = stats.multivariate_t(shape=np.eye(2) * 2 / 3, df=6, seed=0)
    misfits = -block.logpdf(block.rvs((4000, 3))).sum(axis=1)
    model, ys = noise.Subordinated(TIMES, 2, shape=3, scale=2), np.zeros((4000, CHANNEL_COUNT))
    assert_valid(compute_misfit_tail(model, ys, misfits), is_exact=False)
    assert compute_misfit_tail(model, ys, misfits + 50).max() < 1e-9


def test_tail_is_nan_where_undefined():
    ys, misfits = np.array([[0.0], [np.nan], [0.0]]), np.array([4.0, 0.0, np.inf])
    np.testing.assert_allclose(
        compute_misfit_tail(noise.Gaussian(1), ys, misfits), [2 * stats.norm.sf(2), np.nan, 0]
    )
    for model in noise.UnknownScale(), noise.Custom(jax.scipy.stats.norm.logpdf):
        np.testing.assert_array_equal(compute_misfit_tail(model, ys, misfits), [np.nan, np.nan, 0])


def build_joint_noise():
    parts = {"a": noise.Gaussian(2), "b": noise.Laplace(0.1), "c": noise.Poisson()}
    problem = pax.Problem(pax.priors.Normal(size=2), lambda x: dict.fromkeys(parts, x), parts)
    return problem.trace_user_code().noise


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("build_noise", "is_exact"),
    [
        (lambda: noise.Diffusion(TIMES, lambda t, e: -e, 0.5), True),
        (lambda: noise.Restricted(noise.Gaussian(2), lambda r: r[0] > 0, 0.5), False),
        (build_joint_noise, False),
    ],
)
def test_tail_is_valid_for_simulated_data(build_noise, is_exact):
    model, signal = build_noise(), jnp.full(CHANNEL_COUNT, 3.0)

    def simulate_misfit(key, offset):
        y = model.sample(key, signal) + offset
        return y, model.compute_misfit(y, signal)

    offsets = np.float32(np.arange(4000) == 0) * 9999
    keys = jax.random.split(jax.random.key(0), len(offsets))
    p_values = compute_misfit_tail(model, *jax.jit(jax.vmap(simulate_misfit))(keys, offsets))
    assert_valid(p_values[1:], is_exact)
    assert p_values[0] < 1e-6
