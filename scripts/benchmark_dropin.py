"""Times `longlag.nn`'s layers beside torch's, and two ordinary scripts with and without `accelerate`.

    python scripts/benchmark_dropin.py [SECTION ...] [--layers LSTM,GRU] [--text input.txt] [--sst2 FOLDER]

Run nothing else meanwhile.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from benchmark_engine import INPUTS, SHAPES, Call, Shape, side_by_side
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import longlag

# Length, batch and width of calls on either side of the rule that chooses between the engine and torch.
SMALL: list[Shape] = [
    (2, 1, 32), (8, 8, 128), (32, 2, 32), (32, 4, 256), (32, 32, 32), (32, 32, 128), (64, 2, 128),
    (64, 32, 512), (128, 8, 256), (200, 1, 128), (200, 1, 512), (1024, 1, 32),
]  # fmt: skip
ONE_STEP: list[Shape] = [(1, 1, 16), (1, 1, 64), (1, 1, 256), (1, 1, 1024), (1, 4, 512), (1, 32, 128)]


def call(layer: nn.Module, x: Any, training: bool) -> Call:
    with torch.no_grad():
        y, state = layer(x)
    d_y, weights = torch.randn_like(y.data), list(layer.parameters())

    def train() -> object:
        y = layer(x)[0]
        return torch.autograd.grad(y if isinstance(y, torch.Tensor) else y.data, weights, d_y)

    return train if training else torch.no_grad()(lambda: layer(x, state))


def table(
    kind: str, title: str, shapes: Sequence[Shape], training: bool, square: bool = False, packed: bool = False
) -> None:
    """With `square` the input is as wide as the state. A packed batch runs in both directions."""
    print(f"\n{kind}, {title}: ours, torch's")
    ratios = []
    for shape in shapes:
        length, batch, width = shape
        theirs = getattr(nn, kind)(width if square else INPUTS, width, bidirectional=packed)
        ours = longlag.from_torch(theirs)
        x: Any = torch.randn(length, batch, theirs.input_size)
        if packed:
            x = pack_padded_sequence(x, torch.randint(1, length + 1, (batch,)), enforce_sorted=False)
        mine, peer = side_by_side([call(layer, x, training) for layer in (ours, theirs)], "cpu", 0.1)
        ratios.append(peer / mine)
        print(f"  {shape!s:17}{1e3 * mine:9.3f} ms{1e3 * peer:9.3f} ms {ratios[-1]:6.2f}x {ours.engine_used}")
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x", flush=True)


def script(name: str, path: Path, kind: str) -> None:
    """Whole processes, with their imports, their reading of data and the loading of kernels."""
    command = [sys.executable, str(Path(__file__).parent / "examples" / name), str(path), "--layer", kind]
    seconds, losses = [], []
    for flags in ([], ["--accelerate"]):
        start = time.perf_counter()
        printed = subprocess.check_output([*command, *flags], text=True)
        seconds.append(time.perf_counter() - start)
        losses.append([float(number) for number in re.findall(r"\d+\.\d+", printed)])
    print(
        f"\n{name}, {kind}: {seconds[0]:.1f} s, then {seconds[1]:.1f} s, {seconds[0] / seconds[1]:.2f}x",
        *(f"  losses {row}" for row in losses),
        sep="\n",
        flush=True,
    )


TABLES: dict[str, list[dict[str, Any]]] = {
    "training": [{"title": "training", "shapes": SHAPES["cpu"], "training": True}],
    "inference": [{"title": "inference", "shapes": SHAPES["cpu"], "training": False}],
    "small": [
        {"title": "one step", "shapes": ONE_STEP, "training": False, "square": True},
        {"title": "small calls, inference", "shapes": SMALL, "training": False, "square": True},
        {"title": "small calls, training", "shapes": SMALL, "training": True, "square": True},
    ],
    "packed": [
        {"title": f"packed, {name}", "shapes": SHAPES["cpu"][:7:3], "training": training, "packed": True}
        for name, training in (("inference", False), ("training", True))
    ],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(TABLES)}; all, unless data is given")
    parser.add_argument("--layers", default="LSTM,GRU,RNN", help="default: LSTM,GRU,RNN")
    parser.add_argument("--text", type=Path, help="a text file for the language model")
    parser.add_argument("--sst2", type=Path, help="a folder with SST-2's train.tsv and dev.tsv")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; (length, batch, width)")
    scripts = {"language_model.py": arguments.text, "sentence_classifier.py": arguments.sst2}
    for kind in arguments.layers.split(","):
        for section in arguments.sections or ([] if any(scripts.values()) else TABLES):
            for options in TABLES[section]:
                table(kind, **options)
        for name, path in scripts.items():
            if path and kind != "RNN":
                script(name, path, kind)
