"""`longlag check CELL`: try a cell against its contract, then show its speed and its lag profile."""

import argparse
import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import longlag
from longlag.errors import LonglagError

if TYPE_CHECKING:
    from longlag.cell import Cell
    from longlag.registry import Plugin

LAGS = (0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
# A kernel that wins at a toy size may lose, or be refused, at the width of a real model.
WIDE = 256


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("longlag check", description="Check a cell and name the line at fault.")
    parser.add_argument("cell", metavar="CELL", help="a cell's name, or a file whose cells are all checked")
    parser.add_argument("options", nargs="*", metavar="OPTION=VALUE", help="the cell's options")
    parser.add_argument("--input-size", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--hidden-size", type=int, default=32, metavar="N", help="default: 32")
    parser.add_argument("--eager", action="store_true", help="do not compile the cell or time it")
    arguments = parser.parse_intermixed_args(argv)
    options = _options(arguments.options)

    from longlag.checks import suite

    for plugin in _plugins(arguments.cell):
        print(f"{plugin.name} ({plugin.file})")
        cell = suite.build(partial(plugin.build, arguments.input_size, arguments.hidden_size, **options))
        print(f"  {'building':<12} ok", flush=True)
        for name, note in suite.passed_checks(cell):
            print(f"  {name:<12} {note or 'ok'}", flush=True)
        if not arguments.eager:
            print(f"  {'fused':<12} {_speed(cell)}", flush=True)
            if arguments.hidden_size < WIDE:
                print(f"  {'fused, wide':<12} {_wide_speed(partial(plugin.build, **options))}", flush=True)
        _print_profile(cell)
    return 0


def _options(pairs: list[str]) -> dict[str, Any]:
    for pair in pairs:
        if "=" not in pair:
            raise LonglagError(f"Expected an option as NAME=VALUE, got {pair!r}.")
    try:
        options: Any = OmegaConf.to_container(
            OmegaConf.from_dotlist([p.removeprefix("cell.") for p in pairs])
        )
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise LonglagError(f"Cannot read the options {' '.join(pairs)}. Write each value as YAML.") from error
    return dict(options)


def _plugins(name_or_file: str) -> list["Plugin[Any]"]:
    from longlag.discovery import import_file
    from longlag.registry import cells

    file = Path(name_or_file)
    if file.suffix != ".py":
        return [cells[name_or_file]]
    import_file(file)
    # By content, since a checkout's stock files are registered under their installed paths.
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    found = [plugin for plugin in cells.all().values() if plugin.source_hash == digest]
    if not found:
        raise LonglagError(f'{file} registers no cell. Put @register_cell("name") above its class.')
    return found


def _speed(cell: "Cell") -> str:
    from longlag.checks.engines import TIMED_BATCH, TIMED_LENGTH, seconds
    from longlag.checks.suite import why_not_fused

    if reason := why_not_fused(cell):
        return f"no, at width {cell.hidden_size} it runs eager. {reason}"
    taken = seconds(cell)
    return (
        f"ok, {taken['eager'] / taken['fused']:.1f}x as fast as eager at width {cell.hidden_size} "
        f"({taken['fused'] * 1e3:.1f} ms against {taken['eager'] * 1e3:.1f} ms, forward and backward, "
        f"batch {TIMED_BATCH}, length {TIMED_LENGTH})"
    )


def _wide_speed(make: Callable[[int, int], "Cell"]) -> str:
    from longlag.checks import suite

    # Options that suit the given sizes, such as three heads, need not suit these.
    try:
        cell = suite.build(partial(make, WIDE, WIDE))
        suite.check_shapes(cell)
    except LonglagError as error:
        return f"not timed: the cell does not take {WIDE} inputs and {WIDE} units. {error.__cause__}"
    return _speed(cell)


def _print_profile(cell: "Cell") -> None:
    import torch

    x = torch.randn(8, LAGS[-1] + 1, cell.input_size, generator=torch.Generator().manual_seed(0))
    profile = longlag.lag_profile(longlag.Recurrent(cell, "eager"), x)
    print("\n  Lag profile at initialisation: log10 of the gradient's norm, on Gaussian inputs")
    print(f"  {'lag':<8}" + "".join(f"{lag:>8}" for lag in LAGS))
    for (_, _, state), band in profile.bands.items():
        print(f"  {state:<8}" + "".join(f"{band.median[lag]:>8.1f}" for lag in LAGS))
    print(f"  decay_per_step {profile.decay_per_step:.3g}, horizon {profile.horizon}\n")
