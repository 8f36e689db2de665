"""Limited-angle tomography: an image, from its line integrals along parallel beams.

A beam that is within 45 degrees of the columns crosses each row once, so a projection is a sum of
shifted rows. The shifts are phase factors on the rows' Fourier coefficients. The other beams do the
same with the columns. Every step is a matrix product, so the transpose is as fast as the map.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from posterax.examples.base import Example, validate_columns
from posterax.examples.image import build_image_example, compute_pixel_centres
from posterax.noise import Gaussian, Noise
from posterax.priors import Prior
from posterax.utils import validation
from posterax.utils.xla import matmul


def tomography(
    size: int = 64,
    *,
    angles: ArrayLike | None = None,
    key: Array | None = None,
    prior: Prior | None = None,
    noise: Noise | None = None,
    y: ArrayLike | None = None,
) -> Example:
    """Build the problem of inferring an image from its projections at a few angles.

        y[a, d] = integral of x along the line u cos(angles[a]) + v sin(angles[a]) = s[d] + noise

    The image covers [-1/2, 1/2]^2, with u along its rows and v down its columns, and is
    band-limited between the pixel centres. The detectors s are one pixel apart, are centred on
    zero, and cover the diagonal. Time and memory are proportional to size^2 (size + len(angles))
    and size^2 len(angles), respectively.

    Args:
        size: the number of pixels along each side.
        angles: the angles of the projections, in degrees. At 0 the beams follow the columns. The
            default is every 4 degrees from -60 to 60.
        key: a JAX random key to simulate the data from `phantom(size)`, only if `y` is None.
        prior: a prior whose draws have shape `(size, size)`. The default is that of `deblurring`.
        noise: the noise model. The default is `Gaussian(0.01)`.
        y: the sinogram.

    Returns:
        An `Example` whose `y` has one row per angle, and size + 2 ceil(size (sqrt(2) - 1) / 2)
        columns.

    Examples:
        >>> tomography(8, angles=[0, 30], y=np.zeros((2, 12))).problem.prior.dim
        64
    """
    size = validation.as_count("size", size)
    (degrees,) = validate_columns(angles=np.linspace(-60, 60, 31) if angles is None else angles)
    validation.as_finite("angles", degrees)
    validation.as_count("the number of angles", degrees.size)
    cosines, sines = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    crosses_rows = abs(cosines) >= abs(sines)
    forward = Partial(
        _compute_sinogram,
        _build_projector(size, cosines[crosses_rows], sines[crosses_rows]),
        _build_projector(size, sines[~crosses_rows], cosines[~crosses_rows]),
        jnp.asarray(np.argsort(np.argsort(~crosses_rows, stable=True))),
    )
    return build_image_example(
        size, forward, prior, Gaussian(0.01) if noise is None else noise, y, key
    )


class _Projector(NamedTuple):
    """The factors of the projections whose beams cross each row once. Parts are cosine and sine."""

    analysis: Array  # (frequencies * parts, columns)
    shifts: Array  # (frequencies, parts * angles, rows)
    synthesis: Array  # (angles, detectors, parts * frequencies)


def _build_projector(size: int, cosines: np.ndarray, sines: np.ndarray) -> _Projector | None:
    if not cosines.size:
        return None
    period = 2 * size + 1  # in pixels: shifted rows do not wrap, and there is no Nyquist term
    frequencies = 2 * math.pi * size / period * np.arange(size + 1)
    centres = compute_pixel_centres(size)
    detector_count = size + 2 * math.ceil(size * (math.sqrt(2) - 1) / 2)
    detectors = compute_pixel_centres(detector_count) * detector_count / size

    def compute_parts(phases: np.ndarray, axis: int) -> np.ndarray:
        return np.concatenate([np.cos(phases), np.sin(phases)], axis)

    analysis = compute_parts(np.outer(frequencies, centres), 1).reshape(-1, size)
    shifts = compute_parts(np.multiply.outer(frequencies, np.outer(sines / cosines, centres)), 1)
    synthesis = compute_parts(np.multiply.outer(np.outer(1 / cosines, detectors), frequencies), 2)
    synthesis *= np.tile(np.where(frequencies, 2, 1), 2) / (period * size)
    synthesis /= abs(cosines)[:, None, None]
    return _Projector(*(jnp.asarray(factor, float) for factor in (analysis, shifts, synthesis)))


def _compute_sinogram(
    row_projector: _Projector | None,
    column_projector: _Projector | None,
    angle_indices: Array,
    image: Array,
) -> Array:
    pairs = (row_projector, image), (column_projector, image.T)
    groups = [_project_rows(projector, rows) for projector, rows in pairs if projector is not None]
    return jnp.concatenate(groups)[angle_indices] if len(groups) > 1 else groups[0]


def _project_rows(projector: _Projector, image: Array) -> Array:
    spectra = matmul(projector.analysis, image.T).reshape(-1, 2, len(image))
    products = matmul(projector.shifts, spectra.mT)  # (frequencies, parts * angles, parts)
    by_cosine, by_sine = jnp.split(products, 2, axis=1)
    coefficients = jnp.concatenate(
        [by_cosine[..., 0] - by_sine[..., 1], by_cosine[..., 1] + by_sine[..., 0]]
    )
    return matmul(projector.synthesis, coefficients.T[..., None])[..., 0]
