"""Discretization convergence study: changes between levels, their rate, and the remaining error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posterax.model.problem import Data, Problem
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.studies import distances
from posterax.studies.coupling import (
    Estimate,
    PosteriorSample,
    ReweightedSample,
    are_consistent,
    estimate_log_evidence_ratio,
)
from posterax.utils import validation
from posterax.utils.pytree import PyTree, unravel_tree

_CONFIDENCE_Z = 2  # standard errors in a confidence bound of about 95%
_MIN_SIGNIFICANT_Z = 4  # a smaller change, in standard errors, is too noisy to fit a rate to
_RATE_FIT_STEPS = 3  # the rate is asymptotic, so only the last significant changes are fitted
_DEFAULT_RATE = 0.5  # a conservative value for when no rate can be fitted
_MIN_RATE = 0.01  # keeps the extrapolated sum finite when the changes do not decrease

_TAIL_FRACTION = 0.05  # of the mean of (1 + |f|) likelihood, that lies above a tail level
# Mass is escaping if the last rise in the tail level is neither small nor decaying.
_MIN_TAIL_RISE = 0.2  # nats
_MIN_TAIL_RISE_RATIO = 0.8  # to the previous rise

# Lower bounds on the std that scales a change, for outputs with zero posterior variance.
_MIN_ABSOLUTE_SCALE = 1e-30
_MIN_RELATIVE_SCALE_EPS = 1000  # times eps |mean|, so that rounding does not count as a change


class Change(NamedTuple):
    """The change from one level to the next, fine minus coarse.

    Attributes:
        mean, std: the changes in the posterior moments, shaped like `f(x)`.
        log_evidence: the change in the log evidence.
        wasserstein, setwise: the distances between the marginals, shaped like `f(x)`.
        coupled: whether the levels were close enough to be compared on common draws.
    """

    mean: Estimate
    std: Estimate
    log_evidence: Estimate
    wasserstein: PyTree
    setwise: PyTree
    coupled: bool


@dataclass(frozen=True, repr=False)
class Convergence:
    """The result of `convergence`. It prints as a table.

    Attributes:
        levels, threshold: the arguments of `convergence`.
        posteriors: the `Posterior` of each level.
        changes: a `Change` for each step between consecutive levels.
        sizes: for each step, the largest change in a mean and in a std, both in posterior sds, and
            the change in log evidence. It has shape (steps, 3).
        rate: r, if the changes decay as level^-r. NaN if fewer than two are significant.
        remaining: the error of the finest level, extrapolated from the last step and the rate.
        verdict: "fine enough", "not fine enough" or "undecided".
        tail_levels: for each level, the log of the C above which 5% of the prior mean of
            (1 + |f|) likelihood lies.
        uniformly_integrable: false if `tail_levels` keep rising, as they do when mass escapes to
            infinity. Posterior means then need not converge even though the priors do.
    """

    levels: tuple[Any, ...]
    threshold: float
    posteriors: tuple[Posterior, ...]
    changes: tuple[Change, ...]
    sizes: Estimate
    rate: float
    remaining: Estimate
    verdict: str
    tail_levels: np.ndarray
    uniformly_integrable: bool

    def __repr__(self) -> str:
        row_format = "{:<16}{:>20}{:>20}{:>20}"
        lines = [row_format.format("change in", "mean / sd", "sd / sd", "log evidence")]
        for (coarse, fine), *row in zip(pairwise(self.levels), *self.sizes, strict=True):
            cells = (f"{size:.3g} +- {error:.1g}" for size, error in zip(*row, strict=True))
            lines.append(row_format.format(f"{coarse} to {fine}", *cells))
        rate = f"{self.rate:.2f}" if np.isfinite(self.rate) else "unknown"
        lines.append(
            f"Level {self.levels[-1]} is {self.verdict}: rate {rate}, remaining error "
            f"{self.remaining.value:.2g} +- {self.remaining.error:.1g}."
        )
        if self.verdict == "undecided":
            lines.append("Decrease tol, or add a finer level.")
        if not self.uniformly_integrable:
            lines.append("The tails keep growing with the level: the means may not converge.")
        return "\n".join(lines)


def convergence(
    build: Callable[[Any], Problem],
    levels: Sequence[Any],
    y: Data,
    *,
    key: Array,
    f: Callable[[PyTree], PyTree] | None = None,
    threshold: float = 0.1,
    **options: Any,
) -> Convergence:
    """Solve a problem at several levels of discretization, and estimate the finest level's error.

    Where consecutive levels are close, the coarse level's draws are reweighted to the fine level,
    and most of the Monte Carlo error cancels. That requires a nested prior, whose finer levels
    append to the white noise. Otherwise the independent runs are compared, with larger errors.

    Args:
        build: a function from a level to its `Problem`.
        levels: two or more increasing resolutions, such as numbers of terms. A rate needs three.
        y, key: as for `solve`.
        f: the output function to compare. Its value must have the same shape at every level.
        threshold: the tolerated error in a mean or std, in posterior sds, and in the log evidence.
        **options: passed to `solve`, such as `tol`.

    Returns:
        A `Convergence`.

    Examples:
        >>> import posterax as pax
        >>> def build(steps):
        ...     prior = pax.priors.NestedBrownian(steps)
        ...     return pax.Problem(prior, jnp.mean, pax.noise.Gaussian(0.3))
        >>> study = convergence(build, [16, 32, 64], 1.0, key=jax.random.key(0), f=lambda x: x[-1])
        >>> study.verdict, round(study.rate)
        ('fine enough', 1)
    """
    resolutions = np.asarray(validation.as_positive("levels", levels), float)
    if resolutions.ndim != 1 or resolutions.size < 2 or np.any(np.diff(resolutions) <= 0):
        raise ValueError(f"levels must be two or more increasing numbers, got {levels}")
    threshold = float(validation.as_positive_scalar("threshold", threshold))
    runs: list[PosteriorSample] = []
    level_keys = jax.random.split(validation.as_key(key), len(levels))
    for level, level_key in zip(levels, level_keys, strict=True):
        runs.append(PosteriorSample.from_problem(build(level), y, f, level_key, options))
        shapes = [jax.tree.map(jnp.shape, runs[i].posterior.mean) for i in (0, -1)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"the output has shape {shapes[0]} at level {levels[0]} but {shapes[1]} at level "
                f"{level}: pass an f whose value has the same shape at every level"
            )
    changes, step_sizes = zip(*(_compare_levels(*pair) for pair in pairwise(runs)), strict=True)
    sizes = Estimate(*np.transpose(step_sizes, (2, 0, 1)))
    rate, remaining = _extrapolate_error(resolutions, sizes)
    tail_levels = np.array([_compute_tail_level(run) for run in runs])
    rises = np.diff(tail_levels)
    is_mass_escaping = (
        len(rises) > 1
        and rises[-1] > _MIN_TAIL_RISE
        and rises[-1] > _MIN_TAIL_RISE_RATIO * rises[-2] > 0
    )
    verdict = "undecided"
    if remaining.value + _CONFIDENCE_Z * remaining.error < threshold and not is_mass_escaping:
        verdict = "fine enough"
    elif remaining.value - _CONFIDENCE_Z * remaining.error > threshold:
        verdict = "not fine enough"
    return Convergence(
        levels=tuple(levels),
        threshold=threshold,
        posteriors=tuple(run.posterior for run in runs),
        changes=changes,
        sizes=sizes,
        rate=rate,
        remaining=remaining,
        verdict=verdict,
        tail_levels=tail_levels,
        uniformly_integrable=not is_mass_escaping,
    )


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and std in rows 0 and 1, and each draw's weighted influence on them."""
    values = np.where(weights[:, None] > 0, values, 0.0)
    deviations = values - weights @ values
    std = np.sqrt(weights @ deviations**2)
    std_influence = (deviations**2 - std**2) / np.where(std > 0, 2 * std, 1)
    influence = np.stack([deviations, std_influence], axis=1)
    return np.stack([weights @ values, std]), weights[:, None, None] * influence


