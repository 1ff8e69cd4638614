"""Delegation to the real TransformerEngine, and the swap inside its layers."""

import copy
import re
from collections import OrderedDict
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.adapters import transformer_engine
from te_cp_attention.backends.selection import record_kernels
from te_cp_attention.integrations.transformer_engine import swap_attention

BF16_EPS = torch.finfo(torch.bfloat16).eps


@pytest.fixture
def te(monkeypatch):
    monkeypatch.setenv("NVTE_TORCH_COMPILE", "0")  # Compiling its small functions is slow.
    if reason := transformer_engine.why_unavailable():
        pytest.skip(reason)
    import transformer_engine.pytorch as te

    return te


def real_layer(te, swap, **options):
    torch.manual_seed(0)
    options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": torch.bfloat16}
    layer = te.TransformerLayer(512, 1024, 4, layer_number=1, **options)
    if swap:
        assert "self_attention.core_attention" in swap_attention(layer)
    return layer


def drawn(*shape):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=generator).to("cuda", torch.bfloat16)


def step(layer, shape=(256, 2, 512), context=nullcontext, **arguments):
    """What the layer adds to its input, the gradients that attention decides, and our kernels."""
    x = drawn(*shape).requires_grad_()
    with record_kernels() as kernels:
        with context():
            out = layer(x, **arguments)
        out.backward(drawn(*shape).flip(-1))
    found = {"out": out.detach().float() - x.detach().float(), "dx": x.grad}
    for name, parameter in layer.named_parameters():
        if "attention" in name and "bias" not in name:  # The keys' bias has only noise.
            found[name] = parameter.grad
    return found, kernels


def assert_near(found, expected, bound=4 * BF16_EPS):
    assert list(found) == list(expected)
    gaps = {
        name: ((found[name].float() - x.float()).norm() / x.float().norm()).item()
        for name, x in expected.items()
    }
    assert all(gap <= bound for gap in gaps.values()), gaps


def fp8(te, **flags):
    from transformer_engine.common.recipe import DelayedScaling

    recipe = DelayedScaling(**flags)
    return lambda: te.autocast(enabled=True, recipe=recipe)


@pytest.mark.parametrize("kind", ["fused qkv", "window and sinks", "packed", "decoder"])
def test_real_layer_matches_before_and_after_the_swap(te, kind):
    offsets = torch.tensor([0, 200, 512], dtype=torch.int32, device="cuda")
    options, arguments = {
        "fused qkv": ({"fuse_qkv_params": True}, {}),
        "window and sinks": (
            {"window_size": (63, 0), "softmax_type": "learnable", "num_gqa_groups": 2},
            {},
        ),
        "packed": (
            {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal"},
            {"shape": (512, 512), "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets},
        ),
        "decoder": ({"layer_type": "decoder"}, {"encoder_output": drawn(128, 2, 512)}),
    }[kind]
    theirs, ours = (real_layer(te, swap, **options) for swap in (False, True))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    (expected, none), (found, kernels) = step(theirs, **arguments), step(ours, **arguments)
    assert kernels and not none
    assert_near(found, expected)


@pytest.mark.fused
@pytest.mark.parametrize("fp8_mha", [False, True])
def test_real_fp8_attention_is_delegated(te, fp8_mha):
    expected, _ = step(real_layer(te, False), context=fp8(te, fp8_dpa=True, fp8_mha=fp8_mha))
    layer = real_layer(te, True)
    found, kernels = step(layer, context=fp8(te, fp8_dpa=True, fp8_mha=fp8_mha))
    assert not kernels
    assert_near(found, expected)
    assert layer.state_dict()["self_attention.core_attention._extra_state"].numel()


@pytest.mark.fused
def test_real_fp8_attention_builds_tes_module_when_there_was_none(te):
    x, found = drawn(256, 2, 4, 128), []
    for kind in te.DotProductAttention, DotProductAttention:
        q, k, v = (each.clone().requires_grad_() for each in (x, x.flip(0), x.flip(1)))
        with record_kernels() as kernels, fp8(te, fp8_dpa=True)():
            out = kind(4, 128, softmax_scale=0.05)(q, k, v)
        out.backward(drawn(256, 2, 512))
        found.append({"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad})
        assert not kernels
    assert_near(*found)


def test_real_fp8_linear_layers_keep_our_attention(te):
    expected, _ = step(real_layer(te, False), context=fp8(te))
    found, kernels = step(real_layer(te, True), context=fp8(te))
    assert kernels
    # A difference of one bf16 rounding can move a value by a whole FP8 step.
    assert_near(found, expected, torch.finfo(torch.float8_e4m3fn).eps)


def test_real_kv_cache_is_delegated(te):
    found = []
    for swap in False, True:
        options = {"attn_input_format": "bshd", "self_attn_mask_type": "padding_causal"}
        layer, outputs = real_layer(te, swap, **options).eval(), {}
        cache = te.InferenceParams(2, 128, num_heads_kv=4, head_dim_k=128, dtype=torch.bfloat16)
        for name, tokens in ("prompt", 64), ("next", 1):
            cache.pre_step(OrderedDict({0: tokens, 1: tokens}))
            x = drawn(2, tokens, 512)
            with torch.no_grad(), record_kernels() as kernels:
                outputs[name] = layer(x, inference_params=cache).float() - x
            assert not kernels
        found.append(outputs)
    assert_near(*found)


def test_a_real_module_is_swapped_where_it_stands(te):
    layer = real_layer(te, False)
    module, x = layer.self_attention.core_attention, drawn(256, 2, 4, 128)
    call, stale = module.__call__, module.forward
    with pytest.raises(ValueError, match=r"bound method self_attention\.core_attention\.forward"):
        swap_attention(layer)
    expected = call(x, x, x)
    del stale
    swap_attention(layer)
    assert isinstance(module, te.DotProductAttention)
    for each in call, copy.deepcopy(module):
        with record_kernels() as kernels:
            assert_near({"out": each(x, x, x)}, {"out": expected})
        assert kernels
    with pytest.raises(RuntimeError, match="own forward was called"):
        te.DotProductAttention.forward(module, x, x, x)


def test_a_real_layer_is_swapped_before_its_cuda_graph_and_not_after(te):
    x = drawn(256, 2, 512)
    theirs, ours = (
        te.make_graphed_callables(real_layer(te, swap), (x.clone().requires_grad_(),))
        for swap in (False, True)
    )
    assert_near(step(ours)[0], step(theirs)[0])
    with pytest.raises(ValueError, match="replays a CUDA graph"):
        swap_attention(theirs)


def test_the_documented_snippet_runs(te):
    page = Path(__file__).parents[2].joinpath("docs", "transformer-engine-models.md").read_text()
    with record_kernels() as kernels:
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert kernels
