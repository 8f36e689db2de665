"""Plots of scalar marginals: weighted histograms, pairwise scatter plots and calibration ranks."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy

from posterax.checks.calibration import Calibration
from posterax.checks.ranks import compute_uniformity_p_values
from posterax.plot import canvas
from posterax.plot.canvas import Axes, Result
from posterax.results.posterior import get_kept_draws
from posterax.utils import validation
from posterax.utils.pytree import PyTree, flatten_with_names, format_entry_name, ravel_tree

if TYPE_CHECKING:
    from matplotlib.typing import ColorType

# Layout limits that keep a figure legible. Sizes are in inches.
_MAX_MARGINALS, _MAX_PAIRS_MARGINALS = 24, 8
_MAX_COLUMNS = 4
_MARGINAL_PANEL_SIZE, _PAIRS_PANEL_SIZE = (2.6, 2), (2, 1.9)

_HISTOGRAM_MASS = 0.995  # so that a heavy tail does not dominate the axis range
_MIN_BINS, _MAX_BINS = 8, 60

_RANKS_PER_BIN, _MIN_RANK_BINS, _MAX_RANK_BINS = 20, 4, 20
_RANK_BAND_LEVEL = 0.99  # for one bin

_MARKER_AREA = 6  # in points^2, for a weight of 1 / ESS
_MAX_RELATIVE_MARKER_AREA = 20  # so that a dominant draw does not cover the panel
_OPAQUE_ESS = 500  # marker opacity is this over the ESS, to limit overplotting
_MIN_OPACITY, _MAX_OPACITY = 0.05, 0.7


class _Marginal(NamedTuple):
    """The draws of one scalar entry, with their positive normalized weights."""

    name: str
    values: np.ndarray
    weights: np.ndarray
    truth: float | None

    def compute_bin_edges(self) -> np.ndarray:
        """Choose the bins by the Rice rule, applied to the effective sample size."""
        levels = (1 - _HISTOGRAM_MASS) / 2, (1 + _HISTOGRAM_MASS) / 2
        bounds = np.quantile(self.values, levels, weights=self.weights, method="inverted_cdf")
        bin_count = np.clip(2 * (self.weights @ self.weights) ** (-1 / 3), _MIN_BINS, _MAX_BINS)
        return np.histogram_bin_edges(bounds, int(bin_count))

    def draw_histogram(self, ax: Axes, label: str | None) -> "ColorType":
        """Draw the histogram and the true value, and return the histogram's color."""
        edges = self.compute_bin_edges()
        density = np.histogram(self.values, edges, weights=self.weights)[0] / np.diff(edges)
        patch = ax.stairs(density, edges, fill=True, alpha=0.5, label=label)
        if self.truth is not None:
            ax.axvline(self.truth, **canvas.TRUTH_STYLE)
        ax.set_yticks([])
        return patch.get_facecolor()


