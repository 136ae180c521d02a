"""Cells against published implementations, with copied weights: outputs and the gradient at the input.

Most of those implementations compute in float32 whatever they are given, which sets the tolerance.
"""

import importlib.metadata
import runpy

import geotorch
import pytest
import torch
import torch.nn.functional as F

import longlag
from longlag.models.model import SequenceModel, Sizes

BATCH, TIME, WIDTH = 3, 11, 12


def random_cell(name, width=WIDTH, **options):
    torch.manual_seed(0)
    cell = longlag.make_cell(name, width, width, **options)
    for parameter in cell.parameters():
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return cell


def assert_same(cell, reference):
    x = torch.randn(BATCH, TIME, cell.input_size, requires_grad=True)
    found, expected = longlag.Recurrent(cell, "eager")(x)[0], reference(x)
    seed = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, x, seed)[0] for y in (found, expected)]
    for ours, theirs in ((found, expected), gradients):
        assert (ours - theirs).norm() < 2e-5 * theirs.norm()


def loaded(module, weights):
    """Strict loading shows that no weight of theirs is left at its own initial value."""
    module.load_state_dict(weights | dict(module.named_buffers()), strict=False)
    assert set(weights) == {name for name, _ in module.named_parameters()}
    return module.eval()


def filters(conv):
    return conv.weight.T[:, None]


def fla(operation):
    """One of fla's reference files, run by itself: importing the package would load its GPU kernels."""
    return runpy.run_path(
        importlib.metadata.distribution("fla-core").locate_file(f"fla/ops/{operation}/naive.py")
    )


def convolved(cell, x):
    z = cell.qkv(x).mT
    return F.silu(
        F.conv1d(F.pad(z, (len(cell.conv.weight) - 1, 0)), filters(cell.conv), groups=z.shape[1])
    ).mT


def l2norm(x):
    from transformers.models.qwen3_next.modeling_qwen3_next import l2norm

    return l2norm(x)


@pytest.mark.parametrize(("negative", "conv"), [(False, 4), (True, 1)])
def test_deltanet(negative, conv):
    cell = random_cell(
        "deltanet", heads=2, key_size=5, value_size=7, conv=conv, negative_eigenvalues=negative
    )

    def reference(x):
        q, k, v = (z.unflatten(2, (2, -1)).transpose(1, 2) for z in convolved(cell, x).split([10, 10, 14], 2))
        beta = cell.beta(x).sigmoid().mT * (1 + negative)
        o, _ = fla("delta_rule")["delta_rule_recurrence"](l2norm(q), l2norm(k), v, beta)
        return cell.out(cell.norm(o).transpose(1, 2).flatten(2))

    assert_same(cell, reference)


@pytest.mark.parametrize(("steps", "negative"), [(1, True), (2, True), (3, False)])
def test_deltaproduct(steps, negative):
    cell = random_cell("deltaproduct", steps=steps, heads=2, value_size=5, negative_eigenvalues=negative)

    def reference(x):
        q, k, v = (
            z.reshape(BATCH, -1, 2, size)
            for z, size in zip(
                convolved(cell, x).split([12, 12 * steps, 10 * steps], 2), (6, 6, 5), strict=True
            )
        )
        beta = cell.beta(x).sigmoid().view(BATCH, -1, 2) * (1 + negative)
        product = fla("gated_delta_product")["naive_recurrent_gated_delta_product"]
        o, _ = product(l2norm(q), l2norm(k), v, None, beta, 6**-0.5, num_householder=steps)
        return cell.out(cell.norm(o).flatten(2))

    assert_same(cell, reference)


def test_gla():
    cell = random_cell("gla", heads=2)

    def reference(x):
        q, k, v, g = (part(x).unflatten(2, (2, -1)) for part in (cell.q, cell.k, cell.v, cell.decay))
        o, _ = fla("gla")["naive_recurrent_gla"](q, k, v, F.logsigmoid(g) / 16)
        return cell.out(cell.norm(o).flatten(2) * F.silu(cell.gate(x)))

    assert_same(cell, reference)


def test_gated_deltanet():
    from transformers.models.qwen3_next import Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    cell = random_cell("gated_deltanet", heads=2, key_size=5, value_size=7)
    config = Qwen3NextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=5,
        linear_value_head_dim=7,
        rms_norm_eps=1e-5,
    )

    def by_head(*weights):
        return torch.cat([weight.unflatten(0, (2, -1)) for weight in weights], 1).flatten(0, 1)

    weights = {
        "in_proj_qkvz.weight": by_head(*cell.qkv.weight.split([10, 10, 14]), cell.gate.weight),
        "in_proj_ba.weight": by_head(cell.beta.weight, cell.dt.weight),
        "conv1d.weight": filters(cell.conv),
        "dt_bias": cell.dt.bias,
        "A_log": cell.log_A,
        "norm.weight": cell.norm.weight,
        "out_proj.weight": cell.out.weight,
    }
    assert_same(cell, loaded(Qwen3NextGatedDeltaNet(config, 0), weights))


