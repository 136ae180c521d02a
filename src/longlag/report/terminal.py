"""The report as the terminal shows it."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from longlag.report.findings import Finding
from longlag.report.table import BEST_MARK, Row, display_table
from longlag.report.wording import printable

_MOST_EXPLAINED, _MOST_NOTES, _NAME_WIDTH = 3, 10, 40


def print_report(rows: Sequence[Row], found: Sequence[Finding], notes: Sequence[str], closing: str) -> None:
    console = Console(highlight=False)
    console.print(_table(rows), crop=False)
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
    console.print(_text(closing), soft_wrap=True)


def _table(rows: Sequence[Row]) -> Table:
    """A table as wide as its content needs: a cut or folded number would be misread."""
    headings, cells = display_table(rows, brief=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1))
    texts = [[_text(cell) for cell in row] for row in cells]
    widths = []
    for index, heading in enumerate(headings):
        content = max(row[index].cell_len for row in texts)
        widths.append(max(content if index else min(content, _NAME_WIDTH), *map(len, heading.split())))
        justify = "right" if index else "left"
        table.add_column(_text(heading), width=widths[-1], justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in texts:
        table.add_row(*row)
    table.width = sum(widths) + 2 * (len(widths) - 1)
    return table


def _text(text: str, style: str = "") -> Text:
    """Text that is neither markup nor escape codes, in characters that the terminal has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("±", "+-")
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)
