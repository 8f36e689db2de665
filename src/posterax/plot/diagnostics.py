"""Diagnostic plots: weights, effective sample size and convergence. They accept failed results."""

from itertools import pairwise
from typing import Any

import numpy as np

from posterax.inference.prior_sampling.state import ImportancePosterior
from posterax.plot import canvas
from posterax.plot.canvas import Axes, Result
from posterax.results.posterior import Posterior, get_kept_draws
from posterax.results.series import SeriesPosterior
from posterax.studies.convergence import Convergence

_MIN_RELATIVE_WEIGHT = 1e-3  # to equal weights; smaller weights would stretch the log axis
_ESS_BIN_COUNT = 40
_ESS_RANGE_PADDING = 1.1  # gives the bins a nonzero width when all rows have the same ESS
_MIN_LOG_AXIS_RATIO = 100  # a shorter log axis labels its minor ticks, which overlap
_ERROR_BAR_Z = 2  # standard errors


@canvas.prevent_label_overlap
def weights(posterior: Result, *, ax: Axes | None = None) -> Axes:
    """Plot the largest normalized weights against their rank.

    A flat curve indicates even weights. A steep one indicates that a few draws dominate.

    Args:
        posterior: one result or ensemble. For `importance` the plot shows the 513 largest weights
            of all draws, and otherwise the weights of the kept draws.
        ax: the axes to draw on. By default the current axes.

    Returns:
        The axes.

    Examples:
        >>> import posterax as pax
        >>> from matplotlib.figure import Figure
        >>> ax = weights(pax.Ensemble([1, 2], np.log([1, 3])), ax=Figure().subplots())
        >>> ax.lines[0].get_ydata().round(2).tolist()
        [0.75, 0.25]
    """
    if isinstance(posterior, ImportancePosterior) and not posterior.status.ndim:
        top_weights = np.asarray(posterior.run.statistics.compute_top_weights())
        draw_count = posterior.num_draws
    else:
        log_weights = np.asarray(get_kept_draws(posterior).log_weights, float)
        if log_weights.ndim > 1:
            raise ValueError("weights requires one posterior: for a batch use plot.ess, or .row(i)")
        top_weights = np.exp(np.sort(log_weights)[::-1] - np.logaddexp.reduce(log_weights))
        draw_count = log_weights.size
    top_weights = top_weights[top_weights > _MIN_RELATIVE_WEIGHT / draw_count]
    ax = canvas.get_axes(ax)
    ax.plot(
        1 + np.arange(top_weights.size), top_weights, ".-", markersize=3, label="largest weights"
    )
    ax.axhline(1 / draw_count, label="equal weights", **canvas.DASHED_STYLE)
    title = f"{'min ESS' if posterior.ess.ndim else 'ESS'} {np.min(posterior.ess):,.0f}"
    pareto_k = getattr(posterior, "pareto_k", np.nan)
    title += f", Pareto k {pareto_k:.2f}" if np.isfinite(pareto_k) else ""
    scale = "log" if top_weights.size > _MIN_LOG_AXIS_RATIO else "linear"
    ax.set(xscale=scale, yscale="log", xlabel="rank", ylabel="normalized weight", title=title)
    ax.legend()
    return ax


