"""`longlag probe RUN_DIR`: every diagnostic of a trained model, with figures."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from longlag.errors import LonglagError

if TYPE_CHECKING:
    from longlag.report.write.probe import Findings
    from longlag.training import SavedRun


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "longlag probe", description="Show why a trained cell remembers or forgets."
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--checkpoint", default="best", help="best (the default), last, or a file")
    parser.add_argument(
        "--length", type=_positive, metavar="N", help="the task's length (default: as trained)"
    )
    parser.add_argument("--batch-size", type=_positive, default=16, metavar="N", help="at most (default: 16)")
    parser.add_argument(
        "--only", metavar="NAMES", help="some of gates,lyapunov,eigenvalues,rank,inputs,weights"
    )
    parser.add_argument("-o", "--out", type=Path, metavar="DIR", help="default: a folder in RUN_DIR/probe")
    arguments = parser.parse_args(argv)

    from longlag.report.write.probe import write_probe
    from longlag.training import load_run

    run = load_run(arguments.run_dir, arguments.checkpoint)
    findings = _measure(run, arguments)
    name = f"step_{run.step}" + (f"_length_{arguments.length}" if arguments.length else "")
    page = write_probe(findings, arguments.out or arguments.run_dir / "probe" / name)
    print(findings.title)
    for key, value in findings.scalars.items():
        print(f"  {key:<40}{value:>10.4g}")
    print(f"Figures: {page}")
    return 0


def _measure(run: "SavedRun", arguments: argparse.Namespace) -> "Findings":
    import torch

    from longlag.flow.diagnostics import DIAGNOSTICS
    from longlag.flow.diagnostics.gates import CLOSED, OPEN
    from longlag.flow.lags import last_scored
    from longlag.report.write.probe import Findings, GateSummary
    from longlag.training.batches import select_rows
    from longlag.training.tracking.probing import probe

    if not all(weight.isfinite().all() for weight in run.model.parameters()):
        raise LonglagError("This checkpoint's weights are not finite. Probe an earlier one.")
    task = run.task.at_length(arguments.length) if arguments.length else run.task
    batch = select_rows(task.probe_batch(run.config["seed"]), slice(arguments.batch_size))
    names = arguments.only.split(",") if arguments.only else DIAGNOSTICS
    profile, scalars, found = probe(run.model, task, batch, names)
    last, relevant = last_scored(batch.mask), batch.relevant
    gates = {
        f"{layer}.{name}": GateSummary(
            gate.values[0, : last[0] + 1].numpy(),
            torch.stack(gate.saturation()).numpy(),
            gate.time_constants().numpy() if gate.retains else None,
        )
        for (layer, name), gate in found.gates.items()
    }
    layers = dict.fromkeys(run.config["model"].get("layers") or [run.config["cell"]["name"]])
    cell, task_name = ", ".join(layers), run.config["task"]["name"]
    longest = int(last.max()) + 1
    return Findings(
        title=f"{cell} on {task_name} after {run.step} steps ({len(last)} sequences, length {longest})",
        scalars=scalars | found.scalars,
        bands=profile.bands,
        curves=found.curves,
        gates=gates,
        eigenvalues={layer: values[~values.isnan()].numpy() for layer, values in found.eigenvalues.items()},
        thresholds=(CLOSED, OPEN),
        sample_gradient=None if found.inputs is None else found.inputs.log10_norm[0].numpy(),
        sample_relevant=None if relevant is None else relevant[0].numpy(),
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)
