"""`shard`, `unshard`, `gather` and `pad_packed`."""

import pytest
import torch

from te_cp_attention import gather, pad_packed, shard, unshard


def test_zigzag_order_is_transformer_engines():
    tokens = torch.arange(12)
    assert [shard(tokens, 2, r).tolist() for r in (0, 1)] == [
        [0, 1, 2, 9, 10, 11],
        [3, 4, 5, 6, 7, 8],
    ]
    packed = [
        shard(tokens, 2, r, cu_seqlens_padded=torch.tensor([0, 8, 12])).tolist() for r in (0, 1)
    ]
    assert packed == [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]]


def test_contiguous_shards_cut_through_documents():
    found = shard(torch.arange(9), 3, 1, cu_seqlens_padded=[0, 4, 9], layout="contiguous")
    assert found.tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("layout", "offsets"),
    [
        *[(layout, None) for layout in ("zigzag", "contiguous")],
        *[(layout, [0, 12, 12, 36]) for layout in ("zigzag", "contiguous", "balanced")],
    ],
)
@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("seq_dim", [1, -2])
def test_unshard_undoes_shard(seq_dim, size, offsets, layout):
    x, how = (
        torch.randn(2, 36, 3),
        {"seq_dim": seq_dim, "cu_seqlens_padded": offsets, "layout": layout},
    )
    assert torch.equal(unshard([shard(x, size, rank, **how) for rank in range(size)], **how), x)


def gathered_and_gradient(place, device, how):
    whole = torch.arange(48.0, device=device).view(2, 24)
    local = shard(whole, place.size, place.rank, **how).requires_grad_()
    joined = gather(local, place.group, **how)
    (joined * whole * (place.rank + 1)).sum().backward()
    return torch.equal(joined, whole), torch.equal(local.grad, local * (1 + 2 + 3))


@pytest.mark.parametrize(
    "how", [{}, {"cu_seqlens_padded": [0, 6, 24]}, {"layout": "contiguous"}], ids=str
)
def test_gather_rejoins_and_sums_every_ranks_gradient(ranks, target, how):
    assert (
        ranks.run(3, gathered_and_gradient, target.device, how | {"seq_dim": 1})
        == [(True, True)] * 3
    )


def test_pad_packed():
    x = torch.arange(1.0, 10, requires_grad=True)
    padded, offsets = pad_packed(x[None], torch.tensor([0, 5, 5, 9]), 2, seq_dim=1, value=-1)
    assert padded.tolist() == [[1, 2, 3, 4, 5, -1, -1, -1, 6, 7, 8, 9]]
    assert offsets.tolist() == [0, 8, 8, 12] and offsets.dtype == torch.int32
    assert torch.autograd.grad(padded.sum(), x)[0].tolist() == [1] * 9
    assert pad_packed(x, [0, 9], 2, multiple=4)[1].tolist() == [0, 16]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: shard(x[:10], 2, 0), "10 tokens.*multiple of 4"),
        (lambda x: shard(x[:11], 2, 0, layout="contiguous"), "11 tokens.*multiple of 2"),
        (
            lambda x: shard(x[:11], 2, 0, cu_seqlens_padded=[0, 11], layout="balanced"),
            "11 tokens.*multiple of 2",
        ),
        (lambda x: shard(x, 2, 0, layout="balanced"), r"is None.*\[0, 12\].*Layout.balanced"),
        (lambda x: unshard([x, x], layout="balanced"), "cu_seqlens_padded is None"),
        (lambda x: gather(x, None, layout="balanced"), "cu_seqlens_padded is None"),
        (lambda x: shard(x, 2, 0, cu_seqlens_padded=[0, 6, 12]), "document 0 has 6"),
        (lambda x: shard(x, 2, 0, cu_seqlens_padded=[0, 8]), "ends at 8.*12 tokens"),
        (lambda x: shard(x, 2, 2), "cp_rank=2"),
        (lambda x: shard(x, 0, 0), "cp_size=0"),
        (lambda x: shard(x, 2, 0, layout="zig-zag"), "Did you mean 'zigzag'"),
        (lambda x: unshard([x, x[:4]]), "one shape"),
        (lambda x: unshard([x, x], cu_seqlens_padded=[0, 12]), "global"),
        (lambda x: pad_packed(x, [0, 9, 4, 12], 2), "not sorted"),
        (lambda x: pad_packed(x, [0, 9], 2), "ends at 9"),
    ],
)
def test_nothing_is_truncated(call, words):
    with pytest.raises(ValueError, match=words):
        call(torch.arange(12))
