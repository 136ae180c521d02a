import pytest
import torch

from longlag import Batch
from longlag.engine import segments
from longlag.models.model import SequenceModel, Sizes
from longlag.training import long_sequences
from longlag.training.batches import ScoredBatch


@pytest.mark.parametrize("lengths", [None, torch.tensor([40, 33, 29])])
def test_a_long_batch_gives_what_one_whole_call_gives(lengths, monkeypatch):
    torch.manual_seed(0)
    model, x = SequenceModel(Sizes(2, 1, False, 9), [("lstm", {}), ("gru", {})]), torch.randn(3, 40, 2)
    scored = ScoredBatch(Batch.at_end(x, torch.zeros(3, 1), lengths))
    whole, state = model.stack(x, None, lengths)
    expected = torch.autograd.grad(scored.pick(whole).square().sum(), list(model.stack.parameters()))

    monkeypatch.setattr(long_sequences, "LONG", 12)
    for name, value in {"_MOST_BYTES": 0, "_SEGMENT_BYTES": 0, "_SHORTEST": 7}.items():
        monkeypatch.setattr(segments, name, value)
    y, last = long_sequences.scored_outputs(model, x, None, scored)
    torch.testing.assert_close((y, last), (scored.pick(whole), state))
    torch.testing.assert_close(
        torch.autograd.grad(y.square().sum(), list(model.stack.parameters())), expected
    )
    with torch.no_grad():
        found = long_sequences.read_outputs(model, x, None, scored.batch.lengths)
    torch.testing.assert_close(found, (model.read(whole), state))
