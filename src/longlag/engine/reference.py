"""Runs a plan in torch. It gives fused layers their higher derivatives, and tests their oracle."""

from collections.abc import Callable

import torch
from torch import Tensor

from longlag.engine import eager
from longlag.engine.graph import Node, ancestors, terms
from longlag.engine.plan import Placed, Plan

_SPECIAL: dict[str, Callable[..., Tensor]] = {
    "stop": torch.detach,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "sum": lambda a: a.sum(1, keepdim=True),
    "max": lambda a: a.amax(1, keepdim=True),
    "spread": lambda a: a,
}


def run(
    plan: Plan, x: Tensor, state: tuple[Tensor, ...], lengths: Tensor | None, flat: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """What a kernel computes from the same arguments, differentiable by autograd."""
    nodes = ancestors(node for _, node in (*plan.forward.emitted, *plan.forward.carried))
    weights = {node: flat[torch.from_numpy(node.attr.copy())] for node in nodes if node.op == "weight"}
    matrices = {
        node: flat[torch.cat([torch.from_numpy(matrix.copy()) for _, matrix in terms(node)])]
        for node in nodes
        if node.op == "product"
    }

    def step(x_t: Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        leaves = {"input": x_t, "state": torch.cat([part.reshape(len(x_t), -1) for part in parts], 1)}
        values: dict[Node, Tensor] = {}
        for node in nodes:
            args = [values[arg] for arg in node.args]
            if node.op in leaves:
                value = leaves[node.op].narrow(1, node.attr, node.width)
            elif node.op in ("literal", "one"):
                value = flat.new_full((), 1 if node.op == "one" else node.attr)
            elif node.op == "weight":
                value = weights[node]
            elif node.op == "product":
                value = torch.cat(args, 1) @ matrices[node]
            else:
                value = (_SPECIAL.get(node.op) or getattr(torch, node.op))(*args).to(flat.dtype)
            values[node] = value.expand(len(x_t), node.width)

        def joined(placed: Placed) -> Tensor:
            return torch.cat([values[node] for _, node in placed], 1)

        new = joined(plan.forward.carried).split(plan.state_widths, 1)
        return joined(plan.forward.emitted), tuple(
            n.reshape(p.shape) for n, p in zip(new, parts, strict=True)
        )

    return eager.run(step, plan.output_width, x, state, lengths)
