"""Runs the arithmetic between products and recurrences in torch, for all steps at once."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from longlag.engine.gpu.stages.places import Places
from longlag.engine.gpu.stages.streams import Streams
from longlag.engine.graph import Node, ancestors
from longlag.engine.plan.stages.stage import Access, Body, Stage

# The other element-wise operations have torch's names.
_SPECIAL: dict[str, Callable[..., Tensor]] = {
    "stop": lambda a: a,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


class Stateless:
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self._forward, self._backward = _Body(stage.forward, device), _Body(stage.backward, device)
        self._targets = {target: Places(target.table(), device) for target, _ in stage.backward.writes}

    def forward(self, streams: Streams) -> None:
        for target, value in self._forward.results(streams):
            streams.values[target.value] = value.flatten(1).contiguous()

    def backward(self, streams: Streams) -> None:
        for target, value in self._backward.results(streams):
            summed = value.sum(0, keepdim=True) if target.value.op == "weight" else value
            self._targets[target].add(streams.of(target), summed)


class _Body:
    """A node's value is `[rows, *shape]`, with a single row if it depends on no stream."""

    def __init__(self, body: Body, device: torch.device) -> None:
        self._writes, self._nodes = body.writes, ancestors(body.roots)
        self._readers = Counter([*body.roots, *(arg for node in self._nodes for arg in node.args)])
        self._places: dict[Node, list[Places]] = {}
        self._literals: dict[Node, Tensor] = {}
        for node in self._nodes:
            if node.op == "literal":
                number = torch.tensor(node.attr, dtype=torch.float32, device=device)
                self._literals[node] = number.expand(1, *node.shape)
            elif node.op == "scatter":
                self._places[node] = [Places(table, device) for table in node.attr]
            elif node.op in ("read", "gather"):
                self._places[node] = [Places(node.attr.table() if node.op == "read" else node.attr, device)]

    def results(self, streams: Streams) -> Iterator[tuple[Access, Tensor]]:
        values: dict[Node, Tensor] = {}
        readers = self._readers.copy()
        for node in self._nodes:
            values[node] = self._value(node, [values[arg] for arg in node.args], streams)
            # Each value is as large as a whole batch of sequences, so it goes after its last reader.
            for arg in node.args:
                readers[arg] -= 1
                if not readers[arg]:
                    del values[arg]
        for target, node in self._writes:
            yield (
                target,
                streams.without_padding(values[node].expand(streams.batch * streams.time, *node.shape)),
            )

    def _value(self, node: Node, args: list[Tensor], streams: Streams) -> Tensor:
        match node.op:
            case "literal":
                return self._literals[node]
            case "read":
                return self._places[node][0].take(streams.of(node.attr))
            case "gather":
                return self._places[node][0].take(args[0].flatten(1).contiguous())
            case "scatter":
                result = streams.zeros(max(map(len, args)), node.width)
                for places, arg in zip(self._places[node], args, strict=True):
                    places.add(result, arg)
                return result.view(-1, *node.shape)
            case "sum" | "max" | "dot":
                whole = args[0] * args[1] if node.op == "dot" else args[0]
                for a, b in zip(args[2::2], args[3::2], strict=True):
                    whole = torch.addcmul(whole, a, b)
                reduce = torch.amax if node.op == "max" else torch.sum
                # To torch, no axes mean all of them.
                reduced = reduce(whole, [axis + 1 for axis in node.attr]) if node.attr else whole
                return reduced.reshape(-1, *node.shape)
        return (_SPECIAL.get(node.op) or getattr(torch, node.op))(*args).float()
