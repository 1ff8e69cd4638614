"""Sparse attention's arguments, slabs and layout, and cuDNN's calls on a stand-in."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from te_cp_attention import Mask, Partition, attend_selected, indexer_loss, select_keys
from te_cp_attention.adapters import cudnn_sparse
from te_cp_attention.encoding import content_of
from te_cp_attention.mixers.batch import Batch
from te_cp_attention.mixers.kernels import selection, sparse_cudnn
from te_cp_attention.mixers.kernels.sparse_protocol import AttentionKind, IndexerKind, Selected
from te_cp_attention.mixers.passes import forget_mixer_plans
from te_cp_attention.mixers.sparse import attention
from te_cp_attention.mixers.sparse.fetching import keys_of
from te_cp_attention.plan import slabs
from te_cp_attention.runtime.tracing import CAN_TRACE
from te_cp_attention.tools.workload import Workload
from tests.support import dsa_stand_in
from tests.support.sparse import Problem, assert_right, on_rank

MASK = Mask.documents([0, 5, 12])
Q, KV, WEIGHTS = torch.ones(12, 2, 8), torch.ones(12, 8), torch.ones(12, 2)
CHOSEN = torch.full((12, 3), -1)


def selecting(**changes):
    return select_keys(**{"index_q": Q, "index_k": KV, "weights": WEIGHTS, "part": MASK} | changes)


def attending(**changes):
    return attend_selected(
        **{"q": Q, "kv": KV, "chosen": CHOSEN, "part": MASK, "v_dim": 4} | changes
    )


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (selecting, {"index_q": KV}, "index_q=.*rows, heads, size"),
        (selecting, {"index_k": Q}, r"index_k=.*\[12, 8\]"),
        (selecting, {"weights": KV}, r"weights=.*\[12, 2\]"),
        (selecting, {"index_k": KV.double()}, "dtypes are index_q"),
        (selecting, {"top_k": 0}, "top_k=0"),
        (selecting, {"pool": 1.5}, "pool=1.5"),
        (selecting, {"prefetch": KV[:3]}, r"prefetch=.*\[12, 8\]"),
        (selecting, {"part": Mask.documents([0, 9])}, "covers 9 tokens"),
        (selecting, {"part": Mask.tree([4, 4, 4], [-1, 0, 0]), "pool": 2}, "is a tree"),
        (attending, {"v_dim": 512}, "v_dim=512.*from 1 to 8"),
        (attending, {"chosen": CHOSEN.float()}, "chosen=.*int32 or int64"),
        (attending, {"chosen": CHOSEN[:3]}, "chosen=.*int32 or int64"),
        (attending, {"chosen": 0 * CHOSEN}, "holds 0 for row 5"),
        (attending, {"chosen": 0 * CHOSEN, "pool": 2}, "holds 0 for row 0"),
        (attending, {"sinks": torch.ones(3)}, r"sinks=.*\[2\]"),
        (attending, {"window": 4}, "window_kv=None"),
        (attending, {"window_kv": KV}, "window=None"),
        (attending, {"scale": -1.0}, "scale=-1.0"),
    ],
)
def test_bad_arguments_are_named(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**changes)


def test_prefetched_rows_serve_only_their_own_part_and_values():
    kv = KV.clone()
    _, fetched = selecting(prefetch=kv)
    for changes in {"part": Mask.documents([0, 12])}, {"pool": 2}:
        with pytest.raises(ValueError, match="prefetched for another"):
            attending(kv=fetched, **changes)
    kv += 1
    with pytest.raises(ValueError, match="changed in place"):
        attending(kv=fetched)


def test_rows_that_were_prefetched_in_a_narrower_dtype_are_not_used():
    kv = torch.rand(12, 8)
    with torch.autocast("cpu", torch.bfloat16):
        chosen, fetched = selecting(prefetch=kv)
    assert torch.equal(attending(kv=fetched, chosen=chosen), attending(kv=kv, chosen=chosen))


def test_a_compiled_call_takes_what_an_eager_one_prefetched():
    chosen, fetched = selecting(prefetch=torch.rand(12, 8))
    compiled = torch.compile(attend_selected, backend="eager", fullgraph=CAN_TRACE)
    assert torch.equal(
        compiled(Q, fetched, chosen, MASK, v_dim=4), attending(kv=fetched, chosen=chosen)
    )


@pytest.mark.parametrize("weight", [-torch.inf, torch.inf, torch.nan])
def test_scores_that_are_not_finite_still_choose_visible_keys(weight):
    mask = Mask.documents([0, 12], window_size=(4, 0))
    assert selecting(weights=weight * WEIGHTS, part=mask, top_k=2)[-1].tolist() == [7, 8]


@pytest.mark.parametrize("pool", [1, 3])
def test_rows_with_many_intervals_choose_among_their_own(small_slabs, pool):
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(62, (12, 61), generator=generator).sort(0).values
    mask, keys = Mask.intervals(edges[::2], edges[1::2]), torch.arange(61)
    sees = ((edges[::2, :, None] <= keys) & (keys < edges[1::2, :, None])).any(0)
    sees &= keys % pool == pool - 1
    values, q = torch.randperm(61, generator=generator) + 1.0, torch.ones(61, 1, 1)
    best = (values * sees).topk(7)
    chosen = select_keys(q, values[:, None], q[:, 0], mask, top_k=7, pool=pool)
    wanted = torch.where(best.values > 0, best.indices, -1)
    assert chosen.sort().values.tolist() == wanted.sort().values.tolist()
    out = attend_selected(0 * q, values[:, None], chosen, mask, v_dim=1, pool=pool)
    torch.testing.assert_close(out[:, 0, 0], best.values.sum(1) / sees.sum(1).clamp(1, 7))


def slabs_of(mask, top_k):
    batch = Batch(content_of(mask.encoded), None, 1, mask.tokens, 1, 0)
    return slabs.slabs_for(keys_of(batch, 1), top_k)


def test_a_slab_holds_the_scores_of_rows_that_others_lie_between(small_slabs):
    """Every other row sees all keys, and the rest a window that moves on by one."""
    starts = np.arange(120) // 2 * (np.arange(120) % 2)
    stops = np.where(np.arange(120) % 2, starts + 14, 120)
    found = slabs_of(Mask.intervals(starts[None], stops[None]), 2)
    assert all(slab.bounds.max() <= slab.columns for slab in found)


def test_the_scores_of_a_window_do_not_grow_with_its_document():
    found = slabs_of(Mask.documents([0, 1 << 17], window_size=(4096, 0)), 2048)
    assert {slab.columns for slab in found} == {1 << 14}


def test_only_the_balanced_layout_takes_top_k():
    with pytest.raises(ValueError, match=r"layout='zigzag'.*top_k"):
        Partition(MASK, layout="zigzag", top_k=4)


def test_fake_tensors_give_the_shapes():
    with FakeTensorMode():
        q, kv, weights = (torch.ones(x.shape, requires_grad=True) for x in (Q, KV, WEIGHTS))
        chosen, fetched = select_keys(q, kv, weights, MASK, top_k=3, prefetch=kv)
        out = attend_selected(q, fetched, chosen, MASK, v_dim=4)
        (out.sum() + indexer_loss(q, kv, weights, q, fetched, chosen, MASK)).backward()
    assert (chosen.shape, chosen.dtype, out.shape) == ((12, 3), torch.int32, (12, 2, 4))
    assert (kv.grad.shape, weights.grad.shape) == (KV.shape, WEIGHTS.shape)


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("is_packed", [True, False])
def test_the_busiest_rank_is_within_a_tenth_of_the_mean(size, is_packed):
    """Whether a score costs a 50th of attending to a key, or a 120th."""
    for seed in range(6 if is_packed else 1):
        lengths = Workload("", size * 8192, web=is_packed).documents(seed)
        layout = Partition.of_rank(Mask.documents([0, *accumulate(lengths)]), size, 0, top_k=2048)
        seen = np.concatenate([np.arange(n) + 1 for n in lengths])
        for ratio in 50, 120:
            work = np.minimum(seen, 2048) + seen / ratio
            loads = [work[layout.layout.indices(rank)].sum() for rank in range(size)]
            assert max(loads) <= 1.1 * np.mean(loads)


@pytest.fixture
def small_slabs():
    sizes = {"_SCORES": 512, "_FEWEST_ROWS": 5, "_COLUMNS": np.array([16, 32, 128])}
    forget_mixer_plans()
    with mock.patch.multiple(slabs, **sizes):
        yield
    forget_mixer_plans()


@pytest.fixture
def on_stand_in(monkeypatch):
    choices = selection.indexer_choice, selection.attention_choice, selection.loss_choice
    monkeypatch.setattr(cudnn_sparse, "_dsa", lambda: dsa_stand_in)
    monkeypatch.setattr(sparse_cudnn, "_objections_of_device", lambda device: [])
    for choice in choices:
        choice.cache_clear()
    yield
    for choice in choices:
        choice.cache_clear()


TREE = Problem((40, 24, 16), (40, 24, 16), parents=(-1, 0, 0))


@pytest.mark.parametrize("p", [Problem(), Problem(left=20), Problem(pool=2, window=3), TREE])
def test_many_slabs_choose_the_same_keys(small_slabs, threads, p):
    assert_right(threads.run(2, on_rank, p, "zigzag"), p)


@pytest.mark.parametrize("p", [Problem(has_loss=True), Problem(pool=2, window=3), TREE])
def test_cudnn_gets_padded_shapes_and_segments(on_stand_in, threads, monkeypatch, p):
    calls = mock.Mock(wraps=dsa_stand_in)
    p = replace(p, dtype=torch.bfloat16)
    on_rank(None, p)  # The trials.
    monkeypatch.setattr(cudnn_sparse, "_dsa", lambda: calls)
    assert_right(threads.run(2, on_rank, p, "zigzag"), p)
    assert len({call[0] for call in calls.mock_calls}) == (7 if p.has_loss else 4)


def test_cudnn_gets_aligned_tensors(on_stand_in, monkeypatch):
    backward = mock.Mock(wraps=cudnn_sparse.backward)
    monkeypatch.setattr(cudnn_sparse, "backward", backward)
    flat, q = torch.zeros(17, requires_grad=True), torch.ones(12, 16, 8).bfloat16()
    attending(q=q, kv=KV.bfloat16(), sinks=flat[1:]).sum().backward()
    assert backward.call_args.args[4].data_ptr() % 16 == 0


@pytest.mark.parametrize(
    ("keys", "deterministic", "name"),
    [(762_000, True, "cuDNN"), (762_700, True, "torch"), (762_700, False, "cuDNN")],
)
def test_the_twin_takes_what_cudnn_cannot_address(monkeypatch, keys, deterministic, name):
    untried = partial(selection.attention_choice.__wrapped__, with_trial=False)
    monkeypatch.setattr(attention, "attention_choice", untried)
    monkeypatch.setattr(sparse_cudnn, "_objections_of_device", lambda device: [])
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    tensors = empty(8192, 64, 576), empty(keys, 576), empty(8192, 2048)
    assert attention._kernel(Selected(*tensors, None, 1.0, 512, deterministic)).name == name


def test_a_wrong_kernel_fails_its_trial(on_stand_in, monkeypatch):
    top, backward, where = cudnn_sparse.top_columns, cudnn_sparse.backward, torch.device("cpu")
    monkeypatch.setattr(cudnn_sparse, "top_columns", lambda x, a, b, k: top(x, a, b - 1, k))
    monkeypatch.setattr(cudnn_sparse, "backward", lambda *x: [1.1 * t for t in backward(*x)])
    indexer = selection.indexer_choice(IndexerKind(4, 6, 12, torch.bfloat16, where))
    attention = selection.attention_choice(AttentionKind(3, 7, 5, 12, False, torch.bfloat16, where))
    assert all(x.kernel.name == "torch" and "failed" in x.detail for x in (indexer, attention))
