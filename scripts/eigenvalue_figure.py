"""Draws where each trained cell's eigenvalues lie, from the first seed of `experiment=state_tracking`.

`python scripts/eigenvalue_figure.py SWEEP_DIR FILE.png`
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import longlag
from longlag.models.mixer import Mixer
from longlag.training import load_run


def real_parts(sweep: Path) -> dict[str, np.ndarray]:
    """By cell, over every step of two test sequences. Attention has no state, and so no eigenvalues."""
    found = {}
    for file in sorted(sweep.glob("*/config.yaml"), key=lambda file: file.stat().st_mtime):
        run = load_run(file.parent)
        if run.config["seed"] or any(isinstance(module, Mixer) for module in run.model.modules()):
            continue
        with torch.no_grad():
            x = run.model.embed(run.task.batch("test", 0, 0).inputs[:2])
        cell = run.config["cell"]
        name = cell["name"] + (", negative" if cell.get("negative_eigenvalues") else "")
        found[name] = longlag.jacobian_eigenvalues(run.model.stack, x)["0"].real.flatten().numpy()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    cells = real_parts(arguments.sweep)
    figure = Figure((7, 0.6 * len(cells) + 0.6), dpi=130, layout="constrained")
    panels = figure.subplots(len(cells), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, cells.items(), strict=True):
        print(f"{name}: from {values.min():.4f} to {values.max():.4f}")
        shares = np.full(len(values), 1 / len(values))
        axes.hist(values.clip(-1.5, 1.5), np.linspace(-1.5, 1.5, 76), weights=shares, log=True)
        axes.axvline(-1, color="grey", lw=0.6, ls=":")
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
        axes.set(ylim=(1e-4, 1), yticks=[1e-3, 1])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title("Share of the step's eigenvalues, after training on parity", fontsize=10)
    panels[-1].set_xlabel("real part, cut off at ±1.5")
    figure.savefig(arguments.file)


if __name__ == "__main__":
    main()