def _estimate_run_moments(run: PosteriorSample) -> Estimate:
    """Return the mean and std of a whole run.

    The std's error is the run's mcse, times the ratio of the two errors on the kept draws.
    """
    errors = run.compute_standard_error(_compute_moments(run.values, run.weights)[1])
    mcse = run.flatten_field("mcse")
    error_ratio = errors[1] / np.where(errors[0] > 0, errors[0], 1)
    return Estimate(
        np.stack([run.flatten_field("mean"), run.flatten_field("std")]),
        np.stack([mcse, mcse * error_ratio]),
    )


def _compare_levels(coarse: PosteriorSample, fine: PosteriorSample) -> tuple[Change, np.ndarray]:
    """Return the `Change`, and its row of `Convergence.sizes` as three (value, error) pairs."""
    coarse_moments, fine_moments = _estimate_run_moments(coarse), _estimate_run_moments(fine)
    moment_change = Estimate(
        fine_moments.value - coarse_moments.value,
        np.hypot(coarse_moments.error, fine_moments.error),
    )
    evidence_change = estimate_log_evidence_ratio(coarse, fine)
    ensembles = [coarse.posterior.draws, fine.posterior.draws]
    fine_values, fine_log_likelihood = coarse.evaluate_under(fine.inputs)
    reweighted = ReweightedSample.from_log_ratios(
        coarse, fine, fine_log_likelihood - coarse.log_likelihood
    )
    template = jax.tree.map(lambda leaf: leaf[None], fine.posterior.mean)
    is_coupled = False
    if reweighted is not None:
        before, influence_before = _compute_moments(coarse.values, coarse.weights)
        after, influence_after = _compute_moments(fine_values, reweighted.weights)
        coupled_change = Estimate(
            after - before, coarse.compute_standard_error(influence_after - influence_before)
        )
        is_coupled = are_consistent(coupled_change, moment_change)
        if is_coupled:
            moment_change = _select_smaller_error(coupled_change, moment_change)
            evidence_change = _select_smaller_error(reweighted.log_ratio, evidence_change)
            samples = (coarse.values, coarse.weights), (fine_values, reweighted.weights)
            with np.errstate(divide="ignore"):
                ensembles = [
                    Ensemble(unravel_tree(jnp.asarray(values, float), template, 1), np.log(weights))
                    for values, weights in samples
                ]

    # For an output with zero variance at both levels, any change above rounding is very large.
    fine_mean, fine_std = fine_moments.value
    eps = np.finfo(validation.get_float_dtype()).eps
    scale = np.maximum(fine_std, np.maximum(coarse_moments.value[1], _MIN_ABSOLUTE_SCALE))
    scale = np.maximum(scale, _MIN_RELATIVE_SCALE_EPS * eps * abs(fine_mean))
    scaled_changes = (
        np.stack([abs(moment_change.value), moment_change.error], axis=-1) / scale[None, :, None]
    )
    max_changes = [row[np.argmax(row[:, 0] + _CONFIDENCE_Z * row[:, 1])] for row in scaled_changes]
    mean, std = (
        Estimate(
            *(unravel_tree(jnp.asarray(field[i], float), template, 1) for field in moment_change)
        )
        for i in (0, 1)
    )
    metrics = distances.wasserstein(*ensembles), distances.setwise(*ensembles)  # type: ignore[arg-type]
    change = Change(mean, std, Estimate(*map(float, evidence_change)), *metrics, is_coupled)
    return change, np.array([*max_changes, [abs(evidence_change.value), evidence_change.error]])


