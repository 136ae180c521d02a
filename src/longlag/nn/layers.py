"""Subclasses of torch's recurrent layers that give a call to the engine when that is faster."""

import operator
import sys
from itertools import chain
from typing import Any, get_args

import torch
from torch import nn

from longlag.cell import State
from longlag.errors import LonglagError, unknown
from longlag.models.layers import Engine
from longlag.nn.choice import repays
from longlag.nn.inputs import PLAIN, checked_call
from longlag.nn.run import run_layers
from longlag.nn.small import small_call


class Accelerated(nn.RNNBase):
    """What `LSTM`, `GRU` and `RNN` add to torch's classes.

    After a call, `engine_used` is `"fused"`, `"eager"` or `"torch"`.
    """

    engine: Engine = "auto"
    engine_used: str | None = None

    def __init__(self, *args: Any, engine: Engine = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.engine = checked_engine(engine)

    def forward(self, input: Any, hx: Any = None) -> Any:
        """torch's call: the output and the last state, from a tensor or a `PackedSequence`."""
        # torch.compile leaves torch's recurrent layers uncompiled. Its newest releases do enter a subclass.
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(Accelerated.forward)(self, input, hx)
        # Exporters come in here.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return super().forward(input, hx)
        result, used = self._run(input, hx)
        if used != self.engine_used:
            self.engine_used = used
        if result is not None:
            return result[0], result[1] if self.mode == "LSTM" else result[1][0]
        if isinstance(input, torch.fx.Proxy):  # torch.fx keeps only layers from torch.nn whole by itself
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input, hx), {})
        return super().forward(input, hx)

    def _run(self, input: Any, hx: Any) -> tuple[tuple[Any, State] | None, str]:
        """The output and the parts of the last state, and what computed them.

        None leaves the call to torch's `forward`. So does every wrong argument, so that the error is torch's.
        """
        if not (hasattr(self, "_flat_weights") and hasattr(self, "_update_flat_weights")):
            return None, "torch"  # these private names may change with any release of torch
        call = checked_call(self, input, hx)
        if call is None:
            return None, "torch"
        data, time, batch, first = call
        auto, packed = self.engine == "auto", data is not input
        if auto and not (data.is_cpu and data.dtype is torch.float32):
            return None, "torch"
        small = auto and not repays(self, data, time, batch, packed)
        if (small and packed) or (auto and not small and torch.is_autocast_enabled("cpu")):
            return None, "torch"
        weights = self._weights()
        if small and getattr(weights[0], "dtype", None) is data.dtype:
            return small_call(self, weights, data, time, batch, first), "torch"
        if not all(type(w) in PLAIN and w.dtype is data.dtype and w.device == data.device for w in weights):
            return None, "torch"
        engine: Engine = "fused" if auto else self.engine
        # torch.compile leaves torch's recurrent layers alone, and must leave the engine alone too. A
        # decorator would import the compiler, which takes a second, in programs that never use it.
        run = torch.compiler.disable(run_layers) if "torch._dynamo" in sys.modules else run_layers
        try:
            return run(self, weights, input, first, engine), engine
        except LonglagError:  # no kernel can run here, as under torch.func
            if not auto:
                raise
            return None, "torch"

    def _weights(self) -> list[Any]:
        """The tensors that torch's `forward` would use."""
        # torch's own look for changed weights is slow, and needless if none has changed. A parametrised
        # layer, which has a class of its own, always takes it: each reading of a weight may draw noise.
        plain = type(self) in REPLACEMENTS.values()
        if not (plain and all(map(operator.is_, chain(*self.all_weights), self._flat_weights))):
            self._update_flat_weights()
        return self._flat_weights

    def __prepare_scriptable__(self) -> nn.Module:
        """torch's layer over the same parameters, which `torch.jit.script` compiles in place of this one."""
        kind = next((theirs for theirs, ours in REPLACEMENTS.items() if type(self) is ours), None)
        if kind is None:  # a subclass may compute something else
            return self
        twin = kind.__new__(kind)
        vars(twin).update(vars(self))
        return twin


class LSTM(Accelerated, nn.LSTM):
    """`torch.nn.LSTM`, with one more keyword argument, `engine`."""


class GRU(Accelerated, nn.GRU):
    """`torch.nn.GRU`, with one more keyword argument, `engine`."""


class RNN(Accelerated, nn.RNN):
    """`torch.nn.RNN`, with one more keyword argument, `engine`."""


REPLACEMENTS: dict[type[nn.RNNBase], type[Accelerated]] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def checked_engine(engine: Engine) -> Engine:
    if engine not in get_args(Engine):
        raise unknown("engine", engine, get_args(Engine))
    return engine