@canvas.prevent_label_overlap
def marginals(
    posterior: Result,
    names: Sequence[str] | None = None,
    *,
    truth: PyTree = None,
    label: str | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Plot a weighted histogram of the central 99.5% of each scalar marginal.

    Args:
        posterior: one result with kept draws, or an ensemble.
        names: at most 24 entries to draw, named as in the posterior's table, such as "x[3]" or
            "tau". The name of an array selects all its entries. By default all entries.
        truth: reference values, shaped like the mean.
        label: the legend entry of this posterior.
        axes: one axes for each entry. By default those of a new figure.

    Returns:
        A vector of the axes.

    Examples:
        >>> import posterax as pax
        >>> from matplotlib.figure import Figure
        >>> axes = marginals(pax.Ensemble([[0, 1], [2, 5]]), axes=Figure().subplots(1, 2))
        >>> [ax.get_xlabel() for ax in axes]
        ['x[0]', 'x[1]']
    """
    entries = _select_marginals(posterior, names, truth, _MAX_MARGINALS)
    panels = _get_entry_panels(axes, len(entries))
    for ax, entry in zip(panels, entries, strict=True):
        entry.draw_histogram(ax, label)
        ax.set_xlabel(entry.name)
    return panels


@canvas.prevent_label_overlap
def pairs(
    posterior: Result,
    names: Sequence[str] | None = None,
    *,
    truth: PyTree = None,
    label: str | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Draw a corner plot: `marginals` on the diagonal, and scatter plots of each pair below it.

    The area of a marker increases with the weight of its draw.

    Args:
        posterior, truth, label: as for `marginals`.
        names: as for `marginals`, but at most 8 entries.
        axes: n * n axes for n entries. By default those of a new figure.

    Returns:
        The axes, in an array of shape (n, n).

    Examples:
        >>> import posterax as pax
        >>> from matplotlib.figure import Figure
        >>> axes = pairs(pax.Ensemble([[0, 1], [2, 5]]), axes=Figure().subplots(2, 2))
        >>> axes[1, 0].get_xlabel(), axes[1, 0].get_ylabel()
        ('x[0]', 'x[1]')
    """
    entries = _select_marginals(posterior, names, truth, _MAX_PAIRS_MARGINALS)
    panels = canvas.get_axes_grid(axes, (len(entries),) * 2, _PAIRS_PANEL_SIZE)
    weights = entries[0].weights
    inverse_ess = weights.dot(weights)
    areas = np.minimum(weights / inverse_ess, _MAX_RELATIVE_MARKER_AREA) * _MARKER_AREA
    opacity = float(np.clip(_OPAQUE_ESS * inverse_ess, _MIN_OPACITY, _MAX_OPACITY))
    colors = [entry.draw_histogram(panels[i, i], label) for i, entry in enumerate(entries)]
    for (i, j), ax in np.ndenumerate(panels):
        row, column = entries[i], entries[j]
        ax.set_visible(j <= i)
        ax.tick_params(labelbottom=i == len(entries) - 1, labelleft=j == 0)
        ax.set_xlabel(column.name if i == len(entries) - 1 else "")
        if j < i:
            ax.scatter(column.values, row.values, areas, color=colors[i], alpha=opacity, lw=0)
            ax.set(xlim=panels[j, j].get_xlim(), ylim=panels[i, i].get_xlim())
            ax.set_ylabel("" if j else row.name)
            if truth is not None:
                ax.plot(column.truth, row.truth, "k+", markersize=10)
    return panels


@canvas.prevent_label_overlap
def ranks(
    calibration: Calibration, names: Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """Plot histograms of calibration ranks, over the range that holds 99% of uniform bin counts.

    A U shape indicates posteriors that are too narrow, a hump too wide, and a slope a bias.

    Args:
        calibration: the result of `check_calibration`.
        names, axes: as for `marginals`.

    Returns:
        A vector of the axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> calibration = Calibration(np.linspace(0, 1, 100), np.zeros(100, int))
        >>> ranks(calibration, axes=Figure().subplots())[0].get_xlabel()
        'rank of x'
    """
    if not isinstance(calibration, Calibration):
        raise TypeError(
            f"calibration must be a result of check_calibration, got {type(calibration).__name__}"
        )
    count = calibration.status.size - calibration.num_failed
    if not count:
        raise ValueError(f"there are no ranks to plot. {calibration}")
    entries = _select_entries(calibration.get_reliable_ranks(), names, _MAX_MARGINALS)
    bin_count = int(np.clip(count // _RANKS_PER_BIN, _MIN_RANK_BINS, _MAX_RANK_BINS))
    bounds = scipy.stats.binom.interval(_RANK_BAND_LEVEL, count, 1 / bin_count)
    panels = _get_entry_panels(axes, len(entries))
    for ax, (_, name, values) in zip(panels, entries, strict=True):
        ax.axhspan(*bounds, color="0.85", linewidth=0, label=f"{_RANK_BAND_LEVEL:.0%} if uniform")
        ax.stairs(*np.histogram(values, bin_count, (0, 1)), fill=True, alpha=0.5, label="ranks")
        ax.set(xlim=(0, 1), xlabel=f"rank of {name}")
        ax.set_title(f"p = {compute_uniformity_p_values(values):.2g}", fontsize="medium")
    return panels


def _get_entry_panels(axes: Any, entry_count: int) -> np.ndarray:
    """Return `axes` as a vector, or by default a new grid with one panel for each entry."""
    row_count = math.ceil(entry_count / _MAX_COLUMNS) if axes is None else 1
    grid_shape = row_count, math.ceil(entry_count / row_count)
    panels = canvas.get_axes_grid(axes, grid_shape, _MARGINAL_PANEL_SIZE).ravel()
    for unused_panel in panels[entry_count:]:
        unused_panel.remove()
    return panels[:entry_count]


def _select_entries(
    tree: PyTree, names: Sequence[str] | None, max_count: int
) -> list[tuple[int, str, np.ndarray]]:
    """Return the flat index, the name and the values along axis 0 of each selected scalar."""
    arrays = {name: np.asarray(leaf) for name, leaf in flatten_with_names(tree)}
    shapes = {name: array.shape[1:] for name, array in arrays.items()}
    # For each scalar, the name of its array and its own name. Either selects it.
    name_pairs = [
        (name, format_entry_name(name, i)) for name in shapes for i in np.ndindex(shapes[name])
    ]
    selected: list[int] = []
    for name in [names] if isinstance(names, str) else names or shapes:
        if not (matches := [i for i, pair in enumerate(name_pairs) if name in pair]):
            raise ValueError(f"there is no {name!r} among the unknowns, whose shapes are {shapes}")
        selected += matches
    if len(selected) > max_count:
        raise ValueError(
            f"{len(selected)} entries are too many: select at most {max_count} with names, such "
            f"as {[name_pairs[i][1] for i in selected[:2]]}"
        )
    values = np.hstack([array.reshape(len(array), -1) for array in arrays.values()])
    return [(i, name_pairs[i][1], values[:, i].astype(float)) for i in selected]


def _select_marginals(
    result: Result, names: Sequence[str] | None, truth: PyTree, max_count: int
) -> list[_Marginal]:
    """Return the marginals that `names` selects, without the draws of zero weight."""
    draws = get_kept_draws(result)
    if draws.log_weights.ndim > 1:
        raise ValueError("this plot requires one posterior: select a row of a batch with .row(i)")
    entries = _select_entries(draws.values, names, max_count)
    shapes = {name: leaf.shape[1:] for name, leaf in flatten_with_names(draws.values)}
    if truth is not None:
        truth = validation.as_array_tree("truth", truth)
        if (
            truth_shapes := {name: leaf.shape for name, leaf in flatten_with_names(truth)}
        ) != shapes:
            raise ValueError(f"truth has the shapes {truth_shapes}: expected {shapes}")
        truth = np.asarray(ravel_tree(truth))
    weights = np.asarray(jax.nn.softmax(draws.log_weights), float)
    is_positive = weights > 0
    return [
        _Marginal(
            name, values[is_positive], weights[is_positive], None if truth is None else truth[i]
        )
        for i, name, values in entries
    ]
