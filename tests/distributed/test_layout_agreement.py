"""`shard` and attention cut a pack alike, or the call is refused."""

import io
from functools import partial

import pytest
import torch

from te_cp_attention import DotProductAttention, Layout, Mask, attend, shard

OFFSETS = [0, 8, 32]
PACK, TREE = Mask.documents(OFFSETS), Mask.tree([4, 4, 24], [-1, 0, -1])
NOT_PLAIN = [
    PACK,
    TREE,
    Mask.documents([0, 29], cu_seqlens_padded=[0, 32]),
    Mask.documents([0, 32], chunk=8),
    Mask.intervals([[0] * 32], [[32] * 32]),
]
WHOLE = torch.randn(3, 32, 2, 8, generator=torch.Generator().manual_seed(0))


def own(place, **how):
    return [shard(x, place.size, place.rank, **how) for x in WHOLE]


def assert_exact(out, place, mask, **how):
    wanted = shard(attend(*WHOLE, mask), place.size, place.rank, **how)
    torch.testing.assert_close(out.view_as(wanted), wanted)


def without_a_layout(place, compiles):
    torch._dynamo.reset()
    call = partial(attend, group=place.group)
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call
    rows = [x.clone() for x in own(place)]  # Like a projection's result, a clone has no mark.
    with torch._dynamo.config.patch(error_on_recompile=True):
        for mask in Mask.documents([0, 32]), Mask.documents([0, 32], window_size=(3, 0)):
            assert_exact(call(*rows, mask), place, mask)
        for mask in NOT_PLAIN:
            with pytest.raises(ValueError, match=r"layout is None.*Layout.balanced\(mask, 2\)"):
                call(*rows, mask)


@pytest.mark.cpu
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.fullgraph)])
def test_only_one_plain_document_needs_no_layout(ranks, compiles):
    ranks.run(2, without_a_layout, compiles)


def by_the_module(place, strategy, *qkv, **arguments):
    module = DotProductAttention(2, 8, qkv_format="thd", attn_mask_type="padding_causal")
    module.set_context_parallel_group(place.group, load_balancing_strategy=strategy)
    return module(*qkv, **arguments)


def cut_otherwise(place):
    function, module = partial(attend, group=place.group), partial(by_the_module, place)
    totals = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), torch.tensor(OFFSETS))
    by_document = own(place, cu_seqlens_padded=OFFSETS)
    for call in (
        lambda: function(*own(place), PACK, layout="zigzag"),
        lambda: function(*by_document, PACK, layout=Layout.contiguous(PACK, 2)),
        lambda: function(*by_document, TREE, layout="zigzag"),
        lambda: function(*shard(WHOLE, 2, 1 - place.rank, seq_dim=1), Mask.documents([0, 32])),
        lambda: module("dual_chunk_swap", *own(place), mask=PACK),
        lambda: module("dual_chunk_swap", *own(place), **totals),
        lambda: module("balanced", *own(place), **totals),
    ):
        with pytest.raises((ValueError, RuntimeError), match=r"shard\(\) gave the queries"):
            call()
    out = module("dual_chunk_swap", *by_document, mask=PACK)
    assert_exact(out, place, PACK, cu_seqlens_padded=OFFSETS)
    refilled = [old.copy_(new) for old, new in zip(own(place), by_document, strict=True)]
    out = function(*refilled, PACK, layout="zigzag")
    assert_exact(out, place, PACK, cu_seqlens_padded=OFFSETS)


@pytest.mark.cpu
def test_a_shard_of_another_layout_or_rank_is_refused(ranks):
    ranks.run(2, cut_otherwise)


def test_a_shard_can_be_saved():
    part, file = shard(WHOLE[0], 2, 1), io.BytesIO()
    torch.save(part, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), part)
