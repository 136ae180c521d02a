"""The `longlag` command. Each subcommand is imported only when it is used."""

import importlib
import sys
from collections.abc import Sequence

from longlag.errors import LonglagError, unknown

COMMANDS = {"check": "check", "list": "listing", "predict": "predict", "probe": "probe", "report": "report"}
"""Each subcommand's module in this package."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, or else the Hydra app that trains, and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[arguments.pop(0)] if arguments and arguments[0] in COMMANDS else "train"
    try:
        if command == "train" and arguments and arguments[0].isalpha():
            raise unknown("command", arguments[0], COMMANDS)
        return importlib.import_module(f"longlag.cli.{command}").main(arguments)
    except LonglagError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `longlag list | head`
        return 141
