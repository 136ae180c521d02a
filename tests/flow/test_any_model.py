"""Models that longlag did not write, beside float64 loops over torch's own cells."""

import copy
import math
import random
import threading

import pytest
import torch
from flow.specimens import Linear, assert_same, last_step, sequences, stock
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import longlag
from longlag import LonglagError, Recurrent, Stack, gradient_flow, lag_profile
from longlag.flow.lags import unit_loss


class Unrolled:
    """Runs torch's layers a sample and a step at a time, and adds a zero to each state that is handed on."""

    def __init__(self):
        self.zeros = {}

    def __call__(self, name, layer, x, lengths=None, hx=None):
        """`x` is `[batch, time, input]`. Gives the outputs and the parts of the last state."""
        lengths, last = lengths or [x.shape[1]] * len(x), []
        for depth in range(layer.num_layers):
            outputs = []
            for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
                first = hx and [part[len(last)] for part in hx]
                y, state = self.direction(f"{name}{depth}{suffix}", layer, len(last), x, lengths, first)
                outputs.append(y)
                last.append(state)
            x = torch.cat(outputs, 2)
        return x, [torch.stack(parts) for parts in zip(*last, strict=True)]

    def direction(self, name, layer, index, x, lengths, first):
        weights, width = layer.all_weights[index], layer.proj_size or layer.hidden_size
        widths = {"h": width, "c": layer.hidden_size} if layer.mode == "LSTM" else {"h": width}
        zeros = [x.new_zeros(*x.shape[:2], n, requires_grad=True) for n in widths.values()]
        self.zeros |= {(name, part): (zero, lengths) for part, zero in zip(widths, zeros, strict=True)}
        y, ends = x.new_zeros(*x.shape[:2], width), []
        for b, length in enumerate(lengths):
            state = [part[b][None, None] for part in first or [zero.detach()[:, 0] for zero in zeros]]
            for t in range(length)[:: -1 if "reverse" in name else 1]:
                given = state if layer.mode == "LSTM" else state[0]
                step = getattr(torch, layer.mode.lower())
                _, *state = step(x[b, t][None, None], given, weights, layer.bias, 1, 0.0, False, False, True)
                state = [part + zero[b, t] for part, zero in zip(state, zeros, strict=True)]
                y[b, t] = state[0][0, 0]
            ends.append([part[0, 0] for part in state])
        return y, [torch.stack(parts) for parts in zip(*ends, strict=True)]

    def flow(self, loss):
        loss.sum().backward()
        found = {}
        for key, (zero, lengths) in self.zeros.items():
            padding = torch.arange(zero.shape[1]) >= torch.tensor(lengths)[:, None]
            found[key] = zero.grad.norm(dim=2).log10().masked_fill(padding, math.nan)
        return found


