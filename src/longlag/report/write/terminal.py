"""The report as the terminal shows it."""

import math
import sys
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from longlag.report.analyse.findings import Finding
from longlag.report.text import printable
from longlag.report.write.reach import HEADINGS, LEGEND
from longlag.report.write.table import BEST_MARK, Row, display_table

_MOST_EXPLAINED, _MOST_NOTES, _NAME_WIDTH = 4, 10, 40


def print_report(rows: Sequence[Row], found: Sequence[Finding], notes: Sequence[str]) -> None:
    console = Console(highlight=False)
    console.print(_table(rows, console.width if console.is_terminal else math.inf), crop=False)
    if any(row["best_lr"] for row in rows):
        console.print(_text(f"{BEST_MARK} the best learning rate by validation"))
    lines = []
    for finding in found:
        lines += [Text(), _text(f"{finding.subject}: ", "bold") + _text(finding.result, "not bold")]
        lines += map(_text, finding.reasons if len(found) <= _MOST_EXPLAINED else [])
    lines += [Text(), *(_text(note, "yellow") for note in notes[:_MOST_NOTES])]
    if len(notes) > _MOST_NOTES:
        lines.append(_text(f"The page lists {len(notes) - _MOST_NOTES} more.", "yellow"))
    for line in lines:
        console.print(line, soft_wrap=not console.is_terminal)


def print_reach(tables: Mapping[str, list[list[str]]]) -> None:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 1000  # in a pipe, a row stays on one line
    for title, rows in tables.items():
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in HEADINGS:
            table.add_column(heading, justify="left" if heading in HEADINGS[:2] else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(_text, row))
        console.print(Text(), _text(f"Reach on {title}", "bold"), table, sep="\n")
    console.print(Text(), _text(LEGEND), sep="\n")


def print_line(text: str) -> None:
    Console(highlight=False).print(_text(text), soft_wrap=True)


def _table(rows: Sequence[Row], room: float) -> Table:
    """A cut or folded number would be misread, so a narrow terminal loses whole columns instead."""
    headings, cells = display_table(rows, brief=True)
    columns = {heading: [_text(row[index]) for row in cells] for index, heading in enumerate(headings)}
    widths = {
        heading: max(_two_lines(heading), *(t.cell_len for t in texts)) for heading, texts in columns.items()
    }
    widths["group"] = min(widths["group"], _NAME_WIDTH)
    for spare in _spare(headings):
        if sum(widths.values()) + 2 * (len(widths) - 1) > room:
            del widths[spare], columns[spare]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.width = sum(widths.values()) + 2 * (len(widths) - 1)
    for heading, width in widths.items():
        table.add_column(
            _text(heading), width=width, justify="left" if heading == "group" else "right", overflow="fold"
        )
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    return table


def _spare(headings: list[str]) -> list[str]:
    """The columns that may go, the least wanted first. A metric with a baseline is the task's main one."""
    tests = [heading for heading in headings if heading.startswith("test ") and heading != "test loss"]
    lesser = [heading for heading in tests if heading.replace("test", "baseline", 1) not in headings]
    starts = ("val loss", "gradient", "seconds", "state size", "params", "shortcut", "baseline ")
    return lesser[::-1] + [heading for start in starts for heading in headings if heading.startswith(start)]


def _two_lines(heading: str) -> int:
    """The least width at which a heading takes no more than two lines."""
    words = heading.split()
    return min(max(len(" ".join(words[:cut])), len(" ".join(words[cut:]))) for cut in range(len(words)))


def _text(text: str, style: str = "") -> Text:
    """Text that is neither markup nor escape codes, in characters that the terminal has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("→", "->")
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)
