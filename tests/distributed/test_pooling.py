"""The groups of tokens that pooled keys are made of, against a loop over each document."""

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import Mask, Partition
from te_cp_attention.mixers.sparse.pooling import Groups

pytestmark = pytest.mark.cpu

STARTS, LENGTHS, TOKENS = [0, 40, 48, 56], [37, 3, 0, 8], 64
MASK = Mask.documents([0, 37, 40, 40, 48], cu_seqlens_padded=[*STARTS, TOKENS])


def pooled_alone(x, weights, pool):
    """Each group's weighted tokens, plus its place, in its last row."""
    pooled = 0 * x
    for start, length in zip(STARTS, LENGTHS, strict=True):
        for last in range(start + pool - 1, start + length, pool):
            tokens = x[:, max(start, last + 1 - len(weights)) : last + 1]
            place = last + 1 - pool - start
            pooled[:, last] = (tokens * weights[-tokens.size(1) :]).sum(1) + place
    return pooled


def pools_as_each_document_alone(place, pool, overlap):
    torch.manual_seed(0)
    x, dout = torch.randn(2, 2, TOKENS, 3, dtype=torch.float64)
    weights = torch.randn(pool * (1 + overlap), 1, dtype=torch.float64)
    expected = pooled_alone(x.requires_grad_(), weights, pool)
    (wanted,) = torch.autograd.grad(expected, x, dout)
    for layout in "zigzag", "contiguous", "balanced":
        part = Partition(MASK, place.group, layout)
        groups, own = Groups(part, pool, overlap), part.shard(x, 1)
        found = groups.spread((groups.gather(own) * weights).sum(2) + groups.starts(x)[:, None])
        torch.testing.assert_close(found, part.shard(expected, 1))
        (dx,) = torch.autograd.grad(found, x, part.shard(dout, 1))
        dist.all_reduce(dx := dx.contiguous(), group=place.group)
        torch.testing.assert_close(dx, wanted)


@pytest.mark.parametrize(("pool", "overlap"), [(1, 0), (4, 1), (20, 0), (50, 0)])
def test_groups_cross_shards_and_never_documents(ranks, pool, overlap):
    ranks.run(4, pools_as_each_document_alone, pool, overlap)


def test_chosen_groups_become_their_tokens():
    groups = Groups(Mask.documents([0, 1, 6], cu_seqlens_padded=[0, 1, 7]), 3)
    chosen = torch.tensor([[-1, -1, -1, 3, 3, 3, -1]], dtype=torch.int32)[..., None]
    seen = [sorted(x[x >= 0].tolist()) for x in groups.tokens_of(chosen, True)[0]]
    assert seen == [[0], [1], [1, 2], [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4, 5], []]
    assert groups.tokens_of(chosen, False)[0, 5].tolist() == [3, 2, 1]
