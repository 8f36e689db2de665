"""Gaussian noise that includes the error of a coarse forward model (Lasanen, Remark 14)."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from posterax.noise.gaussian import Gaussian
from posterax.noise.radial import RadialNoise

_MAX_MISFIT_EXCESS = 0.25  # of held-out errors, relative to the errors that fitted the covariance


class ApproximationError(Gaussian):
    """The sum of a Gaussian `noise` and an independent Gaussian with the covariance of `errors`.

    `errors` are centred samples of fine(x) - coarse(x), of shape (draws, channels).
    """

    def __init__(self, noise: RadialNoise, errors: np.ndarray) -> None:
        draw_count, channel_count = errors.shape
        columns = np.asarray(jax.vmap(noise.whitening.colour_noise)(jnp.eye(channel_count)), float)
        cov = columns.T @ columns + errors.T @ errors / (draw_count - 1)
        super().__init__(cov=cov)
        _check_held_out_misfit(errors, np.linalg.cholesky(cov))


def _check_held_out_misfit(errors: np.ndarray, factor: np.ndarray) -> None:
    """Raise if the covariance would understate a new error, by leave-one-out cross-validation."""
    draw_count = len(errors)
    misfits = (scipy.linalg.solve_triangular(factor, errors.T, lower=True) ** 2).sum(axis=0)
    leverages = misfits * draw_count / (draw_count - 1) ** 2
    held_out = np.mean(misfits / np.maximum(1 - leverages, np.finfo(float).eps))
    if held_out - misfits.mean() > _MAX_MISFIT_EXCESS * max(misfits.mean(), 1.0):
        raise ValueError(
            f"num_draws={draw_count} is too few to estimate the covariance of forward - coarse: "
            f"held-out errors have a mean misfit of {held_out:.3g}, against {misfits.mean():.3g} "
            "for the fitted ones. Increase num_draws."
        )
