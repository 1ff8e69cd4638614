"""Faults reported against other callers of flash-attn, each as the input that showed it."""

import math

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash.calls import Call, assert_matches, assert_near, check, oracle
from tests.support.flash.releases import real_layer
from tests.support.flash.stand_in_modules import stand_in_adapter, stand_in_module

FAMILIES = [(2, "2.0.2"), (2, "2.5.7"), (2, "2.8.4"), (3, "2024.11"), (3, "2025.12.4"), (4, "43")]


def test_the_varlen_backward_of_2_6_3_gets_its_required_softcap():
    with real_layer("2.6.3") as module:
        call = Call((8, 16), causal=True)
        check(flash_attn.load(module), call)
        sent = module.flash_attn_cuda.calls["varlen_bwd"]
        assert sent["softcap"] == 0.0
        # What suited 2.5, and what the failing job sent.
        positional = "dout q k v out softmax_lse dq dk dv cu_seqlens_q cu_seqlens_k max_seqlen_q"
        positional += " max_seqlen_k dropout_p softmax_scale causal"
        older = {"window_size": (-1, -1), "alibi_slopes": None, "deterministic": False}
        with pytest.raises(TypeError, match="softcap"):
            module._flash_attn_varlen_backward(*map(sent.get, positional.split()), **older)


@pytest.mark.long
def test_rocm_2_0_4_takes_an_output_with_other_strides_than_its_gradient():
    # Repeating a few documents keeps the oracle small at the reported size.
    period = Call((32,) * 4, causal=True, heads=32, kv_heads=32, qk_dim=128, dtype=torch.bfloat16)
    q, k, v, dout = (x.repeat(256, 1, 1) for x in period.tensors())
    keywords = Call((32,) * 1024, causal=True).keywords()
    with real_layer("2.0.4", rocm=True) as module:
        adapter = flash_attn.load(module, rocm=True)
        out, lse, _ = adapter.forward(q, k, v, **keywords)
        out = out.transpose(0, 1).contiguous().transpose(0, 1)
        assert (dout.shape, dout.stride()) == ((32768, 32, 128), (4096, 128, 1))
        assert out.stride() == (128, 4194304, 1)
        with pytest.raises(RuntimeError, match="dout and out must have the same stride"):
            flash_attn.load(module, rocm=False).backward(dout, q, k, v, out, lse, **keywords)
        gradients = adapter.backward(dout, q, k, v, out, lse, **keywords)
        sent = module.flash_attn_cuda.calls.pop("varlen_bwd")
    given = {"q": q, "k": k, "v": v, "out": out, "dout": dout}
    assert [name for name, x in given.items() if sent[name].data_ptr() != x.data_ptr()] == ["out"]
    expected = oracle(period, *period.tensors())
    for start in (0, 16384, 32768 - 128):
        rows = slice(start, start + 128)
        assert_matches((out[rows], lse[:, rows], *(x[rows] for x in gradients)), expected)


@pytest.mark.parametrize("family", FAMILIES[1:], ids=str)
def test_strides_that_a_release_can_read_are_not_copied(family):
    module = stand_in_module(*family)
    adapter = flash_attn.load(module)
    q, k, v = torch.randn(12, 2, 3, 4, 64, dtype=torch.float16).transpose(0, 1).unbind(2)
    out, lse, _ = adapter.forward(q, k, v)
    dout = torch.randn(4, 12, 2, 64, dtype=torch.float16).transpose(0, 2)
    adapter.backward(dout, q, k, v, out, lse)
    given = {"q": q, "k": k, "v": v, "out": out, "dout": dout, "softmax_lse": lse}
    forward, backward = module.calls.values()
    assert all(forward[name].data_ptr() == given[name].data_ptr() for name in "qkv")
    assert all(backward[name].data_ptr() == x.data_ptr() for name, x in given.items())


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_a_query_without_keys_has_an_lse_that_can_be_merged(family):
    call = Call((4, 4), (0, 8))
    q, k, v, _ = call.tensors()
    out, lse, _ = stand_in_adapter(*family).forward(q, k, v, **call.keywords())
    assert (out[:4] == 0).all() and (lse[:, :4] == -math.inf).all()
    assert torch.equal(torch.logaddexp(lse[:, :4], lse[:, 4:]), lse[:, 4:])


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize(
    "call", [Call(0, 5), Call(5, 0), Call((0, 0), (3, 4)), Call((3, 4), (0, 0))], ids=range(4)
)
def test_empty_input_gives_zeros(family, call):
    adapter, (q, k, v, dout) = stand_in_adapter(*family), call.tensors()
    out, lse, _ = adapter.forward(q, k, v, **call.keywords())
    assert lse.shape == (*q.shape[:-3], q.shape[-2], q.shape[-3]) and (lse == -math.inf).all()
    results = (out, *adapter.backward(dout, q, k, v, out, lse, **call.keywords()))
    assert all(map(torch.equal, results, map(torch.zeros_like, (dout, q, k, v))))


