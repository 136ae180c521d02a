"""Cells that each stress one part of the compiler, and the comparison with the float64 eager loop."""

import contextlib
import copy
from collections import OrderedDict
from unittest import mock

import torch
import torch.nn.functional as F
import torchrecurrent
from torch import nn

import longlag
from longlag import Cell, Recurrent, registry
from longlag.engine import kernels
from longlag.engine.cpu.cost import Cost


class Written(Cell):
    """A cell from a function of (self, x, *state), with two input maps and two recurrent ones to use."""

    def __init__(self, function, input_size=3, hidden_size=12, shapes=None, **attributes):
        super().__init__(input_size, hidden_size)
        self.function = function
        self.shapes = shapes or [(hidden_size,)]
        self.state_names = tuple(f"s{index}" for index in range(len(self.shapes)))
        self.w, self.v = nn.Linear(input_size, hidden_size), nn.Linear(input_size, hidden_size)
        self.u, self.r = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size, bias=False)
        self.p = nn.Parameter(torch.rand(hidden_size) + 0.5)
        for name, value in attributes.items():
            setattr(self, name, value)

    def initial_state(self, batch_size):
        return tuple(self.p.new_zeros(batch_size, *shape) for shape in self.shapes)

    def step(self, x, state):
        new = self.function(self, x, *state)
        return new if isinstance(new, tuple) else (new,)


