"""What the source of every GPU kernel has in common."""

from collections.abc import Sequence

from longlag.engine.emit.text import expression

HEADER = (
    "import triton",
    "import triton.language as tl",
    "",
    "from longlag.engine.gpu import functions as fn",
)
_BUILT_IN = ("abs", "cos", "erf", "exp", "floor", "fma", "log", "sin", "sqrt")


def elementwise(op: str, args: Sequence[str]) -> str:
    return expression(op, args, "tl." if op in _BUILT_IN else "fn.")


def number(value: float) -> str:
    """Also of an infinity or NaN, which have no literal."""
    return f"float('{value}')"
