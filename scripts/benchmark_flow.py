"""Times `gradient_flow` beside the usual float64 loop with `retain_grad`, and each diagnostic.

`python scripts/benchmark_flow.py [loop | cells | memory | diagnostics | matrices]`
"""

import argparse
import copy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import longlag
from longlag.flow.diagnostics import DIAGNOSTICS, diagnose

INPUTS = 2
TORCH_CELLS = {"rnn": nn.RNNCell, "gru_torch": nn.GRUCell, "lstm": nn.LSTMCell}


def last_step(y: Tensor) -> Tensor:
    return y[:, -1].sum(-1)


def usual_loop(cell: Any, x: Tensor) -> Tensor:
    cell = copy.deepcopy(cell).double()
    kept: list[Tensor] = []
    state: Any
    step, state = (cell.step, cell.initial_state(len(x))) if isinstance(cell, longlag.Cell) else (cell, None)
    for x_t in x.double().unbind(1):
        state = step(x_t, state)
        parts = state if isinstance(state, tuple) else (state,)
        for part in parts:
            part.retain_grad()
        kept += parts
    y = cell.output(x_t, state) if isinstance(cell, longlag.Cell) else parts[0]
    y.sum().backward()
    by_part = [
        [part.grad for part in kept[k :: len(parts)] if part.grad is not None] for k in range(len(parts))
    ]
    return torch.cat([torch.stack(steps).flatten(2).norm(dim=2) for steps in by_part if steps]).log10()


def contenders(name: str, batch: int, length: int, width: int) -> list[Callable[[], object]]:
    torch.manual_seed(0)
    model, x = longlag.Recurrent(longlag.make_cell(name, INPUTS, width)), torch.randn(batch, length, INPUTS)
    return [
        partial(longlag.gradient_flow, model, x, last_step),
        partial(usual_loop, model.cell, x),
        partial(usual_loop, TORCH_CELLS[name](INPUTS, width), x),
    ]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def loop() -> None:
    for shape in (16, 100, 32), (16, 400, 32), (16, 2000, 32), (32, 500, 128):
        for name in TORCH_CELLS:
            calls, rounds = contenders(name, *shape), max(5, 2000 // shape[1])
            calls[0]()  # which may compile a kernel
            times = torch.tensor([list(map(seconds, calls)) for _ in range(rounds)])
            # A shared machine's speed drifts, so each call is compared with its neighbours in time.
            _, same, built_in = (times / times[:, :1]).quantile(0.5, 0)
            print(
                f"{name:<10}{shape!s:<16}{times[:, 0].median() * 1e3:5.0f} ms: "
                f"{same:.2f}x the loop on the same cell, {built_in:.2f}x that on torch's cell"
            )


def cells() -> None:
    """Further cells at batch 16, length 400 and width 48."""
    ratios = []
    for name in "gru", "lem", "slstm", "lstm_layernorm", "mingru", "gla":
        model, x = longlag.Recurrent(longlag.make_cell(name, INPUTS, 48)), torch.randn(16, 400, INPUTS)
        calls: list[Callable[[], object]] = [
            partial(longlag.gradient_flow, model, x, last_step),
            partial(usual_loop, model.cell, x),
        ]
        calls[0]()
        times = torch.tensor([list(map(seconds, calls)) for _ in range(5)])
        ratios.append((times[:, 1] / times[:, 0]).median())
        print(f"{name:<16}{times[:, 0].median() * 1e3:5.0f} ms: {ratios[-1]:.2f}x the loop", flush=True)
    print(f"geometric mean: {torch.stack(ratios).log().mean().exp():.2f}x")


def peak_megabytes() -> float:
    """Linux only. `getrusage` would report the parent's peak if that was higher."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def cost_in_a_new_process(which: int, length: int) -> str:
    contenders("lstm", 8, 256, 32)[which]()
    before = peak_megabytes()
    taken = seconds(contenders("lstm", 8, length, 32)[which])
    return f"{taken:.1f} s and {(peak_megabytes() - before):.0f} MB"


def memory() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in 5_000, 50_000:
            ours, usual = pool.map(cost_in_a_new_process, (0, 1), (length, length))
            print(f"lstm (8, {length}, 32): {ours}, usual {usual}")


def diagnostics() -> None:
    model = longlag.Recurrent(longlag.make_cell("lstm", INPUTS, 32))
    calls: dict[str, Callable[[Tensor], object]] = {
        "lag_profile": lambda x: longlag.lag_profile(model, x, None, lambda y: y.sum(-1)),
        "gate_values": lambda x: longlag.gate_values(model, x),
        "retention": lambda x: longlag.retention(model, x),
        "lyapunov_spectrum": lambda x: longlag.lyapunov_spectrum(model, x, 4),
        "jacobian_norm": lambda x: longlag.jacobian_norm(model, x, every=10),
        "input_gradient": lambda x: longlag.input_gradient(model, x, last_step),
        "weight_gradient": lambda x: longlag.weight_gradient(model, x, last_step),
        "truncation": lambda x: longlag.truncation(model, x),
        "pascanu": lambda x: longlag.pascanu(model, x, last_step).backward(),
    }
    for name, call in calls.items():
        times = [
            min(seconds(partial(call, torch.randn(16, n, INPUTS))) for _ in range(3)) for n in (100, 1000)
        ]
        print(f"{name:<18}{times[0] * 1e3:6.0f} ms at length 100,{times[1] * 1e3:6.0f} ms at 1000")


def matrices() -> None:
    """Four heads of 32 by 32, at batch 32 and length 1,024. Diagnostics run as in `longlag probe`."""
    cell = longlag.make_cell("gated_deltanet", 128, 128, heads=4, key_size=32, value_size=32)
    model, x = longlag.Recurrent(cell), torch.randn(32, 1024, 128)
    longlag.gradient_flow(model, x[:, :256], last_step)  # which may compile a kernel
    calls: dict[str, Callable[[], object]] = {
        "gradient_flow": partial(longlag.gradient_flow, model, x, last_step),
        **{name: partial(diagnose, [name], model, x, None, lambda y: y.sum(-1)) for name in DIAGNOSTICS},
    }
    for name, call in calls.items():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        print(f"{name:<14}{seconds(call):5.1f} s, {peak_megabytes():.0f} MB in all", flush=True)


if __name__ == "__main__":
    parts = {"loop": loop, "cells": cells, "memory": memory, "diagnostics": diagnostics, "matrices": matrices}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for part in [parts[chosen]] if chosen else parts.values():
        part()
