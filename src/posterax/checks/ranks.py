"""Posterior ranks of true values, and a test of their uniformity."""

import numpy as np
import scipy
from numpy.typing import ArrayLike


def compute_ranks(
    values: ArrayLike, log_weights: ArrayLike, truths: ArrayLike, rng: np.random.Generator
) -> np.ndarray:
    """Compute the randomized posterior CDF at each true value. It is uniform if calibrated.

    The true value counts as one more draw, of weight 1 / ESS, and ties are broken at random. So
    the ranks are also uniform for few draws, and for discrete unknowns.

    Args:
        values: the draws, of shape (simulations, draws, ...).
        log_weights: of shape (simulations, draws). A row of NaN gives NaN ranks.
        truths: of shape (simulations, ...).
        rng: the source of the tie-breaking variates.
    """
    values, truths = np.asarray(values), np.asarray(truths)[:, None]
    weights = scipy.special.softmax(np.asarray(log_weights, float), axis=1)
    own_weight = np.expand_dims((weights**2).sum(axis=1), tuple(range(1, values.ndim - 1)))
    below, tied = (
        np.einsum("sd,sd...->s...", weights, mask) for mask in (values < truths, values == truths)
    )
    return (below + rng.random(below.shape) * (tied + own_weight)) / (1 + own_weight)


def compute_uniformity_p_values(ranks: ArrayLike) -> np.ndarray:
    """Test each entry's ranks, along the first axis, for uniformity.

    Kolmogorov-Smirnov tests of the ranks detect a bias, and of their distances from 1/2 a wrong
    width. The four one-sided tests are combined by Bonferroni's correction.
    """
    ranks = np.asarray(ranks, float)
    count = len(ranks)
    if not count:
        return np.full(ranks.shape[1:], np.nan)
    samples = np.sort([ranks, abs(2 * ranks - 1)], axis=1)
    midpoints = np.expand_dims((np.arange(count) + 0.5) / count, (0, *range(2, samples.ndim)))
    distances = abs(samples - midpoints).max(axis=(0, 1)) + 0.5 / count
    return np.minimum(4 * scipy.special.smirnov(count, distances), 1.0)


def combine_p_values(p_values: ArrayLike) -> float:
    """Return the smallest of `p_values`, with Bonferroni's correction."""
    return float(np.minimum(np.size(p_values) * np.asarray(p_values, float).min(), 1.0))
