"""The main metric against a quantity that takes a few values: test length, learning rate or state size."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from longlag.report.analyse.configs import LENGTH, RATE, group_by
from longlag.report.analyse.groups import Group, at_best_rates, median, pooled
from longlag.report.analyse.lengths import scores_by_test_length
from longlag.report.analyse.summary import typical
from longlag.report.draw.axes import ONE_EDGE, draw_baselines, fit_scores, label_points, metric_label
from longlag.report.draw.picture import Drawn
from longlag.report.draw.style import DASHES, GREY, MARKERS, axes_at
from longlag.report.text import clipped

MOST_PANELS, _MOST_LINES, _MOST_POINT_SETS = 8, 10, 40
_SPREAD = "Markers are medians over seeds and bars their range. Lines are set slightly apart sideways."


class Series(NamedTuple):
    """One line, named by `group`: each seed's score at each x."""

    group: Group
    scores: Mapping[Any, list[float]]


def by_test_length(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    series = [Series(group, scores_by_test_length(group)) for group in at_best_rates(groups)]
    if not (plot := _plot([line for line in series if line.scores], colours, "test", "test length")):
        return None
    figure, panels, notes = plot
    for axes, lines in panels:
        config = lines[0].group.config
        if isinstance(trained := config.get(LENGTH), int):
            axes.axvline(trained, color=GREY, lw=0.8, zorder=1)
            place = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "bottom"}
            axes.text(trained, 1.0, "trained", color=GREY, fontsize=7, **place)  # type: ignore[arg-type]
    rates = " Each setting is at its best learning rate." if any(group.best_lr for group in groups) else ""
    caption = (
        "The best checkpoint by validation, tested at other lengths. The upright line is the training length."
    )
    return Drawn(figure, f"{caption}{rates} {_SPREAD}{notes}")