def test_gated_deltanet_with_negative_eigenvalues():
    cell = random_cell("gated_deltanet", heads=2, negative_eigenvalues=True)

    def reference(x):
        q, k, v = convolved(cell, x).unflatten(2, (3, 2, 6)).unbind(2)
        g = -cell.log_A.exp() * F.softplus(cell.dt(x))
        rule = fla("gated_delta_rule")["naive_recurrent_gated_delta_rule"]
        o, _ = rule(l2norm(q), l2norm(k), v, 2 * cell.beta(x).sigmoid(), g)
        return cell.out(cell.norm(o).flatten(2) * F.silu(cell.gate(x)))

    assert_same(cell, reference)


@pytest.mark.parametrize("negative", [False, True])
def test_mamba(negative):
    from mambapy.mamba import MambaBlock, MambaConfig
    from mambapy.pscan import pscan

    class Signed(MambaBlock):
        def selective_scan(self, x, delta, A, B, C, D):
            h = pscan(2 * (delta[..., None] * A).exp() - 1, (delta * x)[..., None] * B[:, :, None])
            return (h @ C[..., None])[..., 0] + D * x

    cell = random_cell("mamba", 19, d_state=5, conv=3, negative_eigenvalues=negative)
    weights = {
        "in_proj.weight": torch.cat([cell.input.weight, cell.gate.weight]),
        "conv1d.weight": filters(cell.conv),
        "conv1d.bias": cell.conv.bias,
        "x_proj.weight": cell.select.weight,
        "dt_proj.weight": cell.dt.weight,
        "dt_proj.bias": cell.dt.bias,
        "A_log": cell.log_A,
        "D": cell.D,
        "out_proj.weight": cell.out.weight,
    }
    block = (Signed if negative else MambaBlock)(MambaConfig(19, 1, d_state=5, d_conv=3))
    assert_same(cell, loaded(block, weights))


def test_mamba2():
    from transformers.models.mamba2 import Mamba2Config
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    cell = random_cell("mamba2", heads=3, d_state=5)
    config = Mamba2Config(hidden_size=WIDTH, num_heads=3, head_dim=8, state_size=5, n_groups=1, chunk_size=4)
    weights = {
        "in_proj.weight": torch.cat([cell.gate.weight, cell.input.weight, cell.dt.weight]),
        "conv1d.weight": filters(cell.conv),
        "conv1d.bias": cell.conv.bias,
        "dt_bias": cell.dt.bias,
        "A_log": cell.log_A,
        "D": cell.D,
        "norm.weight": cell.norm.weight,
        "out_proj.weight": cell.out.weight,
    }
    assert_same(cell, loaded(Mamba2Mixer(config, 0), weights))


def test_mlstm():
    from xlstm import mLSTMLayer, mLSTMLayerConfig

    cell = random_cell("mlstm", heads=2)
    config = mLSTMLayerConfig(
        embedding_dim=WIDTH, num_heads=2, context_length=TIME, round_proj_up_to_multiple_of=8
    )
    weights = {
        "proj_up.weight": torch.cat([cell.input.weight, cell.gate.weight]),
        "conv1d.conv.weight": filters(cell.conv),
        "conv1d.conv.bias": cell.conv.bias,
        **{f"{name}_proj.weight": getattr(cell, name).weight for name in "qkv"},
        "mlstm_cell.igate.weight": cell.gates.weight[:2],
        "mlstm_cell.igate.bias": cell.gates.bias[:2],
        "mlstm_cell.fgate.weight": cell.gates.weight[2:],
        "mlstm_cell.fgate.bias": cell.gates.bias[2:],
        "mlstm_cell.outnorm.weight": cell.norm - 1,
        "learnable_skip": cell.skip,
        "proj_down.weight": cell.out.weight,
    }
    assert_same(cell, loaded(mLSTMLayer(config), weights))


def test_rglru():
    from transformers.models.recurrent_gemma import RecurrentGemmaConfig
    from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRecurrentBlock

    cell = random_cell("rglru", heads=3)
    linear = {"linear_x": cell.input, "linear_y": cell.gate, "linear_out": cell.out}
    weights = {
        **{f"{name}.{part}": getattr(linear[name], part) for name in linear for part in ("weight", "bias")},
        "conv_1d.weight": filters(cell.conv),
        "conv_1d.bias": cell.conv.bias,
        "rg_lru.recurrent_param": cell.Lambda,
        "rg_lru.input_gate_weight": cell.i.weight.mT,
        "rg_lru.input_gate_bias": cell.b_i.view(3, -1),
        "rg_lru.recurrent_gate_weight": cell.r.weight.mT,
        "rg_lru.recurrent_gate_bias": cell.b_r.view(3, -1),
    }
    config = RecurrentGemmaConfig(hidden_size=WIDTH, lru_width=WIDTH, num_attention_heads=3)
    block = loaded(RecurrentGemmaRecurrentBlock(config, 0), weights)
    # At position 0 this implementation leaves out the paper's sqrt(1 - a^2).
    positions = torch.arange(1, TIME + 1).expand(BATCH, -1)
    assert_same(cell, lambda x: block(x, positions, None, use_cache=False)[0])


