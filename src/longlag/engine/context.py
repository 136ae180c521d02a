"""What keeps a call from any kernel, whatever the cell is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longlag.engine.function import has_memory
from longlag.engine.graph import Unsupported


def refuse_context(x: Tensor, state: Sequence[Tensor]) -> None:
    if x.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"kernels run on the CPU and on CUDA, not on {x.device.type}")
    if _transformed():
        raise Unsupported("a kernel cannot run under torch.func, forward-mode gradients or a tracer")
    for tensor in (x, *state):
        what = "the input" if tensor is x else "a part of the state"
        if tensor.dtype != x.dtype or x.dtype not in (torch.float32, torch.float64)[: 1 + x.is_cpu]:
            kinds = "float32 or float64" if x.is_cpu else "float32"
            raise Unsupported(f"kernels compute in {kinds} throughout, and {what} is {tensor.dtype}")
        if tensor.device != x.device:
            raise Unsupported(f"the input is on {x.device} and the state on {tensor.device}")
        if not has_memory(tensor):
            raise Unsupported(f"{what} is empty, or no ordinary dense tensor")


def _transformed() -> bool:
    """torch has no public way to ask this. If it renames the private ones, the answer is yes."""
    try:
        return bool(
            torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or torch._C._len_torch_dispatch_stack()
        )
    except AttributeError:
        return True
