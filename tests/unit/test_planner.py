"""The planner alone, against a dense mask: no tensors and no process group."""

import itertools
import random

import numpy as np
import pytest

from te_cp_attention import Layout, Mask
from te_cp_attention.encoding import content_of
from te_cp_attention.mask import Documents, banded
from te_cp_attention.plan.planner import plan
from te_cp_attention.plan.problem import Placement, Strategy, Tensors
from te_cp_attention.plan.waves import document_waves, split_heads
from te_cp_attention.runtime.plans import problem_of
from tests.support import oracle
from tests.support.patterns import PATTERNS
from tests.support.shapes import random_layout, random_mask


def documents(entries):
    left, real, room = np.array(entries).T
    offsets = np.concatenate([[0], room.cumsum()])
    return Documents(offsets, offsets[:-1] + left, real)


def plans_for(mask, layout, size, comm_type="auto", heads=(1, 1), choice=None, ranks=None, **more):
    layout = layout if isinstance(layout, str) else content_of(layout.encoded)
    problem = problem_of(mask, layout, size, Tensors(1, *heads, 128, 128, **more))
    inner = next((n for n in range(2, size) if size % n == 0), size)
    return [plan(problem, Placement(r, comm_type, inner), choice) for r in ranks or range(size)]


def routes(found):
    """Of the ring."""
    return [stage.route for wave in found.waves for stage in wave.schedule.stages if stage.route]


def pairs_of_call(call):
    """(row, key) among the call's own rows and keys, read from `Tile`'s documented meaning."""
    tile, parts = call.tile, call.tile.segments
    if tile.irregular is not None:
        first, stop = tile.row_ranges[:2, :, None]
        seen = (first <= np.arange(tile.keys)) & (np.arange(tile.keys) < stop)
        assert seen.any(0).all() and seen.any(1).all(), "padding may hold NaN"
        yield seen.nonzero()
        return
    sequences = [
        (n * tile.rows, tile.rows, n * tile.keys, tile.keys) for n in range(call.rows.copies)
    ]
    if parts is not None:
        sequences = zip(parts.q_start, parts.q_len, parts.k_start, parts.k_len, strict=True)
    for row, rows, key, keys in sequences:
        assert rows > 0 and keys > 0
        assert tile.left is None if tile.right is None else rows <= keys and tile.right >= 0
        distance = np.arange(keys) - np.arange(rows)[:, None] - (keys - rows)
        left, right = (np.inf if side is None else side for side in (tile.left, tile.right))
        i, j = ((-left <= distance) & (distance <= right)).nonzero()
        yield row + i, key + j


def exchanged(routes, messages, apart):
    """What each rank gets. The ranks of one group are `apart`, and none sends to itself."""
    arrived = []
    for rank, route in enumerate(routes):
        own = rank // apart % len(route.sent)
        peers = [rank + (other - own) * apart for other in range(len(route.sent))]
        assert route.received == [routes[peer].sent[own] for peer in peers] and not route.sent[own]
        assert len(messages[rank]) == route.leaving
        parts = [np.split(messages[peer], np.cumsum(routes[peer].sent)) for peer in peers]
        arrived.append(np.concatenate([parts[own][-1], *(each[own] for each in parts)]))
    return arrived


def after_all_to_all(ways, held):
    if ways[0] is None:
        return held
    sides = zip(ways, held, strict=True)
    messages = [np.tile(x[way.route.rows.index], way.split.ranks) for way, x in sides]
    arrived = exchanged([way.route for way in ways], messages, 1)
    assert all(sorted(way.order.index) == list(range(way.route.arriving)) for way in ways)
    return [x[way.order.index.argsort()] for way, x in zip(ways, arrived, strict=True)]


def follow_positions(plans, held_q, held_k, shape):
    """Run the forwards on global positions. Returns how often each pair is computed."""
    computed = np.zeros(shape, int)
    for waves in zip(*(each.waves for each in plans), strict=True):
        queries = after_all_to_all([wave.queries for wave in waves], held_q)
        own_keys = after_all_to_all([wave.keys for wave in waves], held_k)
        for stages in zip(*(wave.schedule.stages for wave in waves), strict=True):
            keys, ways = own_keys, [stage.route for stage in stages]
            if ways[0] is not None:
                assert any(sum(way.sent) for way in ways), "an empty exchange"
                messages = [x[way.rows.index] for way, x in zip(ways, own_keys, strict=True)]
                keys = exchanged(ways, messages, plans[0].strategy.head_ranks)
            for stage, at_row, at_key in zip(stages, queries, keys, strict=True):
                for call in stage.calls:
                    rows, columns = at_row[call.rows.index], at_key[call.keys.index]
                    assert (rows == call.locate[0]()[call.rows.index]).all()
                    assert (columns == call.locate[1]()[call.keys.index]).all()
                    assert len(set(call.rows.index)) == call.rows.count
                    assert call.keys.is_distinct == (len(set(call.keys.index)) == call.keys.count)
                    for i, j in pairs_of_call(call):
                        np.add.at(computed, (rows[i], columns[j]), 1)
    return computed


