"""The figure of a watched model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from longlag.report.draw.lag_map import draw_heat_map
from longlag.report.draw.probe import draw_bands
from longlag.report.draw.style import axes_at, styled


@styled()
def watch_figure(
    step: int, bands: Mapping[tuple[str, str, str], Any], by_step: Mapping[int, np.ndarray]
) -> Figure:
    """The `bands` of the profile at `step`, and beside them the log10 norms by lag at each step."""
    figure = Figure((8.6, 2.8))
    axes = axes_at(figure, 0.62, 0.3, 3.1, 2.0)
    draw_bands(axes, bands, "unit")
    axes.set(title=f"At training step {step}")
    axes.legend(fontsize=7, ncols=1 + len(bands) // 8)
    draw_heat_map(figure, by_step, 4.6, 0.3).set(title="Over training")
    return figure
