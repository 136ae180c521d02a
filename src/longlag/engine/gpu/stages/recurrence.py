"""Launches a recurrence's kernels, and adds up the shares of the gradients that their programs wrote."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longlag.engine.gpu.card import Card, load
from longlag.engine.gpu.stages.places import Places
from longlag.engine.gpu.stages.program import KINDS, SPAN, Program
from longlag.engine.gpu.stages.streams import Streams
from longlag.engine.plan.stages.stage import Stage

# All that a thread can have. With no limit given, ptxas may pick a lower one and spill.
_REGISTERS = 255


class Recurrence:
    def __init__(self, stage: Stage, device: torch.device, card: Card) -> None:
        self.program, self._stage, self._card = Program(stage), stage, card
        tables = np.concatenate([*self.program.tables, np.zeros(1, np.int32)])
        self._tables = torch.from_numpy(tables).to(device)
        self._targets = [Places(target.table(stage.groups), device) for target, _ in stage.backward.writes]
        self.compiled = functools.cache(self._compile)

    def forward(
        self, streams: Streams, first: Sequence[Tensor], last: Sequence[Tensor], keep: bool
    ) -> Tensor:
        """Fill its parts of the last state, and give the states that `backward` starts from."""
        spans = -(-streams.time // SPAN)
        size = streams.batch * self.program.groups * spans * self.program.state_size
        checkpoints = streams.empty(size if keep else 1)
        results = {
            target.value: streams.for_steps(target.value.width) for target, _ in self._stage.forward.writes
        }
        self._launch("forward", streams, [checkpoints, int(keep)], (first, last), list(results.values()))
        streams.values |= results
        return checkpoints

    def backward(
        self, streams: Streams, checkpoints: Tensor, d_last: Sequence[Tensor], d_first: Sequence[Tensor]
    ) -> None:
        stage = self._stage
        frames = streams.empty(streams.batch * self.program.groups, SPAN + 1, self.program.frame_size)
        shares = [
            streams.empty(streams.batch, *stage.groups, *target.shape)
            if target.value.op == "weight"
            else streams.for_steps(*stage.groups, *target.shape)
            for target, _ in stage.backward.writes
        ]
        self._launch("backward", streams, [checkpoints, frames], (d_last, d_first), shares)
        for (target, _), places, share in zip(stage.backward.writes, self._targets, shares, strict=True):
            places.add(
                streams.of(target), share.sum(0, keepdim=True) if target.value.op == "weight" else share
            )

    def _launch(
        self,
        name: str,
        streams: Streams,
        memory: Sequence[Tensor | int],
        states: tuple[Sequence[Tensor], Sequence[Tensor]],
        results: Sequence[Tensor],
    ) -> None:
        arguments = [streams.lengths, self._tables, streams.time, *memory]
        arguments += [state[part] for state in states for part in self._stage.state]
        arguments += [*map(streams.of, self.program.inputs[name]), *results]
        self._card.launch(self.compiled(name), (streams.batch * self.program.groups, 1, 1), arguments)

    def _compile(self, name: str) -> Any:
        # The plan says where to round once. A value that the backward step computes again and compares, as in
        # `z == z.amax()`, would otherwise be rounded another way there.
        kernel = load(self.program.source)[name]
        return self._card.compile(kernel, KINDS, self.program.warps, fp_fusion=False, registers=_REGISTERS)
