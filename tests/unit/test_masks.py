"""Building masks: their refusals and limits, and how few calls and copies their plans need."""

import random

import numpy as np
import pytest
import torch

from te_cp_attention import Layout, Mask, tree_position_ids
from te_cp_attention.patterns import limits
from te_cp_attention.plan import tiling
from te_cp_attention.plan.planner import plan
from te_cp_attention.plan.problem import Placement, Tensors
from te_cp_attention.runtime.plans import problem_of
from tests.support.patterns import paths_of, random_nodes

TOKENS = 1 << 17
QUERY = np.arange(TOKENS)[None]


def spans(given, **more):
    return lambda: Mask.documents([0, 6, 16], spans=given, **more)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (spans([(7, 9), (0, 3), (2, 5)]), r"\(0, 3\), which overlaps \(2, 5\)"),
        (spans([(5, 2)]), r"\(5, 2\), which is reversed"),
        (spans([(4, 8)]), r"\(4, 8\), which lies across two documents"),
        (spans([(12, 17)]), r"\(12, 17\), which is not within the 16 tokens"),
        (spans([(-1, 2)]), r"\(-1, 2\), which is not within"),
        (spans([(4, 7)], cu_seqlens_padded=[0, 8, 18]), r"\(4, 7\), which reaches into padding"),
        (spans((2, 4)), r"spans=\(2, 4\) cannot be used. Pass pairs"),
        (spans([(0.0, 2.5)]), "Pass pairs"),
        (spans([(0, 2), (3,)]), "Pass pairs"),
        (spans(None, chunk=0), "chunk=0"),
        (spans(None, sink_tokens=-1), "sink_tokens=-1"),
        (lambda: Mask.tree([4, 4], [1, -1]), r"parents\[0\]=1.*must come earlier"),
        (lambda: Mask.tree([4, 4], [-1, 1]), r"parents\[1\]=1"),
        (lambda: Mask.tree([4, 4], [-2, 0]), r"parents\[0\]=-2"),
        (lambda: Mask.tree([4, 4], [-1]), "for each of the 2 nodes"),
        (lambda: Mask.tree([4, -4], [-1, 0]), r"lengths=\[4, -4\]"),
        (lambda: Mask.tree([], []), r"lengths=\[\]"),
        (lambda: Mask.tree([4], [-1], window_size=(2, 2)), "the mask is causal"),
        (lambda: Mask.intervals([[0, 0]], [[1, 3]]), r"stops\[0, 1\]=3 are out of range"),
        (lambda: Mask.intervals([[0, -1]], [[1, 2]]), r"starts\[0, 1\]=-1"),
        (lambda: Mask.intervals([[2, 0]], [[1, 2]]), r"starts\[0, 0\]=2.*start <= stop"),
        (lambda: Mask.intervals([0, 0], [1, 2]), r"\[intervals, tokens\]"),
        (lambda: Mask.intervals([[0, 0]], [[1, 2]] * 2), "the shape of starts"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def scattered(tokens, most):
    starts = np.random.default_rng(0).integers(tokens - most, size=(1, tokens))
    return Mask.intervals(starts, starts + most)


def comb(turns):
    """Each turn has a side branch, which is stored before the next turn."""
    node = np.arange(2 * turns)
    return Mask.tree(np.full(2 * turns, 2), np.where(node % 2, node - 1, node - 2).clip(-1))


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: Mask.documents([0, 1 << 30], chunk=1), limits.MOST_SLICES),
        (lambda: scattered(2 * limits.MOST_SLICES, 1), limits.MOST_SLICES),
        (lambda: scattered(TOKENS, 4096), limits.FEW_KEYS),
        (lambda: Mask.intervals(*np.zeros((2, 1025, 4), int)), limits.MOST_RANGES),
        (lambda: comb(100_000), limits.MOST_RANGES),
    ],
)
def test_a_mask_past_a_limit_is_refused(build, limit):
    with pytest.raises(ValueError, match=f"limit .*is {limit}"):
        build()


def test_spellings_of_one_mask_agree():
    pairs = [(7, 9), (3, 3), (0, 2)]
    first, *others = (spans(x)() for x in (pairs, np.array(pairs), torch.tensor(pairs).int()))
    assert all(torch.equal(first.encoded, other.encoded) for other in others)
    assert np.array_equal(spans([])().contents.slices, spans(None)().contents.slices)