def assert_exact(found, held_q, held_k, visible):
    """With one query head, all ranks of a Ulysses group go through the same pairs."""
    copies = found[0].strategy.head_ranks
    assert (follow_positions(found, held_q, held_k, visible.shape) == copies * visible).all()
    for each, rows, keys in zip(found, held_q, held_k, strict=True):
        if copies == 1:  # Only the seen keys of other ranks travel, once.
            seen, arrived = visible[rows].any(0), sum(sum(way.received) for way in routes(each))
            assert arrived == seen.sum() - seen[keys].sum()


def assert_band_is_exact(queries, keys, window, bottom_right, packed, size, peers, layout):
    mask = banded(documents(queries), documents(keys), window, bottom_right, packed)
    held_q, held_k = (
        [
            oracle.held_by([e[2] for e in side], size, r, layout == "contiguous").numpy()
            for r in range(size)
        ]
        for side in (queries, keys)
    )
    tokens = oracle.tokens_of([queries]), oracle.tokens_of([keys])
    found = plans_for(mask, layout, size, choice=Strategy(1, peers))
    assert_exact(found, held_q, held_k, oracle.visible(*tokens, window, bottom_right)[0].numpy())


@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize(("size", "peers"), [(1, 1), (2, 1), (3, 1), (3, 2)])
def test_every_small_band_computes_each_visible_pair_once(size, peers, layout):
    lengths, sides = [2 * size * n for n in (1, 3)], [-1, 0, 1, 5]
    for rows, keys, *window, corner in itertools.product(lengths, lengths, sides, sides, [0, 1]):
        if rows != keys or not corner:
            sequences = [(0, rows, rows)], [(0, keys, keys)]
            assert_band_is_exact(*sequences, window, corner, False, size, peers, layout)


@pytest.fixture
def rngs(request):
    def each():
        for seed in range(2 * request.config.getoption("--trials")):
            print("seed", seed)
            yield random.Random(seed)

    return each()


def test_random_packs_compute_each_visible_pair_once(rngs):
    for rng in rngs:
        size, count = rng.randint(1, 8), rng.randint(1, 4)

        def entry(rng=rng, size=size):
            room = 2 * size * rng.randint(0, 3)
            real = rng.choice([room, rng.randint(0, room)])
            return rng.randint(0, room - real), real, room

        queries, keys = ([entry() for _ in range(count)] + [(0, 1, 2 * size)] for _ in range(2))
        window = rng.choice([-1, -1, 0, 3, 9]), rng.choice([-1, 0, 0, 2, 7])
        how = size, rng.randint(1, size), rng.choice(["zigzag", "contiguous"])
        sides = queries, rng.choice([queries, keys])
        assert_band_is_exact(*sides, window, rng.random() < 0.5, True, *how)


@pytest.mark.parametrize("size", [2, 3])
def test_queries_and_keys_that_balance_differently_compute_each_visible_pair_once(size):
    """One side may come out as zigzag while the other does not."""
    rooms = [size, 2 * size, 3 * size, 4 * size]
    for rows, keys, real, corner in itertools.product(rooms, rooms, [1, size], [False, True]):
        queries, keys = [(0, rows, rows)], [(0, real, keys)]
        sides = documents(queries), documents(keys)
        found = plans_for(banded(*sides, (-1, 0), corner, True), "balanced", size, "all_gather")
        layouts = [Layout.balanced(Mask.documents(x.offsets.tolist()), size) for x in sides]
        held = ([layout.indices(rank).numpy() for rank in range(size)] for layout in layouts)
        tokens = oracle.tokens_of([queries]), oracle.tokens_of([keys])
        assert_exact(found, *held, oracle.visible(*tokens, (-1, 0), corner)[0].numpy())


