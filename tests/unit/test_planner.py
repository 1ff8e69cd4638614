"""The planner alone, against a dense mask: no tensors and no process group."""

import itertools
import random

import numpy as np
import pytest

from te_cp_attention.parallel import planner
from te_cp_attention.parallel.grouping import document_groups
from te_cp_attention.parallel.plan import Overlap, Placement, Strategy
from te_cp_attention.parallel.relayout import split_heads
from te_cp_attention.parallel.teams import teams_of
from te_cp_attention.problem import Band, Documents, Problem
from te_cp_attention.tools.workload import Workload
from tests.support import oracle


def documents(entries):
    left, real, room = np.array(entries).T
    offsets = np.concatenate([[0], room.cumsum()])
    return Documents(offsets, offsets[:-1] + left, real)


def problem_of(queries, keys, window=(-1, 0), bottom_right=False, packed=True, heads=(1, 1)):
    band = Band(*(None if side < 0 else side for side in window), bottom_right)
    return Problem(documents(queries), documents(keys), band, packed, 1, *heads, 128, 128)


def pairs_of_call(call):
    """(row, key) among the call's own rows and keys, read from `Tile`'s documented meaning."""
    tile, parts = call.tile, call.tile.segments
    sequences = [
        (n * tile.rows, tile.rows, n * tile.keys, tile.keys) for n in range(call.rows.copies)
    ]
    if parts is not None:
        sequences = zip(parts.q_start, parts.q_len, parts.k_start, parts.k_len, strict=True)
    for row, rows, key, keys in sequences:
        assert rows > 0 and keys > 0
        assert tile.left is None if tile.right is None else rows <= keys and tile.right >= 0
        for i, j in itertools.product(range(rows), range(keys)):
            distance = j - i - (keys - rows)
            if tile.right is None or (
                distance <= tile.right and (tile.left is None or -distance <= tile.left)
            ):
                yield row + i, key + j


def counted_overlap(selections, count):
    terms = np.zeros(count, int)
    for rows in selections:
        if (terms[rows.host] > 1).any():
            return Overlap.DEEP
        np.add.at(terms, rows.host, 1)
    return Overlap.NONE if (terms == 1).all() else Overlap.SHALLOW


def assert_overlaps_are_true(schedule, local_rows, local_keys):
    """A false NONE would leave rows of a gradient unwritten, or overwrite a term."""
    own_keys = []
    for stage in schedule.stages:
        keys, fetch = [call.keys for call in stage.calls], stage.fetch
        own_keys += keys if fetch is None else [fetch.send]
        assert fetch is None or fetch.overlap is counted_overlap(keys, sum(fetch.receive_counts))
    rows = [call.rows for stage in schedule.stages for call in stage.calls]
    assert schedule.row_overlap is counted_overlap(rows, local_rows)
    assert schedule.key_overlap is counted_overlap(own_keys, local_keys)


def assert_exact(queries, keys, window, bottom_right, packed, size, peers, layout):
    problem = problem_of(queries, keys, window, bottom_right, packed)
    plans = [
        planner.build_plan(problem, Placement(size, r, layout), Strategy(1, peers))
        for r in range(size)
    ]
    held_q, held_k = (
        [
            oracle.held_by([e[2] for e in side], size, r, layout == "contiguous").numpy()
            for r in range(size)
        ]
        for side in (queries, keys)
    )
    wanted = oracle.visible(
        oracle.tokens_of([queries]), oracle.tokens_of([keys]), window, bottom_right
    )
    for plan in plans:
        assert_overlaps_are_true(plan.waves[0].schedule, len(held_q[0]), len(held_k[0]))
    computed = np.zeros(wanted.shape[1:], int)
    for stages in zip(*(plan.waves[0].schedule.stages for plan in plans), strict=True):
        buffers = held_k
        assert len({stage.fetch is None for stage in stages}) == 1
        if stages[0].fetch is not None:
            fetches = [stage.fetch for stage in stages]
            sent = np.array([fetch.send_counts for fetch in fetches])
            assert ([fetch.receive_counts for fetch in fetches] == sent.T).all()
            messages = [
                np.split(held_k[r][fetches[r].send.host], sent[r].cumsum()) for r in range(size)
            ]
            buffers = [np.concatenate([message[r] for message in messages]) for r in range(size)]
        for rank, stage in enumerate(stages):
            for call in stage.calls:
                rows, columns = held_q[rank][call.rows.host], buffers[rank][call.keys.host]
                for row, key in pairs_of_call(call):
                    computed[rows[row], columns[key]] += 1
    assert (computed == wanted[0].numpy()).all()


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize(("size", "peers"), [(1, 1), (2, 1), (3, 1), (3, 2)])
def test_every_small_band_computes_each_visible_pair_once(size, peers, layout):
    lengths, sides = [2 * size * n for n in (1, 2, 3)], [-1, 0, 1, 2, 5]
    for rows, keys, *window, corner in itertools.product(
        lengths, lengths, sides, sides, [False, True]
    ):
        if rows != keys or not corner:
            assert_exact(
                [(0, rows, rows)], [(0, keys, keys)], window, corner, False, size, peers, layout
            )


def test_random_packs_compute_each_visible_pair_once(request):
    for seed in range(2 * request.config.getoption("--trials")):
        rng = random.Random(seed)
        size, count = rng.randint(1, 8), rng.randint(1, 4)

        def entry(rng=rng, size=size):
            room = 2 * size * rng.randint(0, 3)
            real = rng.choice([room, rng.randint(0, room)])
            return rng.randint(0, room - real), real, room

        queries, keys = ([entry() for _ in range(count)] + [(0, 1, 2 * size)] for _ in range(2))
        window = rng.choice([-1, -1, 0, 3, 9]), rng.choice([-1, 0, 0, 2, 7])
        how = size, rng.randint(1, size), rng.choice(["zigzag", "contiguous"])
        assert_exact(queries, rng.choice([queries, keys]), window, rng.random() < 0.5, True, *how)


