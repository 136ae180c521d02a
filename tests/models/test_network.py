"""Blocks, mixed layers and both directions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import longlag
from longlag import Batch, LonglagError
from longlag.models.model import SequenceModel, Sizes
from longlag.training.updates.truncation import run_truncated

LENGTHS = torch.tensor([9, 1, 4, 2])


def build(*cells, block=None, bidirectional=False, **options):
    torch.manual_seed(0)
    return SequenceModel(
        Sizes(3, 2, False, 8),
        [(name, {}) for name in cells],
        block=block and (block, options),
        bidirectional=bidirectional,
        engine="eager",
    )


def padded():
    x = torch.randn(4, 9, 3, dtype=torch.float64)
    return x.masked_fill(torch.arange(9)[:, None] >= LENGTHS[:, None, None], torch.nan)


def test_postnorm_with_a_convolution_computes_its_equations():
    stack = build("gru", block="postnorm", norm="layer", conv=3).double().stack
    (layer,), x = stack.layers, torch.randn(2, 7, 3, dtype=torch.float64)
    z, conv, mlp = stack.first(x), layer.conv.conv, layer.block.mlp
    mixed = sum(F.pad(z, (0, 0, lag, -lag)) * conv.weight[:, 0, 2 - lag] for lag in range(3)) + conv.bias
    z = F.layer_norm(z + layer.mixer(F.silu(mixed))[0], [8])
    torch.testing.assert_close(stack(x)[0], F.layer_norm(z + mlp(z), [8]))


def test_with_every_switch_off_a_block_is_a_skip_connection():
    stack = build("gru", block="prenorm", norm="none", mlp=False).stack
    x = torch.randn(2, 7, 3)
    torch.testing.assert_close(stack(x)[0], stack.first(x) + stack.layers[0].mixer(stack.first(x))[0])


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("options", [{}, {"block": "prenorm", "conv": 4}, {"block": "postnorm"}])
def test_a_padded_sample_gives_what_it_does_alone(options, bidirectional):
    model = build("attention", "mamba", "lstm", bidirectional=bidirectional, **options).double()
    x = padded()
    y, _ = model.stack(x, None, LENGTHS)
    together = torch.autograd.grad(y.sin().sum(), model.stack.parameters())
    alone = [model.stack(x[b : b + 1, :length])[0][0] for b, length in enumerate(LENGTHS)]
    torch.testing.assert_close(y, nn.utils.rnn.pad_sequence(alone, batch_first=True))
    torch.testing.assert_close(
        together, torch.autograd.grad(torch.cat(alone).sin().sum(), model.stack.parameters())
    )


def test_both_directions_end_on_the_final_states_of_torchs_layer():
    model = build("lstm", "lstm", bidirectional=True).double()
    theirs = nn.LSTM(3, 8, 2, batch_first=True, bidirectional=True).double().requires_grad_(False)
    for name, layer in model.stack.named_mixers():
        getattr(theirs, f"weight_ih_l{name}").copy_(layer.cell.input.weight)
        getattr(theirs, f"weight_hh_l{name}").copy_(layer.cell.recurrent.weight)
        getattr(theirs, f"bias_ih_l{name}").copy_(layer.cell.input.bias)
        getattr(theirs, f"bias_hh_l{name}").zero_()
    x = padded()
    _, (h, _) = theirs(nn.utils.rnn.pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False))
    y, _ = model.stack(x, None, LENGTHS)
    torch.testing.assert_close(y[torch.arange(4), LENGTHS - 1], torch.cat([h[2], h[3]], 1))


@pytest.mark.parametrize("conv", [0, 1, 4])
def test_the_state_carries_through_blocks(conv):
    stack = build("deltanet", "gru", block="prenorm", conv=conv).double().stack
    x, more = padded(), torch.randn(4, 5, 3, dtype=torch.float64)
    y, _ = stack(more, stack(x, None, LENGTHS)[1])
    for b, length in enumerate(LENGTHS):
        torch.testing.assert_close(y[b], stack(torch.cat([x[b, :length], more[b]])[None])[0][0, length:])
    torch.testing.assert_close(stack(more[:, 2:], stack(more[:, :2])[1])[0], stack(more)[0][:, 2:])


def test_truncation_through_blocks_keeps_the_outputs_and_cuts_the_gradient():
    stack = build("deltanet", "gru", block="prenorm", conv=4).double().stack
    x = padded().requires_grad_()
    batch = Batch.at_end(x, torch.zeros(4, 2), LENGTHS)
    y = run_truncated(stack, x, None, batch, 3)[0][batch.mask]
    torch.testing.assert_close(y, stack(x, None, LENGTHS)[0][batch.mask])
    (gradient,) = torch.autograd.grad(y.sin().sum(), x)
    assert gradient[0].any(1).tolist() == [False] * 6 + [True] * 3


def test_state_size_counts_every_layer():
    assert build("lstm", "gru").state_size(50) == 16 + 8
    assert build("lstm", bidirectional=True).state_size(50) == 2 * 16
    # Four heads of 2 by 2 and a window of 4 by 24; 50 keys and values; twice the block's last 2 inputs.
    assert build("deltanet", "attention", block="prenorm", conv=3).state_size(50) == 16 + 96 + 800 + 32


def test_what_would_see_the_answer_or_lose_the_state_is_refused():
    x = padded()
    at_end, each_step = Batch.at_end(x, x[:, 0], LENGTHS), Batch.at_each_step(x, x, LENGTHS)
    both, attention = build("gru", bidirectional=True), build("gru", "attention", block="prenorm")
    both.check_fits([at_end], truncated=False)
    attention.check_fits([each_step], truncated=False)
    with pytest.raises(LonglagError, match="scored only at each sequence's last step"):
        both.check_fits([at_end, each_step], truncated=False)
    for model in (both, attention):
        with pytest.raises(LonglagError, match=r"training\.truncate"):
            model.check_fits([at_end], truncated=True)
        with pytest.raises(LonglagError, match="from batch to batch"):
            model.check_fits([at_end._replace(continues=True)], truncated=False)
        with pytest.raises(LonglagError, match="cannot go on from an earlier call"):
            model.stack(x.float(), model.stack(x.float())[1])


BLOCK = """
    import torch
    import longlag

    @longlag.register_block("mine")
    class Mine(longlag.Block):
        def __init__(self, width, start: float = 0.0):
            super().__init__(width)
            self.scale = torch.nn.Parameter(torch.full((width,), start))

        def forward(self, x, mix):
            return {}
