"""Ulysses: an all-to-all swaps tokens for heads, so a rank holds whole sequences of fewer heads.

With 8 query and 4 K/V heads on 2 ranks, rank 1 gets the query heads 4:8 and the K/V heads 2:4 of
all tokens. In two *waves* it gets 4:6 and then 6:8, and one travels while the other is computed.
If the heads cannot be cut further, a wave is some of the documents instead.
"""

from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .problem import HeadSplit, Problem, Side, Strategy, Tensors
from .routes import Route, Shares, by_rank
from .runs import Ints, Rows, exclusive_sum, expand_runs
from .stages import Schedule, Stage, ring_schedule
from .tiling import Keys, Locate, Tiler
from .traffic import Traffic

# Of the tokens, in the second of two waves. Its short documents must hide the first one's return.
SECOND_WAVE_SHARE = 3 / 8


class AllToAll(NamedTuple):
    """How the tensors of one side, queries or keys, travel in one wave."""

    route: Route
    order: Rows  # where the rows that arrive belong
    split: HeadSplit
    slots: range  # of each rank's block
    rank: int  # among those that take part


class Wave(NamedTuple):
    """Without Ulysses there is one, which has all heads and moves nothing."""

    schedule: Schedule
    number: int = 0
    first_head: int = 0  # among the caller's, counting the zero heads that fill a split
    queries: AllToAll | None = None
    keys: AllToAll | None = None


