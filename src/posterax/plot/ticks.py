"""A tick locator that keeps labels from overlapping. Importing it imports matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.cbook import is_math_text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Locator

_POINTS_PER_INCH = 72
_MIN_GAP = 0.6  # between labels, in font sizes


class NonOverlappingLocator(Locator):
    """Keeps every n-th tick of a horizontal axis, with the smallest n at which the labels fit.

    Matplotlib's locators assume short labels. This one measures them each time that the axis is
    drawn, so it follows changes of the limits, the layout and the font.
    """

    def __init__(self, base: Locator) -> None:
        self.base = base

    def __call__(self) -> Sequence[float]:
        ticks, axis = np.asarray(self.base()), self.axis
        assert isinstance(axis, Axis)
        low, high = sorted(axis.get_view_interval())
        tolerance = (high - low) * np.finfo(np.float32).eps
        visible = ticks[(low - tolerance <= ticks) & (ticks <= high + tolerance)]
        stride = 1
        while stride < len(visible) and _has_overlap(axis, visible[::stride]):
            stride += 1
        return (ticks if stride == 1 else visible[::stride]).tolist()

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        return self.base.tick_values(vmin, vmax)

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self.base.nonsingular(v0, v1)

    def view_limits(self, vmin: float, vmax: float) -> tuple[float, float]:
        return self.base.view_limits(vmin, vmax)

    def set_params(self, **parameters: Any) -> None:
        self.base.set_params(**parameters)


def _has_overlap(axis: Axis, ticks: np.ndarray) -> bool:
    label = axis.majorTicks[0].label1
    if label.get_rotation():
        return False
    font = label.get_fontproperties()
    widths = np.array(
        [
            text_to_path.get_text_width_height_descent(text, font, is_math_text(text))[0]
            for text in axis.get_major_formatter().format_ticks(ticks.tolist())
        ]
    )
    pixels = axis.axes.get_xaxis_transform().transform(np.c_[ticks, np.zeros(len(ticks))])[:, 0]
    spacings = abs(np.diff(pixels)) * _POINTS_PER_INCH / axis.axes.figure.dpi
    gaps = spacings - (widths[1:] + widths[:-1]) / 2
    return bool((gaps < _MIN_GAP * font.get_size_in_points()).any())
