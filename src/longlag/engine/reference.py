"""Runs a traced step in torch. It gives fused layers their higher derivatives, and tests their oracle."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from longlag.engine import eager
from longlag.engine.graph import REDUCTIONS, Node, Step, ancestors
from longlag.engine.tap import tap

_SPECIAL: dict[str, Callable[..., Tensor]] = {
    "stop": torch.detach,
    "tap": tap,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def run(
    step: Step, x: Tensor, state: tuple[Tensor, ...], lengths: Tensor | None, flat: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """What a kernel computes from the same arguments, differentiable by autograd."""
    nodes = ancestors(step.roots)
    fixed = {node: _constant(node, flat) for node in nodes if node.op in ("weight", "product", "gather")}

    def one_step(x_t: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        values: dict[Node, Tensor] = {}
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.op in ("input", "state"):
                value = x_t if node.op == "input" else parts[node.attr].reshape(len(x_t), -1)
            elif node.op == "literal":
                value = flat.new_full((), node.attr)
            elif node.op == "weight":
                value = fixed[node]
            elif node.op == "product":
                value = args[0] @ fixed[node]
            elif node.op == "gather":
                value = torch.cat(args, 1).index_select(1, fixed[node])
            elif node.op in REDUCTIONS:
                lines = args[0].unflatten(1, (node.width, -1))
                value = lines.sum(2) if node.op == "sum" else lines.amax(2)
            else:
                value = (_SPECIAL.get(node.op) or getattr(torch, node.op))(*args).to(flat.dtype)
            values[node] = value.expand(len(x_t), node.width)
        new = (values[node].reshape(part.shape) for node, part in zip(step.new_state, parts, strict=True))
        return values[step.output], tuple(new)

    return eager.run(one_step, step.output.width, x, state, lengths)


def _constant(node: Node, flat: Tensor) -> Tensor:
    table = torch.from_numpy(np.array(node.attr[0] if node.op == "product" else node.attr, np.int64))
    return table.to(flat.device) if node.op == "gather" else flat[table]
