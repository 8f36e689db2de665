"""Field and path priors: covariances, nesting, and the rates of Lasanen's sections 6.2 to 6.4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posterax import priors
from posterax.priors.besov import _compute_daubechies_filter
from posterax.tracing.linearity import is_affine
from posterax.utils.pytree import ravel_tree

KEY = jax.random.key(0)


def compute_covariance_factor(prior):
    columns = jax.jit(jax.vmap(prior))(jnp.eye(prior.dim))
    return np.asarray(columns, float).reshape(prior.dim, -1).T


def compute_matern_correlation(distance, length, nu):
    u = np.sqrt(2 * nu) * np.maximum(distance, 1e-9) / length
    return 2 ** (1 - nu) / special.gamma(nu) * u**nu * special.kv(nu, u)


@pytest.mark.thorough
@pytest.mark.parametrize(("shape", "extent"), [((41,), 1), ((20, 15), (2, 1.5)), ((8, 8, 9), 1)])
def test_matern_covariance_matches_closed_form(shape, extent):
    prior = priors.Matern(shape, 0.33, 2, smoothness=3.5, extent=extent)
    points = np.indices(shape).reshape(len(shape), -1).T / shape * extent
    jacobian_rows = jax.jacrev(lambda z: prior(z).ravel()[np.array([0, 17])])(jnp.zeros(prior.dim))
    for row, i in zip(jacobian_rows, (0, 17), strict=True):
        expected = 4 * compute_matern_correlation(
            np.linalg.norm(points - points[i], axis=1), 0.33, 3.5
        )
        assert_allclose(prior(row).ravel(), expected, atol=0.08)


@pytest.mark.parametrize(("shape", "padding"), [((48,), 1), ((41,), 0.5), ((12, 9), 1)])
def test_matern_covariance_and_increments_match_closed_form_at_long_lengths(shape, padding):
    def build(length):
        return priors.Matern(shape, length, padding=padding)

    z = np.zeros(build(0.1).dim, np.float32)
    compute_factor = jax.jit(jax.jacfwd(lambda z, length: build(length)(z).ravel()))
    points = np.indices(shape).reshape(len(shape), -1).T / shape
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    is_resolved = distances[0] > 0.3
    for length in 0.6, 3.0, 100.0:
        factor = np.asarray(compute_factor(z, length), float)
        expected = compute_matern_correlation(distances, length, 1.5)
        assert_allclose(factor @ factor.T, expected, atol=5e-3)
        increment_variances = np.sum((factor - factor[0]) ** 2, axis=1)
        assert_allclose(increment_variances[is_resolved], 2 - 2 * expected[0, is_resolved], 0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(40,), (3, 18, 4)])
def test_matern_with_traced_length_matches_concrete_length_and_is_differentiable(shape):
    z = jax.random.normal(KEY, (priors.Matern(shape, 0.2).dim,))
    draw = jax.jit(lambda x: jax.jvp(lambda length: priors.Matern(shape, length)(z), (x,), (1.0,)))
    for length in 0.2, 2.0:
        value, derivative = draw(length)
        assert_allclose(value, priors.Matern(shape, length)(z), atol=1e-5)
        difference = (draw(length * 1.005)[0] - draw(length * 0.995)[0]) / (length / 100)
        assert_allclose(derivative, difference, atol=2e-3 * abs(difference).max())
    assert is_affine(priors.Matern(shape, 2.0), z)


@pytest.mark.parametrize("size", [40, 41])
@pytest.mark.parametrize("boundary", ["periodic", "neumann"])
def test_matern_boundaries_match_method_of_images(size, boundary):
    factor = compute_covariance_factor(priors.Matern(size, 0.4, smoothness=2.5, boundary=boundary))
    t, shifts = (np.arange(size) + 0.5) / size, np.arange(-8, 9)[:, None, None]
    images = np.subtract.outer(t, t) + shifts * (1 if boundary == "periodic" else 2)
    if boundary == "neumann":
        images = np.concatenate([images, np.add.outer(t, t) + 2 * shifts])
    assert_allclose(
        factor @ factor.T, compute_matern_correlation(abs(images), 0.4, 2.5).sum(axis=0), atol=1e-4
    )


@pytest.mark.parametrize(
    ("build", "coarsen"),
    [
        (lambda n: priors.Matern((n, 2 * n), 0.2), lambda x: x[::2, ::2]),
        (lambda n: priors.Matern((n, 5 * n), 2.0), lambda x: x[::2, ::2]),
        (lambda n: priors.Besov((n, n), 3, p=1.5), lambda x: x.reshape(4, 2, 4, 2).mean((1, 3))),
        (lambda n: priors.Besov((3 * n, n), 3), lambda x: x.reshape(12, 2, 4, 2).mean((1, 3))),
        (lambda n: priors.NestedBrownian(3 * n), lambda x: x[1::2]),
        (lambda n: priors.BrownianBridge(n), lambda x: x[1::2]),
        (lambda n: priors.KarhunenLoeve(jnp.minimum, np.arange(1, 30), n), lambda x: x),
    ],
)
def test_refinement_appends_white_noise_coordinates(build, coarsen):
    coarse = build(4)
    z = jax.random.normal(KEY, (coarse.dim,))
    refined = jax.jit(priors.Projected(build(8), coarse.dim).__call__)(z)
    assert_allclose(coarsen(refined), jax.jit(coarse.__call__)(z), atol=1e-5)


@pytest.mark.parametrize(("shape", "moments"), [(32, 2), (16, 10), ((8, 8), 3)])
def test_wavelets_are_orthogonal_with_besov_weights(shape, moments):
    factor, ndim = (
        compute_covariance_factor(priors.Besov(shape, 1.2, p=2, moments=moments)),
        np.size(shape),
    )
    levels = np.log2(np.arange(len(factor)).clip(1)) // ndim
    assert_allclose(2 * factor.T @ factor / len(factor), np.diag(2 ** (-2.4 * levels)), atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("shape", "moments"), [((37,), 3), ((5, 3), 2)])
def test_besov_on_any_grid_is_cropped_from_the_next_power_of_two(shape, moments):
    ndim, size = len(shape), 1 << (max(shape) - 1).bit_length()
    factor, full_factor = (
        compute_covariance_factor(priors.Besov(grid, 1.5, p=2, moments=moments))
        for grid in (shape, (size,) * ndim)
    )
    expected = full_factor.reshape(*(size,) * ndim, -1)[*map(slice, shape)].reshape(len(factor), -1)
    # Below the coarsest level, the weights follow the wavelets' spacing relative to the grid.
    expected[:, 2**ndim :] *= (size / max(shape)) ** (1.5 - ndim / 2)
    assert_allclose(factor @ factor.T, expected @ expected.T, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "prior",
    [
        priors.Joint(
            diagonal=priors.Gaussian([1, 2], [3, 4]),
            dense=priors.Gaussian(cov=[[2, 1], [1, 3]]),
            normal=priors.Normal(1, 2, size=(2, 2)),
            series=priors.Series([[1, 2], [3, 4], [5, 6]], [1, 0.5]),
            brownian=priors.Brownian([1, 3, 4], 2),
            nested=priors.Projected(priors.NestedBrownian(12, 2), 9),
            bridge=priors.BrownianBridge(12, 2),
        ),
        priors.Joint(
            even=priors.Matern((3, 4), 0.2),
            odd=priors.Matern((4, 5), 0.2, boundary="periodic"),
            reflecting=priors.Matern((4, 5), 0.2, boundary="neumann"),
            graded=priors.Matern((2, 22), 0.6, smoothness=0.5, padding=0.8),
        ),
    ],
    ids=["series and paths", "matern"],
)
def test_propagated_variance_matches_jacobian(prior):
    variances = np.random.default_rng(0).exponential(size=prior.dim)
    jacobian = jax.jit(jax.jacfwd(lambda z: ravel_tree(prior(z))))(variances)
    actual = jax.jit(lambda variances: ravel_tree(prior.propagate_variance(variances)))(variances)
    assert_allclose(actual, np.asarray(jacobian) ** 2 @ variances, 1e-5, 1e-7)


def test_path_dependent_integral_matches_running_maximum():
    z = np.random.default_rng(0).normal(size=8)
    path = np.r_[0, priors.NestedBrownian(8, duration=2)(z)]
    prior = priors.PathDependentIntegral(lambda t, b: t + b.max() - b[-1], 8, duration=2)
    integrand = np.arange(9) / 4 + np.maximum.accumulate(path) - path
    assert_allclose(prior(z), np.cumsum(integrand[:-1] * np.diff(path)), atol=1e-5)


def test_daubechies_filter_and_besov_coefficients_match_reference():
    assert_allclose(
        _compute_daubechies_filter(2),
        (np.array([1, 3, 3, 1]) + 3**0.5 * np.array([1, 1, -1, -1])) / 4,
    )
    draws = priors.Besov(1, 1, p=1.4).sample(KEY, 20_000)[:, 0]
    assert stats.kstest(draws, stats.gennorm(1.4).cdf).pvalue > 1e-3


@pytest.mark.thorough
def test_karhunen_loeve_nystrom_extension_matches_brownian_spectrum():
    t, frequencies = (np.arange(30_000) + 0.5) / 30_000, (np.arange(64) + 0.5) * np.pi
    prior = priors.KarhunenLoeve(jnp.minimum, t, 64)
    assert_allclose(prior.scales, 1 / frequencies, rtol=3e-3)
    assert_allclose(prior.basis[:, :4], 2**0.5 * np.sin(np.outer(t, frequencies[:4])), atol=2e-3)
    assert_allclose(0.5 - np.sum(np.asarray(prior.scales, float) ** 2), 0.00158311, rtol=0.02)


@pytest.mark.parametrize("n", [16, 64])
def test_interpolated_brownian_motion_convergence_rate(n):
    path = priors.NestedBrownian(4096)
    exact, coarse = (p.sample(KEY, 2000) for p in (path, priors.Discretized(path, n, "linear")))
    assert_allclose(np.mean((exact - coarse) ** 2), 1 / (6 * n), rtol=0.02)
    assert 0.9 < abs(exact - coarse).max(axis=1).mean() / np.sqrt(np.log(n) / (2 * n)) < 1.25
    # A Lipschitz map preserves the convergence order.
    assert 0.3 / (6 * n) < np.mean((exact.clip(max=1) - coarse.clip(max=1)) ** 2) < 1 / (6 * n)


@pytest.mark.thorough
@pytest.mark.parametrize("n", [8, 64])
def test_stochastic_integral_convergence_rate(n):
    def sample_final_values(prior):
        return np.asarray(prior.sample(KEY, 20_000)[:, -1], float)

    errors = sample_final_values(priors.StochasticIntegral(lambda t, b: b, n))
    errors -= (sample_final_values(priors.NestedBrownian(n)) ** 2 - 1) / 2
    assert_allclose(np.mean(errors**2), 1 / (2 * n), rtol=0.05)
    coarse, fine = (
        sample_final_values(priors.StochasticIntegral(lambda t, b: t, m)) for m in (n, 64 * n)
    )
    assert_allclose(np.mean((coarse - fine) ** 2), 1 / (3 * n**2), rtol=0.06)
