"""Decides whether a GPU can have a kernel, before anything is compiled, and which kind a step gets."""

import importlib.util
from typing import TYPE_CHECKING

import torch

from longlag.engine.cpu.cost import Cost
from longlag.engine.function import Kernel
from longlag.engine.graph import MOVES, Step, Unsupported, ancestors
from longlag.engine.plan.rows.plan import make_plan

if TYPE_CHECKING:
    from longlag.engine.gpu.card import Card

# The kernels are known to compile for these. For a target that it does not know, LLVM may end the process.
CAPABILITIES = (75, 80, 86, 87, 89, 90, 100, 103, 120, 121)
# A row plan cuts nodes wherever they are sliced, and `cumsum` can leave one for each column.
_MANY_NODES, _MOST_PIECES = 200, 3


def card_of(device: torch.device) -> "Card":
    if torch.version.hip:
        raise Unsupported("GPU kernels are written for NVIDIA's cards, and this torch is built for ROCm")
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    if capability not in CAPABILITIES:
        known = ", ".join(map(str, CAPABILITIES))
        raise Unsupported(f"{properties.name} is sm_{capability}, and GPU kernels need one of sm_{known}")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("GPU kernels need Triton, which is not installed")
    from longlag.engine.gpu.card import Card

    return Card(capability, properties.multi_processor_count)


def kernel_for(step: Step, device: torch.device, card: "Card", precision: str) -> Kernel:
    """The CPU's choice of plan, unless a row kernel could not move the values or would be slow to compile."""
    from longlag.engine.gpu.rows.kernel import RowKernel
    from longlag.engine.gpu.stages.kernel import StagedKernel

    if not Cost.of(step).suits_stages:
        plan = make_plan(step, for_gpu=True)
        nodes = ancestors(plan.forward.roots())
        cut_up = len(nodes) > max(_MANY_NODES, _MOST_PIECES * len(ancestors(step.roots)))
        if not cut_up and not any(node.op in MOVES for node in nodes):
            return RowKernel(step, plan, device, card, precision if card.has_tf32 else "ieee")
    return StagedKernel(step, device, card)
