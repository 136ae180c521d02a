"""`longlag predict RUN_DIR... FILE`: apply trained models to new data."""

import argparse
import io
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longlag.errors import LonglagError, unknown
from longlag.report.write.predictions import Reading, print_predictions, write_predictions

if TYPE_CHECKING:
    from longlag.task import Forward
    from longlag.training import SavedRun

FILE_OPTIONS = (
    "encoding",
    "text_column",
    "label_column",
    "target",
    "date",
    "series",
    "missing",
    "day_first",
    "decimal",
)
"""The task's options that say how a file is read, and so leave the model as it is."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="longlag predict",
        description="Apply trained models to new data of the kind they were trained on. Writes a CSV file "
        "and, for classes of texts, a page that shades each word by its gradient. A language model can also "
        "continue a text.",
        usage="%(prog)s [options] RUN_DIR [RUN_DIR ...] (FILE | --prompt TEXT)",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="RUN_DIR... FILE",
        help="runs or sweeps, and then a file, folder or archive; labels are optional",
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
    writing = parser.add_argument_group("continuing a text with a language model")
    writing.add_argument("--prompt", metavar="TEXT", help="the text to continue, in place of FILE")
    writing.add_argument(
        "--continue",
        dest="count",
        type=int,
        metavar="N",
        help="characters to add (default with --prompt: 200)",
    )
    writing.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest (default: 1)")
    writing.add_argument("--seed", type=int, default=0, help="of the draws (default: 0)")
    arguments = parser.parse_intermixed_args(argv)
    dirs, file = arguments.paths, None
    if arguments.prompt is None:
        *dirs, file = dirs
    if not dirs:
        parser.error("give a FILE after RUN_DIR, or --prompt TEXT")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the texts may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="replace")

    runs = _load(dirs, arguments.checkpoint, arguments.set)
    if file is None or arguments.count is not None:
        _continue(runs, file, arguments)
        return 0
    rows = [
        {"run": name, **row} if len(runs) > 1 else row
        for name, run in runs.items()
        for row in _predict(run, file)
    ]
    readings = [
        reading for name, run in runs.items() for reading in _readings(name, run, file, arguments.texts)
    ]
    folder, name = arguments.out or dirs[0] / "predictions", file.resolve().name or "root"
    print_predictions(rows, write_predictions(folder, name, rows, readings, len(rows) // len(runs)))
    return 0


def _load(dirs: Sequence[Path], checkpoint: str, settings: Sequence[str]) -> dict[str, "SavedRun"]:
    """The runs by name: that of their cell, with their directory if that does not tell them apart."""
    from longlag.registry import make_task
    from longlag.runs.plugins import check_no_plugins_inside
    from longlag.training import load_run

    changes: dict[str, Any] = dict(setting.removeprefix("task.").partition("=")[::2] for setting in settings)
    for option in changes.keys() - set(FILE_OPTIONS):
        raise unknown("option for --set:", option, FILE_OPTIONS)
    for option in changes.keys() & {"date", "series", "missing"}:  # a list is written as in Hydra
        if changes[option].startswith("[") and changes[option].endswith("]"):
            changes[option] = [part.strip() for part in changes[option][1:-1].split(",")]
    for folder in dirs:  # opening the first run looks for plugins, for all the others too
        check_no_plugins_inside(folder)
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


def _forward(run: "SavedRun") -> "Forward":
    import torch

    model, state = run.model, None

    @torch.no_grad()
    def forward(inputs: torch.Tensor, lengths: torch.Tensor | None, continues: bool = False) -> torch.Tensor:
        nonlocal state
        y, state = model.stack(model.embed(inputs), state if continues else None, lengths)
        return model.read(y)

    return forward


def _predict(run: "SavedRun", file: Path) -> list[dict[str, Any]]:
    import torch

    from longlag.data import gathering_notes

    with torch.no_grad(), gathering_notes():
        columns = run.task.predict(_forward(run), file)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _continue(runs: dict[str, "SavedRun"], file: Path | None, arguments: argparse.Namespace) -> None:
    """Print the prompt, or each text in `file`, with what each run adds to it."""
    from longlag.data import list_files
    from longlag.task import MAX_LENGTH

    count = 200 if arguments.count is None else arguments.count
    if not (
        1 <= count <= MAX_LENGTH and 0 <= arguments.temperature < math.inf and 0 <= arguments.seed < 2**63
    ):
        raise LonglagError(
            f"--continue must lie between 1 and {MAX_LENGTH:,}, and --temperature and --seed be 0 or more."
        )
    for name, run in runs.items():
        task: Any = run.task
        if not hasattr(task, "continue_text"):
            raise LonglagError(
                f"Only a language model continues a text; this task is {run.config['task']['name']}."
            )
        files = [] if file is None else list_files(file, (".txt",), getattr(task, "encoding", None))
        # Editors end a file with a line break, which is no part of the prompt.
        texts = {f", {one}": one.text().removesuffix("\n") for one in files} or {"": arguments.prompt}
        for source, text in texts.items():
            following = task.continue_text(_forward(run), text, count, arguments.temperature, arguments.seed)
            if len(runs) > 1 or len(texts) > 1:
                print(f"== {name}{source}")
            print(text + following)


def _readings(name: str, run: "SavedRun", file: Path, limit: int) -> Iterator[Reading]:
    """How a run reads the first texts: the gradient of its answer's log odds at each word's embedding."""
    import torch

    from longlag.data import Labelled
    from longlag.flow.diagnostics.inputs import input_gradient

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
