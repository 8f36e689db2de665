"""Shared by the plots: axes creation, line styles and argument validation."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior, validate_result
from posterax.utils import validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

__all__ = ["Axes"]

type Result = Posterior | Ensemble
DASHED_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}
TRUTH_STYLE: dict[str, Any] = {**DASHED_STYLE, "label": "truth"}
DATA_STYLE: dict[str, Any] = {"color": "0.3", "linestyle": "", "marker": ".", "label": "data"}


def prevent_label_overlap[**P, T](plot_function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a plot, so that the axes that it returns omit tick labels that would overlap."""

    @functools.wraps(plot_function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        from posterax.plot.ticks import NonOverlappingLocator

        axes: Any = plot_function(*args, **kwargs)
        for ax in np.ravel(axes):
            if not isinstance(locator := ax.xaxis.get_major_locator(), NonOverlappingLocator):
                ax.xaxis.set_major_locator(NonOverlappingLocator(locator))
        return axes

    return wrapper


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or by default the current axes."""
    from matplotlib import pyplot

    return pyplot.gca() if ax is None else ax


def get_axes_grid(axes: Any, shape: tuple[int, int], panel_size: tuple[float, float]) -> np.ndarray:
    """Reshape `axes` to `shape`, or by default create panels of `panel_size` inches."""
    from matplotlib import pyplot

    if axes is None:
        figsize = panel_size[0] * shape[1], panel_size[1] * shape[0]
        return pyplot.subplots(*shape, figsize=figsize, layout="constrained", squeeze=False)[1]
    if np.size(axes) != shape[0] * shape[1]:
        raise ValueError(f"axes has {np.size(axes)} panels: expected {shape[0] * shape[1]}")
    return np.reshape(axes, shape)


def get_mean(result: Result, ndim: int, description: str) -> np.ndarray:
    """Return the mean. Raise if the result failed, or if the mean does not have `ndim` axes."""
    mean = validate_result(result).mean
    if getattr(mean, "ndim", None) != ndim:
        raise ValueError(
            f"this plot requires {description}, but the mean has shape "
            f"{jax.tree.map(np.shape, mean)}: select an output with f or .part(name), or a row of "
            "a batch with .row(i)"
        )
    return np.asarray(mean)


def validate_shape(name: str, value: ArrayLike, mean: np.ndarray) -> np.ndarray:
    """Return `value` as an array. Raise unless it has the shape of `mean`."""
    validation.check_same_shape(name, np.shape(value), mean.shape, "the mean")
    return np.asarray(value)


def get_abscissa(name: str, value: ArrayLike | None, mean: np.ndarray) -> np.ndarray:
    """Return the horizontal coordinates `value`, or by default the indices of `mean`."""
    return np.arange(mean.size) if value is None else validate_shape(name, value, mean)
