"""Tabulated radial densities and the sub-Gaussian sampler, against independent references."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import posterax as pax
from posterax.noise import stable_density
from posterax.noise.sub_gaussian import sample_log_mixing

# 28-digit Mellin-Barnes integrals, confirmed by quadrature of Kanter's representation.
TABLE = np.genfromtxt(Path(__file__).with_name("stable_log_density.csv"), delimiter=",", names=True)
evaluate_profile = jax.jit(lambda profile, q: profile.log_density(q))


def build_profile(alpha, n):
    return pax.noise.SubGaussian(alpha, 1).profile(n, jnp.int32(n))


@pytest.mark.parametrize("alpha", np.unique(TABLE["alpha"]))
def test_log_density_matches_reference_table(alpha):
    for n in np.unique(TABLE["n"]).astype(int):
        rows = TABLE[(TABLE["alpha"] == alpha) & (TABLE["n"] == n)]
        expected = rows["log_density"]
        assert_allclose(
            stable_density.StableDistribution(alpha).log_density(n, np.log(rows["q"])),
            expected,
            rtol=1e-11,
        )
        assert np.all(
            abs(evaluate_profile(build_profile(alpha, n), rows["q"]) - expected)
            <= 5e-7 * (n + abs(expected))
        )


def test_single_channel_matches_scipy_levy_stable():
    y = np.array([0.0, 0.3, 2.0, 15.0])
    actual = jax.vmap(pax.noise.SubGaussian(1.3, 2.0).log_density)(y, 0 * y)
    assert_allclose(actual, stats.levy_stable(1.3, 0, scale=2**0.5).logpdf(y), rtol=2e-6)


@pytest.mark.parametrize(("alpha", "n"), [(0.05, 3), (0.6, 100), (1.999, 1), (1.999, 10**6)])
def test_profile_is_accurate_across_float32_range(alpha, n):
    q = np.geomspace(1e-30, 1e30, 121).astype(np.float32)
    expected = stable_density.StableDistribution(alpha).log_density(n, np.log(q.astype(float)))
    assert np.all(
        abs(evaluate_profile(build_profile(alpha, n), q) - expected) <= 2e-6 * (n + abs(expected))
    )


@pytest.mark.parametrize(
    ("alpha", "size"), [(1.5, 70), pytest.param(1.999, 5000, marks=pytest.mark.thorough)]
)
def test_profile_derived_on_device_matches_the_contour_integral(alpha, size):
    build_marginal_profile = jax.jit(
        lambda count: pax.noise.SubGaussian(alpha, 1).profile(size, count)
    )
    for n in 1, 2, size // 2 + 1, size - 1, size:
        near_bulk = n * np.exp(np.linspace(-5, 20, 50) / n**0.5)
        q = np.append(np.geomspace(1e-30, 1e30, 61), near_bulk).astype(np.float32)
        expected = stable_density.StableDistribution(alpha).log_density(n, np.log(q.astype(float)))
        assert np.all(
            abs(evaluate_profile(build_marginal_profile(n), q) - expected)
            <= 3e-6 * (n + abs(expected))
        )
    assert not evaluate_profile(build_marginal_profile(0), q).any()


def test_scale_mixture_with_missing_channels_under_jit_is_student_t():
    """An inverse-gamma variance with shape and scale 2 gives four degrees of freedom."""
    noise = pax.noise.ScaleMixture(stats.gengamma(2, -2, scale=2**0.5), 1.0)
    residuals = np.random.default_rng(0).normal(size=(6, 17)) * np.geomspace(0.01, 100, 6)[:, None]
    counts = [17, 1, 16, 5, 2, 9]
    ys = np.where(np.arange(17)[None] < np.array(counts)[:, None], residuals, np.nan)
    expected = [
        stats.multivariate_t(shape=np.eye(n), df=4).logpdf(y[:n])
        for y, n in zip(ys, counts, strict=True)
    ]
    assert_allclose(jax.jit(jax.vmap(noise.log_density))(ys, 0 * residuals), expected, atol=1e-4)


def test_value_and_gradient_at_zero_misfit():
    def compute_log_moment(s):
        return special.gammaln(1 + s / 0.75) - special.gammaln(1 + s)

    value, gradient = jax.value_and_grad(build_profile(1.5, 16).log_density)(0.0)
    assert value == pytest.approx(-8.614656992787149)
    assert gradient == pytest.approx(
        -np.exp(compute_log_moment(9) - compute_log_moment(8)) / 2, rel=1e-4
    )


@pytest.mark.parametrize("alpha", [0.1, 0.8, 1.5, 1.95])
def test_mixing_samples_match_laplace_transform_and_log_mean(alpha):
    bits = jax.random.bits(jax.random.key(1), (2, 400_000), jnp.uint32)
    log_gamma = np.asarray(sample_log_mixing(alpha, bits), float)
    laplace_transform = np.exp(-np.exp(log_gamma.clip(max=100)))
    assert abs(laplace_transform.mean() - np.exp(-1)) < 4 * stats.sem(laplace_transform)
    assert abs(log_gamma.mean() - np.euler_gamma * (2 / alpha - 1)) < 4 * stats.sem(log_gamma)
    extremes = jnp.array([[0, 0, 2**32 - 1, 2**32 - 1], [0, 2**32 - 1, 0, 2**32 - 1]], jnp.uint32)
    assert np.isfinite(sample_log_mixing(alpha, extremes)).all()