"""


def test_a_users_block_is_a_plugin(add_plugin):
    add_plugin("mine", BLOCK.format("x + self.scale * mix(x)"))
    model, x = build("gru", block="mine", start=0.5), torch.randn(2, 5, 3)
    model.check_fits([], truncated=True)
    z = model.stack.first(x)
    torch.testing.assert_close(model.stack(x)[0], z + 0.5 * model.stack.layers[0].mixer(z)[0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mix(x) + self.scale * x.mean(1, keepdim=True)", "later steps"),
        ("mix(x - x.mean(1, keepdim=True).detach())", "later steps"),
        ("mix(x + x.roll(1, 1))", "later steps"),
        ("x + mix(x.flip(1)).flip(1)", "later steps"),
        ("mix(x - x.mean(0))", "other samples"),
        ("mix(x * (x > x.mean(0)))", "other samples"),
        ("mix(x.cumsum(1))", "itself looks at earlier steps"),
        ("mix(mix(x))", "must call mix once"),
        ("mix(x)[..., 1:]", "must keep the shape"),
    ],
)
def test_a_faulty_block_is_refused(add_plugin, body, message):
    add_plugin("mine", BLOCK.format(body))
    model = build("gru", block="mine")
    with pytest.raises(LonglagError, match=message):
        model.check_fits([], truncated=True)
        model(torch.randn(2, 5, 3))


def test_a_block_is_tried_at_the_tasks_length(add_plugin):
    ahead_from_step_16 = "x.roll(-1, 1) * (torch.arange(x.shape[1]) >= 16)[:, None]"
    add_plugin("mine", BLOCK.format(f"mix(x + {ahead_from_step_16})"))
    batch = longlag.Batch.at_each_step(torch.randn(2, 40, 3), torch.randn(2, 40, 2))
    with pytest.raises(LonglagError, match="later steps"):
        build("gru", block="mine").check_fits([batch], truncated=False)


def test_a_block_may_draw_random_numbers(add_plugin):
    noise = "torch.rand_like(x) * __import__('random').random() * __import__('numpy').random.rand()"
    add_plugin("mine", BLOCK.format(f"x + mix(x) * {noise}"))
    model, before = build("gru", block="mine"), torch.get_rng_state()
    model.check_fits([], truncated=True)
    assert torch.get_rng_state().equal(before)


def test_attention_is_no_cell_to_step():
    with pytest.raises(LonglagError, match="has no step"):
        longlag.make_cell("attention", 3, 8)