@canvas.prevent_label_overlap
def ess(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plot a filter's effective sample size at each step, or its histogram over a batch.

    Args:
        posterior: the result of a particle filter, or a batch of sampled posteriors.
        ax: the axes to draw on. By default the current axes.

    Returns:
        The axes.

    Examples:
        >>> import posterax as pax
        >>> x = np.random.default_rng(0).normal(size=(5000, 1))
        >>> batch = pax.weigh(x, x, pax.noise.Gaussian(0.5), [[1], [-1]])  # doctest: +SKIP
        >>> ess(batch).get_xlabel()  # doctest: +SKIP
        'effective sample size'
    """
    ess_values = np.asarray(posterior.ess, float)
    if not ess_values.ndim or np.isinf(ess_values).any():
        raise ValueError(
            "ess requires a sampled batch or series: for one posterior use plot.weights"
        )
    ax = canvas.get_axes(ax)
    if isinstance(posterior, SeriesPosterior):
        ax.plot(posterior.steps, ess_values.reshape(-1, ess_values.shape[-1]).T)
        for step in np.ravel(posterior.failed_step):
            if step >= 0:
                ax.axvline(step, color="red", label="failure")
        ax.set(xlabel="step", ylabel="effective sample size", yscale="log")
        return ax
    ess_values, is_reliable = np.nan_to_num(ess_values).clip(1), np.asarray(posterior.reliable)
    lower, upper = ess_values.min() / _ESS_RANGE_PADDING, ess_values.max() * _ESS_RANGE_PADDING
    is_logarithmic = upper > _MIN_LOG_AXIS_RATIO * lower
    space_edges: Any = np.geomspace if is_logarithmic else np.linspace
    edges = space_edges(lower, upper, _ESS_BIN_COUNT + 1)
    labels = [f"{is_reliable.sum():,} reliable", f"{(~is_reliable).sum():,} failed"]
    groups = [ess_values[is_reliable], ess_values[~is_reliable]]
    ax.hist(groups, edges.tolist(), stacked=True, color=["C0", "red"], label=labels)
    ax.set(
        xlabel="effective sample size", ylabel="rows", xscale="log" if is_logarithmic else "linear"
    )
    ax.legend()
    return ax


@canvas.prevent_label_overlap
def convergence(study: Convergence, *, ax: Axes | None = None) -> Axes:
    """Plot the largest changes between consecutive levels, with bars of two standard errors.

    A change within two standard errors of zero is drawn as an upper bound.

    Args:
        study: the result of `posterax.convergence`.
        ax: the axes to draw on. By default the current axes.

    Returns:
        The axes.

    Examples:
        >>> import jax
        >>> import posterax as pax
        >>> def build(steps):
        ...     prior = pax.priors.NestedBrownian(steps)
        ...     return pax.Problem(prior, jax.numpy.mean, pax.noise.Gaussian(0.3))
        >>> key, f = jax.random.key(0), lambda x: x[-1]
        >>> study = pax.convergence(build, [16, 32, 64], 1.0, key=key, f=f)  # doctest: +SKIP
        >>> convergence(study).get_ylabel()  # doctest: +SKIP
        'largest change'
    """
    if not isinstance(study, Convergence):
        raise TypeError(f"study must be a result of convergence, got {type(study).__name__}")
    levels, ax = np.asarray(study.levels[1:], float), canvas.get_axes(ax)
    labels = "mean, in sds", "sd, in sds", "log evidence"
    for label, size, error in zip(labels, *(field.T for field in study.sizes), strict=True):
        margin = _ERROR_BAR_Z * error
        is_significant = size > margin
        heights = np.where(is_significant, size, size + margin)
        color = ax.plot(levels, heights, label=label)[0].get_color()
        x, y, y_error = (array[is_significant] for array in (levels, size, margin))
        ax.errorbar(x, y, y_error, fmt="o", color=color, capsize=3)
        x, y = levels[~is_significant], heights[~is_significant]
        ax.plot(x, y, "v", color=color, markerfacecolor="white")
    ax.axhline(study.threshold, label="threshold", **canvas.DASHED_STYLE)
    rate = f" (rate {study.rate:.1f})" if np.isfinite(study.rate) else ""
    ax.set(xscale="log", yscale="log", xlabel="levels", ylabel="largest change")
    ax.set_title(f"Level {study.levels[-1]} is {study.verdict}{rate}")
    ax.set_xticks(levels, [f"{coarse} to {fine}" for coarse, fine in pairwise(study.levels)])
    ax.set_xticks([], minor=True)
    ax.legend()
    return ax
