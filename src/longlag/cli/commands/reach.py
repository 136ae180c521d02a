"""`longlag reach KEY=VALUES...`: the longest length that each cell learns its task at."""

import argparse
import hashlib
import itertools
import re
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from longlag.errors import LonglagError
from longlag.reach import Trial, default_lengths, next_trials

if TYPE_CHECKING:
    from longlag.cli.hydra.sweep import Sweep

LENGTH, RATE, SEED = "task.length", "optimizer.lr", "seed"
_FIRST, _LAST, _SEEDS = 10, 10_000, ["0", "1", "2"]


@dataclass
class Search:
    """One combination of the swept values other than the length, the rate and the seed."""

    folder: str
    overrides: list[str]
    lengths: list[int] = field(default_factory=list)
    solved: dict[Trial, bool | None] = field(default_factory=dict)

    def job(self, trial: Trial) -> tuple[list[str], str]:
        """The overrides and the folder of one run."""
        rate = [f"{RATE}={trial.rate}"] if trial.rate else []
        name = _folder_name([*(["lr", trial.rate] if trial.rate else []), SEED, trial.seed])
        overrides = [*self.overrides, f"{LENGTH}={trial.length}", *rate, f"{SEED}={trial.seed}"]
        return overrides, f"{self.folder}/length_{trial.length}/{name}"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="longlag reach",
        usage="longlag reach [--max-length N] KEY=VALUES...",
        description="For each cell, find the longest length that most seeds solve at its best rate. It takes "
        "the keys of a sweep, such as: cell=rnn,gru,lstm task=adding optimizer.lr=0.003,0.03 seed=0,1,2",
        epilog=f"The lengths are {_FIRST}, 20, 50, 100 and so on. task.length=N starts at N, and a list "
        "such as task.length=50,500 is used as it is. The same hydra.sweep.dir continues a search.",
        allow_abbrev=False,
    )
    parser.add_argument("--max-length", type=int, metavar="N", help=f"the last to try (default: {_LAST:,})")
    arguments, overrides = parser.parse_known_args(argv)

    from longlag.cli.hydra.app import open_sweep
    from longlag.report.write.report import write_reach_report

    with open_sweep(overrides) as sweep:
        rates = list(dict.fromkeys(sweep.choices.get(RATE, [""])))
        seeds = list(dict.fromkeys(sweep.choices.get(SEED, _SEEDS)))
        searches = _searches(sweep.choices)
        for search in searches:
            _prepare(search, sweep, rates, seeds[0], arguments.max_length)
        print(f"To go on after a stop, add hydra.sweep.dir={shlex.quote(str(sweep.path))}", flush=True)
        # Each round holds the next runs of all cells, so that a launcher can run them side by side.
        while due := [
            (s, trial) for s in searches for trial in next_trials(s.lengths, rates, seeds, s.solved)
        ]:
            results = sweep.launch([search.job(trial) for search, trial in due])
            for (search, trial), result in zip(due, results, strict=True):
                decided = result.get("solved") or result.get("status") in ("finished", "diverged")
                search.solved[trial] = bool(result.get("solved")) if decided else None
        write_reach_report(sweep.path)
    if crashed := sum(outcome is None for search in searches for outcome in search.solved.values()):
        raise LonglagError(f"{crashed} of the runs have no result. The same command tries them again.")
    return 0


def _searches(choices: dict[str, list[str]]) -> list[Search]:
    others = {key: list(dict.fromkeys(values)) for key, values in choices.items()}
    others = {key: values for key, values in others.items() if key not in (LENGTH, RATE, SEED)}
    searches = []
    for values in itertools.product(*others.values()):
        chosen = dict(zip(others, values, strict=True))
        words = [chosen.get("cell", "runs")]
        words += [f"{key}_{chosen[key]}" for key in sorted(chosen) if others[key][1:] and key != "cell"]
        searches.append(Search(_folder_name(words), [f"{key}={value}" for key, value in chosen.items()]))
    return searches


def _prepare(search: Search, sweep: "Sweep", rates: list[str], seed: str, last: int | None) -> None:
    """Choose the search's lengths, and raise now whatever would stop it later."""
    from longlag.registry import make_task

    typed = sweep.choices.get(LENGTH, [])
    if not all(text.isdecimal() for text in typed):
        raise LonglagError(f"{LENGTH} should be whole numbers, got {','.join(typed)}.")
    wanted = sorted({int(text) for text in typed})
    first = min(wanted, default=_FIRST)
    if last is not None and last < first:
        raise LonglagError(f"--max-length is {last}, under the first length, which is {first}.")
    ladder = wanted if wanted[1:] else default_lengths(first, last or max(first, _LAST))
    refusals = []
    for length in (length for length in ladder if length <= (last or length)):
        try:
            config = sweep.check(search.job(Trial(length, rates[0], seed))[0])
        except LonglagError as error:
            if length in wanted:
                raise
            refusals.append(error)  # such as a length too short to hold the task's items
        else:
            search.lengths.append(length)
    if not search.lengths:
        raise refusals[0]
    for rate in rates[1:]:
        sweep.check(search.job(Trial(search.lengths[0], rate, seed))[0])
    task = make_task(config.task.name, **config.task.options)
    if task.solved(dict.fromkeys(["loss", *task.metrics()], 0.0)) is None:
        raise LonglagError(
            f"Task {config.task.name!r} does not say when it is solved, so it has no longest solved length. "
            f"Sweep it instead: longlag -m {LENGTH}=..."
        )
    if config.training.stop_after_solved is None and "training.stop_after_solved" not in sweep.choices:
        search.overrides.append("training.stop_after_solved=0")


def _folder_name(words: list[str]) -> str:
    """The words as they are if a path can hold them, and else with a hash that keeps the names apart."""
    text = "_".join(words)
    plain = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", text)[:100]
    return plain if plain == text else f"{plain}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
