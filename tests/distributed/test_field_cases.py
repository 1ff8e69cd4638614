"""Inputs that broke other attention libraries. Those about flash-attn are in unit/flash."""

from dataclasses import replace

import pytest
import torch

from te_cp_attention import DotProductAttention
from tests.support import oracle
from tests.support.cases import (
    COMM_TYPES,
    Case,
    assemble,
    assert_matches,
    attach,
    check_alone,
    check_on,
    local_call,
    module_for,
    results_of,
)


def pack(real, rooms=None):
    return tuple((0, length, room) for length, room in zip(real, rooms or real, strict=True))


GAPS = pack([9, 8, 8, 12, 8, 12], [12, 8, 8, 12, 8, 12])
SINKS = {"softmax": "learnable", "heads": (8, 2), "queries": pack([128, 384])}
CASES = {
    "seven tokens in eight rows": Case("thd", "padding", pack([7], [8])),
    "a chunk of only padding": Case("thd", queries=GAPS),
    "a rank of only padding": Case("thd", queries=pack([1, 2], [8, 8])),
    "nothing but padding": Case("thd", queries=pack([0, 0], [4, 8])),
    "queries without keys": Case("thd", "padding", pack([4, 4]), pack([0, 8])),
    "packed MLA": Case("thd", queries=pack([588, 588]), heads=(2, 2), dims=(192, 128)),
    "head size 256 with gaps": Case(
        "thd", queries=pack([61, 125], [64, 128]), heads=(16, 4), dims=(256, 256)
    ),
    "head size 512 with gaps": Case("thd", queries=pack([61, 125], [64, 128]), dims=(512, 512)),
    "sinks with a narrow V": Case("thd", dims=(128, 64), **SINKS),
    "sinks with a wide V": Case("thd", dims=(64, 192), **SINKS),
    "softcap on large scores": Case(
        queries=pack([256]), window=(63, 0), softcap=50.0, magnitude=50.0
    ),
    "one token": Case(queries=pack([4, 4]), window=(0, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches(ranks, target, name):
    target = target._replace(stretch=1)
    check_alone(CASES[name], target)
    for comm_type in "p2p", "all_gather", "a2a":
        check_on(ranks, CASES[name], target, comm_type, size=2)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("left", [0, 127, 128, 300])
def test_windows_around_a_chunk_of_128(ranks, target, left, comm_type):
    case = Case(queries=pack([1024]), window=(left, 0), heads=(2, 1))
    check_on(ranks, case, target._replace(stretch=1), comm_type)


@pytest.mark.parametrize("lengths", [(1, 1), (1, 9), (9, 1), (3, 3)], ids=str)
@pytest.mark.parametrize("mask", ["no_mask", "causal", "causal_bottom_right"])
def test_tiny_sequences(target, mask, lengths):
    rows, keys = (pack([length] * 2) for length in lengths)
    check_alone(Case("sbhd", mask, rows, keys), target._replace(stretch=1))


def on_very_negative_scores(place, target, tokens, explicit_mask):
    rows = tokens // (place.size if place else 1)
    options = {"device": target.device, "dtype": target.dtype}
    q, k = (
        torch.full((1, rows, 1, 64), value, **options, requires_grad=True) for value in (4, -3.25)
    )
    v = torch.randn(1, rows, 1, 64, **options)
    mask = torch.zeros(1, 1, rows, tokens, dtype=torch.bool, device=target.device)
    module = DotProductAttention(
        1,
        64,
        qkv_format="bshd",
        attn_mask_type="arbitrary" if explicit_mask else "no_mask",
        backend=target.backend,
    )
    module.set_context_parallel_group(place and place.group, None, None, "p2p")
    out = module(q, k, v, mask if explicit_mask else None)
    return torch.autograd.grad(out, q, torch.ones_like(out))[0].abs().max().item()


@pytest.mark.parametrize("explicit_mask", [False, True])
@pytest.mark.parametrize("tokens", [640, 704, 768, 1408])
def test_very_negative_scores_give_a_finite_dq(ranks, target, tokens, explicit_mask):
    largest = ranks.run(2, on_very_negative_scores, target, tokens, explicit_mask)
    largest.append(on_very_negative_scores(None, target, tokens, explicit_mask))
    # All keys are equal, so dQ is zero but for rounding.
    assert all(value < 100 * torch.finfo(target.dtype).eps for value in largest)


def test_an_output_gradient_with_offsets_past_32_bits(target):
    target = target._replace(stretch=1)
    case = Case("thd", queries=pack([2048, 256]), heads=(1, 1), dims=(64, 64)).on(target)
    leaves, arguments, dout = local_call(case, target)
    far = dout.new_empty_strided(dout.shape, (1 << 20, 1)).copy_(dout)  # Untouched pages are free.
    found = results_of(module_for(case, target), case, leaves, arguments, far)
    assert_matches(assemble(case, [found]), case, target)


def test_a_broadcast_output_gradient(target):
    case = Case().on(target)
    leaves, arguments, dout = local_call(case, target)
    module, one = module_for(replace(case, deterministic=True), target), dout.new_ones(())
    found, wanted = (
        results_of(module, case, leaves, arguments, x)
        for x in (one.expand_as(dout), one + 0 * dout)
    )
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def many_documents(place, target, comm_type, count):
    """Documents of four equal keys: the first query's output is its own V, and so on."""
    size, rank = (place.size, place.rank) if place else (1, 0)
    generator = torch.Generator().manual_seed(0)
    v = torch.randn(count, 4, 2, target.dim, generator=generator).to(target.device, target.dtype)
    held = (torch.arange(count)[:, None] * 4 + oracle.held_by([4], size, rank)).flatten()
    local = v.flatten(0, 1)[held].requires_grad_()
    offsets = torch.arange(count + 1, dtype=torch.int32, device=target.device) * 4
    module = DotProductAttention(
        2, target.dim, qkv_format="thd", attn_mask_type="padding_causal", backend=target.backend
    )
    module.set_context_parallel_group(place and place.group, None, None, comm_type)
    out = module(0 * local, 0 * local.detach(), local, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    (dv,) = torch.autograd.grad(out, local, torch.ones_like(out))
    shares = 1 / torch.arange(1.0, 5, device=target.device)[:, None, None]
    wanted = v.float().cumsum(1) * shares, shares.flip(0).cumsum(0).flip(0).expand_as(v)
    for found, whole in zip((out.view(dv.shape), dv), wanted, strict=True):
        bound = 8 * torch.finfo(target.dtype).eps
        torch.testing.assert_close(found.float(), whole.flatten(0, 1)[held], atol=bound, rtol=0)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
@pytest.mark.long
def test_a_pack_of_65536_documents(ranks, target, comm_type):
    target = target if target.device == "cuda" else target._replace(dim=2)
    ranks.run(2, many_documents, target, comm_type, 65_536)


def with_a_tail(place, case, target, comm_type):
    """The last document is empty, and left out of the offsets."""
    leaves, arguments, dout = local_call(case, target, place.size, place.rank)
    arguments |= {name: x[:-1] for name, x in arguments.items() if name.startswith("cu_")}
    if case.bias == "alibi":
        arguments["alibi_slopes"] = arguments["alibi_slopes"][:-1]
    module = attach(module_for(case, target), case, place, comm_type)
    return results_of(module, case, leaves, arguments, dout)


@pytest.mark.parametrize("bias", ["no_bias", "alibi"])
@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_rows_past_the_last_padded_offset_are_padding(ranks, target, comm_type, bias):
    queries = pack([21, 40, 0], [24, 40, 8])
    case = Case("thd", queries=queries, bias=bias, bias_shape="bh").on(target)
    assert_matches(assemble(case, ranks.run(2, with_a_tail, case, target, comm_type)), case, target)


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.bfloat16).min, -torch.inf])
def test_an_additive_mask_that_hides_a_whole_row(target, value):
    case = Case("bshd", "no_mask", bias="post_scale_bias", bias_shape="1hss").on(target)
    leaves, arguments, dout = local_call(case, target)
    leaves["bias"].data[:, :, 0] = leaves["bias"].data[:, :, 1, :20] = value
    found = results_of(module_for(case, target), case, leaves, arguments, torch.ones_like(dout))
    assert not found["out"][:, 0].any() and not found["dbias"][:, :, 1, :20].any()
    # Each row that sees anything hands out a total weight of one.
    assert found["dv"].sum().item() == pytest.approx(dout[:, 1:].numel(), rel=1e-3)
