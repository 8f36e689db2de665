"""Plots of function-valued unknowns: credible bands, 2-D fields, data fits and time series."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from posterax.checks.predictive import get_unknown_draws, sample_predictive
from posterax.filtering import EnsembleEstimate, SeriesPosterior
from posterax.model.problem import Data, Problem
from posterax.noise.log_likelihood import ZeroSignal
from posterax.plot import canvas
from posterax.plot.canvas import Axes, Result
from posterax.results.ensemble import Ensemble
from posterax.utils import validation
from posterax.utils.data_layout import concatenate_parts

if TYPE_CHECKING:
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

type _Interval = tuple[ArrayLike, ArrayLike]  # (lower, upper)

_PREDICTIVE_DRAW_COUNT = 2000  # gives the ends of a 90% band a standard error near 0.05 sd
_FIELD_PANEL_SIZE, _PART_PANEL_SIZE = (3.8, 3.1), (4.5, 3.4)  # inches


@canvas.prevent_label_overlap
def band(
    posterior: Result,
    grid: ArrayLike | None = None,
    *,
    p: float = 0.9,
    truth: ArrayLike | None = None,
    draws: int = 0,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean of a vector output with its pointwise credible band.

    Args:
        posterior: a result or an ensemble whose output is one vector.
        grid: the horizontal coordinate of each entry. By default its index.
        p: the probability of the band.
        truth: a reference curve, shaped like the mean.
        draws: the number of posterior draws to overlay.
        label: a single legend entry for this posterior, to distinguish it from others.
        ax: the axes to draw on. By default the current axes.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = band(Ensemble([[0, 1], [2, 5]]), ax=Figure().subplots())
        >>> ax.get_legend_handles_labels()[1]
        ['posterior mean', '90% band']
    """
    mean = canvas.get_mean(posterior, 1, "one vector of outputs")
    grid, bounds = canvas.get_abscissa("grid", grid, mean), posterior.interval(p)
    if bounds[0].shape != mean.shape:
        raise ValueError("a filter keeps draws of only its last step: use plot.series")
    ax = canvas.get_axes(ax)
    color = _draw_band(ax, grid, mean, bounds, label or "posterior mean", None if label else p)
    if validation.as_count("draws", draws, 0):
        curves = np.asarray(posterior.sample(jax.random.key(0), draws)).reshape(-1, mean.size)
        _draw_curves(ax, grid, curves.T, color=color, linewidth=0.6, alpha=0.5)
    if truth is not None:
        _draw_curves(ax, grid, canvas.validate_shape("truth", truth, mean), **canvas.TRUTH_STYLE)
    return ax


