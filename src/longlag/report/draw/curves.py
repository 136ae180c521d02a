"""The line charts: scores against the training step, and the gradient against the lag."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from longlag.report.analyse.configs import group_by
from longlag.report.analyse.groups import Group, median
from longlag.report.analyse.summary import baseline, relevant_lag
from longlag.report.draw.axes import ONE_EDGE, draw_baselines, fit_decades, fit_scores, metric_label
from longlag.report.draw.panels import Line, Panel, choose_panels, draw_legends, left_out, set_title, sheet
from longlag.report.draw.picture import Drawn
from longlag.report.draw.style import GREY
from longlag.report.read.profiles import quantile
from longlag.report.text import clipped

_MOST_POINTS = 500
_BANDS = "Lines are medians, and bands the range over seeds."
_SQUARES = " Squares only show where each line runs."
_GRADIENT_NORM = "train/grad_norm"


def learning_curves(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    """Validation loss by step, and while there is room the norm of the weights' gradient beside it."""
    having = [group for group in groups if any(run.curves is not None for run in group.runs)]
    if not (panels := choose_panels(having, colours)):
        return None
    if len(panels) > 3:
        return _by_step(panels, ["val/loss"], left_out(groups, having, panels))
    note = " The norm of the weights' gradient is taken before clipping."
    return _by_step(panels, ["val/loss", _GRADIENT_NORM], note + left_out(groups, having, panels))


