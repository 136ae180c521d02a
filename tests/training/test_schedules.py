"""Optimizers, parameter groups, schedules, the curriculum and `init_from`, against plain PyTorch."""

import math
import shutil

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from training.harness import assert_same_run, column_of, config_of, result_of, train, weights_of

from longlag import LonglagError
from longlag.cli import main
from longlag.training import load_run
from longlag.training.setup import set_up
from longlag.training.unused_settings import unused_settings
from longlag.training.updates.optimizers import without_decay

PLAIN = ["trainer.log_every_n_steps=1", "trainer.gradient_clip_val=0", "probe.enabled=false"]
BOUNDED = """
import torch
from torch import nn
from longlag import Cell, register_cell

@register_cell("bounded")
class Bounded(Cell):
    no_decay = ("rates",)

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.input, self.norm = nn.Linear(input_size, hidden_size), nn.LayerNorm([1, hidden_size])
        self.rates, self.flagged, self.gate_bias, self.matrix = (
            nn.Parameter(torch.rand(1, hidden_size)) for _ in range(4)
        )
        self.flagged._no_weight_decay = True

    def step(self, x, state):
        drive = self.norm(self.input(x)[:, None])[:, 0] * self.flagged * self.matrix + self.gate_bias
        return (torch.tanh(self.rates * state[0] + drive),)

    def after_update(self):
        self.rates.clamp_(max=0.25)
"""


def assert_as_a_plain_loop(path, overrides, make, after_step=None, task_at=None):
    """`make(model)` gives the optimizer. Returns the first group's rate at each step."""
    assert train(path, *PLAIN, *overrides)["status"] == "finished"
    setup, rates = set_up(config_of(*overrides)), []
    optimizer = make(setup.model)
    for step in range(12):
        task = task_at(setup.task, step) if task_at else setup.task
        batch = task.batch("train", 0, step)
        optimizer.zero_grad()
        task.loss(setup.model(batch.inputs), batch.targets)[batch.mask].mean().backward()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if after_step:
            after_step(setup.model, optimizer, step + 1)
    expected = {f"model.{name}": value for name, value in setup.model.state_dict().items()}
    torch.testing.assert_close(weights_of(path), expected, rtol=1e-4, atol=1e-5)
    return rates


@pytest.mark.parametrize(
    ("overrides", "warmup", "then"),
    [
        ("scheduler=cosine scheduler.warmup=0.25", 3, lambda o: lr_scheduler.CosineAnnealingLR(o, 9)),
        (
            "scheduler=linear scheduler.steps=8 scheduler.final_factor=0.1",
            0,
            lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 8),
        ),
        ("scheduler.warmup=4", 4, lambda o: lr_scheduler.ConstantLR(o, 1)),
        (
            "scheduler._target_=torch.optim.lr_scheduler.StepLR scheduler.step_size=3 scheduler.warmup=2",
            2,
            lambda o: lr_scheduler.StepLR(o, 3),
        ),
    ],
)
def test_a_schedule_gives_the_rates_of_torchs_own(tmp_path, overrides, warmup, then):
    dummy = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler, expected = then(dummy), [0.5 * step / warmup for step in range(1, warmup + 1)]
    while len(expected) < 13:
        expected.append(dummy.param_groups[0]["lr"])
        dummy.step()
        scheduler.step()
    assert_as_a_plain_loop(
        tmp_path,
        ["optimizer=sgd", "optimizer.lr=0.5", *overrides.split()],
        lambda model: torch.optim.SGD(model.parameters(), expected[0]),
        lambda _, optimizer, step: optimizer.param_groups[0].update(lr=expected[step]),
    )
    assert list(column_of(tmp_path, "train/lr").values()) == pytest.approx(expected[:12])


def test_a_plateau_on_another_metric_than_a_loss_needs_its_direction():
    with pytest.raises(LonglagError, match=r"scheduler\.mode=max or min"):
        config_of("scheduler=plateau", "scheduler.monitor=val/accuracy")


