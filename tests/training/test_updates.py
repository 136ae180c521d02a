"""The trainer's updates, against loops in plain PyTorch."""

import math

import pytest
import torch
from training.harness import RANDOM, assert_same_run, column_of, config_of, result_of, train, weights_of

import longlag
from longlag.flow.regulariser import pascanu
from longlag.training import load_run
from longlag.training.setup import set_up
from longlag.training.updates.truncation import run_truncated

TEXT = "the quick brown fox jumps over the lazy dog; " * 20


def mean_loss(task, model, *batches):
    losses = [task.loss(model(b.inputs, b.lengths), b.targets)[b.mask] for b in batches]
    return torch.cat(losses).mean()


def assert_weights(path, model):
    expected = {f"model.{name}": value for name, value in model.state_dict().items()}
    torch.testing.assert_close(weights_of(path), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (["optimizer=adam"], lambda p: torch.optim.Adam(p, 0.003)),
        (["optimizer=sgd", "optimizer.momentum=0.5"], lambda p: torch.optim.SGD(p, 0.01, 0.5)),
        (["optimizer=rmsprop"], lambda p: torch.optim.RMSprop(p, 0.001, 0.9)),
    ],
)
def test_updates_and_logged_norms_equal_a_plain_loop(tmp_path, overrides, make):
    overrides = [*overrides, "trainer.gradient_clip_val=0.1", "trainer.log_every_n_steps=1"]
    train(tmp_path, *overrides)
    task, _, model, _ = set_up(config_of(*overrides))
    optimizer, losses, norms = make(model.parameters()), [], []
    for step in range(12):
        optimizer.zero_grad()
        loss = mean_loss(task, model, task.batch("train", 0, step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
    assert_weights(tmp_path, model)
    assert min(norms) > 0.1, "the logged norm must be the one before the clip"
    assert list(column_of(tmp_path, "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    assert list(column_of(tmp_path, "train/grad_norm").values()) == pytest.approx(norms, rel=1e-4)


def test_accumulation_weighs_every_scored_step_alike(tmp_path):
    overrides = ["task=reber", "task.length=9", "optimizer=sgd", "optimizer.lr=0.5", "trainer.max_steps=4"]
    overrides += ["trainer.accumulate_grad_batches=3", "trainer.gradient_clip_val=null"]
    train(tmp_path, *overrides)
    task, _, model, _ = set_up(config_of(*overrides))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(4):
        batches = [task.batch("train", 0, 3 * step + part) for part in range(3)]
        assert len({int(batch.mask.sum()) for batch in batches}) > 1
        optimizer.zero_grad()
        mean_loss(task, model, *batches).backward()
        optimizer.step()
    assert_weights(tmp_path, model)
    assert list(column_of(tmp_path, "gradient_flow/horizon")) == [0, 4]


def test_the_regulariser_joins_the_loss(tmp_path):
    overrides = ["cell=rnn", "optimizer=sgd", "training.regulariser=2", "trainer.gradient_clip_val=0"]
    train(tmp_path, *overrides, "trainer.max_steps=1")
    task, _, model, _ = set_up(config_of(*overrides))
    batch = task.batch("train", 0, 0)
    omega = pascanu(model.stack, batch.inputs, lambda y: task.loss(model.readout(y), batch.targets)[:, -1])
    (mean_loss(task, model, batch) + 2 * omega).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_weights(tmp_path, model)
    assert column_of(tmp_path, "train/omega") == {1: pytest.approx(omega.item())}


def test_weight_noise_moves_the_loss_and_leaves_no_trace_in_the_weights(tmp_path):
    for name, noise in (("noisy", 0.5), ("clean", 0)):
        train(tmp_path / name, f"training.weight_noise={noise}", "optimizer.lr=0")
    torch.testing.assert_close(weights_of(tmp_path / "noisy"), weights_of(tmp_path / "clean"), rtol=0, atol=0)
    assert column_of(tmp_path / "noisy", "val/loss") == column_of(tmp_path / "clean", "val/loss")
    assert column_of(tmp_path / "noisy", "train/loss") != column_of(tmp_path / "clean", "train/loss")


def test_a_seed_repeats_and_probes_change_nothing(tmp_path):
    overrides = ["task=copy", "task.items=2", "model.embedding_dropout=0.2", *RANDOM]
    for name in ("one", "two"):
        train(tmp_path / name, *overrides)
    assert_same_run(tmp_path / "one", tmp_path / "two")
    train(tmp_path / "unprobed", *overrides, "probe.enabled=false")
    train(tmp_path / "diagnosed", *overrides, "probe.diagnostics=[gates,lyapunov,inputs,weights]")
    for name in ("unprobed", "diagnosed"):
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(tmp_path / "one"), rtol=0, atol=0)
    train(tmp_path / "other", *overrides, "seed=1")
    assert column_of(tmp_path / "other", "train/loss") != column_of(tmp_path / "one", "train/loss")


def test_a_language_model_carries_its_state_in_training_and_evaluation(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    overrides = [
        "task=language_model",
        f"task.path={tmp_path}/text.txt",
        "task.batch_size=2",
        "task.length=7",
    ]
    overrides += [
        "optimizer=sgd",
        "optimizer.lr=1",
        "trainer.gradient_clip_val=0",
        "trainer.limit_test_batches=1.0",
    ]
    result = train(tmp_path / "run", *overrides)
    task, _, model, _ = set_up(config_of(*overrides))

    def losses(model, split, count):
        state = None
        for step in range(count):
            batch = task.batch(split, 0, step)
            y, state = model.stack(model.embed(batch.inputs), state, batch.lengths)
            state = [tuple(part.detach() for part in layer) for layer in state]
            yield task.loss(model.readout(y), batch.targets)[batch.mask]

    optimizer = torch.optim.SGD(model.parameters(), 1)
    for loss in losses(model, "train", 12):
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    assert_weights(tmp_path / "run", model)
    (tmp_path / "text.txt").unlink()
    run = load_run(tmp_path / "run")
    assert run.task.fitted == task.fitted
    assert task.evaluation_batches("test") > 2
    expected = torch.cat(list(losses(run.model, "test", task.evaluation_batches("test")))).mean().item()
    assert result["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("lengths", [None, [11, 3, 7, 8], [4, 2, 1, 3]])
@pytest.mark.parametrize("steps", [1, 4, 20])
@pytest.mark.parametrize("every_step", [False, True])
def test_truncation_cuts_the_gradient_back_from_each_end(lengths, steps, every_step):
    torch.manual_seed(0)
    stack = longlag.Stack(
        [longlag.Recurrent(longlag.make_cell("lstm", 3, 3), "eager") for _ in range(2)]
    ).double()
    x, weights = torch.randn(4, 11, 3, dtype=torch.float64, requires_grad=True), torch.randn(4, 11, 3)
    ends = torch.tensor(lengths or [11] * 4)
    mask = torch.arange(11) < ends[:, None] if every_step else torch.arange(11) == ends[:, None] - 1
    y, last = run_truncated(stack, x, None, longlag.Batch(x, x, lengths and ends, mask), steps)
    torch.testing.assert_close(last, stack(x, None, ends)[1])
    expected = 0
    for row, end in enumerate(ends.tolist()):
        state = None
        for t in range(end):
            if state and (end - t) % steps == 0:
                state = [tuple(part.detach() for part in layer) for layer in state]
            output, state = stack(x[row : row + 1, t : t + 1], state)
            expected = expected + mask[row, t] * (output * weights[row, t]).sum()
    found, sources = (y * weights)[mask].sum(), [x, *stack.parameters()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, sources), torch.autograd.grad(expected, sources))


def test_truncation_is_a_switch(tmp_path):
    for steps in ("null", 6, 2):
        train(tmp_path / str(steps), f"training.truncate={steps}", "probe.enabled=false")
    torch.testing.assert_close(weights_of(tmp_path / "6"), weights_of(tmp_path / "null"))
    assert column_of(tmp_path / "2", "train/grad_norm") != column_of(tmp_path / "null", "train/grad_norm")


def test_results_come_from_the_best_checkpoint_at_every_tested_length(tmp_path):
    overrides = [
        "optimizer.lr=0.7",
        "trainer.val_check_interval=1",
        "trainer.max_steps=200",
        "training.patience=3",
    ]
    result = train(tmp_path, *overrides, "test_lengths=[15]", "trainer.limit_test_batches=5")
    validations = column_of(tmp_path, "val/loss")
    best = min(validations, key=validations.get)
    assert (result["best_step"], result["steps"], result["stopped_by"]) == (best, best + 3, "patience")
    run = load_run(tmp_path)
    assert (run.step, load_run(tmp_path, "last").step) == (best, best + 3)
    assert result["metrics"]["val/loss"] == validations[best]
    for key, task in (("test/loss", run.task), ("test/length_15/loss", run.task.at_length(15))):
        expected = mean_loss(task, run.model, *(task.batch("test", 0, step) for step in range(5))).item()
        assert result["metrics"][key] == pytest.approx(expected, rel=1e-5)
    assert result_of(tmp_path) == {"format": 1, **result}


def test_epochs_and_time_limit_a_run(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    overrides = [
        "task=language_model",
        f"task.path={tmp_path}/text.txt",
        "task.length=40",
        "trainer.max_steps=-1",
    ]
    result = train(tmp_path / "epochs", *overrides, "trainer.max_epochs=2")
    assert result["steps"] == 2 * 6  # 809 training characters in 4 rows of 40
    result = train(tmp_path / "time", *overrides, "trainer.max_time='00:00:00:00'")
    assert (result["status"], result["stopped_by"]) == ("finished", "max_time")


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_follow_float32(tmp_path, precision):
    losses = [
        train(tmp_path / name, f"trainer.precision={name}", *RANDOM[:1])["metrics"]["test/loss"]
        for name in (precision, "32-true")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert losses[0] != losses[1]
    assert load_run(tmp_path / precision).model(torch.zeros(1, 3, 2)).shape == (1, 3, 1)


@pytest.mark.parametrize("cell", ["rnn", "gru", "lstm"])
def test_a_parameter_budget_picks_the_nearest_width(cell):
    def count(width):  # gates, then the read-out
        return {"rnn": 1, "gru": 3, "lstm": 4}[cell] * width * (width + 2 + 1) + width + 1

    model = set_up(config_of(f"cell={cell}", "model.parameter_budget=20000")).model
    assert model.sizes.hidden_size == min(range(1, 200), key=lambda width: abs(count(width) - 20000))
    assert model.count_parameters() == count(model.sizes.hidden_size)


def test_embeddings_take_their_size_and_scale():
    model = set_up(config_of("task=copy", "model.embedding_size=300", "model.embedding_std=0.1")).model
    assert model.embedding.weight.shape == (10, 300)
    assert model.embedding.weight.std().item() == pytest.approx(0.1, rel=4 / math.sqrt(3000))
