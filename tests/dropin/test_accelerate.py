"""`accelerate` and `from_torch` on models as people write them, and under torch's other tools."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import longlag

X = torch.randn(32, 4, 6, generator=torch.Generator().manual_seed(0))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Model(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Linear(6, 6), layer or nn.GRU(6, 6, 2), nn.Linear(6, 6)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


def pair(make=Model):
    """torch's model and ours, built alike."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    return models[0], longlag.accelerate(models[1])


def trained(model):
    """The losses of three updates, and the weights after them."""
    torch.manual_seed(1)
    losses = []
    for _ in range(3):
        model.zero_grad()
        losses.append(model(X).square().mean())
        losses[-1].backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0 if weight.grad is None else weight.grad
    return losses, list(model.parameters())


class Doubled(nn.GRU):
    def forward(self, x):
        y, h = super().forward(x)
        return 2 * y, h


class WeightDrop(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.raw = layer, layer.weight_hh_l0
        del layer.weight_hh_l0

    def forward(self, x):
        self.layer.weight_hh_l0 = nn.functional.dropout(self.raw, 0.5, self.training) + 0
        return self.layer(x)


def tied(layer):
    layer.weight_hh_l0 = layer.weight_ih_l0
    layer.weight_hh_l1 = layer.weight_ih_l0
    return layer


def frozen(layer):
    layer.weight_hh_l1.requires_grad_(False)
    return layer


def hooked(layer):
    layer.register_forward_pre_hook(lambda _, arguments: arguments[0].flip(0))
    layer.register_forward_hook(lambda _, __, result: (result[0] + 1, result[1]))
    layer.weight_hh_l0.register_hook(lambda gradient: 3 * gradient)
    return layer


CHANGES = {
    "none": lambda layer: layer,
    "subclass": lambda _: Doubled(6, 6, 2),
    "tied": tied,
    "frozen": frozen,
    "hooks": hooked,
    "weight drop": WeightDrop,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
    "old weight norm": lambda layer: nn.utils.weight_norm(layer, "weight_hh_l0"),
    "spectral norm": lambda layer: nn.utils.parametrizations.spectral_norm(layer, "weight_hh_l0"),
    "random": lambda layer: parametrize.register_parametrization(layer, "weight_hh_l0", nn.Dropout(0.5)),
}


def engines_used(model):
    return [layer.engine_used for layer in model.modules() if isinstance(layer, nn.RNNBase)]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_trains_as_it_did(change):
    theirs, ours = pair(lambda: Model(CHANGES[change](nn.GRU(6, 6, 2, dropout=0.2))))
    assert_close(trained(ours), trained(theirs))
    assert engines_used(ours) == ["fused"] and list(ours.state_dict()) == list(theirs.state_dict())
    twin = longlag.from_torch(theirs)
    assert not any(isinstance(layer, longlag.nn.GRU) for layer in theirs.modules())
    assert_close(twin.eval()(X), theirs.eval()(X))
    assert engines_used(twin) == ["fused"]


def test_accelerate_keeps_the_objects_and_from_torch_copies_them():
    model = Model()
    layer, weights, stream = model.rnn, list(model.parameters()), torch.get_rng_state()
    twin = longlag.from_torch(model, "eager")
    assert longlag.accelerate(longlag.accelerate(model)) is model and model.rnn is layer
    assert type(layer) is type(twin.rnn) is longlag.nn.GRU and (layer.engine, twin.rnn.engine) == (
        "auto",
        "eager",
    )
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert (
        not set(map(id, twin.parameters())) & set(map(id, weights)) and twin.head.weight is twin.embed.weight
    )
    assert torch.equal(stream, torch.get_rng_state())


def test_the_state_of_a_converted_lstm_is_torchs():
    theirs = nn.LSTM(6, 5, 2)
    assert_close(longlag.from_torch(theirs, "eager")(X), theirs(X))


def test_what_cannot_be_accelerated_is_said():
    with pytest.warns(UserWarning, match="holds no nn.LSTM"):
        longlag.accelerate(nn.LSTMCell(3, 4))
    with pytest.raises(longlag.LonglagError, match="got OrderedDict"):
        longlag.from_torch(Model().state_dict())


def test_a_parametrisation_can_be_removed_afterwards():
    theirs, ours = pair(lambda: nn.utils.parametrizations.weight_norm(nn.GRU(6, 6), "weight_hh_l0"))
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(ours) is longlag.nn.GRU
    assert_close(ours(X), theirs(X))


@pytest.mark.parametrize("kind", [nn.GRU, Doubled])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_used_model_has_weights_of_its_own(kind, clone):
    theirs, ours = pair(lambda: Model(kind(6, 6)))
    ours(X)
    twin = clone(ours)
    trained(ours)
    assert_close(twin.double().float()(X), theirs(X))
    assert type(twin.rnn) is type(ours.rnn) and engines_used(twin) == ["fused"]


def penalty(model):
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model.rnn.weight_hh_l0)


