"""Builds the kernel for a traced step. Steps with the same graph share one, whatever their cells."""

from collections import OrderedDict
from collections.abc import Hashable

import torch

from longlag.engine.cpu.cost import Cost
from longlag.engine.function import Kernel
from longlag.engine.gpu import build as gpu
from longlag.engine.graph import Step
from longlag.engine.trace.tracer import digest

_MOST_KERNELS = 64
_kernels: OrderedDict[Hashable, Kernel] = OrderedDict()


def kernel_of(step: Step, device: torch.device) -> Kernel:
    key = digest(step), step.trainable.tobytes(), device, gpu_precision()
    if key not in _kernels:
        _kernels[key] = _build(step, device)
        if len(_kernels) > _MOST_KERNELS:
            _kernels.popitem(last=False)
    _kernels.move_to_end(key)
    return _kernels[key]


def _build(step: Step, device: torch.device) -> Kernel:
    if device.type == "cpu":
        from longlag.engine.cpu.rows.kernel import RowKernel
        from longlag.engine.cpu.stages.kernel import StagedKernel

        return StagedKernel(step) if Cost.of(step).suits_stages else RowKernel(step)
    return gpu.kernel_for(step, device, gpu.card_of(device), gpu_precision())


def gpu_precision() -> str:
    """What torch's settings give cuDNN's recurrent layers."""
    return "tf32" if torch.backends.cudnn.rnn.fp32_precision == "tf32" else "ieee"  # type: ignore[attr-defined]
