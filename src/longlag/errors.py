"""The error for input that the user can mend, and the wording that such errors share."""

import difflib
from collections.abc import Iterable


class LonglagError(ValueError):
    """Bad input. The command line prints its message without a traceback."""


def unknown(what: str, name: object, choices: Iterable[str]) -> LonglagError:
    """The error for a name that is not among `choices`."""
    known = sorted(choices)
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return LonglagError(f"Unknown {what} {name!r}.{hint} Choices: {', '.join(known) or 'none'}.")
