"""The test image, and argument handling shared by the imaging examples."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax import priors
from posterax.examples.base import Example
from posterax.model.problem import Problem
from posterax.noise import Noise
from posterax.noise.adapter import as_noise
from posterax.utils import validation


def phantom(size: int = 64) -> np.ndarray:
    """Compute the piecewise constant image from which the imaging examples simulate their data.

    It samples the same shapes at the pixel centres for every `size`, and is zero near the edges.

    Args:
        size: the number of pixels along each side.

    Returns:
        An array of shape `(size, size)`, with values in [0, 1].

    Examples:
        >>> image = phantom(32)
        >>> image.shape, np.unique(image).tolist()
        ((32, 32), [0.0, 0.1, 0.4, 0.7, 1.0])
    """
    centres = compute_pixel_centres(validation.as_count("size", size))
    v, u = np.meshgrid(centres, centres, indexing="ij")
    regions = [  # a pixel takes the value of the first region that contains it
        (np.hypot(u + 0.15, v + 0.14) < 0.12, 1.0),
        (np.hypot(u - 0.19, v - 0.17) < 0.05, 1.0),
        ((abs(u - 0.17) < 0.08) & (abs(v + 0.09) < 0.14), 0.7),
        (abs(u + 0.08) + abs(v - 0.17) < 0.14, 0.1),
        (np.hypot(u / 0.43, v / 0.39) < 1, 0.4),
    ]
    return np.select([mask for mask, _ in regions], [value for _, value in regions])


def compute_pixel_centres(size: int) -> np.ndarray:
    """Compute the coordinates of `size` pixels that cover the interval [-1/2, 1/2]."""
    return (np.arange(size) + 0.5) / size - 0.5


def build_image_example(
    size: int,
    forward: Callable[[Array], Array],
    prior: priors.Prior | None,
    noise: Noise,
    y: ArrayLike | None,
    key: Array | None,
) -> Example:
    """Pair the problem with the data `y`, or with data simulated from `phantom(size)`."""
    if (y is None) == (key is None):
        raise TypeError("pass either the data y, or a key to simulate them, but not both")
    if prior is None:
        prior = priors.Matern((size, size), 0.2, 0.4, smoothness=0.5, boundary="periodic")
    noise = as_noise("noise", noise)
    problem = Problem(prior, forward, noise)
    draw = problem.prior.get_abstract_draw()
    if getattr(draw, "shape", None) != (size, size):
        raise ValueError(
            f"prior must give an image of shape {(size, size)}, "
            f"but it gives {jax.tree.map(jnp.shape, draw)}"
        )
    if y is None:
        signal = _compute_signal(forward, jnp.asarray(phantom(size), float))
        return Example(problem, noise.sample(validation.as_key(key), signal))
    data_shape = jax.eval_shape(forward, draw).shape
    validation.check_same_shape("y", validation.as_real("y", y).shape, data_shape, "the signal")
    return Example(problem, y)


@jax.jit
def _compute_signal(forward: Callable[[Array], Array], image: Array) -> Array:
    return forward(image)
