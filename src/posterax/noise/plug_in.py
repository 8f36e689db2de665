"""Lasanen's plug-in estimators of the noise level from the data.

They are exact in the limit of continuous observation. On finite data they count the signal as
noise.
"""

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from posterax.noise.brownian import Brownian, IncrementWhitening
from posterax.noise.gaussian import Gaussian
from posterax.noise.subordinated import expand_blocks, sum_blocks
from posterax.noise.whitened import compute_whitened_residual
from posterax.utils import validation


def plug_in_scale(noise: Gaussian, y: ArrayLike) -> Gaussian:
    """Rescale Gaussian noise so that the whitened data have a mean square of one.

    The posterior is too wide by a factor sqrt(1 + snr^2), where snr is the signal-to-noise ratio
    of one channel. `UnknownScale` and `StudentT` are the exact alternatives.

    Args:
        noise: a `Gaussian` noise, which sets the covariance up to a factor.
        y: the data. NaN marks a missing channel.

    Returns:
        A rescaled copy of `noise`.

    Examples:
        >>> plug_in_scale(Gaussian(1), [1, -7]).whitening.scale.item()
        5.0
    """
    if not isinstance(noise, Gaussian):
        raise TypeError(f"noise must be Gaussian, got {type(noise).__name__}")
    y = validation.as_observations("y", y)
    noise.check_data(y)
    whitener, residual = compute_whitened_residual(noise.whitening, y, jnp.zeros_like(y))
    variance = jnp.sum(residual**2) / whitener.dimension.astype(float)
    factor = jnp.sqrt(validation.as_positive("the mean square of y", variance))
    # Every array of a Gaussian noise is in the units of the data.
    return jax.tree.map(lambda leaf: factor * leaf, noise)


def plug_in_clock(times: ArrayLike, y: ArrayLike, width: int = 64) -> tuple[Brownian, jax.Array]:
    """Estimate time-changed Brownian noise from the quadratic variation of the data.

    The estimated rate has a relative standard deviation of sqrt(2 / width), and shrinks a weak
    signal by (width - 2) / width. `Subordinated` is the exact alternative.

    Args:
        times: the time of each channel, positive and increasing.
        y: the data, with no missing values.
        width: the number of steps in a block of constant rate, at least 3. A shorter remainder
            joins the last block.

    Returns:
        The `Brownian` noise, and its cumulative variance (the clock) at each time.

    Examples:
        >>> plug_in_clock([1, 2, 3, 4], [2, 0, 2, 0], width=4)[1].tolist()
        [4.0, 8.0, 12.0, 16.0]
    """
    width, y = validation.as_count("width", width, minimum=3), validation.as_finite("y", y)
    unit_whitening = IncrementWhitening.from_times(times, 1.0)
    squares = compute_whitened_residual(unit_whitening, y, jnp.zeros_like(y))[1] ** 2
    if width > y.size:
        raise ValueError(f"width must not exceed the {y.size} steps of y, got {width}")
    sums = sum_blocks(jnp.stack([squares, jnp.ones_like(squares)]), width)
    block_count = y.size // width
    sums = jnp.concatenate(
        [sums[:, : block_count - 1], sums[:, block_count - 1 :].sum(1, keepdims=True)], 1
    )
    rates = validation.as_positive("the quadratic variation of y in each block", sums[0] / sums[1])
    stds = unit_whitening.stds * jnp.sqrt(expand_blocks(rates, width, y.size))
    return object.__new__(Brownian)._replace(whitening=IncrementWhitening(stds)), jnp.cumsum(
        stds**2
    )
