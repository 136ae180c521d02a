import copy
import inspect
import itertools
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from longlag import Cell, LonglagError, State, register_cell
from longlag.nested import leaves, map_leaves


@register_cell("module")
class ModuleCell(Cell):
    """Any module with `forward(x, state)`, such as `target=torch.nn.GRUCell` or `torchrecurrent.MGUCell`.

    It is built as `target(input_size, hidden_size, **options)`, and its state starts at zero. It may return
    the new state, a tensor or a tuple whose first part is the output, or a pair of output and new state.
    `project` puts a linear map in front of a module whose input must be as wide as its state. A module that
    takes a `delayed_state` gets the one from `delay` steps before `state`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        target: str = "torch.nn.GRUCell",
        options: dict[str, Any] | None = None,
        project: bool = False,
        delay: int = 1,
    ) -> None:
        super().__init__(input_size, hidden_size)
        if delay < 1:
            raise LonglagError(f"delay must be at least 1, got {delay}.")
        width = hidden_size if project else input_size
        self.input = nn.Linear(input_size, width) if project else nn.Identity()
        self.module = _build(target, width, hidden_size, options or {})
        self.paired, output, state = _example(self.module, width, hidden_size)
        parts = leaves(state)
        places = itertools.count()
        self.layout = map_leaves(lambda _: next(places), state)
        self.count = len(parts)
        names = ["h", "c"][: self.count] if self.count < 3 else [f"s{k}" for k in range(self.count)]
        # An output that is no part of the module's state travels in the cell's, as "y".
        self.output_index = next((k for k, part in enumerate(parts) if part is output), self.count)
        if self.output_index == self.count:
            names, parts = [*names, "y"], [*parts, output]
        self.delayed = "delayed_state" in inspect.signature(self.module.forward).parameters
        if self.delayed:
            names, parts = [*names, "past"], [*parts, parts[0].repeat(1, delay)]
        self.state_names = tuple(names)
        self.output_size = output.shape[-1]
        self.zeros = [(part.shape[1:], None if part.is_floating_point() else part.dtype) for part in parts]

    def initial_state(self, batch_size: int) -> State:
        like = super().initial_state(0)[0]
        return tuple(like.new_zeros(batch_size, *shape, dtype=dtype) for shape, dtype in self.zeros)

    def step(self, x: Tensor, state: State) -> State:
        width = state[0].shape[-1]
        delayed = {"delayed_state": state[-1][:, :width]} if self.delayed else {}
        result = self.module(self.input(x), map_leaves(lambda place: state[place], self.layout), **delayed)
        parts = leaves(result[1] if self.paired else result)
        if self.output_index == self.count:
            parts.append(result[0])
        if self.delayed:
            parts.append(torch.cat([state[-1], state[0]], dim=1)[:, width:])
        return tuple(parts)

    def output(self, x: Tensor, state: State) -> Tensor:
        return state[self.output_index]


def _build(target: str, input_size: int, hidden_size: int, options: dict[str, Any]) -> nn.Module:
    # A console script, unlike `python`, does not look for modules in the working directory.
    local = Path.cwd() / target.partition(".")[0]
    if (local.is_dir() or Path(f"{local}.py").is_file()) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        kind = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise LonglagError(f"Cannot import target {target!r}: {error}. Write it as package.Class.") from error
    if isinstance(kind, type) and issubclass(kind, nn.RNNBase):
        raise LonglagError(f"{target} is a whole layer, not one step. Use a cell, such as torch.nn.GRUCell.")
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise LonglagError(f"target must name a subclass of torch.nn.Module, and {target!r} does not.")
    try:
        return kind(input_size, hidden_size, **options)
    except (TypeError, ValueError) as error:
        hint = "Check cell.options; if the two sizes must be equal, set cell.project=true."
        raise LonglagError(f"Cannot build {target}({input_size}, {hidden_size}): {error} {hint}") from error


@torch.no_grad()
def _example(module: nn.Module, input_size: int, hidden_size: int) -> tuple[bool, Tensor, Any]:
    """Whether the module returns a pair of output and state, and the two, found by feeding results back."""
    module = copy.deepcopy(module).eval()
    for weight in module.parameters():
        weight.add_(0.01)  # or a learned first state that begins at zero would pass for a fixed one
    x, zero = torch.ones(5, input_size), torch.zeros(5, hidden_size)
    name, errors = type(module).__name__, []
    for first, paired in itertools.product([None, zero, *((zero,) * n for n in (2, 1, 3, 4))], (False, True)):
        try:
            result = module(x, first)
            output, state = result if paired else (leaves(result)[0], result)
            again = leaves(module(x, map_leaves(torch.zeros_like, state)))
        except Exception as error:  # a module may refuse a form of state in any way
            errors.append(error)
            continue
        if output.dim() != 2 or any(len(part) != len(x) for part in leaves(state)):
            continue
        if first is None and not all(map(torch.equal, leaves(result), again)):
            raise LonglagError(
                f"{name} does not start from a fixed zero state. Write a Cell with initial_state."
            )
        return paired, output, state
    reason = f" ({type(errors[0]).__name__}: {errors[0]})" if errors else ""
    raise LonglagError(
        f"{name} is not one step of the form forward(x, state) on [batch, ...] tensors{reason}."
    )
