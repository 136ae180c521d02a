"""`longlag report DIR...`: compare the runs in some directories."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="longlag report",
        description="Print a table that compares runs, and write report.html, summary.csv and figures/.",
    )
    parser.add_argument("dirs", nargs="+", type=Path, metavar="DIR", help="searched for runs at any depth")
    parser.add_argument(
        "-o", "--out", type=Path, metavar="DIR", help="where to write (default: the first DIR)"
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="keep only these runs, such as task.length=100,200; may be repeated",
    )
    arguments = parser.parse_intermixed_args(argv)
    from longlag.report import write_report

    write_report(arguments.dirs, arguments.out, arguments.where)
    return 0