@pytest.mark.parametrize("size", [2, 8, 64])
def test_dense_causal_all_gather_needs_at_most_three_calls(size):
    whole = [(0, 128 * size, 128 * size)]
    for rank in range(size):
        placement = Placement(size, rank, comm_type="all_gather")
        assert (
            len(list(planner.build_plan(problem_of(whole, whole, packed=False), placement).calls()))
            <= 3
        )


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "auto"])
def test_a_window_fetches_only_its_halo(comm_type):
    whole = [(0, 65536, 65536)]
    problem = problem_of(whole, whole, (127, 0), packed=False, heads=(32, 8))
    (wave,) = planner.build_plan(problem, Placement(8, 3, comm_type=comm_type)).waves
    assert [sum(s.fetch.receive_counts) for s in wave.schedule.stages if s.fetch] == [2 * 127]


@pytest.mark.parametrize(("window", "saved"), [(127, True), (4095, False)])
def test_only_a_small_halo_is_saved_and_all_ranks_agree(window, saved):
    whole = [(0, 65536, 65536)]
    problem = problem_of(whole, whole, (window, 0), packed=False, heads=(32, 8))
    for rank, may_save in itertools.product(range(8), [True, False]):
        placement = Placement(8, rank, comm_type="p2p", save_moved=may_save)
        (wave,) = planner.build_plan(problem, placement).waves
        assert wave.schedule.stages[1].fetch.saved == (saved and may_save)


@pytest.mark.parametrize("waves", [1, 2, 4])
def test_waves_hold_each_document_once_and_longest_first(waves):
    for seed in range(200):
        rng = random.Random(seed)
        rooms = [16 * rng.choice([0, 1, 2, 3, 7, 40]) for _ in range(rng.choice([1, 2, 5, 300]))]
        pack = documents([(0, rng.randint(0, room), room) for room in rooms])
        groups = document_groups(pack, waves)
        assert sorted(np.concatenate(groups)) == list(range(pack.count)) and len(groups) <= waves
        for group in groups:
            assert (np.diff(pack.lengths[group]) <= 0).all()
            assert pack.rooms[group].sum() or not pack.tokens


def test_packs_of_short_documents_have_two_waves_of_the_same_sizes():
    for seed in range(20):
        lengths = Workload("", 65536, median_document=500).documents(seed)
        pack = documents([(0, n, n) for n in lengths])
        assert [pack.rooms[group].sum() for group in document_groups(pack, 2)] == [40960, 24576]


@pytest.mark.parametrize("count", [2, 4, 8])
def test_teams_get_each_document_once_with_equal_tokens_and_about_equal_work(count):
    for seed, median in itertools.product(range(10), [40, 150]):
        lengths = [
            min(n, 1024) for n in Workload("", 131072, median_document=median).documents(seed)
        ]
        lengths = np.array([*lengths, -sum(lengths) % 128])
        entries = [(0, n, n) for n in lengths]
        teams = teams_of(problem_of(entries, entries), count)
        assert sorted(np.concatenate(teams)) == list(range(len(lengths))) and len(teams) == count
        assert len({lengths[team].sum() for team in teams}) == 1
        work = [(lengths[team] ** 2).sum() for team in teams]
        assert max(work) < 1.1 * np.mean(work)


@pytest.mark.parametrize(
    ("lengths", "heads", "teams"),
    [
        ([1024] * 128, (8, 1), 8),
        ([1024] * 128, (32, 8), 1),
        ([65536] + [1024] * 64, (8, 1), 1),
        ([1024] * 127, (8, 1), 1),
    ],
    ids=["short", "no head is repeated", "one is too long", "no equal halves"],
)
def test_auto_moves_whole_documents_only_where_that_saves_repeats(lengths, heads, teams):
    entries = [(0, n, n) for n in lengths]
    problem = problem_of(entries, entries, heads=heads)
    assert planner.build_plan(problem, Placement(8, 3)).strategy.teams == teams


def test_p2p_holds_one_shard_of_keys_at_a_time():
    whole = [(0, 16 * 512, 16 * 512)]
    for window in (-1, 0), (6000, 0), (-1, -1):
        problem = problem_of(whole, whole, window, packed=False)
        (wave,) = planner.build_plan(problem, Placement(16, 5, comm_type="p2p")).waves
        assert max(sum(s.fetch.receive_counts) for s in wave.schedule.stages if s.fetch) <= 512


@pytest.mark.parametrize("ranks", range(1, 10))
def test_head_splits_keep_each_query_head_with_its_kv_head(ranks):
    for kv_heads, group in itertools.product(range(1, 9), repeat=2):
        queries, keys = split_heads(kv_heads * group, kv_heads, ranks)
        assert queries.slots == -(-kv_heads * group // ranks)
        unit = queries.slots // keys.slots
        assert all(head // unit // keys.repeat == head // group for head in range(queries.heads))


def test_the_plan_cache_is_bounded_and_packs_do_not_evict_dense_plans():
    dense = problem_of([(0, 8, 8)], [(0, 8, 8)], packed=False)
    kept = planner.plan_for(dense, Placement())
    packs = [problem_of([(0, n, n)], [(0, n, n)]) for n in range(1, planner.PACKED_PLANS_KEPT + 2)]
    plans = [planner.plan_for(pack, Placement()) for pack in packs]
    assert planner.plan_for(packs[-1], Placement()) is plans[-1]
    assert planner.plan_for(packs[0], Placement()) is not plans[0]
    assert planner.plan_for(dense, Placement()) is kept
