"""What a run has logged: metrics.csv and the curves of its probes."""

import csv
import io
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longlag.errors import LonglagError
from longlag.runs.atomic import replace_tail
from longlag.runs.directory import RunDirectory
from longlag.runs.format import CHECKPOINTS, METRICS

Row = dict[str, float]
CURVE_FILES = ("gradient_flow", "diagnostics")
GROWTH = 1.25
"""During training a Parquet file is written anew only when it would grow by this factor."""


class History:
    """One row of scalars for each logged step, and for each probed step a table in each file of curves.

    The files are saved before each checkpoint, which holds the row of its own step. Resuming drops whatever
    came later, so that nothing is logged twice.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.rows: list[Row] = []
        self.curves: dict[str, dict[int, pa.Table]] = {name: {} for name in CURVE_FILES}
        self._columns: dict[str, None] = {"step": None}
        self._on_disk: list[bytes] = []  # the lines of metrics.csv, or none if it must be written anew
        self._size = 0
        self._in_file = dict.fromkeys(CURVE_FILES, 0)  # how many of the tables each Parquet file holds
        self._saved = dict.fromkeys(CURVE_FILES, 0)  # and how many are in it or in its parts

    def row(self, step: int) -> Row:
        """What has been logged at `step`, which is the current one."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {"step": step}

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1].update(scalars)

    def log_curves(self, name: str, step: int, columns: Mapping[str, Any]) -> None:
        steps = np.full(len(next(iter(columns.values()))), step, np.int64)
        self.curves[name][step] = pa.table({"step": steps, **columns})

    def drop_after(self, step: int) -> None:
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._on_disk = []
        for name, tables in self.curves.items():
            self.curves[name] = {probed: table for probed, table in tables.items() if probed <= step}
            self._in_file[name] = self._saved[name] = 0

    def save(self) -> None:
        """Bring metrics.csv and the Parquet files up to date."""
        self._save(growth=1)

    def save_progress(self) -> None:
        """Save all that a resume needs, in bytes that are proportional to what is new.

        Parquet cannot be appended to, so the newest probes may wait in files of their own.
        """
        self._save(GROWTH)

    def merge_parts(self) -> None:
        """Move the probes that `save_progress` left waiting into the Parquet files."""
        if self._saved != self._in_file:
            self.save()

    def restore(self, last: Row | None = None) -> None:
        """Read the files back: up to the row that a checkpoint holds, or else all."""
        try:
            self._read(last)
        except (FileNotFoundError, KeyError, ValueError, csv.Error) as error:
            raise LonglagError(
                f"The run's metrics or curves cannot be read back ({error}). Restore the file, "
                f"or delete {self.directory.path / CHECKPOINTS} to train from the start."
            ) from error

    def _save(self, growth: float) -> None:
        if self.directory.writes:
            self._save_rows()
            for name in CURVE_FILES:
                self._save_curves(name, growth)

    def _save_rows(self) -> None:
        lines, self._on_disk = self._on_disk, []  # after a failed write, the file is written anew
        start = max(len(lines) - 2, 0)  # the last saved row may have gained values
        columns = self._columns | {name: None for row in self.rows[start:] for name in row}
        if not lines or len(columns) > len(self._columns):
            self._columns = columns
            lines = [_line(list(columns)), *map(self._row_line, self.rows)]
            self.directory.write(METRICS, b"".join(lines))
            self._size = sum(map(len, lines))
        else:
            new = list(map(self._row_line, self.rows[start:]))
            if len(lines) > 1 and new[0] == lines[-1]:
                del new[0]
            elif len(lines) > 1:
                self._size -= len(lines.pop())
            if new:
                replace_tail(self.directory.path / METRICS, self._size, b"".join(new))
            lines += new
            self._size += sum(map(len, new))
        self._on_disk = lines

    def _row_line(self, row: Row) -> bytes:
        return _line([row.get(name) for name in self._columns])

    def _save_curves(self, name: str, growth: float) -> None:
        tables = self.curves[name]
        if len(tables) == self._in_file[name]:
            return
        if len(tables) >= growth * self._in_file[name]:
            self.directory.write(
                f"{name}.parquet", partial(pq.write_table, pa.concat_tables(tables.values()))
            )
            self._in_file[name] = len(tables)
            for part in self._parts(name):
                part.unlink()
        else:
            for step in list(tables)[self._saved[name] :]:
                part_name = f"{CHECKPOINTS}/{name}.step_{step}.part"
                self.directory.write(part_name, partial(pq.write_table, tables[step]))
        self._saved[name] = len(tables)

    def _parts(self, name: str) -> list[Path]:
        return sorted((self.directory.path / CHECKPOINTS).glob(f"{name}.step_*.part"))

    def _read(self, last: Row | None) -> None:
        whole_lines = (self.directory.path / METRICS).read_bytes().rpartition(b"\n")[0]
        reader = csv.DictReader(io.StringIO(whole_lines.decode(), newline=""))
        rows = [{name: _number(text) for name, text in row.items() if text} for row in reader]
        if "step" not in (reader.fieldnames or ()):
            raise ValueError(f"{METRICS} has no column `step`")
        if last is not None:
            rows = [row for row in rows if row["step"] < last["step"]] + ([last] if len(last) > 1 else [])
        self.rows = rows
        probed = {row["step"] for row in rows if "gradient_flow/horizon" in row}
        for name in CURVE_FILES:
            tables = {}
            for path in filter(Path.is_file, [self.directory.path / f"{name}.parquet", *self._parts(name)]):
                table = pq.ParquetFile(path).read()
                steps = table["step"].to_numpy()
                for step in probed & set(steps.tolist()):
                    start, stop = steps.searchsorted([step, step + 1])
                    tables[int(step)] = table.slice(start, stop - start).combine_chunks()
            self.curves[name] = dict(sorted(tables.items()))


def _line(values: list[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(values)
    return text.getvalue().encode()


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)
