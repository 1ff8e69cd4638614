"""A partition's balanced layout, judged by the keys that each row really sees."""

import random

import numpy as np
import pytest

from te_cp_attention import Layout, Mask, Partition, tree_position_ids
from tests.support.patterns import PATTERNS
from tests.unit.test_balance import documents_at, drawn, held_under

TOKENS = 1 << 16


def positions_in(offsets):
    tokens = np.arange(offsets[-1])
    return tokens - offsets[documents_at(offsets, tokens)]


def padded_tail(share, median):
    def draw(seed):
        real = drawn(seed, int(TOKENS * (1 - share)), median)
        mask = Mask.documents(real, cu_seqlens_padded=[*real[:-1], TOKENS])
        return mask, np.pad(positions_in(real) + 1, (0, TOKENS - real[-1]))

    return draw


def rollouts(prompts, answers, prompt, answer):
    def draw(seed):
        rng, lengths, parents = np.random.default_rng(seed), [], []
        for _ in range(prompts):
            parents += [-1] + [len(lengths)] * answers
            lengths += [rng.integers(prompt, 2 * prompt)]
            lengths += list(rng.lognormal(np.log(answer), 0.8, answers).astype(int))
        nodes = [*lengths, -sum(lengths) % 96], [*parents, -1]
        return Mask.tree(*nodes), tree_position_ids(*nodes).numpy() + 1

    return draw


def windowed(seed):
    offsets = drawn(seed, TOKENS, 8000)
    seen = np.minimum(positions_in(offsets) + 1, 4096)
    return Mask.documents(offsets, window_size=(4095, 0)), seen


def chunked(seed):
    offsets = drawn(seed, TOKENS, 16000)
    return Mask.documents(offsets, chunk=8192), positions_in(offsets) % 8192 + 1


ROLLOUTS = {
    "eight prompts": rollouts(8, 8, 4000, 1000),
    "one long prompt": rollouts(1, 16, 30000, 1500),
    "long answers": rollouts(3, 8, 500, 4000),
}
BATCHES = {
    "short documents and a tail": padded_tail(0.11, 500),
    "long documents and a tail": padded_tail(0.11, 8000),
    "one document and a tail": padded_tail(0.4, 10**7),
    "mostly padding": padded_tail(0.9, 1000),
    "a window": windowed,
    "chunks": chunked,
    **ROLLOUTS,
}


def busiest_over_mean(layout, seen):
    work = seen[held_under(layout)].sum(1)
    return work.max() / work.mean()


@pytest.mark.parametrize("size", [2, 8, 32])
@pytest.mark.parametrize("name", BATCHES)
def test_the_busiest_rank_is_within_a_tenth_of_the_mean(name, size):
    for mask, seen in map(BATCHES[name], range(8)):
        assert busiest_over_mean(Partition.of_rank(mask, size, 0).layout, seen) <= 1.1


@pytest.mark.parametrize("name", ROLLOUTS)
def test_so_it_is_for_a_tree_in_the_named_layout(name):
    for mask, seen in map(ROLLOUTS[name], range(8)):
        assert busiest_over_mean(Layout.balanced(mask, 8), seen) <= 1.1


def test_the_named_layout_of_a_tree_is_the_same_in_any_window():
    nodes = [400, 90, 170, 30, 10], [-1, 0, 0, 2, 2]
    whole, narrow = (Layout.balanced(Mask.tree(*nodes, window_size=x), 4) for x in (None, (9, 0)))
    assert (held_under(whole) == held_under(narrow)).all()


def test_small_trees_stay_whole():
    mask, _ = rollouts(64, 4, 100, 100)(0)
    offsets = mask.contents.query_offsets
    trees = documents_at(offsets, held_under(Partition.of_rank(mask, 8, 0).layout))
    assert sum(len(np.unique(own)) for own in trees) <= len(offsets) + 8


def test_a_plain_causal_pack_is_dealt_as_by_its_offsets():
    for seed in range(10):
        mask = Mask.documents(drawn(seed, TOKENS, 2000))
        by_work, by_name = Partition.of_rank(mask, 8, 0).layout, Layout.balanced(mask, 8)
        assert (held_under(by_work) == held_under(by_name)).all()


def test_any_mask_gives_each_token_to_one_rank_and_all_ranks_as_many():
    masks = [(Mask.documents([0, 0], cu_seqlens_padded=[0, n]), 3) for n in (0, 3, 12)]
    for seed in range(600):
        rng = random.Random(seed)
        size = rng.randint(1, 8)
        masks.append((rng.choice(PATTERNS)(rng, size * rng.randint(1, 40))[0], size))
    for mask, size in masks:
        held = held_under(Partition.of_rank(mask, size, 0).layout)
        assert held.shape == (size, mask.tokens // size)
        assert (np.sort(held, None) == np.arange(mask.tokens)).all()
