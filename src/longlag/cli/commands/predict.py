"""`longlag predict RUN_DIR... FILE`: apply trained models to new data."""

import argparse
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longlag.errors import LonglagError, unknown
from longlag.report.write.predictions import Reading, print_predictions, write_predictions

if TYPE_CHECKING:
    from longlag.training import SavedRun

FILE_OPTIONS = ("encoding", "text_column", "label_column", "target", "date", "day_first", "decimal")
"""The task's options that say how a file is read, and so leave the model as it is."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="longlag predict",
        description="Apply trained models to new data of the kind they were trained on. Writes a CSV file "
        "and, for classes of texts, a page that shades each word by its gradient.",
    )
    parser.add_argument("dirs", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a sweep of runs")
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a file, folder or archive; labels are optional"
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="DIR", help="default: predictions/ in the first RUN_DIR"
    )
    parser.add_argument("--checkpoint", default="best", choices=("best", "last"), help="default: best")
    parser.add_argument("--texts", type=int, default=50, metavar="N", help="texts on the page (default: 50)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="OPTION=VALUE",
        help=f"how to read FILE, if not like the training data: {', '.join(FILE_OPTIONS)}",
    )
    arguments = parser.parse_intermixed_args(argv)

    runs = _load(arguments.dirs, arguments.checkpoint, arguments.set)
    rows = [
        {"run": name, **row} if len(runs) > 1 else row
        for name, run in runs.items()
        for row in _predict(run, arguments.file)
    ]
    readings = [
        reading
        for name, run in runs.items()
        for reading in _readings(name, run, arguments.file, arguments.texts)
    ]
    folder = arguments.out or arguments.dirs[0] / "predictions"
    name = arguments.file.resolve().name or "root"
    print_predictions(rows, write_predictions(folder, name, rows, readings, len(rows) // len(runs)))
    return 0


def _load(dirs: Sequence[Path], checkpoint: str, settings: Sequence[str]) -> dict[str, "SavedRun"]:
    """The runs by name: that of their cell, with their directory if that does not tell them apart."""
    from longlag.registry import make_task
    from longlag.training import load_run

    changes = dict(setting.removeprefix("task.").partition("=")[::2] for setting in settings)
    for option in changes.keys() - set(FILE_OPTIONS):
        raise unknown("option for --set:", option, FILE_OPTIONS)
    runs = {}
    for folder in dirs:
        jobs = (
            []
            if (folder / "config.yaml").exists()
            else sorted(folder.glob(f"*/checkpoints/{checkpoint}.ckpt"))
        )
        for path in [job.parents[1] for job in jobs] or [folder]:
            run = load_run(path, checkpoint)
            if changes:
                options = {**run.config["task"], **changes}
                task = make_task(options.pop("name"), **options)
                task.fitted = run.task.fitted
                run = replace(run, task=task)
            runs[path] = run
    if len(tasks := {run.config["task"]["name"] for run in runs.values()}) > 1:
        raise LonglagError(
            f"These runs have different tasks ({', '.join(sorted(tasks))}). Predict with each alone."
        )
    cells = {path: run.config["cell"]["name"] for path, run in runs.items()}
    counts = Counter(cells.values())
    return {cell if counts[cell] == 1 else f"{cell} ({path})": runs[path] for path, cell in cells.items()}


def _predict(run: "SavedRun", file: Path) -> list[dict[str, Any]]:
    import torch

    model, state = run.model, None

    def forward(inputs: torch.Tensor, lengths: torch.Tensor | None, continues: bool = False) -> torch.Tensor:
        nonlocal state
        y, state = model.stack(model.embed(inputs), state if continues else None, lengths)
        return model.readout(y)

    with torch.no_grad():
        columns = run.task.predict(forward, file)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _readings(name: str, run: "SavedRun", file: Path, limit: int) -> Iterator[Reading]:
    """How a run reads the first texts: the gradient of its answer's log odds at each word's embedding."""
    import torch

    from longlag.data import Labelled
    from longlag.flow.inputs import input_gradient

    task, model = run.task, run.model
    if not isinstance(task, Labelled) or not model.sizes.symbols:
        return
    logging.disable(logging.WARNING)  # predicting has read the file, and said all this
    try:
        examples = task.read_new(file)[: max(limit, 0)]
    finally:
        logging.disable(logging.NOTSET)
    for chosen, inputs, lengths in task.new_batches(examples):
        rows, last = torch.arange(len(chosen)), lengths - 1
        with torch.no_grad():
            x = model.embed(inputs)
            probability, best = model(inputs, lengths)[rows, last].softmax(-1).max(-1)

        def log_odds(
            y: torch.Tensor, at: Any = (rows, last), best: torch.Tensor = best[:, None]
        ) -> torch.Tensor:
            logits = model.readout(y[at])
            return logits.gather(1, best)[:, 0] - logits.scatter(1, best, -torch.inf).logsumexp(1)

        norms = input_gradient(model.stack, x, log_odds, lengths).log10_norm
        for row, i in enumerate(chosen):
            if words := task.words(examples[i]):
                yield Reading(
                    number=int(i),
                    source=examples[i].place,
                    run=name,
                    answer=task.fitted["classes"][best[row]],
                    probability=probability[row].item(),
                    words=words,
                    known=inputs[row, : len(words)].bool().tolist(),
                    log10_norms=norms[row, : len(words)].tolist(),
                )