@pytest.mark.parametrize("irregular", [False, True])
def test_any_slices_on_any_runs_compute_each_visible_pair_once(rngs, irregular):
    for rng in rngs:
        size = rng.randint(1, 8)
        layout, held = random_layout(rng, size)
        assert all((layout.indices(rank).numpy() == held[rank]).all() for rank in range(size))
        mask, dense = rng.choice([random_mask, *PATTERNS])(rng, size * len(held[0]))
        comm_type = rng.choice(["p2p", "p2p", "all_gather", "all_gather", "a2a", "a2a+p2p", "auto"])
        found = plans_for(
            mask.contents, layout, size, comm_type, irregular=irregular, slopes=rng.random() < 0.2
        )
        assert_exact(found, held, held, dense)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_kind_of_mask_in_each_named_layout_computes_each_visible_pair_once(rngs, pattern):
    for rng in rngs:
        size, name = rng.randint(1, 6), rng.choice(["zigzag", "contiguous", "balanced"])
        multiple = 2 * size if name == "zigzag" else 1
        mask, dense = pattern(rng, size * rng.randint(1, 16) * (1 + (name == "zigzag")), multiple)
        held = [getattr(Layout, name)(mask, size).indices(rank).numpy() for rank in range(size)]
        comm_type = rng.choice(["p2p", "all_gather", "a2a", "a2a+p2p", "auto"])
        assert_exact(plans_for(mask.contents, name, size, comm_type), held, held, dense)


@pytest.mark.parametrize("comm_type", ["auto", "p2p", "all_gather"])
@pytest.mark.parametrize("count", [8, 8000])
def test_whole_documents_on_each_rank_need_no_exchange(comm_type, count):
    lengths = [count * 100, *[100] * count, *[50] * (2 * count)]  # The first has far more work.
    mask = Mask.documents(np.cumsum([0, *lengths]))
    for found in plans_for(mask.contents, Layout.contiguous(mask, 3), 3, comm_type, (6, 6)):
        assert found.strategy.head_ranks == 1 and not routes(found)


def whole(tokens, **options):
    return Mask.documents([0, tokens], **options).contents


@pytest.mark.parametrize("size", [2, 8, 64])
def test_dense_causal_all_gather_needs_at_most_three_calls_and_copies_no_keys(size):
    for found in plans_for(whole(128 * size), "zigzag", size, "all_gather"):
        calls = found.calls
        assert len(calls) <= 3 and all(call.keys.view and call.rows.view for call in calls)


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "auto"])
def test_a_window_fetches_only_its_halo_and_takes_two_calls(comm_type):
    mask = whole(65536, window_size=(127, 0))
    (found,) = plans_for(mask, "zigzag", 8, comm_type, (32, 8), ranks=[3])
    assert [sum(route.received) for route in routes(found)] == [2 * 127]
    assert len(found.calls) == 2


@pytest.mark.parametrize(("window", "is_saved"), [(127, True), (4095, False)])
def test_only_a_small_halo_is_saved_and_all_ranks_agree(window, is_saved):
    for found in plans_for(whole(65536, window_size=(window, 0)), "zigzag", 8, "p2p", (32, 8)):
        assert found.waves[0].schedule.saves_keys == is_saved


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "a2a"])
def test_a_plan_grows_with_the_chunks_and_not_with_their_tokens(comm_type):
    mask = Mask.documents(np.arange(11) << 22).contents
    (found,) = plans_for(mask, "zigzag", 64, comm_type, ranks=[20])
    selections = [x for call in found.calls for x in (call.rows, call.keys)]
    selections += [route.rows for route in routes(found)]
    assert sum(len(x.start) for x in selections) <= 4 * 10 * 128
    assert not any("index" in vars(x) for x in selections)


@pytest.mark.parametrize("waves", [1, 2])
def test_waves_hold_each_document_once_and_longest_first(waves):
    for seed in range(200):
        rng = random.Random(seed)
        rooms = np.array(
            [16 * rng.choice([0, 1, 2, 7, 40]) for _ in range(rng.choice([1, 5, 300]))]
        )
        groups = document_waves(np.append(0, rooms.cumsum()), waves)
        assert sorted(np.concatenate(groups)) == list(range(len(rooms))) and len(groups) <= waves
        for group in groups:
            assert (np.diff(rooms[group]) <= 0).all() and (rooms[group].sum() or not rooms.sum())


@pytest.mark.parametrize("window", [(-1, 0), (6000, 0), (-1, -1)], ids=str)
def test_p2p_holds_one_shard_of_keys_at_a_time(window):
    mask = whole(16 * 512, causal=False, window_size=window)
    (found,) = plans_for(mask, "zigzag", 16, "p2p", ranks=[5])
    assert max(max(route.leaving, route.arriving) for route in routes(found)) <= 512


@pytest.mark.parametrize("ranks", range(1, 10))
def test_splits_keep_each_query_head_with_its_kv_head(ranks):
    for kv_heads, group in itertools.product(range(1, 9), repeat=2):
        queries, keys = split_heads(kv_heads * group, kv_heads, ranks)
        assert queries.slots == -(-kv_heads * group // ranks)
        unit = queries.slots // keys.slots
        assert all(head // unit // keys.repeat == head // group for head in range(queries.heads))
