"""Two faults that users of other libraries reported, at their full sizes on a GPU."""

import pytest
import torch

from te_cp_attention import DotProductAttention, shard, unshard

pytestmark = pytest.mark.xdist_group("much memory")

DOCUMENT = 111_804  # Its zigzag chunks at CP=2 have 27,951 rows, an odd number.


def whole_tensors(tokens, heads, target):
    generator = torch.Generator(target.device).manual_seed(0)
    options = {"device": target.device, "dtype": target.dtype, "generator": generator}
    return (torch.randn(tokens, heads, target.dim, **options) for _ in range(4))


def attend(place, tensors, target, comm_type, cu_seqlens=None):
    q, k, v, dout = tensors if cu_seqlens is not None else (x.unsqueeze(1) for x in tensors)
    module = DotProductAttention(q.size(-2), target.dim, backend=target.backend, link_gb_per_s=350)
    module.set_context_parallel_group(place and place.group, None, None, comm_type)
    packed = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    packed |= {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens}
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = module(*leaves, **(packed if cu_seqlens is not None else {})).view(dout.shape)
    # Every row, but few of its values: the results travel between processes.
    return [
        x.detach().flatten(1)[:, ::61].cpu() for x in (out, *torch.autograd.grad(out, leaves, dout))
    ]


def on_rank(place, tokens, heads, target, comm_type, cu_seqlens):
    where = (place.size, place.rank) if place else (1, 0)
    local = [
        shard(x, *where, cu_seqlens_padded=cu_seqlens) for x in whole_tensors(tokens, heads, target)
    ]
    offsets = cu_seqlens and torch.tensor(cu_seqlens, dtype=torch.int32, device=target.device)
    torch.cuda.empty_cache()
    results = attend(place, local, target, comm_type, offsets)
    torch.cuda.empty_cache()
    return results


def assert_equals_unsharded(pool, size, tokens, heads, target, comm_type, cu_seqlens=None):
    parts = pool.run(size, on_rank, tokens, heads, target, comm_type, cu_seqlens)
    wanted = on_rank(None, tokens, heads, target, "auto", cu_seqlens)
    for shards, whole in zip(zip(*parts, strict=True), wanted, strict=True):
        found = unshard(shards, cu_seqlens_padded=cu_seqlens).double()
        # Per row, so that one misplaced row cannot hide among a hundred thousand right ones.
        scale = whole.double().norm(dim=1).clamp(min=whole.double().norm(dim=1).median())
        assert ((found - whole).norm(dim=1) / scale).max() < 8 * max(
            torch.finfo(whole.dtype).eps, 1e-5
        )


def error_for_local_lengths(place, target):
    local = torch.zeros(1, 40, 128, device=target.device, dtype=target.dtype).expand(
        DOCUMENT // 2, -1, -1
    )
    offsets = torch.tensor([0, DOCUMENT // 2], dtype=torch.int32, device=target.device)
    with pytest.raises(ValueError) as caught:
        attend(place, [local] * 4, target._replace(dim=128), "p2p", offsets)
    return str(caught.value)


def test_local_cu_seqlens_raise_on_every_rank(ranks, target):
    for message in ranks.run(2, error_for_local_lengths, target):
        assert (
            "[0, 55902]" in message and "cu_seqlens are global" in message and "111804" in message
        )


@pytest.mark.parametrize("comm_type", ["p2p", "auto"])
def test_one_long_document_with_odd_chunks_unshards_to_the_unsharded_result(
    ranks, target, comm_type
):
    tokens = DOCUMENT if target.device == "cuda" else 4 * 27
    assert_equals_unsharded(ranks, 2, tokens, 40, target, comm_type, [0, tokens])


def test_a_ring_of_eight_merges_128k_tokens(eight_ranks, target):
    tokens = 131_072 if target.device == "cuda" else 256
    assert_equals_unsharded(eight_ranks, 8, tokens, 32, target, "p2p")
