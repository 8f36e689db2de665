"""Deblurring: an image, from its periodic convolution with a Gaussian kernel."""

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.examples.base import Example
from posterax.examples.image import build_image_example
from posterax.noise import Gaussian, Noise
from posterax.priors import Prior
from posterax.utils import validation
from posterax.utils.xla import matmul

_MIN_FFT_SIZE = 128  # for smaller images two matrix products are faster on the CPU
_KERNEL_RADIUS = 8.0  # in standard deviations


def deblurring(
    size: int = 64,
    *,
    key: Array | None = None,
    prior: Prior | None = None,
    noise: Noise | None = None,
    width: float = 0.02,
    y: ArrayLike | None = None,
) -> Example:
    """Build the problem of inferring an image on the unit square from a blurred, noisy copy.

        y = kernel * x + noise

    The convolution is periodic, and the kernel is a Gaussian that is sampled at the pixels and sums
    to 1. With the default prior and noise, the posterior is diagonal in the Fourier basis.

    Args:
        size: the number of pixels along each side.
        key: a JAX random key to simulate the data from `phantom(size)`, only if `y` is None.
        prior: a prior whose draws have shape `(size, size)`. The default is
            `Matern((size, size), 0.2, 0.4, smoothness=0.5, boundary="periodic")`.
        noise: the noise model. The default is `Gaussian(0.02)`.
        width: the standard deviation of the kernel, as a fraction of the side, at most 1.
        y: the blurred image.

    Returns:
        An `Example` whose `y` has shape `(size, size)`.

    Examples:
        >>> deblurring(8, y=np.zeros((8, 8))).problem.prior.dim
        64
    """
    size = validation.as_count("size", size)
    validation.as_probability("width", validation.as_positive_scalar("width", width))
    pixel_width = float(width) * size
    radius = round(_KERNEL_RADIUS * pixel_width)
    offsets = np.arange(-radius, radius + 1)
    kernel = np.bincount(offsets % size, np.exp(-((offsets / pixel_width) ** 2) / 2), size)
    kernel /= kernel.sum()
    if size < _MIN_FFT_SIZE:
        forward = Partial(_blur_by_matrix, jnp.asarray(scipy.linalg.circulant(kernel), float))
    else:
        transfer = np.outer(np.fft.fft(kernel).real, np.fft.rfft(kernel).real)
        forward = Partial(_blur_by_fft, jnp.asarray(transfer, float))
    return build_image_example(
        size, forward, prior, Gaussian(0.02) if noise is None else noise, y, key
    )


def _blur_by_matrix(symmetric_matrix: Array, image: Array) -> Array:
    return matmul(matmul(image, symmetric_matrix).T, symmetric_matrix).T


def _blur_by_fft(transfer: Array, image: Array) -> Array:
    spectrum = jnp.fft.rfft2(image)
    return jnp.fft.irfft2(spectrum * transfer.astype(spectrum.dtype), image.shape)