def by_learning_rate(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    series, best = [], {}
    for rates in group_by((g for g in groups if g.best_lr is not None), lambda g: g.apart_from(RATE)):
        line = _series(rates, RATE, "val", [group.config[RATE] for group in rates])
        if len(line.scores) > 1:
            series.append(line)
            best[line.group] = [group.config[RATE] for group in rates if group.best_lr]
    if not (plot := _plot(series, colours, "val", "learning rate", best)):
        return None
    figure, _, notes = plot
    caption = (
        "The validation score of each run's best checkpoint. A ring marks the best rate: the most seeds "
        "solved, and then the lowest validation loss. Runs that diverged or have no result are left out."
    )
    return Drawn(figure, f"{caption} {_SPREAD}{notes}")


def by_state_size(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    sized = [group for group in at_best_rates(groups) if typical(group, "state_size") > 0 and group.finished]
    series = []
    for problem in group_by(sized, lambda group: group.problem):
        if len({typical(group, "state_size") for group in problem}) > 1:
            for same in group_by(
                problem, lambda g: g.apart_from(RATE, "model.hidden_size", "model.parameter_budget")
            ):
                sizes = [typical(group, "state_size") for group in same]
                # Two widths with one state size, as attention's heads can give, are two points and no line.
                alike = [same] if len(set(sizes)) == len(sizes) else [[group] for group in same]
                series += [_series(g, "", "test", [typical(one, "state_size") for one in g]) for g in alike]
    most = _MOST_POINT_SETS
    if not (plot := _plot(series, colours, "test", "state size (numbers for one sequence)", most=most)):
        return None
    figure, _, notes = plot
    rates = ", at its best learning rate" if any(group.best_lr for group in groups) else ""
    caption = f"Each setting's test score{rates}, against the size of its state over all layers."
    joined = (
        " A line joins the widths of one setting." if any(len(line.scores) > 1 for line in series) else ""
    )
    return Drawn(figure, f"{caption}{joined} {_SPREAD.replace('Lines are', 'They are')}{notes}")


def _series(groups: Sequence[Group], swept: str, split: str, xs: Iterable[float]) -> Series:
    group = pooled(groups, swept)
    key = f"{split}/{group.headline}"
    scores = {
        x: [run.metrics[key] for run in one.finished if key in run.metrics]
        for x, one in zip(xs, groups, strict=True)
    }
    return Series(group, {x: scores[x] for x in sorted(scores) if scores[x] and x > 0})


def _plot(
    series: list[Series],
    colours: Mapping[str, str],
    split: str,
    x_label: str,
    ringed: Mapping[Group, list[float]] | None = None,
    most: int = _MOST_LINES,
) -> tuple[Figure, list[tuple[Axes, list[Series]]], str] | None:
    """A panel for each problem, or more if it has many lines, and what the caption has to add."""
    problems = group_by((line for line in series if line.scores), lambda line: line.group.problem)
    parts = [(part, same) for same in problems for part in _even_parts(same, most)][:MOST_PANELS]
    if not parts:
        return None
    heights = [max(1.9, 0.155 * len(lines)) for lines, _ in parts]
    figure = Figure((7.0, sum(heights) + 0.85 * len(parts)))
    panels, top, squeezed = [], 0.38, False
    for (lines, rivals), height in zip(parts, heights, strict=True):
        axes = axes_at(figure, 0.65, top, 3.9, height)
        top += height + 0.85
        group = lines[0].group
        axes.set(xlabel=x_label, ylabel=metric_label(f"{split}/{group.headline}"))
        marks = draw_baselines(axes, [line.group for line in rivals], group.headline)
        values = [value for line in rivals for scores in line.scores.values() for value in scores]
        limits = fit_scores(axes, np.array([*values, *marks]))
        squeezed |= any(not limits[0] <= value <= limits[1] for value in values if math.isfinite(value))
        _draw_lines(axes, lines, colours, limits, ringed or {})
        axes.set_title(clipped(group.title, 62), pad=13)
        axes.legend(
            loc="center left", bbox_to_anchor=(1.01, 0.5), fontsize=7, labelspacing=0.35, handlelength=2.6
        )
        panels.append((axes, lines))
    notes = ONE_EDGE if squeezed else ""
    if left := sum(map(len, problems)) - sum(len(lines) for _, lines in panels):
        notes += f" There is no room for {left} more; --where picks them."
    return figure, panels, notes


def _even_parts(lines: list[Series], most: int) -> list[list[Series]]:
    size = math.ceil(len(lines) / math.ceil(len(lines) / most))
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def _draw_lines(
    axes: Axes,
    lines: list[Series],
    colours: Mapping[str, str],
    limits: tuple[float, float],
    ringed: Mapping[Group, list[float]],
) -> None:
    xs = sorted({x for line in lines for x in line.scores})
    logarithmic = label_points(axes, xs)
    # Equal scores are common, such as 100% or chance, and would hide each other.
    span = (math.log(xs[-1] / xs[0]) if logarithmic else xs[-1] - xs[0]) or 1
    crowd = max(sum(x in line.scores for line in lines) for x in xs)
    step = span * min(0.012, 0.1 / crowd)
    for index, (line, marker) in enumerate(zip(lines, itertools.cycle(MARKERS))):
        places = []
        for x in line.scores:
            sharing = [i for i, other in enumerate(lines) if x in other.scores]
            shift = step * (sharing.index(index) - (len(sharing) - 1) / 2)
            places.append(x * math.exp(shift) if logarithmic else x + shift)
        scores = [np.clip(values, *limits) for values in line.scores.values()]
        middle, colour = list(map(median, scores)), colours[line.group.cell]
        siblings = sum(other.group.cell == line.group.cell for other in lines[:index])
        axes.vlines(places, [*map(np.fmin.reduce, scores)], [*map(np.fmax.reduce, scores)], colour, lw=0.7)
        dashes = DASHES[siblings % len(DASHES)] if len(places) > 1 else ""
        label = clipped(line.group.setting, 38)
        axes.plot(places, middle, color=colour, ls=dashes, lw=1.1, marker=marker, ms=4, label=label)
        for x, place, value in zip(line.scores, places, middle, strict=True):
            if x in ringed.get(line.group, ()):
                axes.plot(place, value, "o", color=colour, ms=9, mfc="none", mew=0.7)
