"""The line charts: learning curves, lag profiles, and success against length."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, NullLocator
from matplotlib.transforms import Bbox

from longlag.report.analyse.configs import LENGTH, group_by
from longlag.report.analyse.groups import Group, median
from longlag.report.analyse.summary import typical
from longlag.report.draw.panels import Line, Panel, set_title, sheet
from longlag.report.draw.style import GREY, log_y
from longlag.report.read.profiles import quantile
from longlag.report.read.runs import Run
from longlag.report.text import clipped, number

_MOST_POINTS = 500


def learning_curves(panels: Sequence[Panel]) -> Figure:
    """Validation loss by step, and while there is room the norm of the weights' gradient beside it."""
    shown = {"val/loss": "validation loss", "train/grad_norm": "weight gradient norm"}
    keys = list(shown)[: 2 if len(panels) <= 3 else 1]
    columns = 2 if len(panels) <= 4 else 3 if len(panels) <= 9 else 4
    mark = Line2D([], [], color=GREY, ls="--", lw=0.8, label="no memory")
    figure, grid = sheet(panels, len(keys), columns, [mark])
    drawn = [line.group for panel in panels for line in panel.lines]
    for panel, row in zip(panels, grid, strict=True):
        groups = [line.group for line in panel.lines]
        draw_baseline(row[0], groups)
        # One scale for each problem, or a panel in which nothing is learned would look like the rest.
        rivals = [group for group in drawn if group.problem == groups[0].problem]
        for axes, key in zip(row, keys, strict=True):
            for line in panel.lines:
                _learning_band(axes, line, key)
            scale_losses(axes, rivals, key)
            axes.set_xlim(left=0)
            axes.set(xlabel="training step", ylabel=shown[key])
            set_title(axes, *panel.title)
    return figure


def lag_profiles(panels: Sequence[Panel]) -> Figure:
    """The gradient against lag, before and after training, side by side on one scale."""
    figure, grid = sheet(panels, 2, 2 if len(panels) <= 3 else 4)
    for panel, pair in zip(panels, grid, strict=True):
        for axes, trained in zip(pair, (False, True), strict=True):
            for line in panel.lines:
                _profile_band(axes, line, trained)
            axes.set_title("after training" if trained else "before training", fontsize=7.5)
            axes.set_xlabel("lag (steps back)")
            axes.margins(x=0.01)
        span = Bbox.union([axes.get_position() for axes in pair])
        heading = clipped(" ".join(panel.title), int(15 * span.width * figure.get_figwidth()))
        figure.text(sum(span.intervalx) / 2, span.y1 + 0.21 / figure.get_figheight(), heading, ha="center")
        limits = [limit for axes in pair for limit in axes.dataLim.intervaly if math.isfinite(limit)]
        low, high = min(-1, *limits, 0), max(0, *limits, 0)
        for axes in pair:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
            if low < -5000:  # five digits would run into the label
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        pair[0].set_ylabel("log10 relative gradient")
    return figure


def success_by_length(series: Mapping[Group, list[Group]], panels: Sequence[Panel]) -> Figure:
    """The share of runs that solve the task at each length. The panels' groups are keys of `series`."""
    figure, grid = sheet(panels, 1, 2 if len(panels) == 4 else min(len(panels), 3))
    for panel, (axes,) in zip(panels, grid, strict=True):
        for line in panel.lines:
            lengths = [group.config[LENGTH] for group in series[line.group]]
            shares = [100 * group.solved / len(group.runs) for group in series[line.group]]
            # Cells often tie at 0 and at 100: rings of falling size keep them all in sight.
            look = {"c": line.colour, "ls": line.dashes, "ms": 4.5 * line.width - 1, "mfc": "none"}
            axes.plot(lengths, shares, marker="o", **look)
        ticks = sorted({group.config[LENGTH] for line in panel.lines for group in series[line.group]})
        axes.set_xscale("log" if ticks[0] > 0 and ticks[-1] >= 8 * ticks[0] else "linear")
        axes.xaxis.set_major_locator(FixedLocator(ticks, nbins=8 if len(grid) < 3 else 5))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="length", ylabel="runs solved (%)", ylim=(-7, 107), yticks=[0, 50, 100])
        set_title(axes, *panel.title)
    return figure


