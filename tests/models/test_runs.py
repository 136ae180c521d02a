"""Blocks, mixed layers and both directions, from the config to a reopened run."""

import pytest
import torch
from training.harness import config_of, train

from longlag import LonglagError
from longlag.training import load_run

MIXED = ["model.layers=[mlstm,attention]", "cells.mlstm.heads=1", "block=prenorm", "block.conv=2"]


def test_a_run_with_mixed_layers_opens_as_it_was_trained(tmp_path):
    result = train(tmp_path, *MIXED, "model.num_layers=4")
    assert (result["status"], result["cell"]) == ("finished", "mlstm+attention")
    # mlstm: 12 by 12, n, m and a window of 4; attention: 6 keys and values of 8; each block: one input of 5.
    assert result["state_size"] == 2 * (144 + 12 + 1 + 48) + 2 * 96 + 4 * 5
    run = load_run(tmp_path)
    batches = [run.task.batch("test", 0, step) for step in range(2)]
    errors = [(run.model(b.inputs) - b.targets)[b.mask].detach() for b in batches]
    assert torch.cat(errors).square().mean() == pytest.approx(result["metrics"]["test/loss"], rel=1e-5)


def test_options_of_a_cell_that_is_in_no_layer_are_not_stored():
    config = config_of(*MIXED, "cells.gru.chrono=9")
    assert [(name, options["heads"]) for name, options in config.layers()] == [("mlstm", 1), ("attention", 4)]
    assert set(config.cells) == {"mlstm", "attention"} and not config_of("cells.lstm.chrono=9").cells


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*MIXED, "cell=gru"], "takes the place of cell="),
        ([*MIXED, "cell.heads=2"], "cells.<name>.<option>"),
        ([*MIXED, "model.num_layers=3"], "multiple of the 2"),
        (["model.layers=[gru,mlstn]"], "Did you mean 'mlstm'"),
        (["model.layers=gru"], r"a list, such as \[gru\]"),
        (["model.layers=[]"], "model.layers should have at least 1"),
        (["block.mlp=false"], "needs a block"),
        (["block=prenorm", "block.norm=batch"], "'rms', 'layer' or 'none'"),
        (["cell=gla", "cell.heads=0"], "greater than 0"),
    ],
)
def test_a_config_that_describes_no_model_is_refused(overrides, message):
    with pytest.raises(LonglagError, match=message):
        config_of(*overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.bidirectional=true", "task=group_words", "task.min_length=1"], "scored earlier"),
        (["cell=attention", "training.truncate=3"], "Attention has none to carry"),
    ],
)
def test_a_model_that_does_not_fit_its_task_never_trains(tmp_path, overrides, message):
    result = train(tmp_path, *overrides)
    assert (result["status"], result["steps"]) == ("failed", 0) and message in result["error"]


def test_a_run_keeps_indrnn_within_its_bound(tmp_path):
    train(tmp_path, "cell=indrnn", "cell.bound=0.5", "optimizer.lr=0.2", "model.hidden_size=16")
    u = torch.load(tmp_path / "checkpoints/last.ckpt")["state_dict"]["model.stack.layers.0.cell.u"]
    assert 0.49 < u.abs().max() <= 0.5
