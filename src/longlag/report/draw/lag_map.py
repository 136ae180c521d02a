"""The gradient by training step and lag as a heat map, for the report and for wandb alike."""

import io
import math
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator
from PIL import Image

from longlag.report.draw.picture import as_png
from longlag.report.draw.style import axes_at, styled
from longlag.report.text import number

FLOOR, CEILING = -12, 4
_PIXELS, _LONGEST_LINEAR = 320, 1000


@styled()
def heat_map(profiles: Mapping[int, np.ndarray]) -> Image.Image:
    """One run's map, from the log10 norms by lag at each probed step. Profiles may differ in length."""
    figure = Figure((4.6, 2.6))
    draw_heat_map(figure, profiles, 0.62, 0.12)
    return Image.open(io.BytesIO(as_png(figure, dpi=140)))


def draw_heat_map(figure: Figure, profiles: Mapping[int, np.ndarray], left: float, top: float) -> Axes:
    """`heat_map` and its colour bar, placed in inches."""
    steps = sorted(profiles)
    log10 = np.full((len(steps), max(map(len, profiles.values()))), np.nan)
    for row, step in zip(log10, steps, strict=True):
        values = profiles[step]
        row[: len(values)] = values - (values[0] if np.isfinite(values[0]) else 0)
    highest = np.nanmax(log10, initial=0)
    axes, scale = axes_at(figure, left, top, 3.1, 2.0), colour_scale(highest)
    draw_map(axes, np.array(steps), np.arange(log10.shape[1]), log10, scale)
    axes.set(xlabel="training step", ylabel="lag (steps back)")
    draw_colour_bar(axes_at(figure, left + 3.25, top, 0.1, 2.0), scale, highest)
    return axes


def draw_colour_bar(axes: Axes, scale: ScalarMappable, highest: float) -> None:
    axes.figure.colorbar(scale, axes, extend="both" if highest > CEILING else "min", ticks=MultipleLocator(4))
    axes.set_ylabel("log10 relative gradient")
    axes.yaxis.set_label_coords(4.9, 0.5)


def colour_scale(highest: float) -> ScalarMappable:
    """Viridis up to no loss of gradient, and on into red if the `highest` log10 shows growth."""
    grows = highest > 0.5
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 1, -FLOOR * 16))
    if grows:
        colours = np.concatenate([colours, np.linspace(colours[-1], (0.85, 0.05, 0.25, 1), CEILING * 16)])
    colour_map = ListedColormap(colours).with_extremes(bad="#d9d9d9")
    return ScalarMappable(Normalize(FLOOR, CEILING if grows else 0), colour_map)


def draw_map(
    axes: Axes, steps: np.ndarray, lags: np.ndarray, log10: np.ndarray, scale: ScalarMappable
) -> None:
    """`log10` is `[steps, lags]`, relative to lag 0."""
    longest, last = max(int(lags[-1]), 1), max(int(steps[-1]), 1)
    centres = (np.arange(_PIXELS) + 0.5) / _PIXELS
    if longest <= _LONGEST_LINEAR:
        top, heights = float(longest), centres * longest
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    else:  # on a linear axis, all that a fading gradient does would lie in the lowest pixel
        top = math.log10(longest)
        heights = longest**centres
        axes.set_yticks(range(int(top) + 1), [number(10**power) for power in range(int(top) + 1)])
    values = log10[np.ix_(_nearest(steps, centres * last), _nearest(lags, heights))]
    pixels = scale.to_rgba(np.clip(values.T, FLOOR, CEILING), bytes=True)
    axes.imshow(pixels, origin="lower", extent=(0, last, 0, top), aspect="auto", interpolation="none")


def _nearest(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted((known[1:] + known[:-1]) / 2, wanted)
