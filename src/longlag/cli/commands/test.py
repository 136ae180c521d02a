"""`longlag test RUN_DIR... --lengths 200,400`: test finished runs at other lengths."""

import argparse
import sys
from pathlib import Path

from longlag.errors import LonglagError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "longlag test",
        description="Test the best checkpoints of finished runs at other lengths of their task. Adds "
        "test/length_N/* to each run's results, as test_lengths would have.",
    )
    parser.add_argument("dirs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a folder of runs")
    parser.add_argument("--lengths", required=True, type=_lengths, metavar="N,N", help="such as 200,400")
    arguments = parser.parse_intermixed_args(argv)

    from longlag.runs.directory import runs_below
    from longlag.runs.plugins import check_no_plugins_inside
    from longlag.runs.result import closing_line
    from longlag.training.retest import test_at_lengths

    runs: dict[Path, Path] = {}
    for folder in arguments.dirs:
        if not (found := runs_below(folder)):
            raise LonglagError(f"There is no run in {folder}. Give the directory of a run or of a sweep.")
        runs |= {path.resolve(): path for path in found}
    for path in runs.values():  # opening the first run looks for plugins, for all the others too
        check_no_plugins_inside(path)
    failures = 0
    for path in runs.values():
        try:
            print(closing_line(test_at_lengths(path, arguments.lengths), path.absolute()), flush=True)
        except (LonglagError, OSError) as error:
            failures += 1
            print(f"error: {path} is not tested. {error}", file=sys.stderr)
    return int(failures > 0)


def _lengths(text: str) -> list[int]:
    parts = [part.strip() for part in text.strip("[]").split(",")]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected whole numbers of at least 1, as in 200,400; got {text!r}")
    return list(dict.fromkeys(map(int, parts)))
