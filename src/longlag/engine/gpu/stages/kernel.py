"""Runs a staged plan on CUDA tensors. Each stage takes all steps before the next one begins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longlag.engine import tables
from longlag.engine.eager import live_steps
from longlag.engine.emit.weights import Unpacker
from longlag.engine.gpu.card import Card
from longlag.engine.gpu.stages.recurrence import Recurrence
from longlag.engine.gpu.stages.stateless import Stateless
from longlag.engine.gpu.stages.streams import Streams
from longlag.engine.graph import Indices, Node, Step
from longlag.engine.plan.stages.groups import split
from longlag.engine.plan.stages.plan import Product, make_staged_plan
from longlag.engine.plan.stages.stage import Stage

# More groups give a card more programs to run at once, as long as its columns fill over half a warp.
_GROUP_FLOATS, _FEWEST_COLUMNS = 256, 17


def _in_groups(stage: Stage) -> Stage:
    return split(stage, _GROUP_FLOATS, lambda columns: columns >= _FEWEST_COLUMNS)


class StagedKernel:
    def __init__(self, step: Step, device: torch.device, card: Card) -> None:
        self.step, self._plan = step, make_staged_plan(step, _in_groups)
        self._stages: list[_Product | Stateless | Recurrence] = []
        read, needed, learned = list[Node](), list[Node](), list[Node]()
        for stage in self._plan.stages:
            if isinstance(stage, Product):
                product = _Product(stage, bool(step.trainable[stage.matrix].any()))
                self._stages.append(product)
                read.append(product.weight)
                needed += [product.weight, stage.operand]
                learned += [product.weight] * product.trainable
            else:
                self._stages.append(
                    Recurrence(stage, device, card) if stage.state else Stateless(stage, device)
                )
                read += [source.value for source in stage.forward.reads]
                needed += [
                    source.value
                    for source in (*stage.again.reads, *stage.backward.reads)
                    if not source.gradient
                ]
                learned += [target.value for target, _ in stage.backward.writes]
        self.recurrences = [stage for stage in self._stages if isinstance(stage, Recurrence)]
        self._needed = list(dict.fromkeys(needed))
        """The streams and weights that the backward pass reads."""
        self._weights = {node: _on_device(node.attr, device) for node in read if node.op == "weight"}
        self._learned = [node for node in dict.fromkeys(learned) if node.op == "weight"]
        # The sums begin with a zero, for the constants that have no gradient.
        blocks, start = [], 1
        for node in self._learned:
            blocks.append((node.attr, start + tables.places(node.shape)))
            start += node.width
        self._unpack = Unpacker(step.trainable, blocks, device)

    @property
    def tolerance(self) -> float:
        """Its products have the precision that torch is set to, like those of the eager loop."""
        return 2e-2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-3

    def source(self, batch: int) -> str:
        return "\n\n".join(recurrence.program.source for recurrence in self.recurrences)

    def fall_back(self, batch: int) -> bool:
        return False

    def forward(
        self, x: Tensor, state: Sequence[Tensor], lengths: Tensor | None, flat: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor], list[Any]]:
        streams, checkpoints = _streams(x, lengths), []
        streams.values = {node: flat[indices] for node, indices in self._weights.items()}
        streams.values[self._plan.input] = streams.without_padding(x.flatten(0, 1)).contiguous()
        first, last = [part.contiguous() for part in state], [streams.empty(*part.shape) for part in state]
        for stage in self._stages:
            if isinstance(stage, Recurrence):
                checkpoints.append(stage.forward(streams, first, last, keep))
            else:
                stage.forward(streams)
        # The caller may change the output in place, so it is no stream that the backward pass reads.
        y = streams.without_padding(streams.values[self._plan.output]).view(*x.shape[:2], -1).clone()
        saved = [None if lengths is None else lengths.clone(), *checkpoints]
        return y, last, saved + [streams.values[node] for node in self._needed]

    def backward(
        self, saved: Sequence[Any], d_y: Tensor, d_last: Sequence[Tensor | None], with_input: bool
    ) -> tuple[Tensor | None, list[Tensor], Tensor]:
        lengths, *rest = saved
        streams, checkpoints = _streams(d_y, lengths), rest[: len(self.recurrences)]
        streams.values = dict(zip(self._needed, rest[len(checkpoints) :], strict=True))
        streams.gradient(self._plan.output).add_(streams.without_padding(d_y.flatten(0, 1)))
        d_first = [streams.empty(len(d_y), part.width) for part in self.step.state]
        arriving = [
            torch.zeros_like(like) if d is None else d.contiguous()
            for d, like in zip(d_last, d_first, strict=True)
        ]
        for stage in reversed(self._stages):
            if isinstance(stage, Recurrence):
                stage.backward(streams, checkpoints.pop(), arriving, d_first)
            elif isinstance(stage, _Product):
                stage.backward(streams, with_input or stage.operand is not self._plan.input)
            else:
                stage.backward(streams)
        d_x = streams.gradient(self._plan.input).view(*d_y.shape[:2], -1) if with_input else None
        sums = torch.cat([streams.zeros(1), *(streams.gradient(node)[0] for node in self._learned)])
        return d_x, d_first, self._unpack(sums.index_select(0, self._unpack.source))


class _Product:
    """In cuBLAS. Each product is given its result's memory, so autocast does not lower its precision."""

    def __init__(self, product: Product, trainable: bool) -> None:
        self.operand, self._result, self.trainable = product.operand, product.result, trainable
        self.weight = Node("weight", product.matrix.shape, attr=product.matrix)

    def forward(self, streams: Streams) -> None:
        operand, matrix = streams.values[self.operand], streams.values[self.weight].view(self.weight.shape)
        result = streams.empty(len(operand), self._result.width)
        streams.values[self._result] = torch.mm(operand, matrix, out=result)

    def backward(self, streams: Streams, to_operand: bool) -> None:
        shape, arriving = self.weight.shape, streams.gradient(self._result)
        if to_operand:
            streams.gradient(self.operand).addmm_(arriving, streams.values[self.weight].view(shape).T)
        if self.trainable:
            streams.gradient(self.weight).view(shape).addmm_(streams.values[self.operand].T, arriving)


def _streams(like: Tensor, lengths: Tensor | None) -> Streams:
    batch, time, _ = like.shape
    live = live_steps(lengths, time)
    if lengths is None or live is None:
        return Streams(batch, time, like.new_full((batch,), time, dtype=torch.int64), None)
    return Streams(batch, time, lengths.contiguous(), live.flatten())


def _on_device(indices: Indices, device: torch.device) -> Tensor:
    """As a single row."""
    return torch.tensor(indices.flatten()[None], dtype=torch.int64, device=device)
