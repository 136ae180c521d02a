"""A compiled kernel as an operation of autograd."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from longlag.engine import reference
from longlag.engine.plan import Plan


class Kernel(Protocol):
    """A back end. Rows of `x` and `d_y` are contiguous; a gradient of None is zero."""

    plan: Plan
    tolerance: float
    """A relative error beyond this, over a few steps, is no rounding error."""

    def source(self, batch: int) -> str: ...

    def fall_back(self, batch: int) -> bool:
        """Change to the next best kernel for this batch size, if there is one."""

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]: ...

    def backward(
        self, saved: Sequence[Tensor], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]: ...


def run(
    kernel: Kernel, tensors: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output and the last state, given the tensors of the cell's snapshot."""
    sources = kernel.plan.constants.sources(tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*sources, x, *state)):
        y, *last = _Fused.apply(kernel, lengths, x, *state, *sources)
    else:
        y, last, _ = kernel.forward(_rows(x), state, lengths, kernel.plan.constants.flatten(sources), False)
    return y, tuple(last)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, lengths: Tensor | None, x: Tensor, *rest: Tensor) -> Any:
        parts = len(kernel.plan.state_widths)
        flat = kernel.plan.constants.flatten(rest[parts:])
        y, last, saved = kernel.forward(_rows(x), rest[:parts], lengths, flat, True)
        ctx.kernel, ctx.inputs = kernel, 1 + len(rest)
        ctx.save_for_backward(lengths, x, *rest, *saved)
        ctx.set_materialize_grads(False)
        return y, *last

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None, *d_last: Tensor | None) -> Any:
        kernel: Kernel = ctx.kernel
        lengths, *tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.inputs], tensors[ctx.inputs :]
        if torch.is_grad_enabled() or not all(map(_plain, (d_y, *d_last))):
            return None, None, *_through_torch(kernel.plan, lengths, inputs, (d_y, *d_last))
        x, state, sources = inputs[0], inputs[1 : 1 + len(d_last)], inputs[1 + len(d_last) :]
        if d_y is None:
            d_y = x.new_zeros(kernel.plan.output_width).expand(*x.shape[:2], -1)
        d_x, d_first, d_flat = kernel.backward(saved, _rows(d_y), d_last, ctx.needs_input_grad[2])
        d_sources = d_flat.split_with_sizes(
            [*(s.numel() for s in sources), len(kernel.plan.constants.numbers)]
        )
        pairs = zip((*d_first, *d_sources), (*state, *sources), ctx.needs_input_grad[3:], strict=False)
        return None, None, d_x, *(d.view(like.shape) if needed else None for d, like, needed in pairs)


def _through_torch(
    plan: Plan, lengths: Tensor | None, inputs: Sequence[Tensor], arriving: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients that a kernel cannot give: differentiable ones, and batches of them."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart the gradients of inputs that are the same tensor, or computed from one another.
        x, *rest = inputs = [tensor.view_as(tensor) for tensor in inputs]
        parts = len(plan.state_widths)
        y, last = reference.run(plan, x, tuple(rest[:parts]), lengths, plan.constants.flatten(rest[parts:]))
    pairs = [
        (out, d) for out, d in zip((y, *last), arriving, strict=True) if d is not None and out.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, gradients = zip(*pairs, strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(
        torch.autograd.grad(outputs, wanted, gradients, create_graph=differentiable, allow_unused=True)
    )
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _plain(tensor: Tensor | None) -> bool:
    functorch = torch._C._functorch
    return tensor is None or not (
        functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)
    )


def _rows(tensor: Tensor) -> Tensor:
    """The tensor with contiguous rows. Axes that are only expanded, as after `sum()`, stay so."""
    if tensor.stride(2) == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    return distinct.contiguous().expand(tensor.shape)
