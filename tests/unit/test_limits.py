"""A limit is checked before anything is copied, and counts only what a call will really do."""

import numpy as np
import pytest
import torch

from te_cp_attention import (
    DotProductAttention,
    Layout,
    Mask,
    attend,
    gather,
    pad_packed,
    shard,
    tree_position_ids,
    unshard,
)
from te_cp_attention.patterns.limits import MOST_RANGES
from tests.support.patterns import dense_tree

VAST = 1 << 50  # No machine can copy this many values, so a late check ends in another error.
X, ONE = torch.randn(16, 2, 8, generator=torch.Generator().manual_seed(0)), Mask.documents([0, 16])


def expanded(*shape, dtype=torch.int32):
    return torch.zeros((), dtype=dtype).expand(shape)


def under_autocast(*qkv, **options):
    with torch.autocast("cpu"):
        return attend(*qkv, ONE, **options)


TOO_LARGE = {
    "offsets": lambda: Mask.documents(expanded(VAST)),
    "offsets as a range": lambda: Mask.documents(range(VAST)),
    "a range past 64 bits": lambda: Mask.documents(range(1 << 70)),
    "padded offsets": lambda: Mask.documents([0, 1], cu_seqlens_padded=expanded(2, VAST)),
    "spans": lambda: Mask.documents([0, 1], spans=expanded(VAST, 2)),
    "lengths": lambda: Mask.tree(expanded(VAST), [-1]),
    "parents": lambda: tree_position_ids([1], expanded(VAST)),
    "tokens": lambda: Mask.intervals(*[np.broadcast_to(np.int32(0), (1, VAST))] * 2),
    "intervals": lambda: Mask.intervals(*expanded(2, 1 << 20, 1 << 30)),
    "a list of intervals": lambda: Mask.intervals(*[[range(VAST)]] * 2),
    "stops": lambda: Mask.intervals([[0]], expanded(1, VAST)),
    "shard": lambda: shard(X, 2, 0, cu_seqlens_padded=expanded(VAST)),
    "unshard": lambda: unshard([expanded(VAST)] * 2),
    "gather": lambda: gather(X, None, cu_seqlens_padded=range(VAST)),
    "pad_packed": lambda: pad_packed(X, expanded(VAST), 2),
    "queries": lambda: under_autocast(expanded(VAST, 2, 8, dtype=torch.float32), X, X),
    "a bias": lambda: under_autocast(X, X, X, bias=expanded(1, 1, VAST, 16, dtype=torch.float32)),
    "slopes": lambda: attend(X, X, X, ONE, alibi_slopes=expanded(VAST, 2, dtype=torch.float32)),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_is_refused_before_it_is_copied(name):
    with pytest.raises(ValueError, match=r"limit|for each of the 1 nodes|shape"):
        TOO_LARGE[name]()


@pytest.mark.parametrize(
    "call",
    [
        lambda size: shard(torch.zeros(2 * size), size, 0),
        lambda size: unshard([torch.zeros(2)] * size),
        lambda size: pad_packed(torch.zeros(2), [0, 2], size),
        lambda size: Layout.balanced(Mask.documents([0, 3, 2 * size]), size),
    ],
)
def test_cp_size_has_a_limit(call):
    call(4096)
    with pytest.raises(ValueError, match=r"cp_size=4097 .* from 1 to 4096"):
        call(4097)


def conversations(turns, length=1):
    """Two, stored turn by turn, so that each turn is a range of keys of its own."""
    return [length] * (2 * turns), [-1, -1, *range(2 * turns - 2)]


def test_a_tree_counts_only_the_ranges_in_its_window():
    mask = Mask.tree(*conversations(100_000, 4), window_size=(8, 0))
    assert mask.contents.slices.size <= 3 * 200_000
    nodes = conversations(MOST_RANGES + 1)
    with pytest.raises(ValueError, match=f"limit is {MOST_RANGES}"):
        Mask.tree(*nodes, window_size=(MOST_RANGES, 0))
    # One key fewer is within the limit of ranges, and only then meets that of slices.
    with pytest.raises(ValueError, match="slices or more"):
        Mask.tree(*nodes, window_size=(MOST_RANGES - 1, 0))


def test_empty_nodes_are_no_ranges():
    lengths, parents = conversations(2 * MOST_RANGES, 0)
    lengths[:2] = lengths[-2:] = 4, 4
    hidden = ~torch.from_numpy(dense_tree(lengths, parents))
    wanted = attend(X, X, X, ONE, hidden=hidden)
    torch.testing.assert_close(attend(X, X, X, Mask.tree(lengths, parents)), wanted)


@pytest.mark.parametrize("cap", [9e17, 1e18, 1e60, 1.7e308])
def test_a_huge_softcap_caps_nothing(cap):
    torch.testing.assert_close(attend(X, X, X, ONE, softcap=cap), attend(X, X, X, ONE))
    x = X[:, None]
    out = DotProductAttention(2, 8, softcap=cap)(x, x, x)
    torch.testing.assert_close(out, DotProductAttention(2, 8)(x, x, x))


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 1e-20},
        {"scale": 1e6},
        {"softcap": 1e-20, "scale": 1e6},
        {"alibi_slopes": torch.tensor([1e6, -1e6])},
    ],
    ids=str,
)
def test_the_ends_of_a_range_give_finite_results(options):
    q = X.clone().index_fill(0, torch.tensor(3), 0).requires_grad_()  # Some scores are 0.
    out = attend(q, X, X, ONE, **options)
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scale", 1e-50),
        ("scale", 1e8),
        ("scale", 10**400),
        ("softcap", 1e-50),
        ("alibi_slopes", torch.tensor([1, 1e60], dtype=torch.float64)),
        ("alibi_slopes", torch.tensor([1, -1e38])),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_number_that_would_give_nan_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}=.*Pass .*1e"):
        attend(X, X, X, ONE, **{name: value})
