"""Nothing that says who sees whom is dropped, unless it changes no real token's result."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from te_cp_attention import DotProductAttention, Mask, attend, host_values, shard
from te_cp_attention.te import unread
from tests.support.cuda_graphs import capture
from tests.support.te_stand_in import installed_as_te, stand_in_autocast

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS, PACK = 16, [0, 4, 16]
KEY = torch.arange(TOKENS)
ROW = KEY[:, None]
CAUSAL = (KEY > ROW)[None, None]
RIGHT, LEFT = (torch.stack([KEY < 0, pad])[:, None, None] for pad in (KEY >= 11, KEY < 3))
REFUSED = "attention_mask hides keys that real tokens see"


def documents(boundary):
    return CAUSAL | ((boundary <= ROW) & (boundary > KEY))


def packed(*offsets, kind="padding_causal"):
    totals = torch.tensor(offsets, dtype=torch.int32)
    lengths = {"cu_seqlens_q": totals, "cu_seqlens_kv": totals}
    return {"qkv_format": "thd", "attn_mask_type": kind, **lengths}


def call(mask, module=None, device="cpu", rows=TOKENS, **arguments):
    batch = () if arguments.get("qkv_format") == "thd" else (2,)
    x = torch.randn(3, rows, *batch, 2, 8, generator=torch.Generator().manual_seed(0))
    module = DotProductAttention(2, 8) if module is None else module
    return module(*x.to(device), mask, **arguments)


NO_MASK = {"attn_mask_type": "no_mask"}
HARMLESS = {
    "causal": (CAUSAL, {}),
    "causal, in two axes": (CAUSAL[0, 0], {}),
    "causal, of the model's greatest length": (torch.ones(1, 1, 40, 40).triu(1).bool(), {}),
    "causal, additive": (torch.zeros(CAUSAL.shape).masked_fill(CAUSAL, -torch.inf), {}),
    "causal, on a window": (CAUSAL, {"window_size": (3, 0)}),
    "the window's own": (CAUSAL | (KEY < ROW - 3), {"window_size": (3, 0)}),
    "causal, on a pack": (CAUSAL, packed(*PACK)),
    "the pack's own": (documents(4), packed(*PACK)),
    "the pack's own, without the triangle": ((ROW < 4) != (KEY < 4), packed(*PACK)),
    "the padding that left the pack": (KEY[:12] >= ROW[[4, 12]], packed(*PACK, kind="padding")),
    "nothing hidden": (RIGHT & LEFT, NO_MASK),
    "a tokenizer's ones": (torch.ones(2, TOKENS, dtype=torch.long), {}),
    "right padding": (RIGHT, {}),
    "right padding, in two axes": (RIGHT[:, 0, 0], {}),
    "right padding, in three axes": ((CAUSAL | RIGHT)[:, 0], {}),
    "right padding, additive": (RIGHT * -1e9, {}),
    "right padding, in the triangle": (CAUSAL | RIGHT | RIGHT.mT, {}),
    "a pair with right padding": ((RIGHT, RIGHT), {}),
    "a pair that pads only queries": ((LEFT, LEFT & RIGHT), NO_MASK),
}
HARMFUL = {
    "documents": (documents(8), {}),
    "documents, in two axes": (documents(8)[0, 0], {}),
    "documents, of another length": (documents(8)[..., :12, :12], {}),
    "documents, additive": (documents(8) * -1e9, {}),
    "documents, within a window": (documents(8), {"window_size": (1, 0)}),
    "other documents than the pack's": (documents(8), packed(*PACK)),
    "a narrower window": (CAUSAL | (KEY < ROW - 2), {"window_size": (3, 0)}),
    "causal, on no mask": (CAUSAL, NO_MASK),
    "causal, on a pack that is not": (CAUSAL, packed(*PACK, kind="padding")),
    "no token sees itself": (KEY >= ROW, {}),
    "a prefix that sees itself whole": (CAUSAL & (KEY >= 5), {}),
    "true keeps": (~CAUSAL, {}),
    "one head": (torch.cat([CAUSAL, CAUSAL | (KEY == 15)], 1), {}),
    "a bias": ((ROW - KEY + 0.5)[None, None], {}),
    "left padding": (LEFT, {}),
    "a small bias on the last keys": (RIGHT * -0.5, {}),
    "a tokenizer's left padding": ((~LEFT[:, 0, 0]).long(), {}),
    "left padding, on a pack": (LEFT[1:], packed(*PACK)),
    "other padding than left the pack": (RIGHT[..., :12], packed(*PACK, kind="padding")),
    "right padding, on no mask": (RIGHT, NO_MASK),
    "a pair that pads only keys": ((LEFT & RIGHT, RIGHT), {}),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_mask_that_changes_nothing_runs(name):
    mask, arguments = HARMLESS[name]
    assert torch.equal(call(mask, **arguments), call(None, **arguments))


@pytest.mark.parametrize("name", HARMFUL)
def test_any_other_is_refused_with_the_fix(name):
    mask, arguments = HARMFUL[name]
    with pytest.raises(ValueError, match=f"{REFUSED}.*padding_causal.*thd.*arbitrary"):
        call(mask, **arguments)


@pytest.mark.parametrize("kind", ["causal", "causal_bottom_right", "no_mask"])
def test_one_entry_is_refused_exactly_where_a_row_sees_it(kind):
    q, k = torch.randn(5, 1, 2, 8), torch.randn(7, 1, 2, 8)
    module = DotProductAttention(2, 8, attn_mask_type=kind, window_size=(2, 1))
    back = torch.arange(5)[:, None] + (kind != "causal") * 2 - torch.arange(7)
    sees = (back <= 2) & (back >= -(kind == "no_mask"))
    with patch.object(unread, "BLOCK", 14):  # two rows at a time
        for mask, is_seen in zip(torch.eye(35).bool(), sees.flatten(), strict=True):
            if is_seen:
                with pytest.raises(ValueError, match=REFUSED):
                    module(q, k, k, mask.view(1, 1, 5, 7))
            else:
                module(q, k, k, mask.view(1, 1, 5, 7))


def outcome(place, device, mask, cut, strategy, arguments, compiles=False):
    module = DotProductAttention(2, 8, check_ranks=True if device == "cuda" else None)
    module.set_context_parallel_group(place.group, load_balancing_strategy=strategy)
    if cut is not None:
        mask = shard(mask, place.size, place.rank, seq_dim=2, **cut)
    if compiles:
        torch._dynamo.reset()
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    try:
        call(mask.to(device), module, device, TOKENS // place.size, **arguments)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "ran"


BY_PACK = {"cu_seqlens_padded": PACK}
CUTS = {
    "all rows": (None, "dual_chunk_swap", {}),
    "zigzag": ({}, "dual_chunk_swap", {}),
    "zigzag, on a window": ({}, "dual_chunk_swap", {"window_size": (3, 0)}),
    "contiguous": ({"layout": "contiguous"}, "no_load_balance", {}),
    "as the pack": (BY_PACK, "dual_chunk_swap", packed(*PACK)),
    "as one sequence, beside a pack": ({}, "dual_chunk_swap", packed(*PACK)),
    "as the balanced pack": (BY_PACK | {"layout": "balanced"}, "balanced", packed(*PACK)),
    "as one sequence, beside a balanced pack": ({}, "balanced", packed(*PACK)),
}


@pytest.mark.parametrize("name", CUTS)
def test_all_ranks_learn_of_a_boundary_in_one_ranks_rows(ranks, target, name):
    assert ranks.run(2, outcome, target.device, CAUSAL, *CUTS[name]) == ["ran"] * 2
    for message in ranks.run(2, outcome, target.device, documents(15), *CUTS[name]):
        assert REFUSED in message


def test_the_mask_with_which_megatron_warms_up_a_cuda_graph_runs(ranks, target):
    first_rows = CAUSAL[:, :, : TOKENS // 2]
    assert ranks.run(2, outcome, target.device, first_rows, *CUTS["all rows"]) == ["ran"] * 2


def test_all_ranks_learn_of_a_prefix_that_sees_itself_whole(ranks, target):
    for message in ranks.run(2, outcome, target.device, CAUSAL & (KEY >= 3), *CUTS["zigzag"]):
        assert "is causal only in part" in message


def with_its_own_keys_only(place, device):
    """The padding on the left is exactly the first rank's tokens."""
    mask = torch.full((2, 1, 1, TOKENS // 2), place.rank == 0)
    return outcome(place, device, mask, None, "no_load_balance", {})


def test_a_ranks_own_part_of_a_padding_mask_is_refused(ranks, target):
    assert all(REFUSED in x for x in ranks.run(2, with_its_own_keys_only, target.device))


@pytest.mark.fullgraph
def test_compiled_ranks_learn_of_it_too(ranks, target):
    for message in ranks.run(2, outcome, target.device, documents(15), *CUTS["zigzag"], True):
        assert REFUSED in message


@pytest.mark.fullgraph
def test_every_compiled_call_is_checked_and_none_recompiles():
    torch._dynamo.reset()
    module = torch.compile(DotProductAttention(2, 8), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(10):
            assert torch.equal(call(CAUSAL.clone(), module), call(None))
        with pytest.raises(ValueError, match=REFUSED):
            call(documents(8), module)


@pytest.fixture
def as_on_a_gpu():
    """CPU tensors stand in for a device's, and each comparison of a mask is counted."""
    with (
        patch.object(host_values, "_is_remembered", lambda _: True),
        patch.object(unread, "_all_change_nothing", wraps=unread._all_change_nothing) as compare,
    ):
        yield compare


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_layers_and_their_recompute_share_a_comparison(as_on_a_gpu, is_reentrant):
    x, mask = torch.randn(TOKENS, 1, 2, 8, requires_grad=True), CAUSAL.clone()
    for layer in [DotProductAttention(2, 8) for _ in range(4)]:
        x = checkpoint(layer, x, x, x, mask, use_reentrant=is_reentrant).view(x.shape)
    assert as_on_a_gpu.call_count == 1
    x.sum().backward()
    assert as_on_a_gpu.call_count == 2


@pytest.mark.fullgraph
def test_compiled_layers_share_one_too(as_on_a_gpu):
    torch._dynamo.reset()
    mask = CAUSAL.clone()
    for number in range(3):
        module = DotProductAttention(2, 8, layer_number=number)
        call(mask, torch.compile(module, fullgraph=True, backend="aot_eager"))
    assert as_on_a_gpu.call_count == 1


def test_a_mask_that_is_filled_again_is_checked_again(as_on_a_gpu):
    module, mask = DotProductAttention(2, 8), CAUSAL.clone()
    call(mask, module)
    mask.data.copy_(documents(8))  # as by a collective, which raises no version
    with pytest.raises(RuntimeError, match=REFUSED):
        call(mask, module)
    mask.copy_(documents(8))
    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSED):
            call(mask, module)


def test_a_fake_mask_is_not_read():
    with FakeTensorMode():
        x, mask = torch.empty(TOKENS, 1, 2, 8), torch.empty(CAUSAL.shape, dtype=torch.bool)
        assert DotProductAttention(2, 8)(x, x, x, mask).shape == (TOKENS, 1, 16)


def test_a_call_for_transformer_engine_is_checked_first():
    with installed_as_te(), stand_in_autocast(fp8_dpa=True):
        module = DotProductAttention(2, 8)
        for mask in CAUSAL, RIGHT:
            call(mask, module)
        for mask in documents(8), LEFT:
            with pytest.raises(ValueError, match=REFUSED):
                call(mask, module)
        assert len(module._delegate.module.calls) == 2


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_check(target):
    x = torch.randn(TOKENS, 1, 2, 64, device="cuda", dtype=target.dtype, requires_grad=True)
    layers = dict.fromkeys(("query_layer", "key_layer", "value_layer"), x)
    module, arguments = DotProductAttention(2, 64), layers | {"attention_mask": CAUSAL.cuda()}
    asserted = []  # A failed assertion would end CUDA for this process, so its input is kept.
    with patch.object(torch, "_assert_async", lambda verdict, _: asserted.append(verdict)):
        graph, _ = capture(module, {"x": x}, arguments, torch.ones_like(x).flatten(2))
    graph.replay()
    assert asserted[-1]
    arguments["attention_mask"].copy_(documents(8))
    graph.replay()
    assert not asserted[-1]


def test_a_causal_window_is_not_dropped():
    x, whole = torch.randn(8, 1, 2, 8), Mask.documents([0, 8], causal=False)
    with pytest.raises(ValueError, match=r"window_size=\(-1, 0\) is causal"):
        DotProductAttention(2, 8, attn_mask_type="no_mask", window_size=(-1, 0))
    with pytest.raises(ValueError, match=r"window_size=\(-1, 0\) cannot be used with mask="):
        DotProductAttention(2, 8)(x, x, x, window_size=(-1, 0), mask=whole)


@pytest.mark.parametrize(("kind", "corner"), [("causal", True), ("causal_bottom_right", False)])
def test_a_corner_is_not_dropped_where_it_matters(kind, corner):
    x = torch.randn(8, 1, 2, 8)
    module = DotProductAttention(2, 8, attn_mask_type=kind, bottom_right_diagonal=corner)
    assert torch.equal(module(x, x, x), DotProductAttention(2, 8)(x, x, x))
    with pytest.raises(ValueError, match=f"bottom_right_diagonal={corner} contradicts"):
        module(x[:4], x, x)


@pytest.mark.fullgraph
def test_a_compiled_call_checks_its_slopes():
    torch._dynamo.reset()
    x, compiled = torch.randn(8, 2, 8), torch.compile(attend, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="alibi_slopes holds NaN or inf"):
        compiled(x, x, x, Mask.documents([0, 8]), alibi_slopes=torch.tensor([0.5, torch.inf]))
