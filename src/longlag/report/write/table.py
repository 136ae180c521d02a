"""The summary as a table for readers, and as a CSV for programs."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from longlag.report.read.run import OUTCOMES
from longlag.report.text import ABSENT, interval, number, power

Row = dict[str, Any]
BEST_MARK = "*"


def display_table(rows: Sequence[Row], brief: bool = False) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. Columns that no group fills are left out, and with `brief` the lesser ones too."""
    cells = [_cells(row, brief) | _gradient_cell(row, rows, brief) for row in rows]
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


def _cells(row: Row, brief: bool) -> dict[str, str]:
    solved = ABSENT
    if row["solved_low"] is not None:
        solved = f"{row['solved']}/{row['with_result']}"
        solved += "" if brief else f" [{row['solved_low']:.0%}, {row['solved_high']:.0%}]"
    cells = {
        "group": f"{row['group']} {BEST_MARK}" if row["best_lr"] else row["group"],
        "runs": str(row["tried"]) if row["solved"] is None else ABSENT,
        "solved": solved,
        "not finished": ", ".join(f"{row[kind]} {kind}" for kind in OUTCOMES[1:] if row[kind]) or ABSENT,
        "steps to solve": number(row["steps_to_solve"]),
        "seconds to solve": number(row["seconds_to_solve"]),
        "val loss": ABSENT if brief and row["best_lr"] is None else number(row["val/loss"]),
    }
    # Other test lengths have a figure and a finding: a column for each would push the rest off the page.
    for name in (name for name in row if f"{name}_n" in row and name.count("/") == 1):
        metric = name.removeprefix("test/")
        words = metric.replace("_", " ")
        ends = [math.nan if row[key] is None else row[key] for key in (name, f"{name}_low", f"{name}_high")]
        cells[f"test {words}"] = interval(*ends) if metric == row["main_metric"] else number(row[name])
        for kind in ("baseline", "shortcut"):
            value = row["baseline"] if (kind, metric) == ("baseline", "loss") else row.get(f"{kind}/{metric}")
            cells[kind if metric == "loss" else f"{kind} {words}"] = number(value)
    cells.setdefault("baseline", number(row["baseline"]))
    cells["width"] = ABSENT if brief else number(row["hidden_size"])
    cells["params" if brief else "parameters"] = number(row["parameters"])
    cells["state size"] = number(row["state_size"])
    return cells


def _gradient_cell(row: Row, rows: Sequence[Row], brief: bool) -> dict[str, str]:
    """At the lag that the task needs, if every probed group knows it, and else at the longest."""
    needed = all(other["relevant_lag"] is not None for other in rows if other["far_lag"] is not None)
    key, stem = ("relevant_lag", "log10_relevant") if needed else ("far_lag", "log10_gradient")
    lags = {other[key] for other in rows} - {None}
    lag = f"lag {number(*lags)}" if len(lags) == 1 else "needed lag" if needed else "longest lag"
    heading = f"gradient at {lag}" + ("" if brief else ", start → end")
    moments = [power(row[f"{stem}_{when}"]) for when in ("before", "after")]
    return {heading: ABSENT if row["far_lag"] is None else " → ".join(moments)}