def test_a_plateau_lowers_the_rate_and_an_extended_run_remembers_it(tmp_path):
    overrides = [
        "scheduler=plateau",
        "scheduler.patience=0",
        "scheduler.threshold=0.99",
        "scheduler.warmup=3",
    ]
    overrides += ["trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    train(tmp_path / "whole", *overrides)
    factors = [1 / 3, 2 / 3, 1, 1, 1, 1, 1 / 2, 1 / 2, 1 / 4, 1 / 4, 1 / 8, 1 / 8]
    assert list(column_of(tmp_path / "whole", "train/lr").values()) == pytest.approx(
        [0.003 * f for f in factors]
    )
    for steps in (6, 9, 12):
        train(tmp_path / "parts", *overrides, f"trainer.max_steps={steps}")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("schedule", ["scheduler=cosine", "scheduler.warmup=0.5"])
def test_a_schedule_that_follows_the_runs_length_is_not_extended(tmp_path, schedule):
    train(tmp_path / "refused", schedule, "trainer.max_steps=6")
    with pytest.raises(LonglagError, match=r"init_from=.*scheduler\.steps"):
        train(tmp_path / "refused", schedule)
    assert result_of(tmp_path / "refused")["status"] == "finished"
    train(tmp_path / "whole", schedule, "scheduler.steps=12")
    for steps in (5, 12):
        train(tmp_path / "parts", schedule, "scheduler.steps=12", f"trainer.max_steps={steps}")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_an_optimizer_by_target_keeps_its_own_defaults_and_takes_groups(tmp_path):
    def make(model):
        groups = [{"params": model.stack.parameters()}, {"params": model.readout.parameters(), "lr": 0.2}]
        return torch.optim.Adagrad(groups, 0.003)

    group = ["optimizer.groups.top.match=readout.*", "optimizer.groups.top.lr=0.2"]
    assert_as_a_plain_loop(tmp_path, ["optimizer._target_=torch.optim.Adagrad", *group], make)
    assert load_run(tmp_path).config["optimizer"]["name"] == "Adagrad"


def test_adamw_decays_only_unmarked_matrices_and_a_cell_hears_of_each_update(add_plugin):
    def make(model):
        cell = model.stack[0].cell
        decayed = [cell.input.weight, cell.matrix, model.readout.weight]
        spared = [p for p in model.parameters() if all(p is not other for other in decayed)]
        return torch.optim.AdamW(
            [{"params": decayed}, {"params": spared, "weight_decay": 0}], 0.003, weight_decay=5
        )

    add_plugin("bounded", BOUNDED)
    overrides = ["cell=bounded", "optimizer=adamw", "optimizer.weight_decay=5"]
    assert_as_a_plain_loop(
        "run", overrides, make, lambda model, *_: model.stack[0].cell.rates.detach().clamp_(max=0.25)
    )
    model = set_up(config_of(*overrides)).model
    model.stack[0].cell.no_decay = ("ratse",)
    with pytest.raises(LonglagError, match=r"'ratse'. Did you mean 'rates'"):
        without_decay(model)
    assert not without_decay(nn.Embedding(2, 2))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optimizer.groups.a.match=redout.*", "readout.weight"),
        ("optimizer.groups.a.match=* optimizer.groups.a.rl=1", "'rl'"),
        ("optimizer.groups.a.match=* optimizer.groups.a.lr=-1", "0 or more"),
        ("optimizer._target_=torch.optim.LBFGS", "several times"),
        ("scheduler=plateau scheduler.monitor=val/los scheduler.mode=min", "'val/loss'"),
        ("init_from=nowhere", "nowhere is not a run"),
    ],
)
def test_what_only_the_model_can_show_to_be_wrong_fails_with_its_cause(tmp_path, overrides, expected):
    assert expected in train(tmp_path, *overrides.split())["error"]


