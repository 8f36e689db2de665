"""The imaging examples: forward models against SciPy and analytic line integrals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, stats

import posterax as pax
from posterax.examples import deblurring, phantom, tomography
from posterax.tracing.linearity import is_affine

KEY = jax.random.key(0)


@pytest.mark.parametrize(("size", "width"), [(9, 0.3), (128, 0.02)])
def test_blur_is_affine_and_matches_gaussian_filter(size, width):
    image = np.random.default_rng(0).normal(size=(size, size))
    prior = pax.priors.Normal(size=(size, size))
    forward = deblurring(size, width=width, prior=prior, y=image).problem.forward
    expected = ndimage.gaussian_filter(image, width * size, mode="wrap", truncate=8)
    assert_allclose(jax.jit(forward)(image), expected, atol=1e-6)
    assert is_affine(forward, jnp.asarray(image))


@pytest.mark.parametrize(("size", "angles"), [(48, [70, 0, -45, 90, 160, 250, 30]), (49, [100])])
def test_tomography_is_affine_and_matches_line_integrals_of_gaussian(size, angles):
    centre, cov = np.array([0.2, -0.15]), np.array([[25, 8], [8, 16]]) * 1e-4
    pixels = (np.arange(size) + 0.5) / size - 0.5
    image = stats.multivariate_normal(centre, cov).pdf(np.dstack(np.meshgrid(pixels, pixels)))
    detectors = (np.arange(size + 20 + size % 2 * 2) - (size + 19 + size % 2 * 2) / 2) / size
    normals = np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])
    expected = np.array(
        [stats.norm(n @ centre, np.sqrt(n @ cov @ n)).pdf(detectors) for n in normals]
    )
    prior = pax.priors.Normal(size=(size, size))
    forward = tomography(size, angles=angles, prior=prior, y=expected).problem.forward
    assert_allclose(jax.jit(forward)(image), expected, atol=1e-4)
    assert is_affine(forward, jnp.asarray(image))


def test_data_are_simulated_from_phantom():
    _, y = deblurring(32, key=KEY)
    residuals = y - ndimage.gaussian_filter(phantom(32), 0.64, mode="wrap")
    assert stats.kstest(residuals.ravel(), stats.norm(0, 0.02).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: deblurring(8), TypeError, "either the data y, or a key"),
        (lambda: deblurring(8, key=KEY, width=0), ValueError, "width must be positive"),
        (lambda: deblurring(8, key=KEY, prior=pax.priors.Normal()), ValueError, "give an image"),
        (lambda: tomography(8, y=np.zeros((8, 8))), ValueError, r"expected \(31, 12\)"),
        (lambda: tomography(8, key=KEY, angles=30), ValueError, "angles has shape"),
        (lambda: tomography(8, key=KEY, angles=[]), ValueError, "number of angles"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
