"""Each example's forward model against a float64 NumPy reference implementation."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import interpolate, ndimage

import posterax as pax

KEY = jax.random.key(0)


def assert_value_and_gradient_match(forward, compute_reference, x, **tolerance):
    direction = np.random.default_rng(1).normal(size=x.shape) * x / 10
    weights = np.random.default_rng(2).normal(size=compute_reference(x).shape)
    np.testing.assert_allclose(jax.jit(forward)(jnp.asarray(x)), compute_reference(x), **tolerance)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(forward(x) * weights)))(jnp.asarray(x))
    finite_difference = (
        compute_reference(x + 1e-5 * direction) - compute_reference(x - 1e-5 * direction)
    ) / 2e-5
    np.testing.assert_allclose(
        np.asarray(gradient) @ direction, np.sum(finite_difference * weights), 2e-3
    )


def test_magnetotelluric_matches_complex_recursion():
    frequency, depths = np.geomspace(1e-3, 1e4, 15), np.geomspace(10, 1e4, 31)

    def compute_reference(log_resistivity):
        rho, factor = 10**log_resistivity, 2j * np.pi * frequency * 4e-7 * np.pi
        impedance = np.sqrt(factor * rho[-1])
        for layer, thickness in zip(rho[-2::-1], np.diff(depths, prepend=0)[::-1], strict=True):
            intrinsic_impedance, t = (
                np.sqrt(factor * layer),
                np.tanh(thickness * np.sqrt(factor / layer)),
            )
            impedance = (
                intrinsic_impedance
                * (impedance + intrinsic_impedance * t)
                / (intrinsic_impedance + impedance * t)
            )
        return np.stack([np.log10(abs(impedance**2 / factor)), np.angle(impedance, deg=True)])

    forward = pax.examples.magnetotelluric(frequency, key=KEY).problem.forward
    assert_value_and_gradient_match(
        forward, compute_reference, np.random.default_rng(0).normal(2, 1, 32), atol=2e-3
    )


@pytest.mark.thorough
def test_poisson_matches_dense_finite_element_solve():
    def compute_reference(theta):
        matrix = np.zeros((33, 33, 33, 33))
        for x, y, a, b, c, d in product(range(32), range(32), *[(0, 1)] * 4):
            entry = [2 / 3, -1 / 6, -1 / 3][(a != c) + (b != d)]
            matrix[x + a, y + b, x + c, y + d] += theta[x // 4 + 8 * (y // 4)] * entry
        interior_matrix = matrix[1:-1, 1:-1, 1:-1, 1:-1].reshape(961, 961)
        u = np.pad(np.linalg.solve(interior_matrix, np.full(961, 10 / 32**2)).reshape(31, 31), 1)
        locations = list(product(np.arange(1, 14) / 14, repeat=2))
        return interpolate.interpn([np.linspace(0, 1, 33)] * 2, u, locations)

    theta = np.exp(np.random.default_rng(0).normal(size=64))
    assert_value_and_gradient_match(
        pax.examples.poisson(key=KEY).problem.forward, compute_reference, theta, rtol=1e-4
    )


def test_deconvolution_matches_gaussian_filter():
    grid, x = (np.arange(2000) + 0.5) / 2000, np.random.default_rng(0).normal(size=20) / 5
    problem, _ = pax.examples.deconvolution(
        grid, None, pax.noise.Gaussian(1), coefficients=20, key=KEY
    )
    function = np.cos(np.pi * np.outer(grid, np.arange(20))) @ x
    expected = np.tanh(ndimage.gaussian_filter1d(function, 0.03 * 2000, truncate=6))
    np.testing.assert_allclose(problem.forward(jnp.asarray(x)), expected, atol=1e-5)


def test_example_requires_data_or_key():
    with pytest.raises(TypeError, match="either the data, or a key"):
        pax.examples.poisson()
