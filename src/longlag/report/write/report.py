"""The whole report: a page, a CSV, figures for a paper, and a table in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longlag.errors import LonglagError, unknown
from longlag.report.analyse.configs import CELL, TASK, as_typed
from longlag.report.analyse.findings import Finding, comparisons, findings
from longlag.report.analyse.grouping import group_runs
from longlag.report.analyse.groups import Group
from longlag.report.analyse.lengths import swept_lengths
from longlag.report.analyse.significance import pair_level
from longlag.report.analyse.summary import summarise
from longlag.report.draw.figures import FIGURES, draw_figures
from longlag.report.draw.style import cell_colours
from longlag.report.read.run import Run
from longlag.report.read.runs import Places, paths_of, read_runs
from longlag.report.text import counted, listed, printable
from longlag.report.write.folder import write_files
from longlag.report.write.latex import as_latex
from longlag.report.write.listings import run_notes, run_row, shared_settings
from longlag.report.write.page import render_page
from longlag.report.write.reach import HEADINGS, LEGEND, reach_tables
from longlag.report.write.table import BEST_MARK, Row, as_csv, display_table
from longlag.report.write.terminal import print_line, print_reach, print_report

_PAGE = "report.html"


def write_report(dirs: Places, out: str | Path | None = None, where: str | Sequence[str] = ()) -> Path:
    """Compare the runs in or below `dirs`, print the table, and return the path of report.html.

    The page, the tables and figures/ go into `out`, or else the first directory. Each entry of `where`,
    such as `"task.length=100,200"`, keeps only the runs that have one of those values.
    """
    folders, where = paths_of(dirs), [where] if isinstance(where, str) else where
    runs = read_runs(folders)
    for condition in where:
        runs = _matching(runs, condition)
    groups = group_runs(runs)
    rows, found = summarise(groups), findings(groups)
    page = Path(out or folders[0]).expanduser() / _PAGE
    scope = " ".join([_scope(groups), *(f"with {condition}" for condition in where)])
    # The terminal comes first, so that a sweep still ends with its findings if the files cannot be written.
    print_report(rows, found, run_notes(groups))
    write_files(page.parent, _files(groups, rows, found, scope, bool(swept_lengths(groups))))
    print_line(f"Report of {_scope(groups)}: {page}")
    return page


def write_reach_report(folder: Path) -> Path:
    """The same files for the runs of `longlag reach`. The terminal gets only the ranking."""
    groups = group_runs(read_runs([folder]))
    print_reach(reach_tables(groups))
    write_files(folder, _files(groups, summarise(groups), findings(groups), _scope(groups), ranking=True))
    print_line(f"Report of {_scope(groups)}: {folder / _PAGE}")
    return folder / _PAGE


def _scope(groups: Sequence[Group]) -> str:
    return f"{counted(sum(len(group.runs) for group in groups), 'run')} in {counted(len(groups), 'group')}"


def _files(
    groups: Sequence[Group], rows: list[Row], found: list[Finding], scope: str, ranking: bool
) -> dict[str, bytes | None]:
    colours, pictures = cell_colours(group.cell for group in groups), draw_figures(groups)
    # An earlier report's figure must not pass for this one's.
    files: dict[str, bytes | None] = {f"figures/{n}.{kind}": None for n in FIGURES for kind in ("png", "pdf")}
    files |= {f"figures/{name}": content for drawn in pictures for name, content in drawn.files.items()}
    files |= {"summary.csv": as_csv(rows), "summary.tex": as_latex(groups, rows)}
    files[_PAGE] = render_page(
        _PAGE,
        title=printable(f"{listed(sorted(colours))} on {listed(sorted({group.task for group in groups}))}"),
        scope=scope,
        findings=found,
        reach={"tables": reach_tables(groups) if ranking else {}, "headings": HEADINGS, "legend": LEGEND},
        table=display_table(rows),
        swatches=[colours[group.cell] for group in groups],
        best_mark=BEST_MARK if any(group.best_lr for group in groups) else None,
        shortcuts=sorted({row["shortcut"] for row in rows if row.get("shortcut")}),
        comparisons=comparisons(groups),
        level=pair_level(groups),
        notes=run_notes(groups),
        pictures=pictures,
        settings=shared_settings(groups),
        runs=[run_row(group, run) for group in groups for run in group.runs],
    )
    return files


def _matching(runs: list[Run], condition: str) -> list[Run]:
    key, equals, wanted = condition.partition("=")
    if not equals:
        raise LonglagError(f"--where takes KEY=VALUE, such as task.length=100; got {condition!r}.")
    key = {"cell": CELL, "task": TASK}.get(key, key)
    present = {run.config[key] for run in runs if key in run.config}
    if not present:
        raise unknown("config key", key, {key for run in runs for key in run.config})
    kept = {value for value in present for text in {wanted, *wanted.split(",")} if _spells(text, value)}
    if not kept:
        raise unknown(f"value of {key}:", wanted, map(as_typed, present))
    return [run for run in runs if run.config.get(key, ...) in kept]


def _spells(text: str, value: Any) -> bool:
    try:
        return text == as_typed(value) or float(text) == value
    except ValueError:
        return False