class Projected(Cell):
    """States of unequal width, chained products, and an output with weights that reads the input."""

    state_names = ("h", "c")

    def __init__(self, input_size=5, hidden_size=19, small=7):
        super().__init__(input_size, hidden_size)
        self.small, self.output_size = small, 3 + input_size
        self.gates = nn.Linear(small + input_size, 4 * hidden_size)
        self.down = nn.Sequential(nn.Linear(hidden_size, 11), nn.SiLU(), nn.Linear(11, small))
        self.head = nn.Linear(hidden_size, 3)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, batch_size):
        return self.start.new_zeros(batch_size, self.small), self.start.expand(batch_size, -1)

    def step(self, x, state):
        h, c = state
        i, f, g, o = self.gates(torch.cat([h, x], -1)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return self.down(o.sigmoid() * c.tanh()), c

    def output(self, x, state):
        return torch.cat([self.head(state[1]), x * 3], 1)


def _packed(s, x, h):
    a, b = h.chunk(2, 1)
    z = s.w(x) + s.u(h)
    return torch.cat([0.5 * b + z[:, :6].tanh(), a * z[:, 6:].sigmoid()], 1)


def _in_place(s, x, h):
    z = s.w(x)
    z += s.u(h)
    z[:, :4] *= 0.3
    total = torch.zeros_like(h)
    total[:, 2:] = z[:, :10]
    return total.add_(h, alpha=0.25).tanh_()


def _heads(s, x, h):
    blocks = s.r.weight[:4].reshape(3, 4, 4)
    mixed = torch.einsum("bhi,hij->bhj", h.view(-1, 3, 4), blocks)
    return F.layer_norm(mixed + s.w(x).view(-1, 3, 4), [4]).flatten(1).tanh()


def _matrix_memory(s, x, h, memory):
    key, value, query = (s.w(x) + s.u(h)).tanh().chunk(3, 1)
    memory = 0.8 * memory + key[:, :, None] * value[:, None, :]
    return (memory @ query[:, :, None]).squeeze(2).repeat(1, 3).tanh(), memory


def _stopped(s, x, h):
    with torch.no_grad():
        gate = s.v(x).sigmoid()
    return gate * h.detach() + torch.tanh(s.w(x) + h @ s.r.weight.detach() + s.u(h))


def _scalar_state(s, x, h, clock):
    clock = 0.9 * clock + s.v(x).mean(1).sigmoid()
    return torch.tanh(s.w(x) + s.u(h) / (1 + clock[:, None])), clock


def _weights_alone(s, x, h):
    skew = s.r.weight - s.r.weight.T - 0.1 * torch.eye(12, dtype=h.dtype, device=h.device)
    return h + torch.exp(-s.p) * s.p.mean() * torch.tanh(s.w(x) + (skew @ h.T).T + h @ s.r.weight)


def _indexed(s, x, h):
    z = s.w(x) + s.u(h[:, s.order])
    gate = z.softmax(1).cumsum(1)
    gate[gate > 0.6] = 0.6
    out = torch.zeros(len(x), 12, dtype=x.dtype, device=x.device)
    out[:, :4] = z.view(-1, 4, 3).relu().max(2).values
    out[:, 4:] = F.pad(z[:, 5:], (3, -2), value=0.2) % 0.7
    return torch.tanh(out * gate + z.index_select(1, s.order).min(1, keepdim=True).values.frac())


def _with_order(cell):
    cell.register_buffer("order", torch.randperm(12))
    return cell


ODD = {
    "indexed": lambda: _with_order(Written(_indexed)),
    "projected": Projected,
    "packed_state": lambda: Written(_packed),
    "in_place": lambda: Written(_in_place),
    "heads": lambda: Written(_heads),
    "matrix_memory": lambda: Written(_matrix_memory, shapes=[(12,), (4, 4)]),
    "stopped": lambda: Written(_stopped),
    "scalar_state": lambda: Written(_scalar_state, shapes=[(12,), ()]),
    "weights_alone": lambda: Written(_weights_alone),
    "delay_line": lambda: Written(lambda s, x, h: 0.9 * h.roll(1, 1) + s.w(x), hidden_size=21),
    "swap": lambda: Written(lambda s, x, a, b: (b, torch.tanh(s.u(a) + s.w(x))), shapes=[(12,), (12,)]),
    "linear": lambda: Written(lambda s, x, h: s.w(x) + s.r(h), hidden_size=16),
    "width_one": lambda: Written(lambda s, x, h: torch.tanh(s.w(x) + s.u(h)) * s.p, 1, 1),
    "norms": lambda: Written(
        lambda s, x, h: (
            F.layer_norm(s.u(h), [37], s.p, s.w.bias).tanh()
            + F.normalize(s.w(x) + h, dim=1)
            + (s.v(x) + h).softmax(1) * h.amax(1, keepdim=True)
        ),
        hidden_size=37,
    ),
}


STOCK = [
    name
    for name, plugin in registry.cells.all().items()
    if plugin.cls.__module__.startswith("longlag.") and name != "attention"
]


def stock_cell(name, input_size=3, hidden_size=19):
    return longlag.make_cell(name, input_size, hidden_size)


MATRIX_CELLS = {
    "deltanet": lambda head: longlag.make_cell("deltanet", 5, 2 * head, heads=2),
    "gated_deltanet": lambda head: longlag.make_cell("gated_deltanet", 5, 2 * head, heads=2),
    "deltaproduct": lambda head: longlag.make_cell("deltaproduct", 5, 2 * head, heads=2),
    "gla": lambda head: longlag.make_cell("gla", 5, 2 * head, heads=2, key_size=head),
    "mlstm": lambda head: longlag.make_cell("mlstm", 5, 2 * head, heads=4),
    "mamba": lambda head: longlag.make_cell("mamba", 5, head, d_state=head),
    "mamba2": lambda head: longlag.make_cell("mamba2", 5, head, heads=2, d_state=head),
    "rglru": lambda head: longlag.make_cell("rglru", 5, 2 * head, heads=2),
}
"""The stock cells with a matrix in their state, by the size of a head."""


def results(cell, engine, x, state, lengths, dtype=torch.float32, device="cpu"):
    """Output, last state, and the gradients of a random projection of them by everything, in float64."""
    cell = copy.deepcopy(cell).to(device, dtype)
    x = x.to(device, dtype, copy=True).requires_grad_()
    state = state and tuple(part.to(device, dtype, copy=True).requires_grad_() for part in state)
    y, last = Recurrent(cell, engine)(x, state, lengths)
    generator = torch.Generator().manual_seed(1)
    loss = sum((out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in (y, *last))
    inputs = [x, *(state or ()), *(p for p in cell.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return [tensor.detach().cpu().double() for tensor in (y, *last, *gradients)]


def errors(got, exact):
    return [float((a - b).norm() / (b.norm() + 1e-300)) for a, b in zip(got, exact, strict=True)]


def arguments(cell, batch, time, padded=True):
    x = torch.randn(batch, time, cell.input_size)
    if not padded:
        return x, None, None
    lengths = torch.randint(0, time + 1, (batch,))
    lengths[-1] = time
    x[torch.arange(time) >= lengths[:, None]] = torch.nan
    return x, tuple(part.detach() + torch.rand(part.shape) / 2 for part in cell.initial_state(batch)), lengths


def assert_agrees(cell, x, state=None, lengths=None, device="cpu", floor=2e-6):
    """The fused error is at most four times the float32 eager loop's, or at the level of rounding."""
    exact = results(cell, "eager", x, state, lengths, torch.float64)
    eager = max(errors(results(cell, "eager", x, state, lengths), exact))
    fused = errors(results(cell, "fused", x, state, lengths, device=device), exact)
    assert all(error <= 4 * eager + floor for error in fused), (fused, eager)
    return max(fused)


CATALOGUE = sorted(name for name in dir(torchrecurrent) if name.endswith("Cell"))


def catalogue_cell(name, input_size=5, hidden_size=13):
    options = {"target": f"torchrecurrent.{name}", "project": name == "IntersectionRNNCell"}
    return longlag.make_cell("module", input_size, hidden_size, **options)


@contextlib.contextmanager
def planned_as(plan):
    """New kernels take this plan, `rows` or `stages`, whatever the cell."""
    with (
        mock.patch.object(kernels, "_kernels", OrderedDict()),
        mock.patch.object(Cost, "suits_stages", plan == "stages"),
    ):
        yield
