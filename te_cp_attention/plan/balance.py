"""The balanced layout: equal rows and nearly equal causal work, with few documents cut.

Rows that are taken evenly from both ends of a document see half its length on average, however
many they are. So a row *weighs* its document's length, and any rank can be made as heavy as the
mean, from some rows of the longest document and the rest from the shortest ones. Ranks are filled
in turn, and take whole documents wherever those come close enough.

Take documents of 12, 2 and 2 tokens on two ranks. Each rank is due 8 rows and a weight of 76, which
is 6 rows of the long document and one short one. Rank 0 takes the long one's tokens 0:3 and 9:12.

Only integers decide, so every machine finds the same layout.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .runs import Ints


class Tolerance(NamedTuple):
    """In percent of a fair share."""

    heaviest_rank: int  # the most that a rank may weigh to keep its documents whole
    heaviest_rest: int  # the most that it may leave to the later ranks


class Dealt(NamedTuple):
    """Runs in any order, each of which ends where another starts."""

    start: Ints
    taker: Ints


BETWEEN_DOCUMENTS = Tolerance(heaviest_rank=106, heaviest_rest=103)
_SEARCHED = 24  # documents on each side of the last one that fits, to fill a rank exactly


def _subset_making(total: int, values: list[int]) -> list[int] | None:
    """Its places, as early in the list as can be."""
    totals = [1]  # Bit n of entry i is set if some of the first i values make n.
    wanted = (2 << total) - 1  # Larger sums would only make the numbers long.
    for value in values:
        if totals[-1] >> total:
            break
        totals.append((totals[-1] | totals[-1] << value) & wanted if value <= total else totals[-1])
    if not totals[-1] >> total:
        return None
    places = []
    for place in reversed(range(len(totals) - 1)):
        if not totals[place] >> total & 1:
            places.append(place)
            total -= values[place]
    return places


class _Pool:
    """The documents that still have rows to give, shortest first, and the rank being filled."""

    def __init__(self, rows: Ints, lengths: Ints) -> None:
        order = lengths.argsort(kind="stable")
        self.numbers: list[int] = order.tolist()
        self.lengths: list[int] = lengths[order].tolist()
        self.left: list[int] = rows[order].tolist()
        self.owners = [0] * len(order)  # of the last rows that each gave
        self.cuts: list[tuple[int, int, int]] = []  # a document, a rank, and the rows it gave
        self.rank = self.free = self.weight = 0

    def start(self, rank: int, rows: int) -> None:
        self.rank, self.free, self.weight = rank, rows, 0
        count = _SEARCHED
        while count < len(self.left) and sum(self.left[:count]) < rows:
            count *= 2
        self._rows = [0, *accumulate(self.left[:count])]
        self._weights = [0, *accumulate(map(mul, self.left[:count], self.lengths))]

    def fitting(self, rows: int) -> int:
        """How many of the shortest documents fit into `rows`."""
        return bisect_right(self._rows, rows) - 1

    def least_with(self, rows: int = 0, length: int = 0) -> int:
        """The rank's weight with `rows` more of that `length`, and then the lightest there are."""
        rest = self.free - rows
        at = self.fitting(rest)
        filling = self._weights[at] + (rest - self._rows[at]) * self.lengths[at]
        return self.weight + rows * length + filling

    def most_with(self, at: int) -> int:
        """Its weight with that document, and then rows of the longest."""
        rows = self.left[at]
        return self.weight + rows * self.lengths[at] + (self.free - rows) * self.lengths[-1]

    def fits(self, at: int, limit: int) -> bool:
        rows = self.left[at]
        return rows <= self.free and self.least_with(rows, self.lengths[at]) <= limit

    def take(self, at: int, rows: int) -> None:
        self.free, self.weight = self.free - rows, self.weight + rows * self.lengths[at]
        if rows == self.left[at]:
            self.owners[self.numbers.pop(at)] = self.rank
            del self.lengths[at], self.left[at]
        elif rows:
            self.cuts.append((self.numbers[at], self.rank, rows))
            self.left[at] -= rows

    def take_shortest(self, count: int) -> None:
        for number in self.numbers[:count]:
            self.owners[number] = self.rank
        self.free, self.weight = self.free - self._rows[count], self.weight + self._weights[count]
        del self.numbers[:count], self.lengths[:count], self.left[:count]


