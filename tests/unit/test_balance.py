"""The balanced layout, judged token by token."""

import numpy as np
import pytest

from te_cp_attention import Layout, Mask
from te_cp_attention.plan.problem import Tensors
from te_cp_attention.plan.traffic import Traffic
from te_cp_attention.runtime.plans import problem_of

SHARE = 8192


def drawn(seed, tokens, median, sigma=1.2):
    lengths = np.random.default_rng(seed).lognormal(np.log(median), sigma, tokens // 8)
    offsets = np.append(0, np.maximum(lengths.astype(int), 1).cumsum())
    return np.append(offsets[offsets < tokens], tokens)


def held_under(layout):
    return np.array([layout.indices(rank).numpy() for rank in range(layout.cp_size)])


def held_by_each(offsets, size):
    held = held_under(Layout.balanced(Mask.documents(offsets), size))
    assert (np.sort(held, None) == np.arange(offsets[-1])).all() and (np.diff(held) > 0).all()
    return held


def documents_at(offsets, held):
    return np.searchsorted(offsets, held, "right") - 1


def ranks_per_document(offsets, size):
    documents = documents_at(offsets, held_by_each(offsets, size))
    return sum(np.bincount(np.unique(own), None, len(offsets) - 1) for own in documents)


@pytest.mark.parametrize("size", [4, 7, 8, 16])
@pytest.mark.parametrize("median", [300, 500, 2000, 5000, 20_000])
def test_the_busiest_rank_is_within_a_tenth_of_the_mean(size, median):
    for seed in range(10):
        offsets = drawn(seed, size * SHARE, median)
        held = held_by_each(offsets, size)
        pairs = (held + 1 - offsets[documents_at(offsets, held)]).sum(1)
        assert pairs.max() <= 1.1 * pairs.mean()


def most_fetched_keys(offsets, size):
    problem = problem_of(Mask.documents(offsets).contents, "balanced", size, Tensors(1, 4, 2, 8, 8))
    return Traffic(problem).fetched


def test_short_documents_fetch_no_more_than_about_a_share():
    """The rank with a document's last token needs all of it, so a rare long one sets the bound."""
    packs = [drawn(seed, 8 * SHARE, 500) for seed in range(40)]
    most = np.array([most_fetched_keys(offsets, 8) for offsets in packs])
    assert 0 < most.mean() <= SHARE
    assert (most <= 1.2 * np.array([max(SHARE, *np.diff(offsets)) for offsets in packs])).all()


def test_short_documents_stay_whole_and_a_long_one_takes_just_enough_ranks():
    short = np.random.default_rng(0).integers(1, 200, 560)
    lengths = np.array([*short[:100], 6000, *short[100:]])
    lengths = np.append(lengths, 8 + -lengths.sum() % 8)
    spread = ranks_per_document(np.append(0, lengths.cumsum()), 8)
    assert spread[100] <= np.ceil(8 * 6000**2 / (lengths @ lengths)) + 1
    assert (np.delete(spread, 100) == 1).all()
    assert (ranks_per_document(np.arange(33) * 1001, 8) == 1).all()


def test_one_document_is_zigzag():
    mask = Mask.documents([0, 48])
    for rank in range(4):
        assert Layout.balanced(mask, 4).indices(rank).equal(Layout.zigzag(mask, 4).indices(rank))
    assert held_by_each(np.array([0, 9]), 3).tolist() == [[0, 1, 8], [2, 3, 7], [4, 5, 6]]


def test_any_lengths_give_equal_rows_and_empty_documents_change_nothing():
    for seed in range(500):
        rng = np.random.default_rng(seed)
        size, lengths = rng.integers(1, 10), rng.choice([1, 1, 2, 3, 7, 50], rng.integers(1, 40))
        lengths[-1] += -lengths.sum() % size
        offsets = np.append(0, lengths.cumsum())
        with_empty = offsets.repeat(rng.integers(1, 3, len(offsets)))
        assert (held_by_each(offsets, size) == held_by_each(with_empty, size)).all()


@pytest.mark.parametrize("options", [{"causal": False}, {"window_size": (9, 0)}], ids=str)
def test_it_follows_from_the_padded_offsets_alone(options):
    offsets = drawn(0, 4096, 100)
    real = np.append(0, (np.diff(offsets) // 2).cumsum())
    layout = Layout.balanced(Mask.documents(real, cu_seqlens_padded=offsets, **options), 4)
    assert (held_under(layout) == held_by_each(offsets, 4)).all()
