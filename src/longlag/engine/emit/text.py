"""What the generated source of both back ends has in common."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "stop": "{}",
}


class Source:
    """Lines of Python."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def __call__(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line if line else "" for line in lines]

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        """Indent under `header`, or not at all if it is None."""
        if header is None:
            yield
            return
        self(f"{header}:")
        self._depth += 1
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self("pass")
        self._depth -= 1

    @contextlib.contextmanager
    def loops(self, counts: Mapping[str, int]) -> Iterator[None]:
        """Nested loops, with each name from 0 to its count."""
        with contextlib.ExitStack() as stack:
            for name, count in counts.items():
                stack.enter_context(self.block(f"for {name} in range({count})"))
            yield

    def strips(self, size: int, width: int) -> Iterator[tuple[str, int]]:
        """The first column and the width of the whole strips of a row, in a loop, and then of the rest."""
        whole = size - size % width
        if whole:
            with self.block(f"for j in range(0, {whole}, {width})" if whole > width else None):
                yield "j" if whole > width else "0", width
        if whole < size:
            yield str(whole), size - whole


def expression(op: str, args: Sequence[str], prefix: str = "") -> str:
    """An element-wise operation. `prefix` names the module that has the function."""
    return _OPERATORS[op].format(*args) if op in _OPERATORS else f"{prefix}{op}({', '.join(args)})"


def plus(*terms: str | int) -> str:
    return " + ".join(str(term) for term in terms if term and term != "0") or "0"
