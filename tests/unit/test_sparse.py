"""Sparse attention's arguments, slabs and layout, and cuDNN's calls on a stand-in."""

from dataclasses import replace
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from te_cp_attention import Mask, Partition, attend_selected, indexer_loss, select_keys
from te_cp_attention.adapters import cudnn_sparse
from te_cp_attention.mixers.kernels import selection, sparse_cudnn
from te_cp_attention.mixers.kernels.sparse_protocol import AttentionKind, IndexerKind
from te_cp_attention.mixers.passes import forget_mixer_plans
from te_cp_attention.plan import slabs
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


def test_a_wrong_kernel_fails_its_trial(on_stand_in, monkeypatch):
    top, backward, where = cudnn_sparse.top_columns, cudnn_sparse.backward, torch.device("cpu")
    monkeypatch.setattr(cudnn_sparse, "top_columns", lambda x, a, b, k: top(x, a, b - 1, k))
    monkeypatch.setattr(cudnn_sparse, "backward", lambda *x: [1.1 * t for t in backward(*x)])
    indexer = selection.indexer_choice(IndexerKind(4, 6, 12, torch.bfloat16, where))
    attention = selection.attention_choice(AttentionKind(3, 7, 5, 12, False, torch.bfloat16, where))
    assert all(x.kernel.name == "torch" and "failed" in x.detail for x in (indexer, attention))
