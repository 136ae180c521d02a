"""What can be wrong with a cell before it has taken a step."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn

from longlag.cell import Cell, check_state_names, describe
from longlag.checks.lines import Line, LineLog
from longlag.checks.trials import Fault
from longlag.nested import leaves

_METHODS = {"step": ("x", "state"), "output": ("x", "state"), "initial_state": ("batch_size",)}


def constructed(make: Callable[[], Cell]) -> Cell:
    """The cell that `make` gives, if its methods can be called and training would reach its weights."""
    cell = make()
    if not isinstance(cell, Cell):
        raise Fault(f"Expected a longlag.Cell, got {describe(cell)}.", None)
    if not hasattr(cell, "hidden_size"):
        raise Fault("The constructor must call super().__init__(input_size, hidden_size).", None)
    check_state_names(cell)
    for name, arguments in _METHODS.items():
        method = getattr(cell, name)
        try:
            inspect.signature(method).bind(*arguments)
        except TypeError:
            line = Line(method.__code__.co_filename, method.__code__.co_firstlineno)
            raise Fault(f"{name} must take (self, {', '.join(arguments)}).", line) from None
    for module in cell.modules():
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            if module._forward_pre_hooks and isinstance(value, Tensor) and not value.is_leaf:
                setattr(module, name, value.detach())  # the hook, as of weight_norm, computes it anew
            elif not name.startswith(("_parameters", "_buffers", "_modules")) and (why := _lost(cell, value)):
                raise Fault(f"{type(module).__name__}.{name} {why}", _assignment(make, module, name))
    return cell


def _lost(cell: Cell, attribute: object) -> str | None:
    """Why training would not move the weights in an attribute."""
    known = set(map(id, cell.parameters()))
    for value in leaves(attribute):
        if isinstance(value, Tensor) and not value.is_leaf:
            return (
                "is computed from a parameter once, so it would not follow training. "
                "Compute it in step, or wrap the result in nn.Parameter."
            )
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(w, Tensor) and w.requires_grad and id(w) not in known for w in weights):
            return (
                "holds weights that are not registered, so they would not be trained or saved. "
                "Use nn.Parameter, nn.ParameterList or nn.ModuleList."
            )
    return None


def _assignment(make: Callable[[], Cell], module: nn.Module, name: str) -> Line | None:
    """The line at which a module of this type gets the attribute, found by building the cell again."""

    def has(variables: dict[str, object]) -> bool:
        own = [value for value in variables.values() if type(value) is type(module)]
        return any(name in vars(value) or name in vars(value).get("_buffers", ()) for value in own)

    return LineLog(make, nn.Module(), until=has).reached
