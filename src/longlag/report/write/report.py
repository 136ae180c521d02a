"""The whole report: a page, a CSV, figures for a paper, and a table in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longlag.errors import LonglagError, unknown
from longlag.report.analyse.configs import CELL, TASK, Config, as_typed, group_by, is_unused_size
from longlag.report.analyse.findings import comparisons, findings
from longlag.report.analyse.grouping import group_runs
from longlag.report.analyse.groups import Group, varying
from longlag.report.analyse.significance import pair_level
from longlag.report.analyse.summary import summarise
from longlag.report.draw.figures import FIGURES, draw_figures
from longlag.report.draw.style import cell_colours
from longlag.report.read.runs import Places, Run, paths_of, read_runs
from longlag.report.text import counted, listed, number, printable
from longlag.report.write.folder import write_files
from longlag.report.write.latex import as_latex
from longlag.report.write.page import render_page
from longlag.report.write.table import BEST_MARK, as_csv, display_table
from longlag.report.write.terminal import print_report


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
    rows, found, notes = summarise(groups), findings(groups), _notes(groups)
    colours = cell_colours(group.cell for group in groups)
    out = Path(out or folders[0]).expanduser()
    page = out / "report.html"
    scope = f"{counted(sum(len(group.runs) for group in groups), 'run')} in {counted(len(groups), 'group')}"
    pictures = draw_figures(groups)
    # An earlier report's figure must not pass for this one's.
    files: dict[str, bytes | None] = {f"figures/{n}.{kind}": None for n in FIGURES for kind in ("png", "pdf")}
    files |= {f"figures/{name}": content for drawn in pictures for name, content in drawn.files.items()}
    files["summary.csv"] = as_csv(rows)
    files["summary.tex"] = as_latex(groups, rows)
    files[page.name] = render_page(
        "report.html",
        title=printable(f"{listed(sorted(colours))} on {listed(sorted({group.task for group in groups}))}"),
        scope=" ".join([scope, *(f"with {condition}" for condition in where)]),
        findings=found,
        table=display_table(rows),
        swatches=[colours[group.cell] for group in groups],
        best_mark=BEST_MARK if any(group.best_lr for group in groups) else None,
        shortcuts=sorted({row["shortcut"] for row in rows if row.get("shortcut")}),
        comparisons=comparisons(groups),
        level=pair_level(groups),
        notes=notes,
        pictures=pictures,
        settings=_settings(groups),
        runs=[_listing(group, run) for group in groups for run in group.runs],
    )
    write_files(out, files)
    print_report(rows, found, notes, f"Report of {scope}: {page}")
    return page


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


def _notes(groups: Sequence[Group]) -> list[str]:
    """A line for each run that a reader should look at."""
    notes = []
    for group in groups:
        for run in group.runs:
            remarks = run.damage.copy()
            if run.outcome not in ("finished", "unreadable"):
                at = "" if run.result.get("steps") is None else f" at step {number(run.number('steps'))}"
                error = f": {str(run.result['error']).strip()[:300]}" if run.result.get("error") else ""
                remarks.insert(0, f"{run.status}{'' if at in error else at}{error}")
            if remarks:
                notes.append(f"{run.path} ({group.name}, seed {as_typed(run.seed)}): {'; '.join(remarks)}")
        notes += [
            f"{run.path} repeats another run of {group.name}, and is counted once" for run in group.copies
        ]
        for same in group_by(group.runs, lambda run: as_typed(run.seed)):
            if len(same) > 1 and same[0].seed is not None:
                paths = listed([str(run.path) for run in same])
                notes.append(
                    f"{paths} share seed {same[0].seed} of {group.name}, but differ; each is counted"
                )
    return notes


def _settings(groups: Sequence[Group]) -> dict[str, list[str]]:
    """What the names leave out: the settings of all groups, then those of each cell and each task."""
    readable = [group for group in groups if group.runs[0].config]
    everywhere = _agreed(readable) if readable else {}
    settings: dict[str, Config] = {"all groups": everywhere}
    for kind in ("cell", "task"):
        for same in group_by(readable, lambda group: getattr(group, kind)):  # noqa: B023
            settings[f"{kind} {getattr(same[0], kind)}"] = {
                key: value
                for key, value in _agreed(same).items()
                if key not in everywhere
                and (key.startswith(f"{kind}.") or (kind == "task" and key in same[0].differs))
            }
    settings["unless named"] = {
        key: value
        for group in readable
        for key, value in group.differs.items()
        if key not in group.name_parts | settings[f"task {group.task}"] and not is_unused_size(key, value)
    }
    return {
        scope: [f"{key}={as_typed(value)}" for key, value in entries.items()]
        for scope, entries in settings.items()
        if entries
    }


def _agreed(groups: Sequence[Group]) -> Config:
    hidden = varying(groups) | {CELL, TASK}
    return {key: value for key, value in groups[0].config.items() if key not in hidden}


def _listing(group: Group, run: Run) -> list[str]:
    numbers = [run.number("steps"), run.number("solved_at_step"), run.metrics.get("test/loss")]
    return [group.name, str(run.path), as_typed(run.seed), run.status, *map(number, numbers)]
