"""Trade tokens for heads, after which a rank holds longer sequences of fewer heads."""

from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from .keys import Schedule, Stage, schedule_for
from .problem import Problem, Side, Strategy, Tensors
from .program import Deal
from .routes import Route
from .runs import Ints, Rows, Strided, exclusive_sum, expand_runs
from .survey import Survey
from .tiling import Keys, Locate, Tiler

# Of the tokens, in the second of two waves. Its short documents must hide the first one's return.
SECOND_WAVE_SHARE = 3 / 8


class Trade(NamedTuple):
    """How one side's tensors travel in one wave."""

    route: Route
    deal: Deal
    slots: range  # of each rank's block


class Wave(NamedTuple):
    schedule: Schedule
    first_head: int = 0  # among the caller's, counting the zero heads that fill a deal
    trades: tuple[Trade, Trade] | None = None  # of the queries and of the keys


@lru_cache(maxsize=64)
def deal_heads(heads: int, kv_heads: int, ranks: int) -> tuple[Deal, Deal]:
    """Deal query and K/V heads to any number of ranks, so that all get the same shapes.

    The unit is one K/V head with some of its query heads: as many as leave the busiest rank the
    least work. A K/V head is repeated for each of its units, and zeros fill the last ranks.
    """
    group = heads // kv_heads

    def units_per_rank(unit: int) -> int:
        return -(-heads // unit // ranks)

    units = (unit for unit in range(group, 0, -1) if group % unit == 0)
    unit = min(units, key=lambda unit: units_per_rank(unit) * unit)
    count = units_per_rank(unit)
    return Deal(heads, 1, ranks, count * unit), Deal(kv_heads, group // unit, ranks, count)


def cuts_by_heads(tensors: Tensors, kv_deal: Deal, waves: int) -> bool:
    """Whether each wave can take its own heads. If not, waves can only cut between documents."""
    return kv_deal.slots % waves == 0 and kv_deal.is_exact and not tensors.is_pairwise


def longest_first(offsets: Ints) -> Ints:
    """Kernels start sequences in order, so the short ones then fill the GPU at the end."""
    return (offsets[:-1] - offsets[1:]).argsort(kind="stable")


def document_waves(offsets: Ints, waves: int) -> list[Ints]:
    """One or two lists of documents. Lengths of [2, 10, 4] make the two waves [1] and [2, 0]."""
    order = longest_first(offsets)
    if waves == 1:
        return [order]
    totals = exclusive_sum(np.diff(offsets)[order])
    cut = int(np.abs(totals - (1 - SECOND_WAVE_SHARE) * totals[-1]).argmin())
    return [order[:cut], order[cut:]] if 0 < totals[cut] < totals[-1] else [order]


def _route(side: Side, chosen: Ints, rank: int, ranks: int) -> Route:
    """Among `ranks` neighbours. Each gets all their rows of the `chosen` documents."""
    layout, own, lead = side.layout, side.layout.runs(rank), rank - rank % ranks
    edges = own.before(side.offsets)
    rows = Rows.of(edges[chosen], edges[chosen + 1] - edges[chosen])

    together = layout.merged(ranks).runs(rank // ranks) if ranks < layout.size else None
    bounds = side.offsets if together is None else together.before(side.offsets)
    shift = exclusive_sum((bounds[1:] - bounds[:-1])[chosen])[:-1] - bounds[chosen]

    order, received, kinds = [], list[int](), layout.kinds(side.offsets).tolist()
    documents = side.offsets[chosen], side.offsets[chosen + 1]
    for _, group in groupby(range(lead, lead + ranks), kinds.__getitem__):
        alike = list(group)
        runs = layout.runs(alike[0])
        which, run, first, stop = runs.meeting(*documents)
        lengths, following = stop - first, first
        if len(alike) > 1:  # No document begins inside their runs.
            following = layout.runs(alike[1]).start[run]
        if together is not None:
            first, following = together.before(first), together.before(following)
        copy = np.arange(len(alike))[:, None]
        order.append(Strided(shift[which] + first, lengths, following - first, copy))
        received += [int(lengths.sum())] * len(alike)
    return Route(rows, [rows.count] * ranks, received, Rows(sum(received), runs=tuple(order)))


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
        tiler = Tiler(problem, rows, (at_row, at_key))
    calls = tiler.calls(x, Keys(keys))
    return Schedule([Stage(None, calls)], [call.tile.shape for call in calls])


def _after_trade(problem: Problem, ranks: int) -> Problem:
    queries, keys = (side._replace(layout=side.layout.merged(ranks)) for side in problem[1:3])
    return problem._replace(
        queries=queries, keys=queries if problem.keys is problem.queries else keys
    )


def trading_waves(problem: Problem, rank: int, strategy: Strategy) -> list[Wave]:
    ranks, tensors, offsets = strategy.head_ranks, problem.tensors, problem.queries.offsets
    q_deal, kv_deal = deal_heads(tensors.heads, tensors.kv_heads, ranks)
    by_heads = strategy.waves if cuts_by_heads(tensors, kv_deal, strategy.waves) else 1
    unit, first_head = q_deal.slots // kv_deal.slots, rank % ranks * q_deal.slots
    parts: list[tuple[Ints, Schedule]]
    if ranks < problem.size:  # A ring follows, for which the tokens keep their order.
        merged = _after_trade(problem, ranks)
        ring = schedule_for(merged, rank // ranks, strategy, Survey(merged))
        parts = [(np.arange(len(offsets) - 1), ring)]
    else:
        groups = document_waves(offsets, strategy.waves // by_heads)
        parts = [(chosen, whole_documents(problem, chosen)) for chosen in groups]
    waves = []
    for documents, schedule in parts:
        q_route = k_route = _route(problem.queries, documents, rank, ranks)
        if problem.keys is not problem.queries:
            k_route = _route(problem.keys, documents, rank, ranks)
        for low, high in pairwise(range(0, kv_deal.slots + 1, kv_deal.slots // by_heads)):
            queries = Trade(q_route, q_deal, range(low * unit, high * unit))
            keys = Trade(k_route, kv_deal, range(low, high))
            waves.append(Wave(schedule, first_head + low * unit, (queries, keys)))
    return waves
