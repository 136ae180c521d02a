"""Further tests of a run that has finished."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from longlag.errors import LonglagError
from longlag.runs.continuing import check_same_data
from longlag.runs.directory import RunDirectory, locked
from longlag.runs.format import read_checkpoint
from longlag.runs.history import History
from longlag.runs.sources import record_sources
from longlag.training.evaluate import evaluate
from longlag.training.saved import load_run, load_weights
from longlag.training.setup import cpu_settings


def test_at_lengths(path: Path, lengths: Sequence[int]) -> dict[str, Any]:
    """Add the best checkpoint's `test/length_N/*` to result.json and metrics.csv, and return the result."""
    directory = RunDirectory(path)
    with locked(path), cpu_settings():
        result, config = directory.result(), directory.config()
        if result.get("status") != "finished" or config is None:
            raise LonglagError(f"Its status is {result.get('status')!r}, and it must have finished.")
        run, history = load_run(path), History(directory)
        check_same_data(config, directory)
        history.restore()
        if config.trainer.precision in ("64-true", 64):
            load_weights(run.model.double(), read_checkpoint(directory.checkpoint("best"))["state_dict"])
        tasks = {length: run.task.at_length(length) for length in lengths}
        scores: dict[str, float] = {}
        for length, task in tasks.items():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(config.seed)  # for a cell that draws random numbers in eval mode too
                found = evaluate(run.model, task, config.seed, config.trainer.limit_test_batches)
            scores |= {f"test/length_{length}/{name}": value for name, value in found.items()}
        history.log(result["steps"], scores)
        history.save()
        result["metrics"] |= scores
        if "sources" in result:  # under --allow-edited, these scores are of other code than the rest
            record_sources(config, directory, result)
        directory.write_result(result)
    return result
