"""What a run has logged: metrics.csv and the curves of its probes."""

import csv
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longlag.errors import LonglagError
from longlag.runs.directory import RunDirectory

Row = dict[str, float]
CURVE_FILES = ("gradient_flow", "diagnostics")


class History:
    """One row of scalars for each logged step, and for each probed step a table in each file of curves.

    The files are saved before each checkpoint, which holds the row of its own step. Resuming drops whatever
    came later, so that nothing is logged twice.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.rows: list[Row] = []
        self.curves: dict[str, dict[int, pa.Table]] = {name: {} for name in CURVE_FILES}
        self._unsaved: set[str] = set()
        self._columns: dict[str, None] = {"step": None}
        self._lines: list[str] = []

    def row(self, step: int) -> Row:
        """What has been logged at `step`, which is the current one."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {"step": step}

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1].update(scalars)

    def log_curves(self, name: str, step: int, columns: Mapping[str, Any]) -> None:
        columns = {"step": np.full(len(next(iter(columns.values()))), step, np.int64), **columns}
        self.curves[name][step] = pa.table({key: _arrow(column) for key, column in columns.items()})
        self._unsaved.add(name)

    def drop_after(self, step: int) -> None:
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._lines.clear()
        for name, tables in self.curves.items():
            self.curves[name] = {probed: table for probed, table in tables.items() if probed <= step}

    def save(self) -> None:
        # Only the rows since the last save are formatted, unless they bring a new column.
        start = max(len(self._lines) - 1, 0)
        columns = self._columns | {name: None for row in self.rows[start:] for name in row}
        if len(columns) > len(self._columns):
            self._columns, start = columns, 0
        self._lines[start:] = [_line([row.get(name) for name in columns]) for row in self.rows[start:]]
        self.directory.write("metrics.csv", _line(list(columns)) + "".join(self._lines))
        for name in filter(self.curves.get, self._unsaved):
            table = pa.concat_tables(self.curves[name].values())
            self.directory.write(f"{name}.parquet", lambda file, table=table: pq.write_table(table, file))  # type: ignore[misc]
        self._unsaved.clear()

    def restore(self, last: Row) -> None:
        """Read the files back, up to the row that a checkpoint holds."""
        try:
            self._read(last)
        except (FileNotFoundError, KeyError, ValueError, csv.Error) as error:
            raise LonglagError(
                f"The run's metrics or curves cannot be read back ({error}). Restore the file, "
                f"or delete {self.directory.checkpoint('last').parent} to train from the start."
            ) from error

    def _read(self, last: Row) -> None:
        with (self.directory.path / "metrics.csv").open(newline="", encoding="utf-8") as file:
            rows = [
                {name: _number(text) for name, text in row.items() if text} for row in csv.DictReader(file)
            ]
        self.rows = [row for row in rows if row["step"] < last["step"]] + ([last] if len(last) > 1 else [])
        probed = {row["step"] for row in self.rows if "gradient_flow/horizon" in row}
        for name in CURVE_FILES:
            path = self.directory.path / f"{name}.parquet"
            if path.is_file():
                table = pq.ParquetFile(path).read()
                steps = table["step"].to_numpy()
                for step in sorted(probed & set(steps.tolist())):
                    start, stop = steps.searchsorted([step, step + 1])
                    self.curves[name][int(step)] = table.slice(start, stop - start).combine_chunks()


def _arrow(column: np.ndarray) -> pa.Array:
    """What `pa.array` gives, which would import pandas and so delay the first step."""
    if column.dtype.kind == "U":
        texts = [text.encode() for text in column.tolist()]
        kind, parts = pa.string(), [np.cumsum([0, *map(len, texts)], dtype=np.int32), b"".join(texts)]
    else:
        kind, parts = pa.from_numpy_dtype(column.dtype), [column.tobytes()]
    return pa.Array.from_buffers(kind, len(column), [None, *map(pa.py_buffer, parts)])


def _line(values: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(values)
    return text.getvalue()


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)
