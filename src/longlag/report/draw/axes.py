"""Scales and reference lines that keep every curve readable, however far one lies from the rest."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from longlag.report.analyse.groups import Group, median
from longlag.report.analyse.summary import baseline, shortcut
from longlag.report.draw.style import GREY, log_y
from longlag.report.text import clipped, number

_MOST_DECADES = 8
ONE_EDGE = " A value too far from the others to share their scale is drawn at the edge."


def metric_label(key: str) -> str:
    split, _, name = key.partition("/")
    return clipped(f"{'validation' if split == 'val' else split} {name.replace('_', ' ')}", 34)


def draw_baselines(axes: Axes, groups: Sequence[Group], metric: str) -> list[float]:
    """Labelled lines at the scores without memory and of the task's shortcut. Gives those scores."""
    name = next((name for group in groups if (name := shortcut(group, metric)[0])), "")
    marks = {
        ("no memory", "--"): median(baseline(group, metric) for group in groups),
        (clipped(name, 38), ":"): median(shortcut(group, metric)[1] for group in groups),
    }
    known = {look: value for look, value in marks.items() if not math.isnan(value)}
    for (label, dashes), value in known.items():
        axes.axhline(value, color=GREY, ls=dashes, lw=0.8, zorder=1.5, label=label)
    return list(known.values())


def fit_scores(axes: Axes, values: np.ndarray, ticks: int = 6) -> tuple[float, float]:
    """Fit the y axis to `values`, and give the range that it shows. Draw what lies outside at its ends."""
    values = values[np.abs(values) < 1e100]
    positive = values[values > 0]
    if not len(values):
        return -math.inf, math.inf
    low, high = float(values.min()), float(values.max())
    # Scores that run up to 1 are shares, whose small values are not the interesting ones.
    is_share = "accuracy" in axes.get_ylabel() and high <= 1
    if len(positive) and low >= 0 and high > 20 * positive.min() and not is_share:
        low, usual = float(positive.min()), float(np.quantile(positive, 0.5, method="higher"))
        if high > low * 10**_MOST_DECADES:
            high = min(high, max(usual, 1) * 10 ** (_MOST_DECADES / 2))
            low = max(low, high / 10**_MOST_DECADES)
        log_y(axes, ticks)
        room = (high / low) ** 0.07 if low < high else 2
        low = min(low, high)
        axes.set_ylim(low / room, high * room)
    else:
        margin = 0.08 * (high - low or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)
    return low, high


def fit_decades(axes: Iterable[Axes], depths: Sequence[float], low: float, high: float) -> bool:
    """Fit y axes of log10 norms. `depths` has each curve's greatest distance from 0.

    If one goes many times as far as another, the axis is compressed away from 0, and this gives True.
    """
    low, high = min(low, -1), max(high, 0)
    compressed = bool(max(depths, default=0) > max(12, 5 * min(depths, default=0)))
    for each in axes:
        if compressed:
            each.set_yscale("asinh", linear_width=1.0)
            sizes = [
                size for size in (1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5) if size <= max(-low, high)
            ]
            sizes = sizes[:: 1 + (len(sizes) + sum(size <= high for size in sizes)) // 8]
            each.yaxis.set_major_locator(FixedLocator([*(-size for size in sizes), 0, *sizes]))
            each.yaxis.set_minor_locator(NullLocator())
            each.set_ylim(1.3 * low, 1.3 * high + 0.3)
        else:
            each.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        each.yaxis.set_major_formatter(FuncFormatter(_short))
    return compressed


def label_points(axes: Axes, xs: Sequence[float]) -> bool:
    """Put the ticks of the x axis at rising `xs`, as far as they fit. Gives whether it is logarithmic."""
    logarithmic = xs[0] > 0 and xs[-1] >= 4 * xs[0]
    places = np.log(xs) if logarithmic else np.array(xs)
    kept = [0]
    for index in range(1, len(xs)):
        if places[index] - places[kept[-1]] >= 0.1 * np.ptp(places):
            kept.append(index)
    axes.set_xscale("log" if logarithmic else "linear")
    axes.xaxis.set_major_locator(FixedLocator([xs[index] for index in kept]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.xaxis.set_minor_locator(NullLocator())
    return logarithmic


def _short(value: float, _: object) -> str:
    """Five digits would run into the label of the axis."""
    return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:g}"
