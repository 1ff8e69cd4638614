"""What only cuDNN's kernels of sparse attention have."""

from dataclasses import replace

import pytest
import torch

from te_cp_attention import Mask, Partition, attend_selected, indexer_loss, select_keys
from te_cp_attention.adapters import cudnn_sparse
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.sparse import Inputs, Sizes, random_inputs
from tests.support.sparse import Problem, assert_right, layer, local_inputs, on_rank

pytestmark = [
    pytest.mark.filterwarnings("error:.* runs on plain torch"),
    pytest.mark.skipif(bool(why := cudnn_sparse.why_unavailable()), reason=str(why)),
]

NODES = 40, 24, 16, 8, 32


@pytest.mark.parametrize(
    ("p", "layout"),
    [
        (Problem(has_sinks=False, has_loss=True, prefetches=True), "balanced"),
        (Problem(batch=2, pool=2), "zigzag"),
        (Problem(left=200, has_loss=True), 1),
        (Problem(NODES, NODES, parents=(-1, 0, 0, 1, 1)), "balanced"),
        (Problem((30, 1), (32, 32), has_loss=True), "contiguous"),  # Some ranks have only padding.
    ],
)
def test_against_the_oracle(threads, target, p, layout):
    p = p.on(target)
    print(assert_right(threads.run(4, on_rank, p, layout), p))


def test_a_new_pack_never_waits_for_the_gpu(target):
    first = Problem(has_loss=True, prefetches=True).on(target)
    with replayed_rank(4, 1, 350) as group:
        for p, mode in (first, "default"), (replace(first, real=(500, 9, 9, 0, 280)), "error"):
            part = Partition(p.mask, group, "zigzag")
            x, dout = local_inputs(p, part)
            torch.cuda.set_sync_debug_mode(mode)
            try:
                _, out, loss = layer(p, part, x)
                torch.autograd.backward([out, loss], [dout, torch.ones_like(loss)])
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert all(each.grad is not None for each in x.values())


def test_long_documents_in_many_slabs(target):
    """Each row's keys are those of its own scores, which are exact."""
    offsets, top_k = [0, 21000, 21100, 26000], 128
    q, k, weights = (
        torch.randint(-2, 3, (offsets[-1], *shape), device="cuda", dtype=target.dtype)
        for shape in ((32, 128), (128,), (32,))
    )
    chosen = select_keys(q, k, weights, Mask.documents(offsets), top_k=top_k)
    for row in *range(0, offsets[-1], 97), 127, 128, 16383, 16384, 20999, 21228:
        start = max(each for each in offsets if each <= row)
        scores = weights[row].double() @ (q[row].double() @ k[start : row + 1].double().T).relu()
        wanted = start + scores.argsort(descending=True, stable=True)[:top_k]
        assert sorted(chosen[row].tolist()) == [-1] * (top_k - len(wanted)) + sorted(
            wanted.tolist()
        )


def test_other_sizes_are_padded(threads, target):
    sizes = {"heads": 12, "width": 160, "v_dim": 128, "index_heads": 20, "index_dim": 64}
    p = replace(Problem(pool=4, window=50).on(target), **sizes)
    assert_right(threads.run(2, on_rank, p, "zigzag"), p)


def test_deterministic_runs_give_the_same_bits(threads, target):
    p = Problem(deterministic=True).on(target)
    first, second = (threads.run(2, on_rank, p, "zigzag") for _ in range(2))
    assert_right(first, p)
    assert all(first[0][2][name].equal(each) for name, each in second[0][2].items())


def test_more_elements_than_32_bits_count(target):
    """Two equal documents, of which the second lies beyond 2 ** 31 elements of each tensor."""
    rows, between = 300, 1 << 16
    real, stored = [0, rows, 2 * rows], [0, between, between + rows]
    mask = Mask.documents(real, cu_seqlens_padded=stored)
    where = torch.cat([torch.arange(rows), between + torch.arange(rows)]).cuda()
    x = Inputs._make(
        each.new_zeros(stored[-1], *each.shape[1:]).index_copy_(0, where, torch.cat([each, each]))
        for each in random_inputs(Sizes(), (rows,), target.dtype, "cuda")
    )
    leaves = [each.requires_grad_() for each in x[:-1]]
    chosen = select_keys(*x[:3], mask, top_k=128)
    out, loss = attend_selected(x.q, x.kv, chosen, mask), indexer_loss(*x[:5], chosen, mask)
    for each in out.detach(), *torch.autograd.grad([out, loss], leaves, [x.dout, None]):
        first, second = each[:rows].float(), each[between:].float()
        assert (first - second).norm() < 0.005 * first.norm()
