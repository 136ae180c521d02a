"""Makes the recurrent layers of a model's copy report to the probe, while all else in it runs as written."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, cycle
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from longlag.cell import Cell, State, describe
from longlag.errors import LonglagError
from longlag.flow.network.calls import Calls, Place
from longlag.flow.precision import widened, without_promotion
from longlag.models.layers import Lengths, Recurrent, Stack
from longlag.models.network import Network
from longlag.models.torch_cells import cell_over
from longlag.nested import map_leaves
from longlag.nn.inputs import checked_call
from longlag.nn.layers import REPLACEMENTS
from longlag.nn.run import run_cells

_BASES = {Recurrent, *REPLACEMENTS, *REPLACEMENTS.values()}


def take_over(model: nn.Module, calls: Calls, prefix: str = "", taps: bool = True) -> set[str]:
    """Change `model` for good. Gives a set that fills with the paths of the layers that are called.

    `prefix` is the model's own path in a larger one. `taps` also records the inputs of blocks.
    """
    names: dict[nn.Module, list[str]] = {}
    reversed_ones, entered = set(), set[str]()
    for path, module in model.named_modules():
        whole = ".".join(filter(None, (prefix, path)))
        inside = f"{whole}.layers." if whole else ""
        if isinstance(module, Stack):
            for index, layer in enumerate(module):
                names.setdefault(layer, []).append(f"{inside}{index}")
        elif isinstance(module, Network):
            for name, mixer in module.named_mixers():
                names.setdefault(mixer, []).append(inside + name)
                reversed_ones |= {mixer} if name.endswith("_reverse") else set()
            for index, block in enumerate(module.layers if taps and module.records_input else ()):
                block.register_forward_pre_hook(partial(_tap, calls, f"{inside}{index}"))
        elif isinstance(module, Recurrent | nn.RNNBase):
            module.register_forward_pre_hook(lambda *_, path=path: entered.add(path))
            if isinstance(module, Recurrent):
                # A Stack may hold one layer several times, and each of its calls then has a name of its own.
                own = [
                    Place(name, path, module in reversed_ones, eager=module.engine == "eager")
                    for name in names.get(module, [whole or "0"])
                ]
                places = cycle(own)
                _replace_forward(module, partial(_run_recurrent, calls, places, module))
            else:
                _replace_forward(module, partial(_run_torch, calls, whole, path, {}, module))
    return entered


def _replace_forward(layer: nn.Module, run: Callable[..., Any]) -> None:
    """Put `run` in the place of the base class's `forward`, so that a subclass's own still runs around it."""

    def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return without_promotion(partial(run, *args, **kwargs))

    kind = type(layer)
    if base := next((base for base in kind.__mro__ if base in _BASES), None):
        probed = type(kind.__name__, (base,), {"forward": forward})
        layer.__class__ = probed if kind is base else type(kind.__name__, (kind, probed), {})


def _tap(calls: Calls, name: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x, state, lengths = args
    return without_promotion(partial(calls.tap, name, x, lengths)), state, lengths


def _run_recurrent(
    calls: Calls,
    places: Iterator[Place],
    layer: Recurrent,
    x: Tensor,
    state: State | None = None,
    lengths: Lengths = None,
) -> tuple[Tensor, State]:
    first, checked = layer.checked(x, state, lengths)
    return calls.run(next(places), layer.cell, x, first, checked, state is not None)


def _run_torch(
    calls: Calls,
    name: str,
    path: str,
    cells: dict[tuple[int, ...], Cell],
    layer: nn.RNNBase,
    input: Any,
    hx: Any = None,
) -> Any:
    input, hx = map_leaves(lambda value: widened(value) if isinstance(value, Tensor) else value, (input, hx))
    if (call := checked_call(layer, input, hx)) is None or not call[0].is_floating_point():
        given = "" if hx is None else f" with {describe(hx)} as its state"
        raise LonglagError(f"{layer} cannot take {describe(input)}{given}.")
    # A packed batch is sorted by length, and results are wanted in the caller's order.
    eager, packed = getattr(layer, "engine", None) == "eager", isinstance(input, PackedSequence)
    unsort, sort = (input.unsorted_indices, input.sorted_indices) if packed else (None, None)

    def run_cell(
        index: int, weights: Sequence[Tensor], x: Tensor, state: State, lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        if (key := tuple(map(id, weights))) not in cells:
            cells[key] = cell_over(layer.mode, weights).eval()
        depth, reverse = divmod(index, 1 + layer.bidirectional)
        place = Place(f"{name}.{depth}".lstrip(".") + "_reverse" * reverse, path, bool(reverse), depth, eager)
        first = tuple(_rows(part, unsort) for part in state) or cells[key].initial_state(len(x))
        lengths = None if lengths is None else _rows(lengths.to(x.device), unsort)
        y, last = calls.run(place, cells[key], _rows(x, unsort), first, lengths, bool(state))
        return _rows(y, sort), tuple(_rows(part, sort) for part in last)

    output, state = run_cells(layer, list(chain(*layer.all_weights)), input, call[3], run_cell)
    return output, state if layer.mode == "LSTM" else state[0]


def _rows(values: Tensor, order: Tensor | None) -> Tensor:
    return values if order is None else values.index_select(0, order)
