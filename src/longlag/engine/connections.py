"""Finds what a loss is connected to through a step, so that all else gets no gradient, as from autograd.

A gradient of zeros is not the same as none: an optimizer would decay such a weight, and count a step for it.
"""

import functools
from typing import NamedTuple

import numpy as np

from longlag.engine.graph import Node, Step

_NO_GRADIENT = ("stop", "eq", "le", "lt")


class Connected(NamedTuple):
    input: bool
    others: list[bool]
    """Each part of the first state, and then each tensor of constants."""


@functools.lru_cache(256)
def connected(step: Step, used: tuple[bool, ...], sizes: tuple[int, ...]) -> Connected:
    """`used` marks the output and the last parts that the loss reads. `sizes` are the constants' tensors'."""
    pending, seen = [root for root, read in zip(step.roots, used, strict=True) if read], set[Node]()
    constants, parts = np.zeros(sum(sizes), bool), set[int]()
    while pending:
        node = pending.pop()
        if node in seen or node.op in _NO_GRADIENT:
            continue
        seen.add(node)
        pending += node.args[node.op == "where" :]
        if node.op == "state":
            parts.add(node.attr)
            pending.append(step.new_state[node.attr])
        elif node.op in ("weight", "product"):
            constants[node.attr[0] if node.args else node.attr] = True
    tensors = [bool(part.any()) for part in np.split(constants, np.cumsum(sizes)[:-1])]
    return Connected(step.input in seen, [*(part in parts for part in range(len(step.state))), *tensors])
