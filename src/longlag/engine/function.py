"""A compiled kernel as an operation of autograd."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from longlag.engine import reference
from longlag.engine.connections import connected
from longlag.engine.graph import Step
from longlag.engine.trace.constants import flatten


class Kernel(Protocol):
    """A back end. Rows of `x` and `d_y` are contiguous; a gradient of None is zero."""

    step: Step

    @property
    def tolerance(self) -> float:
        """A relative error beyond this, over a few steps, is no rounding error."""

    def source(self, batch: int) -> str: ...

    def fall_back(self, batch: int) -> bool:
        """Change to the next best kernel for this batch size, if there is one."""

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The output, the last state, and what `backward` needs if `keep` is set."""

    def backward(
        self, saved: Sequence[Tensor], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        """The gradients of the input, of the first state, and of the flat vector of constants."""


def run(
    kernel: Kernel, sources: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output and the last state, given the tensors that make up the vector of constants."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*sources, x, *state)):
        y, *last = _Fused.apply(kernel, lengths, x, *state, *sources)
    else:
        y, last, _ = kernel.forward(_rows(x), state, lengths, flatten(sources), False)
    return y, tuple(last)


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor's values are the floats at its address.

    They are not for a sparse tensor, a lazy negation, the zeros that autograd makes without memory, the
    tensors of `vmap` and other transforms, or a subclass with operations of its own.
    """
    try:
        return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        return False


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, lengths: Tensor | None, x: Tensor, *rest: Tensor) -> Any:
        parts = len(kernel.step.state)
        y, last, saved = kernel.forward(_rows(x), rest[:parts], lengths, flatten(rest[parts:]), True)
        ctx.kernel, ctx.inputs = kernel, 1 + len(rest)
        ctx.save_for_backward(lengths, x, *rest, *saved)
        ctx.set_materialize_grads(False)
        return y, *last

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        kernel: Kernel = ctx.kernel
        lengths, *tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.inputs], tensors[ctx.inputs :]
        if torch.is_grad_enabled() or not all(d is None or has_memory(d) for d in arriving):
            return None, None, *_through_torch(kernel.step, lengths, inputs, arriving)
        (x, *rest), (d_y, *d_last) = inputs, arriving
        if d_y is None:
            d_y = x.new_zeros(kernel.step.output.width).expand(*x.shape[:2], -1)
        sizes = tuple(source.numel() for source in rest[len(d_last) :])
        linked = connected(kernel.step, tuple(d is not None for d in arriving), sizes)
        # With lengths, a sample of none hands its first state straight on.
        direct = [lengths is not None and d is not None for d in d_last]
        wanted = [a or b for a, b in itertools.zip_longest(linked.others, direct)]
        with_input = ctx.needs_input_grad[2] and linked.input
        d_x, d_first, d_flat = kernel.backward(saved, _rows(d_y), d_last, with_input)
        pairs = zip(
            (*d_first, *d_flat.split_with_sizes(sizes)), rest, ctx.needs_input_grad[3:], wanted, strict=True
        )
        gradients = [
            d_x,
            *(d.view(like.shape) if needed and link else None for d, like, needed, link in pairs),
        ]
        # Autograd skips what the loss does not depend on. A kernel sends zeros through it, and zero times an
        # infinite slope is NaN.
        if (
            x.is_cpu
            and any(d is None for d in arriving)
            and _has_nan(d_flat, d_x, gradients[1 : len(arriving)])
        ):
            gradients = _through_torch(kernel.step, lengths, inputs, arriving)
        return None, None, *gradients


def _has_nan(d_flat: Tensor, d_x: Tensor | None, d_first: Sequence[Tensor | None]) -> bool:
    """A NaN that arises at any step reaches the weights, or else runs back to the first step."""
    parts = [d_flat, None if d_x is None else d_x[:, 0], *d_first]
    return any(math.isnan(part.sum()) for part in parts if part is not None)


def _through_torch(
    step: Step, lengths: Tensor | None, inputs: Sequence[Tensor], arriving: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients that a kernel cannot give, such as differentiable ones and batches of them."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Views keep apart the gradients of inputs that are the same tensor, or computed from one another.
        x, *rest = inputs = [tensor.view_as(tensor) for tensor in inputs]
        parts = len(step.state)
        y, last = reference.run(step, x, tuple(rest[:parts]), lengths, flatten(rest[parts:]))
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


def _rows(tensor: Tensor) -> Tensor:
    """The tensor with contiguous rows. Axes that are only expanded, as after `sum()`, stay so."""
    if tensor.stride(2) == 1:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    return distinct.contiguous().expand(tensor.shape)
