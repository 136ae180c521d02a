"""What the generated source of both back ends has in common."""

import contextlib
from collections.abc import Iterator, Sequence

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


def expression(op: str, args: Sequence[str], prefix: str = "") -> str:
    """An element-wise operation. `prefix` names the module that has the function."""
    return _OPERATORS[op].format(*args) if op in _OPERATORS else f"{prefix}{op}({', '.join(args)})"


def plus(*terms: str | int) -> str:
    return " + ".join(str(term) for term in terms if term) or "0"
