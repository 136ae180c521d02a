"""Decides which groups share a panel, and how each is drawn, so that thirty groups stay readable."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from longlag.report.findings import title
from longlag.report.groups import CELL, Group, poses_problem, split, varying
from longlag.report.style import GREY, grid
from longlag.report.wording import clipped

MOST_GROUPS, MOST_PANELS = 36, 12
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
_MOST_LINES, _LEGEND_ROW = 8, 0.17


class Line(NamedTuple):
    group: Group
    colour: str
    dashes: Any
    width: float
    variant: str
    """What tells it from the panel's other lines, beside its cell."""


class Panel(NamedTuple):
    title: list[str]
    """The problem, the settings that its lines share, or both."""
    lines: list[Line]


def choose_panels(groups: Sequence[Group], colours: Mapping[str, str]) -> list[Panel]:
    """Panels that each hold one problem. Past the limits, each cell's best groups by validation stay."""
    drawable = [g for g in groups if any(run.curves is not None or run.profiles for run in g.runs)]
    place = {}
    for rivals in split(drawable, lambda group: (group.problem, group.cell)):
        place |= {group: index for index, group in enumerate(sorted(rivals, key=lambda group: group.rank))}
    chosen = set(sorted(drawable, key=place.__getitem__)[:MOST_GROUPS])
    problems = split((group for group in drawable if group in chosen), lambda group: group.problem)
    parts = [part for problem in problems for part in _divided(problem)]
    kept = sorted(parts, key=lambda part: min(map(place.__getitem__, part)))[:MOST_PANELS]
    return [
        _panel(part, len(problems) > 1, len(parts) > len(problems), colours) for part in parts if part in kept
    ]


def sheet(
    count: int, columns: int, colours: Mapping[str, str], marks: Sequence[Line2D] = ()
) -> tuple[Figure, list[Axes]]:
    """A grid under a legend of cells, and of `marks`."""
    handles = [
        Line2D([], [], color=colour, lw=3, label=clipped(cell, 20)) for cell, colour in colours.items()
    ]
    handles += marks
    across = {1: 3, 2: 5, 3: 5}.get(columns, 6)
    if sum(len(str(handle.get_label())) + 8 for handle in handles) < 22 * across:
        across = len(handles)
    figure, axes = grid(count, columns, header=_LEGEND_ROW * -(-len(handles) // across) + 0.02)
    figure.legend(handles=handles, loc="upper center", ncols=across, borderaxespad=0, columnspacing=1.4)
    return figure, axes


def colours_in(panels: Sequence[Panel]) -> dict[str, str]:
    return {line.group.cell: line.colour for panel in panels for line in panel.lines}


def variant_legend(axes: Axes, lines: Sequence[Line], place: Any) -> None:
    """Name the lines that their colour does not identify. Cells that share a variant share an entry."""
    handles = [
        Line2D(
            [],
            [],
            ls=same[0].dashes,
            color=same[0].colour if len(same) == 1 else GREY,
            label=clipped(text, 36),
        )
        for same in split(lines, lambda line: (line.variant, line.dashes))
        if (text := same[0].variant)
    ]
    if handles:
        axes.legend(
            handles=handles,
            loc=place,
            fontsize=6,
            labelspacing=0.2,
            handlelength=2.8,
            frameon=True,
            edgecolor="none",
        )


def set_title(axes: Axes, *lines: str) -> None:
    """A title of up to two lines, cut to the width of the axes."""
    inches = axes.bbox.width / axes.figure.dpi
    text = "\n".join(
        clipped(line, int((15 if inches > 1.6 else 17) * (inches + 0.3))) for line in lines if line
    )
    axes.set_title(text, fontsize=8 if inches > 1.6 else 7)


def _fits(groups: Sequence[Group]) -> bool:
    return len(groups) <= _MOST_LINES and max(Counter(group.cell for group in groups).values()) <= len(DASHES)


def _divided(groups: list[Group]) -> list[list[Group]]:
    """One problem's groups: together if they are few, or else side by side with the cells overlaid."""
    if len(groups) <= _MOST_LINES - 2 and _fits(groups):
        return [groups]
    options = {key for key in varying(groups) if key.startswith("cell.")}
    # A width that was chosen to match a budget of parameters comes with the cell.
    of_cell = varying(groups) - {key for same in split(groups, lambda g: g.cell) for key in varying(same)}
    parts = [groups]
    for apart in ({CELL} | of_cell, options | of_cell):
        by_setting = split(groups, lambda group: group.label(lambda key: key not in apart))  # noqa: B023
        if 2 * len(by_setting) <= len(groups):
            parts = by_setting
            break
    chunks: list[list[Group]] = []
    for part in parts:
        chunks.append([])
        for group in part:
            if not _fits([*chunks[-1], group]):
                chunks.append([])
            chunks[-1].append(group)
    return chunks


def _panel(groups: list[Group], several_problems: bool, divided: bool, colours: Mapping[str, str]) -> Panel:
    common = set.intersection(*(set(group.words.items()) for group in groups))
    shared = {key for key, _ in common} - {CELL}
    setting = groups[0].label(lambda key: key in shared and not poses_problem(key))
    heading = [title(groups[0])] if several_problems or not (divided and setting) else []
    variants = [group.label(lambda key: key not in shared and key != CELL) for group in groups]
    order = list(dict.fromkeys(variants))
    lines: list[Line] = []
    for group, variant in zip(groups, variants, strict=True):
        siblings = sum(line.group.cell == group.cell for line in lines)
        alone = len({group.cell for group in groups}) == len(groups)
        index = order.index(variant) if len(order) <= len(DASHES) and not alone else siblings
        # Each line is thinner than the one below it, so that equal curves do not hide each other.
        width = 1.0 + min(0.6, 1.2 / max(len(groups) - 1, 1)) * (len(groups) - 1 - len(lines))
        lines.append(
            Line(group, colours[group.cell], DASHES[index], width if len(groups) > 1 else 1.4, variant)
        )
    return Panel([*filter(None, [*heading, setting])], lines)