@pytest.mark.parametrize("seed", range(24))
def test_a_layer_of_torchs_with_any_options_and_input(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    kind = getattr(draw.choice([nn, longlag.nn]), ("LSTM", "GRU", "RNN")[seed % 3])
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    extra = [{"proj_size": draw.choice([0, 2])}, {}, {"nonlinearity": draw.choice(["tanh", "relu"])}][
        seed % 3
    ]
    layer = kind(3, 5, num_layers=2, dropout=0.5, **options, **extra)
    x, lengths = torch.randn(3, 6, 3), draw.choice([None, [2, 6, 4]])
    widths = [layer.proj_size or 5, 5][: 1 + (layer.mode == "LSTM")]
    hx = draw.choice([None, [torch.randn(2 + 2 * layer.bidirectional, 3, n) for n in widths]])

    def score(y, state):
        return y.sin().sum((1, 2)) + sum(part.cos().sum((0, 2)) for part in state)

    def loss(output):
        y, state = output
        y = pad_packed_sequence(y, True)[0] if lengths else y if layer.batch_first else y.transpose(0, 1)
        return score(y, state if layer.mode == "LSTM" else [state])

    given = x if layer.batch_first else x.transpose(0, 1)
    given = pack_padded_sequence(x, lengths, True, False) if lengths else given
    found = gradient_flow(layer, given, loss, state=hx and (tuple(hx) if layer.mode == "LSTM" else hx[0]))
    loop = Unrolled()
    wide = copy.deepcopy(layer).double(), x.double(), lengths, hx and [part.double() for part in hx]
    assert_same(found.log10_norm, loop.flow(score(*loop("", *wide))))


class Residual(nn.Module):
    """Tokens to classes, through skips, norms, both layouts, a packed batch and a layer used twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 2)
        self.encoder = nn.LSTM(4, 2, 2, bidirectional=True, dropout=0.3)
        self.shared = nn.GRU(4, 4, batch_first=True)
        self.lock, self.calls = threading.Lock(), []

    def forward(self, tokens, lengths):
        self.calls.append(len(tokens))
        x = self.embedding(tokens)
        y, (h, _) = self.encoder(pack_padded_sequence(self.norm(x), lengths, True, False))
        x = x + pad_packed_sequence(y, True)[0].float()
        y, _ = self.shared(x, torch.cat([h[-2], h[-1]], 1)[None])
        y += x
        return {"logits": self.head(self.shared(self.norm(y))[1][0] + y.mean(1))}

    def by_hand(self, loop, x, lengths):
        y, (h, _) = loop("encoder.", self.encoder, self.norm(x), lengths)
        x = x + y
        y = x + loop("shared.", self.shared, x, hx=[torch.cat([h[-2], h[-1]], 1)[None]])[0]
        return self.head(loop("again.", self.shared, self.norm(y))[1][0][0] + y.mean(1))


@pytest.fixture
def residual():
    torch.manual_seed(0)
    model, wide, tokens = Residual(), Residual().double(), torch.randint(7, (3, 9))
    wide.load_state_dict(model.state_dict())
    return model, wide, tokens, [9, 4, 7]


def entropy(output):
    return nn.functional.cross_entropy(output["logits"], torch.tensor([0, 1, 1]), reduction="none")


def test_a_residual_model_equals_a_hand_unrolled_loop(residual):
    model, wide, tokens, lengths = residual
    loop, x = Unrolled(), wide.embedding(tokens)
    x.retain_grad()
    expected = loop.flow(entropy({"logits": wide.by_hand(loop, x, lengths)}))
    expected["shared.0#2", "h"] = expected.pop(("again.0", "h"))
    assert_same(gradient_flow(model, (tokens, lengths), entropy).log10_norm, expected)
    assert_same(longlag.input_gradient(model, tokens, entropy, lengths).values, x.grad)
    parts = longlag.weight_gradient(model, tokens, entropy, lengths)
    whole = {name: w.grad for name, w in wide.named_parameters() if name.startswith(("encoder", "shared"))}
    assert_same({name: part.sum(0) for name, part in parts.items()}, whole)


def test_the_model_is_left_as_it_was(residual):
    model, _, tokens, lengths = residual
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for measure in lag_profile, longlag.gate_values, longlag.retention, longlag.truncation:
        assert measure(model, (tokens, lengths))
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, stream), rtol=0, atol=0)
    assert type(model.encoder) is nn.LSTM and model.training and not model.calls
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_a_stack_with_its_own_forward_is_probed_as_that_network():
    class Skipping(Stack):
        def forward(self, x):
            for layer in self:
                x = x + layer(x.flip(1))[0]
            return x, None

    model, x = Skipping([Recurrent(Linear(0.5)), Recurrent(Linear(0.0))]), sequences(2, 6, 1)
    found = gradient_flow(model, x, last_step).log10_norm
    # The top layer's last step is the first of the layer below, and the skip brings the gradient to its last.
    expected = 0.5 ** torch.arange(5.0, -1, -1) + torch.eye(6)[0]
    assert_same(found["0", "h"][0], expected.double().log10())
    mask = torch.arange(6).expand(2, -1) == 2
    at_step_2 = gradient_flow(model, x, lambda y: unit_loss(y[:, 2])).log10_norm["0", "h"]
    assert_same(
        torch.tensor(lag_profile(model, x, mask).bands["unit", "0", "h"].median), at_step_2[0, :3].flip(0)
    )
    with pytest.raises(LonglagError, match="no argument 'lengths'"):
        gradient_flow(model, x, last_step, [6, 6])


def test_a_subclass_of_a_layer_runs_its_own_code_or_is_refused():
    class Doubling(Recurrent):
        def forward(self, x):
            return 2 * super().forward(x)[0], None

    class Hidden(nn.GRU):
        def forward(self, x):
            return nn.GRU.forward(self, x)

    found = gradient_flow(Doubling(Linear(0.5)), sequences(1, 3, 1), last_step).log10_norm["0", "h"]
    assert_same(10 ** found[0], torch.tensor([0.5, 1, 2]))
    with pytest.raises(LonglagError, match=r"super\(\).forward"):
        gradient_flow(Hidden(3, 2), sequences(2, 3), lambda output: output[1].sum((0, 2)))


class Around(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.run(self, x)


def test_length_does_not_underflow_the_gradient_between_layers():
    def forward(self, x):
        return self.top(3 * self.low(x)[0].float())[0]

    model = Around(forward, low=Recurrent(Linear(0.0)), top=Recurrent(Linear(0.1)))
    found = gradient_flow(model, sequences(2, 900, 1), last_step).log10_norm["low", "h"]
    assert_same(found[0], torch.arange(-899.0, 1).double() + math.log10(3))


def test_what_underflows_in_a_models_own_loop_is_nan_and_not_zero():
    def forward(self, x):
        h = 0
        for y in self.layer(x)[0].unbind(1):
            h = 0.01 * h + y
        return h

    model = Around(forward, layer=Recurrent(Linear(0.0)))
    found = gradient_flow(model, sequences(1, 200, 1), lambda h: h[:, 0]).log10_norm["layer", "h"][0]
    assert found[:50].isnan().all()
    assert_same(found[70:], -2 * torch.arange(129.0, -1, -1))


def test_a_layer_that_is_run_in_pieces_reads_as_one_run():
    def forward(self, x):
        state, outputs = None, []
        for piece in x.split([3, 1, 1, 4], 1):
            y, state = self.layer(piece, state)
            outputs.append(y)
        return torch.cat(outputs, 1)

    layer, x = nn.LSTM(3, 4, 2, batch_first=True), sequences(2, 9)
    pieces, whole = Around(forward, layer=layer), Around(lambda self, x: self.layer(x)[0], layer=layer)
    for measure in (
        lambda model: gradient_flow(model, x, last_step).log10_norm,
        lambda model: lag_profile(model, x).whole,
        lambda model: longlag.weight_gradient(model, x, last_step),
        lambda model: longlag.gate_values(model, x)["layer.1", "f"].values,
    ):
        assert_same(measure(pieces), measure(whole))
    with pytest.raises(LonglagError, match="in pieces"):
        longlag.lyapunov_spectrum(pieces, x, 1)


LAYOUTS = {
    "batch first": lambda y: y,
    "time first": lambda y: (y.transpose(0, 1), None),
    "flat": lambda y: y.flatten(0, 1),
    "flat by time": lambda y: y.transpose(0, 1).flatten(0, 1),
    "last step": lambda y: y[:, -1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("time", [4, 7])
def test_the_lag_profile_finds_the_last_step_in_any_output(layout, time):
    inner, x = stock("gru"), sequences(4, time)
    model = Around(lambda self, x: LAYOUTS[layout](self.inner(x)[0]), inner=inner)
    assert_same(lag_profile(model, x).whole, lag_profile(inner, x).whole)


@pytest.mark.parametrize("time", [4, 7])
def test_each_measurement_of_a_time_first_layer_equals_that_of_a_stack(time):
    torch.manual_seed(0)
    layer, x = nn.LSTM(3, 4, 2).double(), sequences(4, time)
    stack = Stack(Recurrent(longlag.nn.stock_cell(layer, k), "eager") for k in range(2))
    lengths = torch.tensor([time, 2, 3, time])
    mask = torch.arange(time) < lengths[:, None]

    def measure(model, x, loss):
        omega = longlag.pascanu(model, x, loss, lengths)
        return [
            lag_profile(model, x, mask, lambda y: y.square().sum(1)).bands,
            longlag.retention(model, x, mask),
            longlag.truncation(model, x, mask).log10_error,
            longlag.input_gradient(model, x, loss, lengths).log10_norm,
            longlag.lyapunov_spectrum(model, x, 3, lengths),
            longlag.jacobian_norm(model, x, lengths),
            longlag.jacobian_eigenvalues(model, x, lengths),
            omega,
            torch.autograd.grad(omega, layer.weight_hh_l0),
        ]

    expected = measure(stack, x, lambda y: y.sum((1, 2)))
    assert_same(measure(layer, x.transpose(0, 1), lambda output: output[0].sum((0, 2))), expected)


def test_lags_of_a_reverse_layer_count_from_where_it_ends():
    layer, x, lengths = nn.GRU(3, 4, bidirectional=True, batch_first=True), sequences(1, 8), [6]
    profile = lag_profile(layer, x, torch.arange(8)[None] == 5)
    flow = gradient_flow(layer, x, lambda output: unit_loss(output[1].transpose(0, 1)), lengths).log10_norm
    assert_same(torch.tensor(profile.bands["unit", "0", "h"].median), flow["0", "h"][0, :6].flip(0))
    assert_same(torch.tensor(profile.bands["unit", "0_reverse", "h"].median), flow["0_reverse", "h"][0, :6])


def test_a_loss_on_the_outputs_alone_suits_a_layer_by_itself():
    layer, x = longlag.from_torch(nn.LSTM(3, 4, batch_first=True)), sequences(2, 5)
    expected = gradient_flow(layer, x, lambda output: last_step(output[0])).log10_norm
    assert_same(gradient_flow(layer, x, last_step).log10_norm, expected)
    single = gradient_flow(layer, x[0], lambda output: output[0][-1].sum()).log10_norm
    assert_same(single, {key: norms[:1] for key, norms in expected.items()})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weights_that_are_computed_keep_their_gradient(normalise):
    layer, x = normalise(nn.GRU(3, 4).double(), "weight_hh_l0"), sequences(5, 2)
    parts = longlag.weight_gradient(layer, x, lambda output: output[1].sum((0, 2)))
    layer(x)[1].sum().backward()
    assert_same(
        {name: part.sum(0) for name, part in parts.items()}, {n: w.grad for n, w in layer.named_parameters()}
    )


def test_activation_checkpointing_changes_nothing_and_a_frozen_layer_has_no_entry():
    def both(self, x):
        return self.top(self.low(x)[0].sin())[0].exp()

    def frozen(self, x):
        with torch.no_grad():
            x = self.low(x)[0].sin()
        return self.top(x)[0].exp()

    def flow(forward):
        return gradient_flow(Around(forward, **layers), sequences(2, 5), last_step).log10_norm

    layers = {"low": nn.GRU(3, 3, batch_first=True), "top": nn.GRU(3, 3, batch_first=True)}
    assert_same(flow(lambda self, x: checkpoint(both, self, x, use_reentrant=False)), flow(both))
    assert_same(flow(frozen), {("top.0", "h"): flow(both)["top.0", "h"]})
