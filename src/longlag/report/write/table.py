"""The summary as a table for readers, and as a CSV for programs."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from longlag.report.read.runs import OUTCOMES
from longlag.report.text import ABSENT, interval, number, power

Row = dict[str, Any]
BEST_MARK = "*"


def display_table(rows: Sequence[Row], brief: bool = False) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. Columns that no group fills are left out, and with `brief` the lesser ones too."""
    lags = {row["far_lag"] for row in rows} - {None}
    gradient = f"gradient at lag {number(*lags)}" if len(lags) == 1 else "gradient at longest lag"
    cells = [_cells(row, gradient, brief) for row in rows]
    headings = [heading for heading in cells[0] if any(row[heading] != ABSENT for row in cells)]
    return headings, [[row[heading] for heading in headings] for row in cells]


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, rows[0]))
    writer.writerows(map(_as_text, row.values()) for row in rows)
    return text.getvalue().encode("utf-8", "backslashreplace")


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A signed number is none."""
    if isinstance(value, str) and re.fullmatch(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value):
        return value
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky or str(value).startswith(("\t", "\r")) else value


def _cells(row: Row, gradient: str, brief: bool) -> dict[str, str]:
    cells = {
        "group": f"{row['group']} {BEST_MARK}" if row["best_lr"] else row["group"],
        "runs": str(row["tried"]) if row["solved"] is None else ABSENT,
        "solved": ABSENT if row["solved"] is None else f"{row['solved']}/{row['tried']}",
        "not finished": ", ".join(f"{row[kind]} {kind}" for kind in OUTCOMES[1:] if row[kind]) or ABSENT,
        "steps to solve": number(row["steps_to_solve"]),
        "seconds to solve": number(row["seconds_to_solve"]),
        "val loss": ABSENT if brief and row["best_lr"] is None else number(row["val/loss"]),
    }
    for name in row:
        metric = name.partition("/")[2]
        words = metric.replace("/", " ").replace("_", " ")
        if f"{name}_n" in row and not (brief and "/" in metric):
            margin = math.nan if row[f"{name}_high"] is None else row[f"{name}_high"] - row[name]
            cells[f"test {words}"] = ABSENT if row[name] is None else interval(row[name], margin)
            if f"baseline/{metric}" in row:
                cells[f"baseline {words}"] = number(row[f"baseline/{metric}"])
        if name in ("test/loss", "baseline"):
            cells["baseline"] = number(row["baseline"])
    cells["width"] = ABSENT if brief else number(row["hidden_size"])
    cells["params" if brief else "parameters"] = number(row["parameters"])
    moments = [power(row[f"log10_gradient_{when}"]) for when in ("before", "after")]
    heading = gradient if brief else f"{gradient}, before → after training"
    cells[heading] = ABSENT if row["far_lag"] is None else " → ".join(moments)
    return cells
