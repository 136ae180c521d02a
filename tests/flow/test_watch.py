"""`watch` and `GradientFlowCallback` in a user's own training."""

import copy
import io
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import wandb
from pytorch_lightning.loggers import WandbLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

import longlag
from longlag.runs.format import FLOW_COLUMNS

LOGGED = {f"gradient_flow/{name}" for name in ("unit", "heat_map", "horizon", "decay_per_step")}


class Model(pl.LightningModule):
    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True), nn.Linear(4, 1)
        self.own = longlag.Recurrent(longlag.make_cell("lstm", 8, 4), "eager")
        self.checkpointed = checkpointed

    def features(self, x):
        return self.own(self.encoder(x)[0].transpose(0, 1))[0]

    def forward(self, x):
        y = checkpoint(self.features, x, use_reentrant=False) if self.checkpointed else self.features(x)
        return self.head(y).float().square().mean()

    def training_step(self, x):
        return self.head(self.features(x)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def train(model, steps=5, autocast=False):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    torch.manual_seed(1)
    for _ in range(steps):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(6, 2, 3))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.randn(6, 2, 3))
    return model.state_dict(), torch.get_rng_state()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["plain", "autocast", "checkpoint", "ddp"])
def test_training_goes_bit_for_bit_as_without(way, tmp_path, request):
    if way == "ddp":
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
    wrap = nn.parallel.DistributedDataParallel if way == "ddp" else lambda model: model
    plain, watched = (wrap(Model(way == "checkpoint")) for _ in range(2))
    watcher = longlag.watch(watched, every=2)
    results = [train(model, autocast=way == "autocast") for model in (plain, watched)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    frame = watcher.frame()
    assert tuple(frame.columns) == FLOW_COLUMNS and list(frame.step.unique()) == [0, 2, 4]
    assert set(frame.layer) == {"encoder.0", "encoder.0_reverse", "encoder.1", "encoder.1_reverse", "own"}


def test_a_profile_is_that_of_the_layer_on_the_call_s_input():
    layer, x = nn.LSTM(3, 4, 2), torch.randn(9, 5, 3)
    watcher = longlag.watch(layer)
    layer(x)
    expected = longlag.lag_profile(layer, x).columns()
    np.testing.assert_equal({name: watcher.frame()[name].to_numpy() for name in expected}, expected)


def test_only_training_calls_of_the_model_itself_count(tmp_path):
    model, x = Model(), torch.randn(6, 2, 3)
    watcher = longlag.watch(model, every=1)
    torch.save(model, io.BytesIO())
    copy.deepcopy(model)(x)
    model.eval()(x)
    assert watcher.frame().empty
    model.train()(x)
    watcher.remove()
    model(x)
    assert set(watcher.frame().step) == {0}
    assert len(watcher.plot(tmp_path / "flow.png").axes[0].lines) == 6 and (tmp_path / "flow.png").is_file()


def test_a_script_that_calls_only_the_parts_is_watched_too():
    model = Model()
    watcher = longlag.watch(model, every=2)
    for _ in range(3):
        model.features(torch.randn(6, 2, 3))
    assert watcher.frame().groupby("step").layer.nunique().to_dict() == {0: 5, 2: 5}


def test_the_charts_join_the_scripts_own_wandb_steps(monkeypatch):
    calls = []
    run = SimpleNamespace(id="a", step=0, log=lambda values, commit: calls.append((set(values), commit)))
    model = Model()
    longlag.watch(model, every=1)
    monkeypatch.setattr(wandb, "run", run)
    monkeypatch.setattr(wandb, "Image", lambda image: image)
    train(model, 1)
    run.step = 1
    train(model, 2)
    sent = LOGGED | {"gradient_flow/step"}, False
    assert calls == [sent, sent, (set(), True), sent]


def test_the_callback_logs_to_the_trainers_wandb_logger(monkeypatch):
    logged = {}
    monkeypatch.setattr(
        WandbLogger, "log_metrics", lambda _, values, step: logged.update({step: set(values)})
    )
    monkeypatch.setattr(WandbLogger, "experiment", SimpleNamespace(name="run", id="a"))

    def fit(*callbacks):
        model, logger = Model(), WandbLogger(mode="disabled")
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            max_steps=3, accumulate_grad_batches=2, logger=logger, callbacks=list(callbacks), **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(6, 6, 2, 3), batch_size=None))
        return model.state_dict(), torch.get_rng_state()

    callback = longlag.GradientFlowCallback(every=2)
    torch.testing.assert_close(fit(callback), fit(), rtol=0, atol=0)
    assert logged == {0: LOGGED, 2: LOGGED}
    assert callback.frame().groupby("step").layer.nunique().to_dict() == {0: 5, 2: 5}


def test_a_model_without_recurrent_layers_is_refused():
    with pytest.raises(longlag.LonglagError, match="holds no"):
        longlag.watch(nn.Linear(2, 2))
