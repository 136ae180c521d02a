"""The contract of a recurrent cell: one step, and nothing about the loop."""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError

State = tuple[Tensor, ...]


class Cell(nn.Module, ABC):
    """One step of a recurrence, in plain PyTorch.

    `step` and `output` must be functions of their arguments and the cell's own parameters, buffers and
    attributes, and must treat each sample by itself. Whatever changes over time belongs in the state.

    `no_decay` names parameters that get no weight decay although they are matrices, such as decay rates.
    """

    state_names: tuple[str, ...] = ("h",)
    no_decay: tuple[str, ...] = ()

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        for name, size in (("input_size", input_size), ("hidden_size", hidden_size)):
            if size < 1:
                raise LonglagError(f"{name} must be at least 1, got {size}.")
        if not isinstance(type(self).state_names, property):
            check_state_names(self)
        self.input_size = input_size
        self.hidden_size = hidden_size
        # A subclass may give `output_size` as a class attribute or a property instead of assigning it.
        if not hasattr(type(self), "output_size"):
            self.output_size = hidden_size

    @abstractmethod
    def step(self, x: Tensor, state: State) -> State:
        """The next state from `x`, `[batch, input]`, and the last state, a tuple of `[batch, ...]`."""

    def output(self, x: Tensor, state: State) -> Tensor:
        """What the layer hands up, `[batch, output_size]`, from the step's input and its new state."""
        return state[0]

    def initial_state(self, batch_size: int) -> State:
        """The state before the first step: zeros of `[batch, hidden]` for each of `state_names`."""
        tensors = itertools.chain(self.parameters(), self.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
        return tuple(like.new_zeros(batch_size, self.hidden_size) for _ in self.state_names)

    def init_for_layer(self, index: int, count: int) -> None:
        """Called once, without gradients, when a run makes this cell layer `index` of `count`."""

    def after_update(self) -> None:
        """Called after each optimizer step, without gradients, to put weights back within bounds."""

    def name_gate(self, name: str, value: Tensor, retains: str | None = None) -> Tensor:
        """Name a value inside `step` for the diagnostics, and return it. Outside them this does nothing.

        `retains` names the part of the state whose old value the gate multiplies, as a forget gate does.
        """
        return value

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """One step's output and new state, with their shapes checked."""
        new = self.step(x, state)
        name = type(self).__name__
        if not isinstance(new, tuple | list) or len(new) != len(state):
            raise LonglagError(
                f"{name}.step must return a tuple with one tensor for each of {self.state_names}, "
                f"got {describe(new)}."
            )
        for part, before, after in zip(self.state_names, state, new, strict=True):
            if not isinstance(after, Tensor) or after.shape != before.shape:
                raise LonglagError(
                    f"{name}.step must keep the shape of state {part!r}: expected {describe(before)}, "
                    f"got {describe(after)}. For another shape, override initial_state."
                )
        y = self.output(x, tuple(new))
        if not isinstance(y, Tensor) or y.shape != (x.shape[0], self.output_size):
            raise LonglagError(
                f"{name}.output must return [batch, output_size] = {[x.shape[0], self.output_size]}, "
                f"got {describe(y)}. Set output_size to match."
            )
        return y, tuple(new)


def check_state_names(cell: Cell) -> None:
    """Refuse names that cannot tell the parts of the state apart, such as `("hidden")` without its comma."""
    names = cell.state_names
    if (isinstance(names, str) and len(names) > 1) or not names or len(set(names)) != len(names):
        raise LonglagError(
            f"{type(cell).__name__}.state_names must be a tuple of distinct names, such as ('h',) or "
            f"('h', 'c'), got {names!r}."
        )


def describe(value: object) -> str:
    """A value's kind and shape, for error messages."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return type(value).__name__
