"""Decides which groups share a panel, and how each is drawn, so that thirty groups stay readable."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from longlag.report.analyse.configs import CELL, defines_problem, group_by
from longlag.report.analyse.findings import title
from longlag.report.analyse.groups import Group, varying
from longlag.report.draw.style import GREY, grid
from longlag.report.text import clipped

MOST_GROUPS, MOST_PANELS = 36, 15
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
_MOST_LINES = 8
_LEGEND_ROW, _VARIANT_ROW = 0.17, 0.125  # inches
_VARIANT_LEGEND: dict[str, Any] = {
    "loc": "upper left",
    "fontsize": 6.5,
    "labelspacing": 0.2,
    "handlelength": 3.2,
}


class Line(NamedTuple):
    group: Group
    colour: str
    dashes: Any
    width: float
    variant: str
    """What tells it from the panel's other lines, beside its cell."""


class Panel(NamedTuple):
    title: list[str]
    """The problem, and the settings that its lines share, if any."""
    lines: list[Line]


def choose_panels(groups: Sequence[Group], colours: Mapping[str, str]) -> list[Panel]:
    """Panels that each hold one problem. Past the limits, each cell's best groups by validation stay."""
    problems = group_by(groups, lambda group: group.problem)
    for arrange in (_divided, _chunks, lambda problem: _chunks(_best(problem))):
        parts = [part for problem in problems for part in arrange(problem)]
        if _within_limits(parts):
            break
    while not _within_limits(parts):
        parts.pop()
    return [_panel(part, colours) for part in parts]


def sheet(
    panels: Sequence[Panel], each: int, columns: int, marks: Sequence[Line2D] = ()
) -> tuple[Figure, list[list[Axes]]]:
    """`each` axes for every panel, with a legend of cells and `marks` above and one of variants below."""
    colours = {line.group.cell: line.colour for panel in panels for line in panel.lines}
    handles = [Line2D([], [], c=colour, lw=3, label=clipped(cell, 20)) for cell, colour in colours.items()]
    handles += marks
    across = {1: 3, 2: 5, 3: 5}.get(columns, 6)
    if sum(len(str(handle.get_label())) + 8 for handle in handles) < 22 * across:
        across = len(handles)
    variants = [_variants(panel.lines, 42 if each == 1 and columns > 2 else 60) for panel in panels]
    header = _LEGEND_ROW * -(-len(handles) // across) + 0.02
    figure, axes = grid(each * len(panels), columns, header, footer=_VARIANT_ROW * max(map(len, variants)))
    figure.legend(handles=handles, loc="upper center", ncols=across, borderaxespad=0, columnspacing=1.4)
    for first, entries in zip(axes[::each], variants, strict=True):
        if entries:
            corner = (-0.4 * figure.dpi / first.bbox.width, -0.38 * figure.dpi / first.bbox.height)
            first.legend(handles=entries, bbox_to_anchor=corner, **_VARIANT_LEGEND)
    return figure, [axes[start : start + each] for start in range(0, len(axes), each)]


def set_title(axes: Axes, *lines: str) -> None:
    """A title whose lines are cut to the width of the axes."""
    inches = axes.bbox.width / axes.figure.dpi
    text = "\n".join(clipped(line, title_width(inches)) for line in lines if line)
    axes.set_title(text, fontsize=8 if inches > 1.6 else 7)


def title_width(inches: float) -> int:
    """How many characters fit above axes of this width."""
    return int((15 if inches > 1.6 else 17) * (inches + 0.25))


def _variants(lines: Sequence[Line], width: int) -> list[Line2D]:
    """Entries for the lines that colour does not identify. Cells that share a variant's dashes share one."""
    entries = []
    dashed = group_by(lines, lambda line: line.dashes)
    by_dashes = all(len({line.variant for line in same}) == 1 for same in dashed)
    for first, *others in dashed if by_dashes else ([line] for line in lines):
        if first.variant or len(dashed) > 1:
            label = clipped(first.variant if others else f"{first.group.cell} {first.variant}", width)
            entries.append(Line2D([], [], ls=first.dashes, c=GREY if others else first.colour, label=label))
    return entries


def _within_limits(parts: list[list[Group]]) -> bool:
    return len(parts) <= MOST_PANELS and sum(map(len, parts)) <= MOST_GROUPS


def _best(groups: list[Group]) -> list[Group]:
    cells = group_by(groups, lambda group: group.cell)
    each = max(len(DASHES) // len(cells), 1)
    return [group for same in cells for group in sorted(same, key=lambda group: group.rank)[:each]]


def _fits(groups: Sequence[Group]) -> bool:
    return len(groups) <= _MOST_LINES and max(Counter(group.cell for group in groups).values()) <= len(DASHES)


def _divided(groups: list[Group]) -> list[list[Group]]:
    """One problem's groups: together if they are few, or else side by side with the cells overlaid."""
    if len(groups) <= _MOST_LINES - 2 and _fits(groups):
        return [groups]
    options = {key for key in varying(groups) if key.startswith("cell.")}
    # A width that was chosen to match a budget of parameters comes with the cell.
    of_cell = varying(groups) - {key for same in group_by(groups, lambda g: g.cell) for key in varying(same)}
    last = {[*max(groups, key=lambda group: len(group.name_parts)).name_parts][-1]}
    for apart in (of_cell, of_cell | options, of_cell | last):
        parts = group_by(groups, lambda group: group.label(lambda key: key not in apart))  # noqa: B023
        if 2 * len(parts) <= len(groups) and all(map(_fits, parts)):
            return parts
    return _chunks(groups)


def _chunks(groups: list[Group]) -> list[list[Group]]:
    chunks: list[list[Group]] = [[]]
    for group in groups:
        if not _fits([*chunks[-1], group]):
            chunks.append([])
        chunks[-1].append(group)
    return chunks


def _panel(groups: list[Group], colours: Mapping[str, str]) -> Panel:
    common = set.intersection(*(set(group.name_parts.items()) for group in groups))
    shared = {key for key, _ in common} - {CELL}
    setting = groups[0].label(lambda key: key in shared and not defines_problem(key))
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
    return Panel([*filter(None, [title(groups[0]), setting])], lines)
