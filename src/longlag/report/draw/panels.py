"""Decides which groups share a panel, and how each is drawn, so that thirty groups stay readable."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from longlag.report.analyse.configs import CELL, defines_problem, group_by
from longlag.report.analyse.groups import Group, varying
from longlag.report.draw.style import DASHES, GREY, grid
from longlag.report.text import clipped, counted

MOST_GROUPS, MOST_PANELS = 36, 15
_MOST_LINES = 8
_LEGEND_ROW, _ENTRY_ROW = 0.17, 0.125  # inches


class Line(NamedTuple):
    group: Group
    colour: str
    dashes: Any
    phase: float | None
    """Where its markers start, from 0 to 1, so that they miss those of a line on top of it."""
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


def left_out(groups: Sequence[Group], having: Sequence[Group], panels: Sequence[Panel]) -> str:
    """What a caption has to add if not all `groups` are `having` data, or not all of those are drawn."""
    drawn, note = sum(len(panel.lines) for panel in panels), ""
    if missing := len(groups) - len(having):
        note += f" {counted(missing, 'group')} {'has' if missing == 1 else 'have'} no such data."
    if drawn < len(having):
        note += (
            f" There is room for {drawn} of {len(having)} groups: where a cell has several for one problem, "
        )
        note += "its best by validation come first. --where picks others."
    return note


def sheet(panels: Sequence[Panel], each: int, columns: int) -> tuple[Figure, list[list[Axes]]]:
    """`each` axes for every panel, with room for `draw_legends`."""
    # Beside the cells, the top legend may name two lines of reference.
    header = _LEGEND_ROW * (1 + _top_rows(len(_cell_entries(panels)), columns)) + 0.02
    rows = max(-(-len(entries) // _across(entries)) for entries in _panel_entries(panels, 60))
    figure, axes = grid(each * len(panels), columns, header, footer=_ENTRY_ROW * rows)
    return figure, [axes[start : start + each] for start in range(0, len(axes), each)]


def draw_legends(figure: Figure, panels: Sequence[Panel], grid: list[list[Axes]]) -> None:
    """Cells and lines of reference go above the figure, and what else tells lines apart below each panel."""
    labelled = (zip(*axes.get_legend_handles_labels(), strict=True) for row in grid for axes in row)
    marks = list({label: handle for pairs in labelled for handle, label in pairs}.values())
    top: dict[str, Any] = {"loc": "upper center", "borderaxespad": 0, "columnspacing": 1.4}
    if cells := _cell_entries(panels):
        rows = _top_rows(len(cells), 1 if figure.get_figwidth() < 6 else 2)
        figure.legend(handles=cells, ncols=-(-len(cells) // rows), **top)
    else:
        rows = 0
    if marks:
        below = (0.5, 1 - rows * _LEGEND_ROW / figure.get_figheight())
        figure.legend(handles=marks[:3], ncols=3, bbox_to_anchor=below, **top)
    narrow = len(grid[0]) == 1 and grid[0][0].bbox.width < 2 * figure.dpi
    for (first, *_), entries in zip(grid, _panel_entries(panels, 36 if narrow else 60), strict=True):
        if entries:
            corner = (-0.55 * figure.dpi / first.bbox.width, -0.38 * figure.dpi / first.bbox.height)
            look: dict[str, Any] = {"fontsize": 6.5, "labelspacing": 0.2, "columnspacing": 0.8}
            across = _across(entries)
            length = 3.2 if across == 1 else 1.8
            first.legend(
                handles=entries,
                loc="upper left",
                bbox_to_anchor=corner,
                ncols=across,
                handlelength=length,
                **look,
            )


def set_title(axes: Axes, *lines: str) -> None:
    """A title whose lines are cut to the width of the axes."""
    inches = axes.bbox.width / axes.figure.dpi
    text = "\n".join(clipped(line, title_width(inches)) for line in lines if line)
    axes.set_title(text, fontsize=8 if inches > 1.6 else 7)


def title_width(inches: float) -> int:
    """How many characters fit above axes of this width."""
    return int((15 if inches > 1.6 else 17) * (inches + 0.25))


def _cell_entries(panels: Sequence[Panel]) -> list[Line2D]:
    """None if there are more cells than a reader can tell apart by colour: each panel then names its own."""
    colours = {line.group.cell: line.colour for panel in panels for line in panel.lines}
    if len(colours) > _MOST_LINES or len(set(colours.values())) < len(colours):
        return []
    return [Line2D([], [], c=colour, lw=3, label=clipped(cell, 20)) for cell, colour in colours.items()]


def _top_rows(entries: int, columns: int) -> int:
    return -(-entries // (3 if columns == 1 else 4))


def _across(entries: list[Line2D]) -> int:
    return 2 if len(entries) > 2 and all(len(str(entry.get_label())) <= 14 for entry in entries) else 1


def _panel_entries(panels: Sequence[Panel], width: int) -> list[list[Line2D]]:
    if _cell_entries(panels):
        return [_variants(panel.lines, width) for panel in panels]
    return [[_entry(line, width) for line in panel.lines] for panel in panels]


def _entry(line: Line, width: int) -> Line2D:
    label = clipped(f"{line.group.cell} {line.variant}".strip(), width)
    return Line2D([], [], ls=line.dashes, c=line.colour, label=label)


def _variants(lines: Sequence[Line], width: int) -> list[Line2D]:
    """Entries for the lines that colour does not identify. Cells that share a variant's dashes share one."""
    entries = []
    dashed = group_by(lines, lambda line: line.dashes)
    by_dashes = all(len({line.variant for line in same}) == 1 for same in dashed)
    for first, *others in dashed if by_dashes else ([line] for line in lines):
        if first.variant or len(dashed) > 1:
            shared = Line2D([], [], ls=first.dashes, c=GREY, label=clipped(first.variant, width))
            entries.append(shared if others else _entry(first, width))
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
    """Consecutive groups, in panels of about equal size."""
    size = -(-len(groups) // -(-len(groups) // _MOST_LINES))
    chunks: list[list[Group]] = [[]]
    for group in groups:
        if len(chunks[-1]) == size or not _fits([*chunks[-1], group]):
            chunks.append([])
        chunks[-1].append(group)
    return chunks


def _panel(groups: list[Group], colours: Mapping[str, str]) -> Panel:
    common = set.intersection(*(set(group.name_parts.items()) for group in groups))
    shared = {key for key, _ in common} - {CELL}
    setting = groups[0].label(lambda key: key in shared and not defines_problem(key))
    variants = [group.label(lambda key: key not in shared and key != CELL) for group in groups]
    order = list(dict.fromkeys(variants))
    cells = {group.cell for group in groups}
    by_variant = len(order) <= len(DASHES) and len({colours[cell] for cell in cells}) == len(cells) < len(
        groups
    )
    lines: list[Line] = []
    for group, variant in zip(groups, variants, strict=True):
        siblings = sum(line.colour == colours[group.cell] for line in lines) % len(DASHES)
        index = order.index(variant) if by_variant else siblings
        phase = (len(lines) + 0.5) / len(groups) if len(groups) > 1 else None
        lines.append(Line(group, colours[group.cell], DASHES[index], phase, variant))
    return Panel([*filter(None, [groups[0].title, setting])], lines)
