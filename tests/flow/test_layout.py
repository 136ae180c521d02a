"""The lag profile starts at the scored step, however a model arranges its samples and steps."""

import pytest
import torch
from flow.specimens import assert_same
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from longlag import LonglagError, lag_profile

TIME = 6
LENGTHS = torch.tensor([2, 6, 3, 5, 1])


class Model(nn.Module):
    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.compute = compute
        self.first, self.second = (nn.GRU(TIME, TIME, 2, batch_first=True) for _ in range(2))

    def forward(self, x):
        return self.compute(self, x)


def inputs():
    """As many features as steps, so that sizes do not tell them apart."""
    return torch.randn(len(LENGTHS), TIME, TIME, generator=torch.Generator().manual_seed(1))


def medians(compute, mask=None):
    weights = torch.arange(1.0, len(LENGTHS) + 1)  # each sample has a loss of its own
    profile = lag_profile(Model(compute), inputs(), mask, lambda y: weights * y.flatten(1).sin().sum(1))
    return {key: band.median for key, band in profile.bands.items()}


@pytest.mark.parametrize(
    ("arrange", "step"),
    [
        (lambda y: y.mT, -1),
        (lambda y: y.permute(2, 0, 1), -1),
        (lambda y: y.unflatten(2, (2, 3)).transpose(1, 2), -1),
        (lambda y: y[:, 2:], -1),
        (lambda y: y[:, :-1].mT, -2),
        (lambda y: y[:, ::2].transpose(0, 1), -2),
        (lambda y: y.repeat_interleave(2, 1), -1),
    ],
)
def test_an_output_with_steps_is_read_at_its_last(arrange, step):
    expected = medians(lambda self, x: self.first(x)[0][:, step])
    assert_same(medians(lambda self, x: arrange(self.first(x)[0])), expected)


def packed(self, x, lengths=LENGTHS, total_length=None):
    y = self.first(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0]
    return pad_packed_sequence(y, True, total_length=total_length)[0]


def sorted_by_hand(self, x):
    lengths, order = LENGTHS.sort(descending=True)
    return packed(self, x[order], lengths)[order.argsort()]


@pytest.mark.parametrize("compute", [sorted_by_hand, lambda self, x: packed(self, x, total_length=TIME + 3)])
@pytest.mark.parametrize("last", [None, torch.tensor([0, 5, 2, 1, 0])])
def test_a_packed_model_may_sort_its_batch_or_pad_further(compute, last):
    steps = LENGTHS - 1 if last is None else last
    mask = None if last is None else torch.arange(TIME) == last[:, None]
    expected = medians(lambda self, x: packed(self, x)[torch.arange(len(x)), steps])
    assert_same(medians(compute, mask), expected)


def test_a_layer_that_reads_a_flipped_input_starts_where_the_gradient_enters():
    def both(self, x):
        return self.first(x)[0] + self.second(x.flip(1))[0].flip(1)

    assert_same(medians(both), medians(lambda self, x: both(self, x)[:, -1]))


def test_cropped_steps_with_padding_or_a_mask_are_refused():
    with pytest.raises(LonglagError, match=r"has 5 steps and layer first\.1 took 6"):
        medians(lambda self, x: packed(self, x)[:, 1:])
    with pytest.raises(LonglagError, match="where lag 0 is"):
        medians(lambda self, x: self.first(x)[0][:, 1:], torch.ones(len(LENGTHS), TIME))