def test_a_trees_positions_count_along_each_path():
    for seed in range(50):
        lengths, parents = random_nodes(random.Random(seed), 40)
        positions = tree_position_ids(lengths, parents)
        assert positions.dtype == torch.int64 and len(positions) == 40
        for path in paths_of(lengths, parents):
            assert positions[path].tolist() == list(range(len(path)))


def plans_for(mask, layout, size, comm_type="auto", **more):
    problem = problem_of(mask.contents, layout, size, Tensors(1, 32, 8, 128, 128, **more))
    return [plan(problem, Placement(rank, comm_type)) for rank in range(size)]


def calls_without_cp(mask, **more):
    return plans_for(mask, "zigzag", 1, **more)[0].calls


def prompts(lengths, answers=12):
    sizes = [n for length in lengths for n in (length, *[1024] * answers)]
    node = np.arange(len(sizes))
    return sizes, np.where(node % (answers + 1), node - node % (answers + 1), -1)


SPANS = 93 * np.arange(1400)[:, None] + [0, 64]
BLOCK = QUERY - QUERY % 128
LARGE = {
    "spans": (lambda: Mask.documents([0, TOKENS], spans=SPANS), 2),
    "spans in a window": (lambda: Mask.documents([0, TOKENS], spans=SPANS, window_size=(99, 0)), 2),
    "chunks and sinks": (lambda: Mask.documents([0, TOKENS], chunk=100, sink_tokens=4), 2),
    "prompts": (lambda: Mask.tree(*prompts([4096] * 8)), 2),
    "block-causal": (lambda: Mask.intervals(0 * QUERY, BLOCK + 128), 2),
    "earlier blocks only": (lambda: Mask.intervals(0 * QUERY, BLOCK), 12),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_mask_takes_few_calls_and_few_copies_of_keys(name):
    build, most = LARGE[name]
    calls = calls_without_cp(build())
    assert len(calls) <= most
    assert sum(call.keys.count for call in calls) <= 2 * most * TOKENS
    for layout in "zigzag", "contiguous", "balanced":
        for found in plans_for(build(), layout, 8, "all_gather"):
            assert len(found.calls) <= 2 * most + 4


@pytest.mark.parametrize("name", ["spans", "spans in a window", "block-causal"])
def test_a_kernel_that_takes_any_ranges_gets_one_call_for_each_stage(name):
    mask = LARGE[name][0]()
    (call,) = calls_without_cp(mask, irregular=True)
    assert call.rows.is_all_of(TOKENS) and call.keys.is_all_of(TOKENS)
    for found in plans_for(mask, "balanced", 8, "all_gather", irregular=True):
        assert len(found.calls) <= 2


def test_no_call_takes_many_copies_of_the_keys():
    calls = calls_without_cp(scattered(4096, 1024))
    assert max(call.keys.count for call in calls) <= (tiling.MOST_COPIES + 1) * 4096


def test_balanced_keeps_equal_trees_whole_and_zigzag_takes_them_as_one_document():
    mask = Mask.tree(*prompts([4096] * 8))
    for found in plans_for(mask, "balanced", 8):
        assert found.strategy.head_ranks == len(found.waves[0].schedule.stages) == 1
    alike = Layout.zigzag(mask, 8), Layout.zigzag(Mask.documents([0, TOKENS]), 8)
    assert torch.equal(*(layout.encoded for layout in alike))


def test_balanced_weighs_a_tree_by_what_its_rows_see():
    """The trees are equally long, but four have long prompts."""
    trees = [prompts([14336] * 4, answers=2), prompts([1024] * 4, answers=15)]
    parents = np.append(trees[0][1], np.where(trees[1][1] < 0, -1, trees[1][1] + 12))
    mask = Mask.tree(trees[0][0] + trees[1][0], parents)
    work = [
        sum(call.tile.slices.pairs.sum() for call in found.calls)
        for found in plans_for(mask, "balanced", 8, "all_gather")
    ]
    assert max(work) < 1.1 * np.mean(work)
    windowed = Mask.tree(trees[0][0] + trees[1][0], parents, window_size=(9, 0))
    assert torch.equal(Layout.balanced(mask, 8).encoded, Layout.balanced(windowed, 8).encoded)
