"""The summary as a booktabs table for a paper."""

import re
import unicodedata
from collections.abc import Sequence

from longlag.report.analyse.groups import Group
from longlag.report.text import ABSENT, printable
from longlag.report.write.table import Row, display_table

_SPECIAL = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
}
# The combining accents that LaTeX's default font encoding has.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def as_latex(groups: Sequence[Group], rows: Sequence[Row]) -> bytes:
    """A `tabular` with the main metric of each task. It is plain ASCII, and needs only booktabs."""
    wanted = {"group", "runs", "solved", "not finished", "steps to solve", "params", "state size"}
    for metric in {group.headline.replace("_", " ") for group in groups}:
        beside = ("baseline", "shortcut")
        wanted |= {f"test {metric}", *(kind if metric == "loss" else f"{kind} {metric}" for kind in beside)}
    headings, cells = display_table(rows, brief=True)
    kept = [index for index, heading in enumerate(headings) if heading in wanted]

    def line(row: list[str]) -> str:
        first, *others = ("--" if row[index] == ABSENT else escaped(row[index]) for index in kept)
        # In braces, or LaTeX would read a leading [ or * as part of the line break before it.
        return " & ".join([f"{{{first}}}", *others]) + r" \\"

    lines = [
        r"% Written by longlag report. Load \usepackage{booktabs}, and \input this file inside a table.",
        "% Brackets hold 95% intervals over seeds. A star marks the best learning rate by validation.",
        rf"\begin{{tabular}}{{l{'r' * (len(kept) - 1)}}}",
        r"\toprule",
        line([heading.capitalize() for heading in headings]),
    ]
    for index, row in enumerate(cells):
        if index == 0 or groups[index].problem != groups[index - 1].problem:
            lines.append(r"\midrule")
        lines.append(line(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode("ascii")


def escaped(text: str) -> str:
    """Text that pdflatex sets as it is. A character that its fonts lack is given by its code, as U+30C7."""
    return re.sub(r"-(?=-)", "-{}", "".join(map(_character, printable(text))))


def _character(char: str) -> str:
    if char.isascii():
        return _SPECIAL.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"(U+{ord(char):04X})"