@lru_cache(maxsize=64)
def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[HeadSplit, HeadSplit]:
    """Split query and K/V heads among any number of ranks, so that all get the same shapes.

    The unit is one K/V head with some of its query heads: as many as leave the busiest rank the
    least work. A K/V head is repeated for each of its units, and zeros fill the last ranks.
    """
    group = heads // kv_heads

    def units_per_rank(unit: int) -> int:
        return -(-heads // unit // ranks)

    units = (unit for unit in range(group, 0, -1) if group % unit == 0)
    unit = min(units, key=lambda unit: units_per_rank(unit) * unit)
    count = units_per_rank(unit)
    return HeadSplit(heads, 1, ranks, count * unit), HeadSplit(
        kv_heads, group // unit, ranks, count
    )


def cuts_by_heads(tensors: Tensors, kv_split: HeadSplit, waves: int) -> bool:
    """Whether each wave can take its own heads. If not, waves can only cut between documents."""
    return kv_split.slots % waves == 0 and kv_split.is_exact and not tensors.is_pairwise


def document_waves(offsets: Ints, waves: int) -> list[Ints]:
    """One or two lists of documents. Lengths of [2, 10, 4] make the two waves [1] and [2, 0].

    The longest come first: kernels start sequences in order, and short ones fill the GPU last.
    """
    lengths = offsets[1:] - offsets[:-1]
    order = (-lengths).argsort(kind="stable")
    if waves == 1:
        return [order]
    totals = exclusive_sum(lengths[order])
    cut = int(np.abs(totals - (1 - SECOND_WAVE_SHARE) * totals[-1]).argmin())
    return [order[:cut], order[cut:]] if 0 < totals[cut] < totals[-1] else [order]


def route_to_heads(side: Side, chosen: Ints, rank: int, ranks: int) -> tuple[Route, Rows]:
    """Among `ranks` neighbours, who each get all their rows of the `chosen` documents.

    With where those belong, once the documents lie end to end in that order.
    """
    layout, (chunks, owners) = side.layout, side.layout.chunks
    lead, own = rank - rank % ranks, rank % ranks
    edges = layout.runs(rank).before(side.offsets)
    rows = Rows(edges[chosen], edges[chosen + 1] - edges[chosen])

    _, chunk, start, stop = chunks.meeting(side.offsets[chosen], side.offsets[chosen + 1])
    peer, length = owners[chunk] - lead, stop - start
    if ranks < layout.size:
        is_neighbour = (peer >= 0) & (peer < ranks)
        peer, length = peer[is_neighbour], length[is_neighbour]
    order = by_rank(peer)
    coming = Shares.of(peer[order], exclusive_sum(length)[order], length[order], ranks)

    others = [other for other in range(ranks) if other != own]
    sent = [rows.count * (other != own) for other in range(ranks)]
    return Route(rows, sent, coming.rows_of(others), rows.count), coming.runs_of([own, *others])


def _laid_out(offsets: Ints, chosen: Ints) -> tuple[int, Ints, Locate]:
    """Of documents put end to end: their tokens, how far each moves, and where each token was."""
    start = offsets[chosen]
    length = offsets[chosen + 1] - start
    bounds = exclusive_sum(length)
    return int(bounds[-1]), bounds[:-1] - start, partial(expand_runs, start, length)


def whole_documents(problem: Problem, chosen: Ints | None = None) -> Schedule:
    """For a rank that holds the `chosen` documents whole, in that order; or all, as they lie."""
    x, offsets = problem.slices, (problem.queries.offsets, problem.keys.offsets)
    if chosen is None:
        rows, keys = int(offsets[0][-1]), int(offsets[1][-1])
        tiler = Tiler(problem, rows, (partial(np.arange, rows), partial(np.arange, keys)))
    else:
        place = np.full(len(problem.diagonals), len(chosen))
        place[chosen] = np.arange(len(chosen))
        of_slice = place[x.document]
        at = of_slice.argsort(kind="stable")[: np.count_nonzero(of_slice < len(chosen))]
        sides = [_laid_out(each, chosen) for each in offsets[: 2 - (offsets[0] is offsets[1])]]
        (rows, row_shift, at_row), (keys, key_shift, at_key) = sides[0], sides[-1]
        x = x.take(at).shifted(row_shift[of_slice[at]], key_shift[of_slice[at]])
        tiler = Tiler(problem, rows, (at_row, at_key), least_rows=int(offsets[0][-1]) // 2)
    calls = tiler.calls(x, Keys(keys))
    return Schedule([Stage(0, None, lambda: calls)], [call.tile.shape for call in calls])


def _after_all_to_all(problem: Problem, q_split: HeadSplit, kv_split: HeadSplit) -> Problem:
    """As a ring sees it, in which each group of neighbours is one rank."""
    queries, keys = (
        side._replace(layout=side.layout.merged(q_split.ranks))
        for side in (problem.queries, problem.keys)
    )
    return problem._replace(
        queries=queries,
        keys=queries if problem.keys is problem.queries else keys,
        tensors=problem.tensors._replace(heads=q_split.slots, kv_heads=kv_split.slots),
    )


def ulysses_waves(problem: Problem, rank: int, strategy: Strategy) -> list[Wave]:
    ranks, tensors, offsets = strategy.head_ranks, problem.tensors, problem.queries.offsets
    q_split, kv_split = split_heads(tensors.heads, tensors.kv_heads, ranks)
    by_heads = strategy.waves if cuts_by_heads(tensors, kv_split, strategy.waves) else 1
    unit, own = q_split.slots // kv_split.slots, rank % ranks
    parts: list[tuple[Ints, Schedule]]
    if ranks < problem.size:  # A ring follows, for which the tokens keep their order.
        slots = (x._replace(slots=x.slots // by_heads) for x in (q_split, kv_split))
        traffic = Traffic(_after_all_to_all(problem, *slots))
        ring = ring_schedule(traffic, rank // ranks, strategy.peers_per_stage)
        # The share that Ulysses leaves a rank is all that it may save.
        parts = [(np.arange(len(offsets) - 1), replace(ring, saves_keys=False))]
    else:
        groups = document_waves(offsets, strategy.waves // by_heads)
        parts = [(chosen, whole_documents(problem, chosen)) for chosen in groups]
    waves: list[Wave] = []
    for documents, schedule in parts:
        q_route = k_route = route_to_heads(problem.queries, documents, rank, ranks)
        if problem.keys is not problem.queries:
            k_route = route_to_heads(problem.keys, documents, rank, ranks)
        for low, high in pairwise(range(0, kv_split.slots + 1, kv_split.slots // by_heads)):
            queries = AllToAll(*q_route, q_split, range(low * unit, high * unit), own)
            keys = AllToAll(*k_route, kv_split, range(low, high), own)
            waves.append(
                Wave(schedule, len(waves), own * q_split.slots + low * unit, queries, keys)
            )
    return waves
