"""The balanced layout, judged token by token."""

import numpy as np
import pytest

from te_cp_attention import Layout, Mask

SHARE = 8192


def drawn(seed, tokens, median, sigma=1.2):
    lengths = np.random.default_rng(seed).lognormal(np.log(median), sigma, tokens // 8)
    offsets = np.append(0, np.maximum(lengths.astype(int), 1).cumsum())
    return np.append(offsets[offsets < tokens], tokens)


def held_by_each(offsets, size):
    layout = Layout.balanced(Mask.documents(offsets), size)
    held = np.array([layout.indices(rank).numpy() for rank in range(size)])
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


def test_short_documents_fetch_no_more_than_about_a_share():
    most = []
    for seed in range(40):
        offsets = drawn(seed, 8 * SHARE, 500)
        held, seen = held_by_each(offsets, 8), np.zeros((8, len(offsets)), int)
        documents = documents_at(offsets, held)
        np.maximum.at(seen, (np.arange(8)[:, None], documents), held + 1 - offsets[documents])
        most.append(seen.sum(1).max() - SHARE)
    assert np.mean(most) <= SHARE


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
