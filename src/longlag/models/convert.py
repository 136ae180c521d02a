"""torch's recurrent layers as longlag stacks."""

import torch
from torch import Tensor, nn

from longlag.errors import LonglagError
from longlag.models.layers import Engine, Recurrent, Stack
from longlag.registry import make_cell

_CELLS = {nn.LSTM: "lstm", nn.GRU: "gru_torch", nn.RNN: "rnn"}


def from_torch(module: nn.RNNBase, engine: Engine = "auto") -> Stack:
    """A stack that computes what a batch-first `nn.LSTM`, `nn.GRU` or `nn.RNN` does, with copied weights.

    Dropout, dtype, device, mode and frozen parameters are kept. `lstm` and `rnn` have one bias, which is
    the sum of torch's two. Raises on what cannot be kept.
    """
    if type(module) not in _CELLS:
        raise LonglagError(f"from_torch takes an nn.LSTM, nn.GRU or nn.RNN, got {type(module).__name__}.")
    refusals = {
        "is time-first; build it with batch_first=True": not module.batch_first,
        "is bidirectional": module.bidirectional,
        "has a projection (proj_size)": module.proj_size,
        "has forward hooks": module._forward_hooks or module._forward_pre_hooks,
    }
    for reason, applies in refusals.items():
        if applies:
            raise LonglagError(f"from_torch cannot keep this {type(module).__name__}: it {reason}.")
    # Drawing weights that are then overwritten must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        layers = [_layer(module, index, engine) for index in range(module.num_layers)]
    return Stack(layers, module.dropout).train(module.training)


def _layer(module: nn.RNNBase, index: int, engine: Engine) -> Recurrent:
    w_input, w_recurrent, *biases = module.all_weights[index]
    options = {"nonlinearity": module.nonlinearity} if isinstance(module, nn.RNN) else {}
    cell = make_cell(_CELLS[type(module)], w_input.shape[1], module.hidden_size, **options).to(w_input)
    sources: dict[str, list[Tensor]] = {"input.weight": [w_input], "recurrent.weight": [w_recurrent]}
    if isinstance(module, nn.GRU):
        sources |= {"input.bias": [*biases[:1]], "recurrent.bias": [*biases[1:]]}
    else:
        sources["input.bias"] = [*biases]
    for name, parameter in cell.named_parameters():
        parameter.detach().copy_(sum((source.detach() for source in sources[name]), torch.zeros(())))
        parameter.requires_grad_(any(source.requires_grad for source in sources[name]))
    return Recurrent(cell, engine)