def _select_smaller_error(a: Estimate, b: Estimate) -> Estimate:
    """Select, for each entry, the estimate with the smaller standard error."""
    return Estimate(*(np.where(a.error < b.error, *fields) for fields in zip(a, b, strict=True)))


def _extrapolate_error(levels: np.ndarray, sizes: Estimate) -> tuple[float, Estimate]:
    """Fit the rate of the largest significant changes, and sum the changes beyond the last level.

    The sum is a geometric series, and is never less than the last change.
    """
    is_significant = sizes.value > _MIN_SIGNIFICANT_Z * sizes.error
    max_sizes = np.where(is_significant, sizes.value, 0).max(axis=1)
    log_steps = np.diff(np.log(levels))
    fit_indices = np.flatnonzero(max_sizes > 0)[-_RATE_FIT_STEPS:]
    rate = np.nan
    if fit_indices.size > 1:
        midpoints = np.sqrt(levels[1:] * levels[:-1])
        log_sizes = np.log((max_sizes / log_steps)[fit_indices])
        rate = -float(np.polyfit(np.log(midpoints[fit_indices]), log_sizes, 1)[0])
    column = np.argmax(sizes.value[-1] + _CONFIDENCE_Z * sizes.error[-1])
    assumed_rate = _DEFAULT_RATE if np.isnan(rate) else max(rate, _MIN_RATE)
    factor = max(1.0, 1 / np.expm1(assumed_rate * log_steps[-1]))
    return rate, Estimate(*(factor * float(field[-1, column]) for field in sizes))


def _compute_tail_level(run: PosteriorSample) -> float:
    """Compute one entry of `Convergence.tail_levels`."""
    magnitudes = 1 + np.linalg.norm(run.values, axis=1)
    log_integrand = np.log(magnitudes) + run.log_likelihood
    return np.quantile(
        log_integrand, 1 - _TAIL_FRACTION, weights=run.weights * magnitudes, method="inverted_cdf"
    )
