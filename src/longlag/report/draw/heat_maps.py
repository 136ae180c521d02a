"""The gradient by training step and lag, above the loss of the same run."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longlag.report.analyse.configs import CELL, group_by
from longlag.report.analyse.groups import Group
from longlag.report.draw.axes import draw_baselines
from longlag.report.draw.curves import fit_curves, thinned
from longlag.report.draw.lag_map import FLOOR, colour_scale, draw_colour_bar, draw_map
from longlag.report.draw.panels import Line, choose_panels, left_out, set_title, title_width
from longlag.report.draw.picture import Drawn
from longlag.report.draw.style import axes_at
from longlag.report.read.profiles import Profiles
from longlag.report.read.run import Run
from longlag.report.text import clipped


def heat_maps(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    """One map for each group that has a profile, all on one colour scale."""
    having = [group for group in groups if group.profiles]
    if not (panels := choose_panels(having, colours)):
        return None
    lines = [line for panel in panels for line in panel.lines]
    columns = len(lines) if len(lines) <= 4 else 3 if len(lines) in (5, 6, 9) else 4 if len(lines) < 9 else 6
    width, tall = (3.2, 1.5) if columns == 1 else (6.1 / columns, 1.4) if columns <= 4 else (1.55, 1.0)
    runs = {line.group: _typical_run(line.group) for line in lines}
    highest = max(np.nanmax(profiles.log10, initial=0) for _, profiles in runs.values())
    scale = colour_scale(highest)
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
        draw_map(above, profiles.steps, profiles.lags, profiles.log10, scale)
        _draw_loss(below, line, run)
        fit_curves(below, problems[line.group.problem], "val/loss", ticks=4)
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
    draw_colour_bar(axes_at(figure, columns * width + 0.2, header, 0.1, tall + 0.62), scale, highest)
    caption = (
        "The gradient by lag at every probe of each group's middle seed, relative to lag 0. Below it is "
        "that run's validation loss, with the baseline dashed. Yellow arrives whole, and dark purple is "
        f"1e{FLOOR} of it or less."
    )
    caption += " Red has grown." * bool(scale.norm.vmax)
    caption += " Grey was not measured." * any(np.isnan(found.log10).any() for _, found in runs.values())
    return Drawn(figure, caption + left_out(groups, having, panels))


def _typical_run(group: Group) -> tuple[Run, Profiles]:
    """The middle seed. A median over seeds would blur the step at which each run breaks through."""

    def merit(run: Run) -> tuple[bool, float]:
        return not run.solved, run.number("solved_at_step") if run.solved else np.nan_to_num(run.val_loss)

    having = [(run, run.profiles) for run in group.runs if run.profiles]
    ordered = sorted([pair for pair in having if pair[0] in group.ended] or having, key=lambda p: merit(p[0]))
    return ordered[len(ordered) // 2]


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
    draw_baselines(axes, [line.group], "loss")
