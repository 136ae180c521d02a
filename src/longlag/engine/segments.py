"""Bounds the memory of a very long sequence: the backward pass takes its steps again, a segment at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from longlag.engine.cpu import buffers
from longlag.engine.function import Kernel

# What a call may keep for its backward pass: at any length, and beyond this many steps. Shorter sequences
# are allowed more, since going over them again costs a fifth more time and their batch could be smaller.
_MOST_BYTES, _MOST_BYTES_IF_LONG, _LONG = 4 << 30, 128 << 20, 8192
# A segment's tape stays in the last-level cache, if that leaves enough steps to repay packing the weights.
_SEGMENT_BYTES, _SHORTEST = 16 << 20, 128


def in_segments(kernel: Kernel, x: Tensor, outputs: bool) -> Kernel:
    """The kernel itself, unless its tape for `x` would be too large."""
    batch, time, _ = x.shape
    step_bytes = batch * getattr(kernel, "kept_bytes", 0)
    if time * step_bytes <= (_MOST_BYTES_IF_LONG if time > _LONG else _MOST_BYTES):
        return kernel
    return Segmented(kernel, max(_SHORTEST, _SEGMENT_BYTES // step_bytes), outputs)


class Segmented:
    """A kernel that keeps only the state at the start of each segment. Without `outputs`, they are empty."""

    def __init__(self, kernel: Kernel, length: int, outputs: bool) -> None:
        self.step, self.tolerance = kernel.step, kernel.tolerance
        self.source, self.fall_back = kernel.source, kernel.fall_back
        self._kernel, self._length, self._outputs = kernel, length, outputs

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        y, starts = (
            buffers.empty(x, len(x), x.shape[1] * self._outputs, self.step.output.width),
            list[Tensor](),
        )
        for steps, own_lengths in self._segments(x, lengths):
            starts += state if keep else ()
            outputs, state, _ = self._kernel.forward(x[:, steps], state, own_lengths, flat, False)
            if self._outputs:
                y[:, steps] = outputs
        return y, list(state), [x, lengths, flat, *starts]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        (x, lengths, flat, *starts), parts = saved, len(d_last)
        d_x, d_state, d_flat = (
            x.new_empty(x.shape) if with_input else None,
            list[Any](d_last),
            torch.zeros_like(flat),
        )
        for steps, own_lengths in reversed(list(self._segments(x, lengths))):
            state, starts = starts[-parts:], starts[:-parts]
            *_, tape = self._kernel.forward(x[:, steps], state, own_lengths, flat, True)
            d_inputs, d_state, d_constants = self._kernel.backward(tape, d_y[:, steps], d_state, with_input)
            d_flat = d_flat + d_constants
            if d_x is not None and d_inputs is not None:
                d_x[:, steps] = d_inputs
        return d_x, d_state, d_flat

    def _segments(self, x: Tensor, lengths: Tensor | None) -> Iterator[tuple[slice, Tensor | None]]:
        for start in range(0, x.shape[1], self._length):
            stop = min(start + self._length, x.shape[1])
            yield slice(start, stop), None if lengths is None else lengths.clamp(start, stop) - start