def _take_long_ones(pool: _Pool, share: int, least: int, limit: int) -> None:
    """Until the shortest documents would make the rank weigh its `share`."""
    while pool.free and pool.least_with() < share:
        last, first = len(pool.left) - 1, pool.fitting(pool.free) + 1
        if pool.fits(last, limit):
            pool.take(last, pool.left[last])
            continue
        if pool.weight:  # A later rank may have room for all of the longest.
            count = bisect_left(range(first, last), True, key=lambda at: not pool.fits(at, limit))
            if count and pool.fits(at := first + count - 1, limit) and pool.most_with(at) >= least:
                pool.take(at, pool.left[at])
                continue
            if pool.least_with() >= least:
                return
        length, most = pool.lengths[last], min(pool.free, pool.left[last])
        pool.take(last, bisect_left(range(most), share, key=lambda n: pool.least_with(n, length)))
        return


def _fill_with_short_ones(pool: _Pool, limit: int) -> None:
    count, lightest = pool.fitting(pool.free), pool.least_with()
    sure = max(count - _SEARCHED, 0)
    pool.take_shortest(sure)
    places = _subset_making(pool.free, pool.left[: count - sure + _SEARCHED])
    weight = sum([pool.left[at] * pool.lengths[at] for at in places or ()])
    if places is not None and pool.weight + weight <= max(limit, lightest):
        for at in places:
            pool.take(at, pool.left[at])
    while pool.free:
        pool.take(0, min(pool.free, pool.left[0]))


def _as_runs(offsets: Ints, pool: _Pool) -> Dealt:
    """Each cut takes the outermost rows that are left, and the last owner has the middle."""
    starts, owners = offsets[:-1].tolist(), pool.owners
    stops = offsets[1:].tolist()
    for document, rank, rows in pool.cuts:
        stops[document] -= rows // 2
        starts += [starts[document], stops[document]][: 1 + (rows > 1)]
        owners += [rank] * (1 + (rows > 1))
        starts[document] += rows - rows // 2
    return Dealt(np.array(starts), np.array(owners))


def deal(offsets: Ints, weights: Ints, quotas: list[int], tolerance: Tolerance) -> Dealt:
    """Give each taker its quota of rows, and a like share of the weight. No document is empty."""
    counts = np.diff(offsets)
    pool, all_rows, all_weight = _Pool(counts, weights), sum(quotas), int(counts @ weights)

    def fair_share(rows: int, percent: int) -> int:
        return all_weight * rows * percent // (100 * all_rows)

    rows_left, weight_left = all_rows, all_weight
    for taker, rows in enumerate(quotas[:-1]):
        least = weight_left - fair_share(rows_left - rows, tolerance.heaviest_rest)
        limit = fair_share(rows, tolerance.heaviest_rank)
        pool.start(taker, rows)
        _take_long_ones(pool, weight_left * rows // rows_left, least, limit)
        _fill_with_short_ones(pool, limit)
        rows_left, weight_left = rows_left - rows, weight_left - pool.weight
    for number in pool.numbers:
        pool.owners[number] = len(quotas) - 1
    return _as_runs(offsets, pool)


def balanced(
    offsets: Ints, size: int, weights: Ints | None = None, tolerance: Tolerance = BETWEEN_DOCUMENTS
) -> Ownership:
    """The total divides by `size`. `weights` stand for the lengths of the documents with rows."""
    offsets, tokens = np.unique(offsets), int(offsets[-1])
    if len(offsets) <= 2 and tokens % (2 * size) == 0:
        return Ownership.over_all(offsets, size, 2)
    weights = np.diff(offsets) if weights is None else weights
    dealt = deal(offsets, weights, [tokens // size] * size, tolerance)
    return Ownership.of_starts(dealt.start, dealt.taker, tokens, size)