def draw_baseline(axes: Axes, groups: Sequence[Group]) -> None:
    if not math.isnan(baseline := median(typical(group, "baseline") for group in groups)):
        axes.axhline(baseline, color=GREY, ls="--", lw=0.8, zorder=1.5)


def scale_losses(axes: Axes, groups: Sequence[Group], key: str, ticks: int = 6) -> None:
    """Fit the y axis to the groups' curves. The last gasp of a diverging loss may leave the frame."""
    runs = [run for group in groups for run in group.runs]
    if not (curves := [values for run in runs if len(values := run.curve(key)[1])]):
        return
    baselines = [run.number("baseline") for run in runs if key == "val/loss"]
    values = np.concatenate([*curves, baselines])
    values = values[(values == 0) | ((np.abs(values) > 1e-100) & (np.abs(values) < 1e100))]
    if key == "val/loss" and (start := median(curve[0] for curve in curves)) > 0:
        values = values[values <= 100 * start]
    positive = values[values > 0]
    if len(positive) and values.min() >= 0 and positive.max() > 20 * positive.min():
        log_y(axes, ticks)
        room = (positive.max() / positive.min()) ** 0.07
        axes.set_ylim(positive.min() / room, positive.max() * room)
    elif len(values):
        margin = 0.08 * (np.ptp(values) or abs(values[0]) or 1)
        axes.set_ylim(values.min() - margin, values.max() + margin)


def thinned(length: int) -> np.ndarray:
    """Indices of as many points as a chart can show, with both ends."""
    return np.linspace(0, length - 1, min(length, _MOST_POINTS)).round().astype(int)


def _learning_band(axes: Axes, line: Line, key: str) -> None:
    curves: list[tuple[Run, np.ndarray, np.ndarray]] = [(run, *run.curve(key)) for run in line.group.runs]
    if not (curves := [curve for curve in curves if len(curve[1])]):
        return
    grid = np.unique(np.concatenate([steps for _, steps, _ in curves]))
    grid = grid[thinned(len(grid))]
    # Runs that solve the task stop first. Were they to leave the median, it would jump back to the others.
    held = [None if run.status == "finished" and key == "val/loss" else np.nan for run, _, _ in curves]
    seeds = [np.interp(grid, x, y, np.nan, right) for (_, x, y), right in zip(curves, held, strict=True)]
    _band(axes, line, grid, np.array(seeds))
    if key == "val/loss":
        for same in group_by(curves, lambda curve: curve[0].status == "diverged"):
            ends = np.array([(steps[-1], values[-1]) for _, steps, values in same])
            marker, size = ("x", 5) if same[0][0].status == "diverged" else ("o", 2.5)
            axes.plot(*ends.T, ls="", marker=marker, ms=size, color=line.colour)


def _profile_band(axes: Axes, line: Line, trained: bool) -> None:
    probe = -1 if trained else 0
    having = [profiles for profiles in line.group.profiles if (profiles.steps[probe] > 0) == trained]
    if not having:
        return
    lags = max(having, key=lambda profiles: profiles.lags[-1]).lags
    seeds = []
    for profiles in having:
        same_lags = np.array_equal(lags, profiles.lags)
        values = profiles.log10[probe]
        seeds.append(values if same_lags else np.interp(lags, profiles.lags, values, right=np.nan))
    middle = _band(axes, line, lags, np.array(seeds))
    finite = np.flatnonzero(np.isfinite(middle))
    if len(finite) and np.isneginf(middle[finite[-1] :]).any():
        axes.plot(lags[finite[-1]], middle[finite[-1]], marker="v", ms=5, color=line.colour)


def _band(axes: Axes, line: Line, x: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Draw the median of `seeds`, `[seeds, x]`, inside their range, and return it."""
    finite = np.where(np.isfinite(seeds), seeds, np.nan)
    if len(seeds) > 1:
        axes.fill_between(x, quantile(finite, 0), quantile(finite, 1), color=line.colour, alpha=0.18, lw=0)
    middle = quantile(seeds, 0.5)
    axes.plot(x, middle, color=line.colour, ls=line.dashes, lw=line.width, marker="." if len(x) == 1 else "")
    return middle
