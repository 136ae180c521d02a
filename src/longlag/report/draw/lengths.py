"""Which lengths each cell solves, and its reach beside its gradient's horizon."""

import math
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from longlag.report.analyse.groups import Group
from longlag.report.analyse.lengths import LengthSeries, swept_lengths
from longlag.report.analyse.summary import horizon
from longlag.report.draw.axes import label_points
from longlag.report.draw.picture import Drawn
from longlag.report.draw.style import GREY, axes_at
from longlag.report.text import clipped, number

_ROW, _MOST_ROWS = 0.2, 60  # inches


def success_by_length(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    """A grid, since lines of shares would lie on top of each other at 0 and at 100%."""
    problems = swept_lengths(groups)
    if not problems:
        return None
    figure, panels, note = _rows(problems)
    for axes, rivals in panels:
        lengths = sorted({attempt.length for series in rivals for attempt in series.attempts})
        for row, series in enumerate(rivals):
            for length, best, solves in series.attempts:
                column, share = lengths.index(length), best.solved / max(len(best.ended), 1)
                shade = "white" if solves is None else matplotlib.colormaps["Blues"](0.12 + 0.73 * share)
                axes.add_patch(
                    Rectangle((column - 0.47, row - 0.44), 0.94, 0.88, fc=shade, ec="#cccccc", lw=0.4)
                )
                text = (f"{best.solved}/{len(best.ended)}" if best.ended else "") + "?" * (solves is None)
                ink = "white" if solves else "black"
                axes.text(
                    column, row, text, color=ink, ha="center", va="center", fontsize=7 - (len(lengths) > 12)
                )
        shown = range(0, len(lengths), 1 + len(lengths) // 12)
        axes.set_xticks(shown, [number(lengths[column]) for column in shown])
        axes.set(xlim=(-0.5, len(lengths) - 0.5), xlabel="length")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    attempts = [attempt for _, rivals in panels for series in rivals for attempt in series.attempts]
    caption = "The runs that solved the task, out of those with a result"
    caption += ", at the best rate for that length." if any(a.best.best_lr for a in attempts) else "."
    if any(attempt.solves is None for attempt in attempts):
        caption += " A question mark is a length that runs without a result could still decide."
    return Drawn(figure, caption + note)


def reach(groups: Sequence[Group], colours: Mapping[str, str]) -> Drawn | None:
    problems = [same for same in swept_lengths(groups) if any(series.longest for series in same)]
    if not problems:
        return None
    figure, panels, note = _rows(problems, header=0.25)
    for axes, rivals in panels:
        lengths = sorted({attempt.length for series in rivals for attempt in series.attempts})
        for row, series in enumerate(rivals):
            if series.longest:
                axes.barh(row, series.longest.length, 0.62, color=colours[series.group.cell], alpha=0.55)
            failed = [attempt.length for attempt in series.beyond if attempt.solves is False]
            axes.plot(
                failed[:1], [row] * len(failed[:1]), "x", color=GREY, ms=4, label="first length that fails"
            )
            for trained, when, face in ((False, "before", "white"), (True, "after", "black")):
                lag = horizon(series.witness.best, trained)
                look = {
                    "ms": 4 if trained else 6.5,
                    "mfc": face,
                    "mew": 0.7,
                    "label": f"horizon {when} training",
                }
                axes.plot(lag if math.isnan(lag) else max(lag, 1), row, "o", color="black", **look)  # type: ignore[arg-type]
        label_points(axes, sorted({1, *lengths, max(lengths[-1], 4)}))
        axes.set(xlim=(0.85, 1.25 * lengths[-1]), xlabel="steps")
    figure.legend(handles=panels[0][0].lines[:3], loc="upper center", ncols=3, borderaxespad=0.1)
    caption = (
        "A bar ends at the longest length that most seeds solve. The horizon is the longest lag at which a "
        "thousandth of the gradient arrives. It is the median over the runs at the bar's length, or at the "
        "shortest length if there is no bar, so it cannot pass that length."
    )
    return Drawn(figure, caption + note)


def _rows(
    problems: list[list[LengthSeries]], header: float = 0.0
) -> tuple[Figure, list[tuple[Axes, list[LengthSeries]]], str]:
    """A panel for each problem with a named row for each series, and what the caption has to add."""
    kept, room = [], _MOST_ROWS
    for rivals in problems:
        if room > 0:
            kept.append(rivals[:room])
        room -= len(rivals)
    names = [[clipped(series.group.setting, 44) for series in rivals] for rivals in kept]
    left = 0.3 + 0.06 * max(len(name) for same in names for name in same)
    figure = Figure((7.0, header + sum(_ROW * len(rivals) + 0.8 for rivals in kept)))
    panels, top = [], header + 0.3
    for rivals, labels in zip(kept, names, strict=True):
        axes = axes_at(figure, left, top, 6.75 - left, _ROW * len(rivals))
        top += _ROW * len(rivals) + 0.8
        axes.set_yticks(range(len(rivals)), labels)
        axes.set(ylim=(len(rivals) - 0.5, -0.5), title=clipped(rivals[0].group.title, 62))
        panels.append((axes, rivals))
    return figure, panels, f" There is no room for {-room} more; --where picks them." if room < 0 else ""
