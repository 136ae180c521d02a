import pytest
import torch
from engine_cells import Projected, Written, stock_cell

from longlag import LonglagError, Recurrent, Stack


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_padding_equals_running_each_sample_alone(engine):
    torch.manual_seed(0)
    model = Stack([Recurrent(Projected(), engine), Recurrent(stock_cell("gru", 8), engine)])
    x, lengths = torch.randn(4, 6, 5), [5, 0, 2, 5]
    for row, length in enumerate(lengths):
        x[row, length:] = torch.nan
    y, state = model(x, lengths=lengths)
    gradients = torch.autograd.grad(y.square().sum(), list(model.parameters()))
    loss = 0
    for row, length in enumerate(lengths):
        alone, last = model(x[row : row + 1, :length])
        loss = loss + alone.square().sum()
        torch.testing.assert_close(y[row, :length], alone[0])
        torch.testing.assert_close([tuple(part[row : row + 1] for part in parts) for parts in state], last)
        assert not y[row, length:].any()
    torch.testing.assert_close(gradients, torch.autograd.grad(loss, list(model.parameters())))


def test_padding_cannot_poison_a_cell_that_is_undefined_at_zero():
    layer = Recurrent(Written(lambda s, x, h: s.w(x.log()) + s.u(h).tanh()), "eager")
    x = torch.rand(2, 4, 3) + 0.1
    x[1, 2:] = 0
    layer(x, lengths=[4, 2])[0].sum().backward()
    assert layer.cell.w.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.zeros(2, 3)), r"\[batch, time, 3\], got a tensor of shape \[2, 3\]"),
        (lambda m: m(torch.zeros(2, 4, 5)), r"\[batch, time, 3\]"),
        (lambda m: m(torch.zeros(2, 4, 3, dtype=torch.long)), "Embed"),
        (lambda m: m(torch.zeros(2, 4, 3), torch.zeros(2, 19)), r"one tensor for each of \('h', 'c'\)"),
        (
            lambda m: m(torch.zeros(2, 4, 3), (torch.zeros(2, 19), torch.zeros(1, 19))),
            r"'c' of shape \[2, 19\]",
        ),
        (lambda m: m(torch.zeros(2, 4, 3), lengths=[1]), "2 integer lengths"),
        (lambda m: m(torch.zeros(2, 4, 3), lengths=[1, 5]), "between 0 and 4"),
        (lambda m: m(torch.zeros(2, 4, 3), lengths=[1.0, 2.0]), "integer lengths"),
        (lambda m: Stack([m, m]), "Layer 1 takes 3 inputs, but the one below gives 19"),
        (lambda m: Recurrent(m.cell, "fast"), "auto, eager, fused"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises(LonglagError, match=message):
        call(Recurrent(stock_cell("lstm")))


@pytest.mark.parametrize("engine", ["eager", "auto", "fused"])
def test_a_step_of_the_wrong_shape_is_one_error_and_no_warning(engine, recwarn):
    with pytest.raises(LonglagError, match=r"must keep the shape of state 's0'.*12\], got .*5\]"):
        Recurrent(Written(lambda s, x, h: h[:, :5]), engine)(torch.zeros(2, 4, 3))
    assert not recwarn


@pytest.mark.filterwarnings("ignore:.*eager loop")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_step_that_writes_to_its_arguments_overwrites_nothing(mode):
    layer = Recurrent(Written(lambda s, x, h: h.add_(x.mul_(2)), 1, 1))
    x, first = torch.ones(1, 4, 1, requires_grad=True), torch.zeros(1, 1)
    with mode():
        y = layer(x, (first,))[0]
    assert (y.flatten().tolist(), x.sum().item(), first.item()) == ([2, 4, 6, 8], 4, 0)
    if y.requires_grad:
        assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [8, 6, 4, 2]
