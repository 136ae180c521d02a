"""Numbers and names as the table, the findings and the figures write them."""

import math
from collections.abc import Sequence

ABSENT = "-"


def number(value: float | None) -> str:
    """Three significant digits; a large number whole, until that gets long."""
    if value is None or math.isnan(value):
        return ABSENT
    return f"{value:,.0f}" if 999 <= abs(value) < 1e9 else f"{value:.3g}"


def interval(mean: float, low: float, high: float) -> str:
    """A mean and its interval, with the digits that tell the ends apart, and at least three."""
    if math.isnan(low):
        return number(mean)
    width = high - low
    digits = math.floor(math.log10(abs(mean))) - math.floor(math.log10(width)) + 2 if mean and width else 3
    shown = min(max(digits, 3), 5)
    ends = (
        number(end) if abs(end) >= 999 else f"{end:.{min(max(digits - 1, 2), 5)}g}" for end in (low, high)
    )
    middle = number(mean) if abs(mean) >= 999 else f"{mean:#.{shown}g}".rstrip(".")
    return f"{middle} [{', '.join(ends)}]"


def power(log10: float | None) -> str:
    """The number whose logarithm is given, even one that no float can hold."""
    if log10 is None or math.isnan(log10):
        return ABSENT
    if math.isinf(log10):
        return "0" if log10 < 0 else "inf"
    return number(float(f"{10**log10:.2g}")) if abs(log10) < 3 else f"1e{round(log10):+d}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Names joined as in a sentence."""
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a terminal shows them instead of obeying them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, width: int) -> str:
    """Printable text of at most `width` characters, with its middle left out if need be."""
    text = printable(text)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