def test_an_empty_batch_gives_empty_results():
    q = torch.empty(0, 5, 4, 16, dtype=torch.float16)
    out, lse, _ = stand_in_adapter(2, "2.6.2").forward(q, q, q)
    assert (out.shape, lse.shape) == (q.shape, (0, 4, 5))


def test_a_gradient_that_spans_more_than_2_31_elements_is_copied():
    call = Call((2048, 256), causal=True, qk_dim=64, kv_heads=4, dtype=torch.bfloat16)

    def spread(name, x):
        if name != "dout":
            return x
        # 4.5 GiB of addresses, of which only one page per row is ever touched.
        return torch.empty_strided(x.shape, (2**20, 64, 1), dtype=x.dtype).copy_(x)

    check(stand_in_adapter(2, "2.7.3"), call, spread)


def test_deepseek_head_sizes_run_on_2_7_4_by_padding_v():
    with real_layer("2.7.4.post1") as module:
        adapter = flash_attn.load(module)
        call = Call((588, 588), causal=True, heads=2, qk_dim=192, v_dim=128, dtype=torch.bfloat16)
        assert adapter.why_not(capability=(8, 0), dtype=call.dtype, **call.use()) == []
        check(adapter, call)


@pytest.mark.parametrize(("revision", "claimed"), [("2.5.7", "2.6.3"), ("2.6.2", "2.5.8")])
@pytest.mark.parametrize("rows", [(4, 8), (12,), (1,) * 12])
def test_the_lse_layout_is_seen_whatever_the_sizes_and_the_version_say(revision, claimed, rows):
    adapter = flash_attn.load(stand_in_module(2, revision), claimed)
    check(adapter, Call(rows, causal=True, heads=12, kv_heads=12))


@pytest.mark.parametrize("build", [("2.5.7", False), ("2.6.2", False), ("2.6.3", True)], ids=str)
def test_a_backward_with_no_forward_before_it_gets_the_right_lse_layout(build):
    call = Call((4, 8), causal=True)
    q, k, v, dout = call.tensors()
    out, lse, *expected = oracle(call, q, k, v, dout)
    saved = (out.to(q.dtype), lse.float())
    gradients = stand_in_adapter(2, *build).backward(dout, q, k, v, *saved, **call.keywords())
    for name, actual, wanted in zip(("dq", "dk", "dv"), gradients, expected, strict=True):
        assert_near(name, actual, wanted)


@pytest.mark.parametrize("cap", [-1.0, math.inf, math.nan])
def test_a_softcap_that_is_negative_or_not_finite_raises(cap):
    with pytest.raises(ValueError, match="softcap="):
        check(stand_in_adapter(2, "2.6.2"), Call(softcap=cap))


def test_replaying_dropout_on_2_0_0_leaves_the_generator_where_it_was():
    adapter, (q, k, v, dout) = stand_in_adapter(2, "2.0.0"), Call().tensors()
    out, lse, state = adapter.forward(q, k, v, dropout_p=0.5)
    torch.rand(3)
    before = torch.get_rng_state()
    adapter.backward(dout, q, k, v, out, lse, state, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), before)
