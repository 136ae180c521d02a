"""The `longlag` command. Each subcommand is imported only when it is used."""

import gc
import importlib
import sys
from collections.abc import Sequence

from longlag.cli.environment import variable_set
from longlag.errors import LonglagError, unknown

COMMANDS = {
    "check": "check",
    "list": "listing",
    "predict": "predict",
    "probe": "probe",
    "reach": "reach",
    "report": "report",
    "test": "test",
}
"""Each subcommand's module in `commands`."""
ALLOW_EDITED_FLAG = "--allow-edited"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, or else the Hydra app that trains, and return the exit status."""
    # Importing torch and Lightning makes a million lasting objects, and each full collection walks them all.
    gc.set_threshold(2000, 10, 1000)
    arguments = list(sys.argv[1:] if argv is None else argv)
    if ALLOW_EDITED_FLAG in arguments:
        from longlag.runs.sources import ALLOW_EDITED

        with variable_set(ALLOW_EDITED):
            return main([word for word in arguments if word != ALLOW_EDITED_FLAG])
    try:
        if arguments and arguments[0] in COMMANDS:
            module = f"commands.{COMMANDS[arguments.pop(0)]}"
        elif arguments and arguments[0].isalpha():
            raise unknown("command", arguments[0], COMMANDS)
        else:
            module = "hydra.app"
        return importlib.import_module(f"longlag.cli.{module}").main(arguments)
    except LonglagError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `longlag list | head`
        return 141