def test_rglru_has_a_finite_gradient_when_its_gate_is_shut():
    cell = random_cell("rglru")
    cell.b_r.detach().fill_(-200)
    longlag.Recurrent(cell, "eager")(torch.randn(2, 5, WIDTH))[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in cell.parameters())


def test_lmu():
    path = importlib.metadata.distribution("popgym").locate_file("popgym/baselines/models/lmu.py")
    cell = random_cell("lmu", order=7, theta=9)
    weights = {name.removesuffix(".weight"): value for name, value in cell.named_parameters()}
    layer = runpy.run_path(path)["LMU"](WIDTH, WIDTH, 7, 9)
    loaded(layer.cell, weights)
    assert_same(cell, lambda x: layer(x)[0])


def test_exprnn():
    """The authors' package has the orthogonal map; their cell is only an example, so the loop is here."""
    cell = random_cell("exprnn", 7)
    orthogonal = geotorch.SO((7, 7))
    orthogonal.base.copy_(torch.eye(7))

    def reference(x):
        states = [x.new_zeros(BATCH, 7)]
        for drive in cell.input(x).unbind(1):
            z = drive + states[-1] @ orthogonal(cell.A).T
            states.append(z * (1 + cell.c / z.abs()).clamp(min=0))
        return torch.stack(states[1:], 1)

    assert_same(cell, reference)


def test_mingru_with_a_positive_candidate():
    from minGRU_pytorch import minGRU

    cell = random_cell("mingru", positive=True)
    cell.input.bias.detach().zero_()
    assert_same(cell, loaded(minGRU(WIDTH), {"to_hidden_and_gate.weight": cell.input.weight.roll(WIDTH, 0)}))


def their_slstm(**options):
    from xlstm.blocks.slstm.cell import sLSTMCell_vanilla, sLSTMCellConfig

    config = sLSTMCellConfig(hidden_size=WIDTH, num_heads=3, backend="vanilla", dtype="float32", **options)
    return sLSTMCell_vanilla(config)


def test_slstm_with_heads():
    cell = random_cell("slstm", heads=3)
    by_head = cell.recurrent.weight.view(4, 3, 4, 4).transpose(0, 1).flatten(1, 2)
    theirs = their_slstm()
    kernel, bias = theirs.parameters()
    kernel.detach().copy_(by_head)
    bias.detach().zero_()
    assert_same(cell, lambda x: theirs(cell.input(x))[0].transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("index", "count"), [(0, 1), (1, 3)])
def test_slstm_can_start_as_its_authors_do(index, count):
    cell = longlag.make_cell("slstm", WIDTH, WIDTH, heads=3, init="xlstm")
    cell.init_for_layer(index, count)
    theirs = their_slstm(_block_idx=index, _num_blocks=count)
    theirs.reset_parameters()
    kernel, bias = theirs.parameters()
    torch.testing.assert_close(cell.input.bias, bias)
    assert not cell.recurrent.weight.any() and not kernel.any()


def test_attention_in_prenorm_blocks_is_llama():
    from transformers.models.llama import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    model = SequenceModel(Sizes(5, 5, True, WIDTH), [("attention", {"heads": 2})] * 2, block=("prenorm", {}))
    for parameter in model.parameters():
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    weights = {"embed_tokens": model.embedding.weight, "norm": model.stack.final.weight}
    for index, layer in enumerate(model.stack.layers):
        parts = dict(zip("qkvo", [*layer.mixer.qkv.weight.chunk(3), layer.mixer.out.weight], strict=True))
        parts = {f"self_attn.{name}_proj": weight for name, weight in parts.items()}
        parts |= {f"mlp.{name}_proj": linear.weight for name, linear in layer.block.mlp.named_children()}
        parts["input_layernorm"] = layer.block.norm.weight
        parts["post_attention_layernorm"] = layer.block.mlp_norm.weight
        weights |= {f"layers.{index}.{name}": weight for name, weight in parts.items()}
    config = LlamaConfig(
        vocab_size=5,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
    )
    llama = loaded(LlamaModel(config), {f"{name}.weight": weight for name, weight in weights.items()})
    symbols = torch.randint(5, (BATCH, TIME))
    torch.testing.assert_close(model(symbols), model.readout(llama(symbols).last_hidden_state))
