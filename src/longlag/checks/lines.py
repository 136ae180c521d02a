"""Follows a cell's own code line by line, so that a failed check can name the line at fault."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import longlag
from longlag.nested import leaves


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}\n    {linecache.getline(self.file, self.number).strip()}"


class Value(NamedTuple):
    """A copy of a tensor, and the line that left it in a variable or returned it, perhaps in place."""

    line: Line
    tensor: Tensor
    in_place: bool


class LineLog:
    """What the author's lines did during `run()`.

    `values` are in order of appearance. `returns` has the line at which each function last returned, and
    `writes` the lines after which one of `watched`, or an attribute of `cell`, had changed. `reached` is the
    first line after which `until` held of a function's variables.
    """

    def __init__(
        self,
        run: Callable[[], object],
        cell: nn.Module,
        watched: Sequence[Tensor] = (),
        until: Callable[[dict[str, object]], bool] = lambda _: False,
    ) -> None:
        self.reached: Line | None = None
        self._until = until
        self.values: list[Value] = []
        self.returns: dict[str, Line] = {}
        self.writes: list[Line] = []
        self._cell, self._watched = cell, watched
        self._seen: dict[tuple[int, int], Tensor] = {}
        self._stamp = self._current_stamp()
        self._lines: dict[FrameType, Line] = {}
        outer = sys.gettrace()
        sys.settrace(self._enter)
        try:
            run()
        except longlag.LonglagError:
            pass  # the check reports it; what ran before it is still of use
        finally:
            sys.settrace(outer)

    def _enter(self, frame: FrameType, *_: Any) -> Any:
        # Inside a custom autograd function nothing has a gradient, and rightly so.
        if not _is_authors(frame.f_code.co_filename) or _is_forward_of(torch.autograd.Function, frame):
            return None
        self._note(dict(frame.f_locals), self._lines.get(frame.f_back) if frame.f_back else None)
        return self._follow

    def _follow(self, frame: FrameType, event: str, result: Any) -> Any:
        line = self._lines.get(frame)
        self._note([dict(frame.f_locals), result if event == "return" else None], line)
        if self.reached is None and self._until(frame.f_locals):
            self.reached = line
        self._lines[frame] = Line(frame.f_code.co_filename, frame.f_lineno)
        if event == "return":
            self.returns[frame.f_code.co_name] = self._lines.pop(frame)
        return self._follow

    def _note(self, variables: Any, line: Line | None) -> None:
        for tensor in leaves(variables):
            if isinstance(tensor, Tensor) and (id(tensor), tensor._version) not in self._seen:
                in_place = any((id(tensor), version) in self._seen for version in range(tensor._version))
                self._seen[id(tensor), tensor._version] = tensor
                if line:
                    with torch.enable_grad():
                        self.values.append(Value(line, tensor.clone(), in_place))
        if line and (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            self.writes.append(line)

    def _current_stamp(self) -> list[object]:
        held = leaves([self._watched, [vars(module) for module in self._cell.modules()]])
        # A write through `.data` shows only in the values. As text, a NaN equals itself.
        return [
            (id(v), v._version, str(v.detach().sum().item())) if isinstance(v, Tensor) else id(v)
            for v in held
        ]


def first_where(logs: Iterable[LineLog], faulty: Callable[..., bool]) -> Line | None:
    """The first line at which the logs part ways, or at which their values, side by side, are `faulty`."""
    for values in zip(*(log.values for log in logs), strict=False):
        if len({value.line for value in values}) > 1 or faulty(*(value.tensor for value in values)):
            return values[0].line
    return None


def raised_at(error: BaseException) -> Line | None:
    """The innermost of the author's lines in the error's traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_authors(frame.filename)]
    if frames and isinstance(error, longlag.LonglagError) and (frames[-1].line or "").startswith("raise "):
        return None  # the cell refuses its options, and is not at fault
    return Line(frames[-1].filename, frames[-1].lineno or 0) if frames else None


def _is_forward_of(kind: type[Any], frame: FrameType) -> bool:
    """Whether the frame runs the `forward` of this class or of one derived from it."""
    if frame.f_code.co_name != "forward":
        return False
    own = getattr(kind.forward, "__code__", None) is frame.f_code
    return own or any(_is_forward_of(derived, frame) for derived in kind.__subclasses__())


@cache
def _is_authors(file: str) -> bool:
    """Not Python's, torch's or longlag's own code. The stock plugins count as an author's."""
    path, core = Path(file), Path(longlag.__file__).parent
    if path.is_relative_to(core):
        return path.is_relative_to(core / "plugins")
    standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return not (
        standard
        or file.startswith(("<frozen", "<replay"))
        or path.is_relative_to(Path(torch.__file__).parent)
    )
