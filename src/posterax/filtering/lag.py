"""Lag detection: a particle filter lags if resampling removed the paths that later data favour.

Each resampling adds to the relative variance of the evidence, which the genealogy measures. A
filter that tracks the data adds a few times 1 / ESS. When new data keep favouring the same rare
ancestors, it adds far more while each step's ESS stays high. The excess is summed as in Page's
CUSUM, and its inverse is the effective ancestor count. It biases a state to the extent that one
entry accounts for the recent displacement. The constants are calibrated against exact filters on
level shifts, trends and outliers.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from posterax.results.status import Status, add_failure
from posterax.stats.accumulator import Accumulator, Estimates, safe_divide
from posterax.stats.output_tails import add_in_quadrature

_CUSUM_REFERENCE = 3.0  # times 1 / ESS
_DECAY = 0.8  # at each resampling
_MAX_BOUNDED_WEIGHT = 2.0  # times 1 / ESS: the maximum normalized weight without a long tail
_TAIL_FACTOR = 0.6  # on the maximum weight beyond that, for the unsampled part of the tail
_SQUARED_BIAS_FACTOR = 3000.0  # posterior variances, times the cube of the excess
_DETECTION_DELAY = 2  # steps by which a bias precedes the excess that shows it
_MAX_EXCESS = 1.5  # divided by min_ess, the failure threshold
_ONSET_FRACTION = 0.05  # of that threshold: a failure is dated from the last crossing of it
_DRIFT_DECAY = 0.95  # at each step
_DRIFT_MEMORY = 255  # steps, after which the decay factor is 2e-6
# Displacements, in posterior sds, over which the weight of the excess rises from 0 to 1.
_SINGLE_DISPLACEMENTS = 1.5, 3.0  # of an entry that accounts for all the displacement
_JOINT_DISPLACEMENTS = 5.0, 6.0  # of any entry, as correlated ones move together


def update_excess(excess: Array, gain: Array, ess: Array, max_weight: Array) -> Array:
    """Update the CUSUM at a resampling that adds `gain` to the relative variance."""
    tail = jnp.maximum(max_weight - _MAX_BOUNDED_WEIGHT / ess, 0.0)
    excess = jnp.maximum(_DECAY * excess + gain - _CUSUM_REFERENCE / ess, 0.0) + _TAIL_FACTOR * tail
    return lax.stop_gradient(excess)


class Drift(NamedTuple):
    """The recent displacement of each entry of the state's filtered mean."""

    mean: Array  # at the last step; NaN before the first
    std: Array
    displacement: Array  # in posterior sds
    evidence_variance: Array  # the sum of the squared biases so far

    @staticmethod
    def empty(size: int) -> "Drift":
        zeros = jnp.zeros(size)
        return Drift(zeros + jnp.nan, zeros, zeros, jnp.zeros(()))


def compute_bias_excess(drift: Drift, states: Accumulator, excess: Array) -> tuple[Drift, Array]:
    """Compute the part of `excess` that biases an entry. Leading axes are steps and replicates."""
    moments = lax.stop_gradient(states.moments)
    means = moments.mean.value[:, :, 0].mean(axis=1)
    stds = jnp.sqrt(moments.variance.value[:, :, 0].mean(axis=1))
    previous_means, previous_stds = (
        jnp.concatenate([last[None], steps[:-1]])
        for last, steps in ((drift.mean, means), (drift.std, stds))
    )
    changes = (means - previous_means) / jnp.maximum(stds, previous_stds)
    changes = jnp.nan_to_num(changes, posinf=0, neginf=0)
    displacements = _sum_with_decay(jnp.concatenate([drift.displacement[None], changes]))[1:]
    max_displacement = abs(displacements).max(axis=1)
    single_weight, joint_weight = (
        jnp.clip((max_displacement - low) / (high - low), 0, 1)
        for low, high in (_SINGLE_DISPLACEMENTS, _JOINT_DISPLACEMENTS)
    )
    max_fraction = safe_divide(max_displacement**2, jnp.sum(displacements**2, axis=1))
    excess = excess.mean(axis=1) * jnp.maximum(single_weight * max_fraction**2, joint_weight)
    variance = drift.evidence_variance + _compute_squared_bias(excess).sum()
    return Drift(means[-1], stds[-1], displacements[-1], variance), excess


def _sum_with_decay(terms: Array) -> Array:
    """Compute a decaying cumulative sum by doubling: a scan would launch kernels for each step."""
    for level in range(min(len(terms) - 1, _DRIFT_MEMORY).bit_length()):
        earlier = jnp.pad(terms[: -(2**level)], ((2**level, 0), (0, 0)))
        terms += _DRIFT_DECAY ** (2**level) * earlier
    return terms


def _compute_squared_bias(excess: Array) -> Array:
    return _SQUARED_BIAS_FACTOR * excess**3


def apply_lag_correction(
    steps: Estimates, statuses: Array, excess: Array, min_ess: Array
) -> tuple[Estimates, Array]:
    """Widen `mcse`, and set a failure from the onset of a lag. `excess` has one entry per step."""
    padded = jnp.pad(excess, (0, _DETECTION_DELAY))
    lookahead = [
        _DECAY**delay * padded[delay:][: excess.size] for delay in range(_DETECTION_DELAY + 1)
    ]
    bias = (
        jnp.sqrt(_compute_squared_bias(functools.reduce(jnp.fmax, lookahead)))[:, None] * steps.std
    )
    mcse = add_in_quadrature(steps.mcse, bias)
    indices = jnp.arange(excess.size, dtype=jnp.int32)
    is_after_failure = lax.cummax((statuses != Status.OK.value).astype(jnp.int32)) > 0
    has_earlier_failure = jnp.roll(is_after_failure, 1).at[0].set(False)
    is_collapse = (statuses == Status.COLLAPSED.value) & ~has_earlier_failure
    ratios = jnp.where(is_after_failure & ~is_collapse, 0.0, excess * min_ess / _MAX_EXCESS)
    first_failure = jnp.argmax(ratios > 1).astype(jnp.int32)
    onset = jnp.where((indices < first_failure) & (ratios <= _ONSET_FRACTION), indices + 1, 0).max()
    is_lagging = (ratios > 1).any() & (indices >= onset)
    return steps._replace(mcse=mcse), add_failure(statuses, Status.NOT_CONVERGED, is_lagging)
