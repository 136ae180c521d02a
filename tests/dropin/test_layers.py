"""`longlag.nn`'s layers beside torch's own, over options and forms of input."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import longlag

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:dropout option")


def drawn(rng, kinds, width, bias):
    """A kind of layer, its options, a form of input, and the batch size."""
    kind, options = rng.choice(kinds)
    options = options | {
        "input_size": width or rng.randint(1, 7),
        "hidden_size": width or rng.randint(3, 9),
        "num_layers": rng.randint(1, 3),
        "bias": bias or rng.random() < 0.6,
        "batch_first": rng.random() < 0.5,
        "dropout": rng.choice([0.0, 0.3]),
        "bidirectional": rng.random() < 0.4,
    }
    return kind, options, rng.choice(["batch", "batch", "unbatched", "packed", "sorted"]), rng.randint(1, 6)


def results(layer, x, hx, lengths, form):
    """Outputs, states, the gradients of everything, and the next random number."""
    torch.manual_seed(1)
    given = x
    if form in ("packed", "sorted"):
        given = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=form == "sorted")
    y, last = layer(given, hx)
    assert type(y) is type(given) and type(last) is (tuple if layer.mode == "LSTM" else torch.Tensor)
    order = list(y[1:]) if isinstance(y, PackedSequence) else []
    outputs = [y.data if order else y, *tree_leaves(last)]
    seeds = [torch.randn(output.shape, dtype=output.dtype) for output in outputs]
    sources = [x, *tree_leaves([] if hx is None else hx), *(w for w in layer.parameters() if w.requires_grad)]
    layout = [torch.tensor([output.is_contiguous() for output in outputs])]
    return [*outputs, *order, *layout, *torch.autograd.grad(outputs, sources, seeds), torch.rand(1)]


def assert_equals_torch(rng, kind, options, form, batch, time, engine, dtype):
    torch.manual_seed(rng.randrange(1000))
    theirs = getattr(nn, kind)(**options, dtype=dtype).train(rng.random() < 0.7)
    ours = getattr(longlag.nn, kind)(**options, dtype=dtype, engine=engine).train(theirs.training)
    ours.load_state_dict(theirs.state_dict())
    sizes = [time] if form == "unbatched" else [batch, time] if options["batch_first"] else [time, batch]
    x = torch.randn(*sizes, options["input_size"], dtype=dtype, requires_grad=True)
    lengths = [rng.randint(1, time) for _ in range(batch)]
    lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
    hx = None
    if rng.random() < 0.6:
        last = theirs(x)[1]
        parts = [torch.randn_like(part).requires_grad_() for part in tree_leaves(last)]
        hx = tuple(parts) if kind == "LSTM" else parts[0]
    found, expected = (results(layer, x, hx, lengths, form) for layer in (ours, theirs))
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return ours.engine_used


KINDS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 2}),
    ("GRU", {}),
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
]


@pytest.mark.parametrize("seed", range(10))
def test_any_options_and_input_give_torchs_results(seed):
    rng = random.Random(seed)
    for _ in range(12):
        case = drawn(rng, KINDS, None, False)
        assert assert_equals_torch(rng, *case, rng.randint(1, 7), "eager", torch.float64) == "eager"


@pytest.mark.parametrize("seed", range(4))
def test_a_few_steps_give_torchs_results(seed):
    rng = random.Random(seed)
    for time in [1] * 40 + [2, 3, 4] * 4:
        assert (
            assert_equals_torch(rng, *drawn(rng, KINDS, None, False), time, "auto", torch.float32) == "torch"
        )


@pytest.mark.parametrize("kind", KINDS[:4], ids=str)
def test_the_kernels_give_torchs_results(kind):
    """The sizes stay the same, since each new one is compiled."""
    rng = random.Random(str(kind))
    for _ in range(12):
        name, options, form, batch = drawn(rng, [kind], 6, True)
        options["num_layers"] = 1 if options["bidirectional"] or kind[1] else options["num_layers"]
        case = name, options, form, batch, rng.randint(1, 19)
        assert assert_equals_torch(rng, *case, "fused", torch.float32) == "fused"


def test_auto_gives_long_sequences_to_the_engine_and_the_rest_to_torch():
    layer, x = longlag.nn.GRU(6, 6), torch.randn(40, 8, 6)
    lopsided = pack_padded_sequence(torch.randn(200, 64, 6), [200] + [1] * 63)
    for given, used in [(x, "fused"), (x[:3], "torch"), (lopsided, "torch"), (x[:, :0], "torch")]:
        layer(given)
        assert layer.engine_used == used
    assert layer.double()(x.double())[0].dtype == torch.float64 and layer.engine_used == "torch"
    assert layer.to("meta", torch.float32)(x.to("meta"))[0].is_meta


def zeros(*shapes, **options):
    return tuple(torch.zeros(shape, **options) for shape in shapes)


def wrong_calls(time, pair):
    x, h = torch.zeros(time, 2, 6), (1, 2, 6)
    state = (lambda *shape, **options: zeros(shape, shape, **options)) if pair else torch.zeros
    packed = pack_padded_sequence(x, [1, time], enforce_sorted=False)
    yield from [(x[..., :5],), (x[0, 0],), (x[None],), (x.double(),), (x.long(),), (x[:0],), (x.tolist(),)]
    yield from [(x, state(*shape)) for shape in [(2, 2, 6), (1, 1, 6), (1, 2, 5), (2, 6)]]
    yield from [(x[:, 0], state(*h)), (x, state(*h, dtype=torch.float64)), (packed, state(1, 1, 6))]
    yield from [(x, torch.zeros(h) if pair else zeros(h, h)), (x, zeros(h)), (x, (torch.zeros(h), None))]
    yield (pack_padded_sequence(x.double(), [time, 1]),)


@pytest.mark.parametrize(("engine", "time"), [("auto", 1), ("auto", 600), ("fused", 3)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_wrong_input_raises_what_torch_raises(kind, engine, time):
    theirs, ours = getattr(nn, kind)(6, 6), getattr(longlag.nn, kind)(6, 6, engine=engine)
    for arguments in wrong_calls(time, kind == "LSTM"):
        errors = []
        for layer in (theirs, ours):
            with pytest.raises(Exception) as caught:
                layer(*arguments)
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("GRU", {"proj_size": 2}), ("LSTM", {"dropout": 2}), ("RNN", {"nonlinearity": "elu"})],
)
def test_a_wrong_option_raises_what_torch_raises(kind, options):
    with pytest.raises(ValueError) as expected:
        getattr(nn, kind)(3, 4, **options)
    with pytest.raises(ValueError) as found:
        getattr(longlag.nn, kind)(3, 4, **options)
    assert str(found.value) == str(expected.value)


def test_an_unknown_engine_is_named():
    with pytest.raises(longlag.LonglagError, match="Did you mean 'fused'"):
        longlag.nn.GRU(3, 4, engine="fuse")


def test_a_seed_gives_torchs_weights_and_the_state_dict_loads_both_ways():
    layers = []
    for library in (nn, longlag.nn):
        torch.manual_seed(0)
        layers.append(library.RNN(3, 4, 2, "relu", False, True, 0.5, True))
    theirs, ours = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())
    assert repr(ours) == repr(theirs) and isinstance(ours, nn.RNN) and not list(ours.children())


@pytest.mark.parametrize("shape", [(30, 1, 6), (30, 6), (1, 1, 6), (1, 6)])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_results_can_be_changed_in_place(kind, shape):
    theirs, x = kind(6, 6), torch.randn(shape)
    ours = longlag.from_torch(theirs, "auto" if len(x) == 1 else "fused")
    gradients = []
    for layer, relu in ((theirs, torch.relu), (ours, torch.relu_)):
        y, state = layer(x)
        loss = relu(y).sum() + relu(tree_leaves(state)[0]).sum()
        gradients.append(torch.autograd.grad(loss, layer.weight_ih_l0))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
