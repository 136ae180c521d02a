"""Cells with known gradients, and a plain autograd loop that serves as the reference for the others."""

import copy
import math

import torch
from torch import nn

import longlag
from longlag import Cell, Recurrent, Stack


class Linear(Cell):
    """h' = rate * h + x, with a rate for each unit."""

    def __init__(self, *rates):
        super().__init__(len(rates), len(rates))
        self.rate = nn.Parameter(torch.tensor(rates, dtype=torch.float64))

    def step(self, x, state):
        return (self.name_gate("rate", self.rate, retains="h") * state[0] + x,)


def stock(*names, width=4, inputs=3, **options):
    """A float64 stack of stock cells."""
    torch.manual_seed(0)
    cells = [
        longlag.make_cell(name, width if k else inputs, width, **options) for k, name in enumerate(names)
    ]
    return Stack([Recurrent(cell, "eager") for cell in cells]).double()


def sequences(batch, time, inputs=3):
    return torch.randn(batch, time, inputs, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def last_step(y):
    return y[:, -1].sum(-1)


def nudged_outputs(model, x, nudge):
    """The model's outputs when `nudge(layer, t, name, part)` replaces each part that a step hands on."""
    for index, layer in enumerate(model if isinstance(model, Stack) else [model]):
        cell, outputs = layer.cell, []
        state = cell.initial_state(len(x))
        for t in range(x.shape[1]):
            state = cell.step(x[:, t], state)
            state = tuple(nudge(str(index), t, *pair) for pair in zip(cell.state_names, state, strict=True))
            outputs.append(cell.output(x[:, t], state))
        x = torch.stack(outputs, 1)
    return x


def reference_flow(model, x, loss):
    """log10 norms from zeros that are added to every state."""
    zeros = {}

    def nudge(layer, t, name, part):
        if not (part.is_floating_point() or part.is_complex()):
            return part
        zeros.setdefault((layer, name), []).append(torch.zeros_like(part, requires_grad=True))
        return part + zeros[layer, name][-1]

    loss(nudged_outputs(copy.deepcopy(model).double().eval(), x.double(), nudge)).sum().backward()
    return {key: torch.stack([_log10_norm(zero) for zero in steps], 1) for key, steps in zeros.items()}


def _log10_norm(zero):
    if zero.grad is None:
        return torch.full((len(zero),), -math.inf, dtype=torch.float64)
    return zero.grad.reshape(len(zero), -1).norm(dim=1).log10()


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, equal_nan=True, check_dtype=False)