def metric_curves(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    """The main metric by step, for the tasks where that is not the loss."""
    wanted = [group for group in groups if group.headline != "loss"]
    having = [g for g in wanted if any(len(run.curve(f"val/{g.headline}")[0]) for run in g.runs)]
    panels = choose_panels(having, colours)
    return _by_step(panels, ["val/{}"], left_out(wanted, having, panels)) if panels else None


def lag_profiles(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    """The gradient against lag, before and after training, side by side on one scale."""
    having = [group for group in groups if group.profiles]
    if not (panels := choose_panels(having, colours)):
        return None
    figure, grid = sheet(panels, 2, 2 if len(panels) <= 3 else 4)
    compressed = ends = False
    for panel, pair in zip(panels, grid, strict=True):
        medians = []
        for axes, trained in zip(pair, (False, True), strict=True):
            medians += [_profile_band(axes, line, trained) for line in panel.lines]
            axes.set_title("after training" if trained else "before training", fontsize=7.5)
            axes.set_xlabel("lag (steps back)")
            axes.margins(x=0.01)
        span = Bbox.union([axes.get_position() for axes in pair])
        heading = clipped(" ".join(panel.title), int(15 * span.width * figure.get_figwidth()))
        figure.text(sum(span.intervalx) / 2, span.y1 + 0.21 / figure.get_figheight(), heading, ha="center")
        limits = [limit for axes in pair for limit in axes.dataLim.intervaly if math.isfinite(limit)]
        depths = [np.abs(curve[np.isfinite(curve)]).max() for curve in medians if np.isfinite(curve).any()]
        compressed |= fit_decades(pair, depths, min(limits, default=0), max(limits, default=0))
        ends |= any(line.get_marker() == "v" for axes in pair for line in axes.lines)
        pair[0].set_ylabel("log10 relative gradient")
        lags = [lag for line in panel.lines if (lag := relevant_lag(line.group)) is not None]
        for axes in pair if lags else ():
            axes.axvline(median(lags), color=GREY, lw=0.8, zorder=1, label="lag that the task needs")
    draw_legends(figure, panels, grid)
    caption = (
        "A unit vector is sent back from the last scored step. This is the norm of its gradient over the "
        "whole state, relative to lag 0: a flat line carries a learning signal all the way back, and -1 is "
        f"a tenth of it. {_BANDS}"
    )
    caption += _SQUARES * any(len(panel.lines) > 1 for panel in panels)
    caption += " Beyond a triangle the gradient is exactly zero, or is cut by training.truncate." * ends
    caption += " Where curves lie many decades apart, the axis is compressed away from 0." * compressed
    return Drawn(figure, caption + left_out(groups, having, panels))


def fit_curves(axes: Axes, groups: Sequence[Group], key: str, ticks: int = 6) -> tuple[float, float]:
    """Fit the y axis to the groups' curves, but for the last gasp of a diverging loss."""
    curves = [values for group in groups for run in group.runs if len(values := run.curve(key)[1])]
    marks = [baseline(group, key.removeprefix("val/")) for group in groups if key.startswith("val/")]
    values = np.concatenate([*curves, marks])
    if key == "val/loss" and (start := median([*(curve[0] for curve in curves), *marks[:1]])) > 0:
        values = values[values <= 100 * start]
    return fit_scores(axes, values, ticks)


def thinned(length: int) -> np.ndarray:
    """Indices of as many points as a chart can show, with both ends."""
    return np.linspace(0, length - 1, min(length, _MOST_POINTS)).round().astype(int)


def _by_step(panels: Sequence[Panel], keys: list[str], note: str) -> Drawn:
    """`{}` in a key stands for the main metric of each panel."""
    count = len(panels) * len(keys)
    figure, grid = sheet(panels, len(keys), 1 if count == 1 else 2 if len(panels) <= 4 else 3 + (count > 9))
    drawn, squeezed = [line.group for panel in panels for line in panel.lines], False
    for panel, row in zip(panels, grid, strict=True):
        first = panel.lines[0].group
        # One scale for each problem, or a panel in which nothing is learned would look like the rest.
        rivals = [group for group in drawn if group.problem == first.problem]
        for axes, key in zip(row, (key.format(first.headline) for key in keys), strict=True):
            label = "weight gradient norm" if key == _GRADIENT_NORM else metric_label(key)
            axes.set(xlabel="training step", ylabel=label)
            if key != _GRADIENT_NORM:
                draw_baselines(axes, rivals, key.removeprefix("val/"))
            limits = fit_curves(axes, rivals, key)
            for line in panel.lines:
                squeezed |= _learning_band(axes, line, key, limits)
            axes.set_xlim(left=0)
            set_title(axes, *panel.title)
    draw_legends(figure, panels, grid)
    diverged = any(run.status == "diverged" for group in drawn for run in group.runs)
    caption = (
        f"{_BANDS} A dot marks the last validation of a run{', or a cross if it then diverged' * diverged}. "
        "A finished run's last score is held until the longest run of its group ends."
    )
    caption += _SQUARES * any(len(panel.lines) > 1 for panel in panels)
    return Drawn(figure, caption + ONE_EDGE * squeezed + note)


def _learning_band(axes: Axes, line: Line, key: str, limits: tuple[float, float]) -> bool:
    """Gives whether some value had to be moved within `limits`."""
    found = [(run, *run.curve(key)) for run in line.group.runs]
    if not (curves := [(run, steps, np.clip(values, *limits)) for run, steps, values in found if len(steps)]):
        return False
    grid = np.unique(np.concatenate([steps for _, steps, _ in curves]))
    grid = grid[thinned(len(grid))]
    # Runs that solve the task stop first. Were they to leave the median, it would jump back to the others.
    held = [None if run.status == "finished" and key != _GRADIENT_NORM else np.nan for run, _, _ in curves]
    seeds = [np.interp(grid, x, y, np.nan, right) for (_, x, y), right in zip(curves, held, strict=True)]
    _band(axes, line, grid, np.array(seeds))
    if key != _GRADIENT_NORM:
        for same in group_by(curves, lambda curve: curve[0].status == "diverged"):
            ends = np.array([(steps[-1], values[-1]) for _, steps, values in same])
            marker, size = ("x", 5) if same[0][0].status == "diverged" else ("o", 2.5)
            axes.plot(*ends.T, ls="", marker=marker, ms=size, color=line.colour)
    return any((np.clip(values, *limits) != values).any() for _, _, values in found)


def _profile_band(axes: Axes, line: Line, trained: bool) -> np.ndarray:
    """Gives the median that it drew."""
    probe = -1 if trained else 0
    having = [profiles for profiles in line.group.profiles if (profiles.steps[probe] > 0) == trained]
    if not having:
        return np.empty(0)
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
    return middle


def _band(axes: Axes, line: Line, x: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Draw the median of `seeds`, `[seeds, x]`, inside their range, and return it."""
    finite = np.where(np.isfinite(seeds), seeds, np.nan)
    if len(seeds) > 1:
        axes.fill_between(x, quantile(finite, 0), quantile(finite, 1), color=line.colour, alpha=0.18, lw=0)
    middle = quantile(seeds, 0.5)
    axes.plot(x, middle, color=line.colour, ls=line.dashes, lw=1.3, marker="." if len(x) == 1 else "")
    known = np.isfinite(middle)
    if line.phase is not None and known.sum() > 1:
        # Curves often coincide, as at the baseline. Markers at other places for each show all that are there.
        places = x[known][0] + np.ptp(x[known]) * (np.arange(3) + line.phase) / 3
        scale = axes.yaxis.get_transform()
        heights = scale.inverted().transform(np.interp(places, x[known], scale.transform(middle[known])))
        axes.plot(places, heights, "s", color=line.colour, ms=3.2, mfc="white", mew=0.9, zorder=3)
    return middle
