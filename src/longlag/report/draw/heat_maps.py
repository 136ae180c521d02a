"""The gradient by training step and lag, above the loss of the same run."""

import math
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator

from longlag.report.analyse.configs import CELL, group_by
from longlag.report.analyse.groups import Group
from longlag.report.draw.curves import draw_baseline, scale_losses, thinned
from longlag.report.draw.panels import Line, Panel, set_title, title_width
from longlag.report.draw.style import axes_at
from longlag.report.read.profiles import Profiles
from longlag.report.read.runs import Run
from longlag.report.text import clipped, number

FLOOR, CEILING = -12, 4
_PIXELS, _LONGEST_LINEAR = 320, 1000


def heat_maps(panels: Sequence[Panel]) -> Figure:
    """One map for each group that has a profile, all on one colour scale."""
    lines = [line for panel in panels for line in panel.lines if line.group.profiles]
    columns = len(lines) if len(lines) <= 4 else 3 if len(lines) in (5, 6, 9) else 4 if len(lines) < 9 else 6
    width, tall = (3.2, 1.5) if columns == 1 else (6.1 / columns, 1.4) if columns <= 4 else (1.55, 1.0)
    runs = {line.group: _typical_run(line.group) for line in lines}
    highest = max(np.nanmax(profiles.log10, initial=0) for _, profiles in runs.values())
    scale = _colour_scale(highest > 0.5)
    problems = {same[0].problem: same for same in group_by(runs, lambda group: group.problem)}
    # With one problem, all maps have the same lags and losses, and one set of labels serves a row.
    gap = 0.25 if len(problems) == 1 else 0.5
    size = (columns * width - 0.55 - (columns - 1) * gap) / columns
    names = [line.group.label(lambda key: key != CELL) for line in lines]
    titles = [textwrap.wrap(name, title_width(size), max_lines=4, placeholder="…") for name in names]
    header = 0.28 + 0.13 * max(map(len, titles))
    height = header + tall + 1.03
    figure = Figure((0.9 + columns * width, height * -(-len(lines) // columns)))
    for index, line in enumerate(lines):
        row, column = divmod(index, columns)
        left, top = 0.62 + column * (size + gap), row * height + header
        above, below = (
            axes_at(figure, left, top, size, tall),
            axes_at(figure, left, top + tall + 0.07, size, 0.55),
        )
        run, profiles = runs[line.group]
        _draw_map(above, profiles, scale)
        _draw_loss(below, line, run)
        scale_losses(below, problems[line.group.problem], "val/loss", ticks=4)
        end = max(profiles.steps[-1], *run.curve("val/loss")[0][-1:], 1)
        above.set(xlim=(0, end), xticks=[])
        below.set(xlim=(0, end), xlabel="training step")
        if run.status != "finished":
            below.text(0.03, 0.08, clipped(run.status, 16), transform=below.transAxes, fontsize=7)
        if column == 0:
            above.set_ylabel("lag (steps back)")
            below.set_ylabel("val. loss")
        elif len(problems) == 1:
            above.set_yticks([])
            below.set_yticks([])
        set_title(above, f"{line.group.cell}, seed {run.seed}", *titles[index])
    bar = axes_at(figure, columns * width + 0.2, header, 0.1, tall + 0.62)
    figure.colorbar(scale, bar, extend="both" if highest > CEILING else "min", ticks=MultipleLocator(4))
    bar.set_ylabel("log10 relative gradient")
    bar.yaxis.set_label_coords(4.9, 0.5)
    return figure


def _typical_run(group: Group) -> tuple[Run, Profiles]:
    """The middle seed. A median over seeds would blur the step at which each run breaks through."""

    def merit(run: Run) -> tuple[bool, float]:
        return not run.solved, run.number("solved_at_step") if run.solved else np.nan_to_num(run.val_loss)

    having = [(run, run.profiles) for run in group.runs if run.profiles]
    ordered = sorted([pair for pair in having if pair[0] in group.ended] or having, key=lambda p: merit(p[0]))
    return ordered[len(ordered) // 2]


def _colour_scale(grows: bool) -> ScalarMappable:
    """Viridis up to no loss of gradient, and on into red if some gradient grows."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 1, -FLOOR * 16))
    if grows:
        colours = np.concatenate([colours, np.linspace(colours[-1], (0.85, 0.05, 0.25, 1), CEILING * 16)])
    colour_map = ListedColormap(colours).with_extremes(bad="#d9d9d9")
    return ScalarMappable(Normalize(FLOOR, CEILING if grows else 0), colour_map)


def _draw_map(axes: Axes, profiles: Profiles, scale: ScalarMappable) -> None:
    longest, last = max(int(profiles.lags[-1]), 1), max(int(profiles.steps[-1]), 1)
    centres = (np.arange(_PIXELS) + 0.5) / _PIXELS
    if longest <= _LONGEST_LINEAR:
        top, lags = float(longest), centres * longest
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    else:  # on a linear axis, all that a fading gradient does would lie in the lowest pixel
        top = math.log10(longest)
        lags = longest**centres
        axes.set_yticks(range(int(top) + 1), [number(10**power) for power in range(int(top) + 1)])
    values = profiles.log10[np.ix_(_nearest(profiles.steps, centres * last), _nearest(profiles.lags, lags))]
    pixels = scale.to_rgba(np.clip(values.T, FLOOR, CEILING), bytes=True)
    axes.imshow(pixels, origin="lower", extent=(0, last, 0, top), aspect="auto", interpolation="none")


def _nearest(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted((known[1:] + known[:-1]) / 2, wanted)


def _draw_loss(axes: Axes, line: Line, run: Run) -> None:
    steps, values = run.curve("val/loss")
    kept = thinned(len(steps))
    axes.plot(
        steps[kept],
        values[kept],
        color=line.colour,
        marker="o" if len(steps) == 1 else "",
        ms=3,
        clip_on=len(steps) > 1,
    )
    draw_baseline(axes, [line.group])