@canvas.prevent_label_overlap
def field(
    posterior: Result,
    *,
    extent: tuple[float, float, float, float] | None = None,
    truth: ArrayLike | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Plot images of the posterior mean and sd of a 2-D field, whose first axis points upwards.

    Args:
        posterior: a result or an ensemble whose output is one 2-D array.
        extent: the coordinates (left, right, bottom, top) of the field.
        truth: a reference field, drawn first and on the same color scale as the mean.
        axes: two axes, or three with `truth`. By default those of a new figure.

    Returns:
        A vector of the axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> axes = field(Ensemble([np.eye(2), -np.eye(2)]), axes=Figure().subplots(1, 2))
        >>> [ax.get_title() for ax in axes]
        ['posterior mean', 'posterior sd']
    """
    mean = canvas.get_mean(posterior, 2, "one 2-D field")
    images = {} if truth is None else {"truth": canvas.validate_shape("truth", truth, mean)}
    images["posterior mean"] = mean
    limits = {"vmin": np.nanmin(list(images.values())), "vmax": np.nanmax(list(images.values()))}
    images["posterior sd"] = np.asarray(posterior.std)
    panels = canvas.get_axes_grid(axes, (1, len(images)), _FIELD_PANEL_SIZE)[0]
    for ax, (title, image) in zip(panels, images.items(), strict=True):
        color_scale = {"cmap": "magma", "vmin": 0} if ax is panels[-1] else limits
        ax.figure.colorbar(ax.imshow(image, origin="lower", extent=extent, **color_scale), ax=ax)
        ax.set_title(title)
    return panels


@canvas.prevent_label_overlap
def data_fit(
    posterior: Result,
    problem: Problem,
    y: Data,
    grid: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    p: float = 0.9,
    key: Array | None = None,
    ax: Any = None,
) -> Any:
    """Plot the data over the credible band of the signal. Signals are flattened to vectors.

    Args:
        posterior: a result with kept draws of x itself, not of an `f`, or an ensemble of x.
        problem: the problem whose forward model maps x to the signal.
        y: the data. Each part of joint data has its own panel, in the order of the sorted keys.
        grid: the horizontal coordinate of each datum. By default its index. For joint data, a
            dict with any of their keys.
        p: the probability of each band.
        key: a JAX random key. With it, the posterior predictive band of new data is drawn too.
        ax: the axes to draw on. By default the current axes. For joint data, one axes for each
            part, by default those of a new figure.

    Returns:
        The axes, or for joint data a vector of them.

    Examples:
        >>> import posterax as pax
        >>> from matplotlib.figure import Figure
        >>> problem = pax.Problem(pax.priors.Normal(size=2), lambda x: x, pax.noise.Gaussian(1))
        >>> draws = Ensemble([[0.0, 1.0], [2.0, 5.0]])
        >>> ax = data_fit(draws, problem, [1, 3], ax=Figure().subplots())
        >>> ax.get_legend_handles_labels()[1]
        ['posterior signal', '90% band', 'data']
    """
    draws, flat_y = get_unknown_draws(problem, posterior), np.asarray(problem.validate_data(y))
    if isinstance(problem.forward, ZeroSignal):
        raise TypeError("a log-likelihood has no signal to plot: use sample_predictive")
    signals = draws._replace(values=draws.map_draws("forward", problem.compute_signal))
    validation.check_same_shape("y", flat_y.shape, signals.values.shape[1:], "a signal")
    curves = [flat_y, signals.mean, *signals.interval(p)]
    layout = problem.find_layout()
    if key is not None:
        ys = sample_predictive(problem, draws, key=key, num_draws=_PREDICTIVE_DRAW_COUNT)
        ys = ys if layout is None else concatenate_parts(layout.get_parts("y", ys), 1)
        curves += Ensemble(ys).interval(p)
    stacked = np.array(curves).reshape(len(curves), -1)
    if layout is None:
        return _draw_data_fit(canvas.get_axes(ax), stacked, "grid", grid, p)
    grids = {} if grid is None else grid
    if not isinstance(grids, Mapping) or not set(grids) <= set(layout.keys):
        raise ValueError(f"grid must be a dict with any of the keys of y, {list(layout.keys)}")
    panels = canvas.get_axes_grid(ax, (1, len(layout.keys)), _PART_PANEL_SIZE)[0]
    for panel, (name, part) in zip(panels, layout.unravel(stacked).items(), strict=True):
        _draw_data_fit(panel, part.reshape(len(curves), -1), f"grid[{name!r}]", grids.get(name), p)
        panel.set_title(name)
    return panels


@canvas.prevent_label_overlap
def series(
    posterior: SeriesPosterior | EnsembleEstimate,
    times: ArrayLike | None = None,
    *,
    entry: int | tuple[int, ...] = (),
    p: float = 0.9,
    truth: ArrayLike | None = None,
    data: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean of a filter, smoother or forecast, with a Gaussian band from its std.

    A failed filter is drawn up to the failed step, which is marked.

    Args:
        posterior: the result of a filter, smoother or forecast.
        times: the horizontal coordinate of each step. By default its index.
        entry: the index of the scalar to draw, if the state is an array.
        p: the probability of the band.
        truth: a reference curve, with one value per step.
        data: points to overlay, with one value per step.
        label, ax: as for `band`.

    Returns:
        The axes.

    Examples:
        >>> import posterax as pax
        >>> noise = pax.noise.Gaussian(1)
        >>> transition = pax.filtering.Transition(lambda x, t: 0.9 * x, noise)
        >>> model = pax.StateSpaceModel(pax.priors.Normal(), transition, lambda x: x, noise)
        >>> post = pax.filtering.kalman_filter(model, [2.0, 1.0])  # doctest: +SKIP
        >>> series(post, data=[2.0, 1.0]).get_legend_handles_labels()[1]  # doctest: +SKIP
        ['data', 'mean', '90% band']
    """
    if not isinstance(posterior, SeriesPosterior | EnsembleEstimate):
        raise TypeError(f"posterior must be the result of a filter, got {type(posterior).__name__}")
    index = (slice(None), *np.index_exp[entry])
    mean = posterior.mean[index] if isinstance(posterior.mean, Array) else posterior.mean
    if getattr(mean, "ndim", None) != 1 or np.ndim(posterior.log_evidence):
        raise ValueError(
            f"series requires one scalar per step, but the mean has shape "
            f"{jax.tree.map(np.shape, mean)}: select one with entry=, .part(name) or .row(i)"
        )
    mean, std = np.asarray(mean), np.asarray(posterior.std[index])
    if isinstance(posterior, SeriesPosterior) and np.isnan(mean).all():
        posterior.check()
    steps = posterior.steps if isinstance(posterior, SeriesPosterior) else np.arange(mean.size)
    grid: np.ndarray = steps if times is None else canvas.validate_shape("times", times, mean)
    half_width = NormalDist().inv_cdf((1 + float(validation.as_probability("p", p))) / 2) * std
    ax = canvas.get_axes(ax)
    if data is not None:
        ax.plot(grid, canvas.validate_shape("data", data, mean), **canvas.DATA_STYLE)
    bounds = mean - half_width, mean + half_width
    _draw_band(ax, grid, mean, bounds, label or "mean", None if label else p)
    if truth is not None:
        _draw_curves(ax, grid, canvas.validate_shape("truth", truth, mean), **canvas.TRUTH_STYLE)
    if isinstance(posterior, SeriesPosterior) and not posterior.reliable:
        ax.axvline(grid[int(posterior.failed_step) - steps[0]], color="red", label="failure")
    return ax


def _draw_data_fit(ax: Axes, curves: np.ndarray, grid_name: str, grid: Any, p: float) -> Axes:
    """The rows of `curves` are y, the signal's mean and bounds, and any predictive bounds."""
    y, bands = curves[0], curves[1:]
    grid = band_grid = canvas.get_abscissa(grid_name, grid, y)
    if y.size == 1 and np.issubdtype(grid.dtype, np.number):  # its bands would have no width
        band_grid, bands = grid + np.array([-0.5, 0.5]), bands.repeat(2, axis=1)
        ax.set_xticks(grid)
    mean, lower, upper, *predictive_bounds = bands
    color = _draw_band(ax, band_grid, mean, (lower, upper), "posterior signal", p)
    if predictive_bounds:
        bounds = predictive_bounds[0], predictive_bounds[1]
        _fill_interval(ax, band_grid, bounds, color=color, alpha=0.1, label=f"{p:.0%} of new data")
    ax.plot(grid, y, **canvas.DATA_STYLE)
    return ax


def _draw_band(
    ax: Axes, grid: np.ndarray, mean: ArrayLike, bounds: _Interval, label: str, p: float | None
) -> "ColorType":
    """Draw a curve in a band and return their color. With `p`, the band has a legend entry."""
    color = _draw_curves(ax, grid, mean, label=label)[0].get_color()
    band_label = None if p is None else f"{p:.0%} band"
    _fill_interval(ax, grid, bounds, color=color, alpha=0.2, label=band_label)
    return color


def _draw_curves(ax: Axes, grid: np.ndarray, curves: ArrayLike, **style: Any) -> "list[Line2D]":
    order = np.argsort(grid, kind="stable")
    return ax.plot(grid[order], np.asarray(curves)[order], **style)


def _fill_interval(ax: Axes, grid: np.ndarray, bounds: _Interval, **style: Any) -> None:
    order = np.argsort(grid, kind="stable")
    ax.fill_between(grid[order], *np.asarray(bounds)[:, order], linewidth=0, **style)