def halved(model):
    weights = {name: weight / 2 for name, weight in model.named_parameters()}
    y = torch.func.functional_call(model, weights, X)
    return y, model(X), torch.autograd.grad(y.sum(), model.rnn.weight_hh_l0)


def checkpointed(model):
    return torch.autograd.grad(checkpoint(model, X, use_reentrant=False).sum(), model.rnn.weight_hh_l0)


def threaded(model):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda scale: model(scale * X), range(9)))


def reloaded(model):
    model(X)
    model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()}, assign=True)
    model.rnn.weight_hh_l0.data.mul_(0.5)
    return model(X)


def swapped(model):
    """Recipes for weight drop and meta-learning write to this list of torch's."""
    model.rnn._flat_weights[1] = 0.5 * model.rnn.weight_hh_l0
    return model(X)


def compiled(model):
    run = torch.compile(model, backend="aot_eager")
    return [run(X[:time]) for time in (1, 3, 25)], trained(run)


USES = {
    "swapped weights": (swapped, "fused"),
    "double backward": (penalty, "fused"),
    "functional_call": (halved, "fused"),
    "checkpoint": (checkpointed, "fused"),
    "threads": (threaded, "fused"),
    "new weights": (reloaded, "fused"),
    "inference mode": (torch.inference_mode()(lambda model: model(X)), "fused"),
    "autocast": (torch.autocast("cpu")(lambda model: model(X)), "torch"),
    "autocast, one step": (torch.autocast("cpu")(lambda model: model(X[:1])), "torch"),
    "func.grad": (lambda model: torch.func.grad(lambda x: model(x).sum())(X), "torch"),
    "func.jvp": (lambda model: torch.func.jvp(model, (X,), (X,)), "torch"),
    "fx": (lambda model: torch.fx.symbolic_trace(model)(X), "fused"),
    "compile": (compiled, "fused"),
}


@pytest.mark.parametrize("use", USES)
def test_torchs_tools_give_what_they_give_with_torchs_layer(use):
    (theirs, ours), (run, used) = pair(), USES[use]
    assert_close(run(ours), run(theirs))
    assert engines_used(ours) == [used]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_exported_programs_are_torchs(kind):
    theirs, ours = pair(lambda: Model(kind(6, 6)).eval())
    programs = [torch.export.export(model, (X,)) for model in (theirs, ours)]
    assert [str(program.graph) for program in programs] == [str(programs[0].graph)] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_torchscript_programs_are_torchs(kind):
    theirs, ours = pair(lambda: Model(kind(6, 6)).eval())
    for convert in (lambda model: torch.jit.trace(model, X), torch.jit.script):
        file = io.BytesIO()
        torch.jit.save(convert(ours), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        assert torch.equal(loaded(X[:7]), theirs(X[:7])) and f"aten::{kind.__name__.lower()}" in str(
            loaded.inlined_graph
        )


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_ddp_sees_every_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    theirs, ours = pair()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_close(trained(nn.parallel.DistributedDataParallel(ours)), trained(theirs))
    finally:
        torch.distributed.destroy_process_group()
    assert engines_used(ours) == ["fused"]


@pytest.mark.parametrize("name", ["_flat_weights", "_update_flat_weights"])
def test_torchs_own_forward_runs_if_torch_renames_its_list_of_weights(monkeypatch, name):
    for kind in (nn.RNNBase, nn.GRU):
        for function in filter(inspect.isfunction, list(vars(kind).values())):
            code = function.__code__
            names = tuple("_renamed" if used == name else used for used in code.co_names)
            monkeypatch.setattr(function, "__code__", code.replace(co_names=names))
    if hasattr(nn.RNNBase, name):
        monkeypatch.setattr(nn.RNNBase, "_renamed", getattr(nn.RNNBase, name), raising=False)
        monkeypatch.delattr(nn.RNNBase, name)
    layer = nn.GRU(6, 5)
    expected = layer(X)
    assert not hasattr(layer, name)
    assert_close(longlag.accelerate(layer, engine="eager")(X), expected)
    assert layer.engine_used == "torch"