def test_a_curriculum_trains_at_its_lengths_and_validates_at_the_tasks(tmp_path):
    overrides = ["training.curriculum=[2,4]", "training.curriculum_steps=4"]
    assert_as_a_plain_loop(
        tmp_path,
        overrides,
        lambda model: torch.optim.Adam(model.parameters(), 0.003),
        task_at=lambda task, step: task.at_length([2, 4, 6][step // 4]),
    )
    run = load_run(tmp_path)
    batches = [run.task.batch("val", 0, step) for step in range(2)]
    assert batches[0].inputs.shape[1] == 6
    losses = torch.cat([run.task.loss(run.model(b.inputs), b.targets)[b.mask] for b in batches])
    assert column_of(tmp_path, "val/loss")[run.step] == pytest.approx(losses.mean().item(), rel=1e-5)


def test_init_from_takes_the_weights_and_the_keys_that_describe_them(add_plugin):
    train("first", "cell=rnn", "cell.nonlinearity=relu", "task=copy", "task.items=2", "optimizer.lr=0.02")
    words = [
        "init_from=first",
        "task.length=9",
        "engine=eager",
        "logger.mode=disabled",
        "hydra.run.dir=second",
    ]
    assert main([*words, "trainer.max_steps=0"]) == 0
    torch.testing.assert_close(weights_of("second"), weights_of("first", "best"), rtol=0, atol=0)
    old, new = load_run("first").config, load_run("second").config
    assert (new["cell"], new["model"], new["task"]) == (
        old["cell"],
        old["model"],
        old["task"] | {"length": 9},
    )
    assert new["optimizer"]["lr"] == 0.003
    assert (
        "[10, 5] there and [10, 7] here" in train("wider", "init_from=first", "model.hidden_size=7")["error"]
    )


def test_init_from_keeps_the_vocabulary_and_resumes_without_its_source(tmp_path):
    (tmp_path / "old.txt").write_text("abc cab bca " * 30)
    (tmp_path / "new.txt").write_text("cb bc cc zb " * 30)
    train(tmp_path / "first", "task=language_model", f"task.path={tmp_path}/old.txt")
    overrides = [f"init_from={tmp_path}/first/checkpoints/last.ckpt", "task=language_model"]
    overrides.append(f"task.path={tmp_path}/new.txt")
    train(tmp_path / "whole", *overrides)
    assert load_run(tmp_path / "whole").task.fitted == load_run(tmp_path / "first").task.fitted
    assert "coded in another way" in train(tmp_path / "other", overrides[0], "task=copy")["error"]
    train(tmp_path / "parts", *overrides, "trainer.max_steps=5")
    shutil.rmtree(tmp_path / "first")
    train(tmp_path / "parts", *overrides)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("limit", [1, 0.25])
def test_a_limited_test_is_fair_to_long_sequences_and_has_their_baseline(tmp_path, limit):
    """Only the longer half of the texts has the label `long`, and a third of those the label `rare`."""
    labels = ["short" if n < 200 else "long" if n % 3 else "rare" for n in range(400)]
    rows = [f"{f'w{n} ' + 'word ' * (n // 10)},{label}" for n, label in enumerate(labels)]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    words = ["task=text_classification", f"task.path={tmp_path}/texts.csv", "task.test_share=0.4"]
    words += [
        "task.batch_size=20",
        f"trainer.limit_test_batches={limit}",
        "trainer.max_steps=0",
        "engine=eager",
    ]
    assert main([*words, "logger.mode=disabled", "probe.enabled=false", f"hydra.run.dir={tmp_path}/run"]) == 0
    result, run = result_of(tmp_path / "run"), load_run(tmp_path / "run")
    batches = list(run.task.sample("test", 0, 1 if limit == 1 else 2))
    names = [run.task.fitted["classes"][n] for b in batches for n in b.targets[b.mask].tolist()]
    assert names.count("short") / len(names) == pytest.approx(0.5, abs=0.06)
    shares = dict(zip(run.task.fitted["classes"], run.task.output_bias().exp().tolist(), strict=True))
    assert result["baseline"] == pytest.approx(-sum(math.log(shares[name]) for name in names) / len(names))
    losses = [run.task.loss(run.model(b.inputs, b.lengths), b.targets)[b.mask] for b in batches]
    assert result["metrics"]["test/loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_a_scheduler_may_not_erase_the_rate_of_a_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["optimizer.groups.still.match=readout.*", "optimizer.groups.still.lr=0", "cell=rnn"]
    overrides += ["scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "scheduler.total_steps=12"]
    assert "in this order: others, still" in train("one", *overrides, "scheduler.max_lr=0.1")["error"]
    assert train("each", *overrides, "scheduler.max_lr=[0.1,0]")["status"] == "finished"
    first = set_up(config_of("cell=rnn")).model.readout.weight
    assert torch.equal(load_run("each", "last").model.readout.weight, first)


@pytest.mark.parametrize(("steps", "noted"), [(12, ["task.length", "scheduler.warmup=13"]), (13, [])])
def test_a_curriculum_or_warm_up_that_outlasts_the_run_gets_a_note(steps, noted):
    overrides = ["training.curriculum=[3,4]", "training.curriculum_steps=6", "scheduler.warmup=13"]
    config = config_of(*overrides, f"trainer.max_steps={steps}")
    assert [note.split()[0] for note in unused_settings(config, set_up(config))] == noted
