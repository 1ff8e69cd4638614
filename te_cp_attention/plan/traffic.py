"""What each rank would compute and fetch if queries stayed put. Every rank finds the same.

Take 8 causal tokens, of which rank 0 holds 0:2 and 6:8, and rank 1 holds 2:6. Rank 0 needs the keys
0:8 and fetches 4 of them; rank 1 needs 0:6 and fetches 2.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .problem import Problem
from .routes import Needs, by_rank
from .runs import Ints, Runs
from .tile import KERNEL_BLOCK

MOST_PRICED_CHUNKS = 2048
_SPAN = 1 << 32  # Each rank's tokens are moved on by this, so that one sort serves all ranks.


class Load(NamedTuple):
    """For one head. Work is the pairs in the blocks that a kernel visits."""

    work: float
    own_work: float  # of that, about how much needs no other rank's keys
    fetching_rows: float  # the queries that need some


def _work(rows: Ints, keys_per_row: Ints) -> Ints:
    return (rows + -rows % KERNEL_BLOCK) * (keys_per_row + KERNEL_BLOCK)


class Traffic:
    def __init__(self, problem: Problem, only_rank: int | None = None) -> None:
        self.problem, self.only_rank, x = problem, only_rank, problem.slices
        chunks, owners = self._chunks_of(problem.queries.layout)
        # A *piece* is the part of a slice in one chunk of queries.
        which, chunk, self._q0, self._q1 = chunks.meeting(x.q0, x.q1)
        self._rank, self._lo, self._hi = owners[chunk], x.lo[which], x.hi[which]
        self._k0 = np.maximum(x.k0[which], self._q0 + self._lo)
        self._k1 = np.minimum(x.k1[which], self._q1 + self._hi)
        self._is_fetching = (self._k0 < chunks.start[chunk]) | (self._k1 > chunks.stop[chunk])

    @staticmethod
    def for_prices(problem: Problem) -> "Traffic":
        """Zigzag cuts each document for every rank alike, so with many chunks one rank will do."""
        layout = problem.queries.layout
        is_large = layout.is_zigzag and 2 * layout.size * len(layout.first) > MOST_PRICED_CHUNKS
        return Traffic(problem, 1 if is_large else None)

    def _chunks_of(self, layout: Ownership) -> tuple[Runs, Ints]:
        if self.only_rank is None:
            return layout.chunks
        runs = layout.runs(self.only_rank)
        return runs, np.full(len(runs.start), self.only_rank)

    @cached_property
    def _needed(self) -> Runs:
        order, shift = by_rank(self._rank), self._rank * _SPAN
        return Runs.union((self._k0 + shift)[order], (self._k1 + shift)[order])

    @cached_property
    def needs(self) -> Needs:
        """Of keys, a rank's own too."""
        start = self._needed.start % _SPAN
        return Needs(self._needed.start // _SPAN, start, start + self._needed.length)

    @cached_property
    def fetched(self) -> int:
        """The most keys that a rank needs from others."""
        needed, (chunks, owners) = self._needed, self._chunks_of(self.problem.keys.layout)
        order, shift = by_rank(owners), owners * _SPAN
        held = Runs((chunks.start + shift)[order], (chunks.stop + shift)[order])
        foreign = needed.length - held.before(needed.stop) + held.before(needed.start)
        return int(np.bincount(self.needs.rank, foreign, 1).max())

    @cached_property
    def loads(self) -> list[Load]:
        """By rank. They set prices, never what is sent."""
        rows, middle = self._q1 - self._q0, (self._q0 + self._q1) // 2
        seen = np.minimum(self._k1, middle + self._hi + 1) - np.maximum(self._k0, middle + self._lo)
        terms = _work(rows, seen), _work(rows, np.minimum(seen, rows)), rows * self._is_fetching
        sums = [np.bincount(self._rank, each, self.problem.size).tolist() for each in terms]
        return list(map(Load, *sums))

    @cached_property
    def whole_work(self) -> float:
        """Of all ranks, if no slice were cut."""
        x = self.problem.slices
        return float(_work(x.q1 - x.q0, x.pairs // (x.q1 - x.q0)).sum())

    @cached_property
    def distances(self) -> list[int]:
        """Every `d` above 0 for which some rank needs keys from the rank `d` before it."""
        size, needs = self.problem.size, self.needs
        need, least, greatest = self.problem.keys.layout.owners(needs.start, needs.stop)
        nearest, farthest = (needs.rank[need] + size - owner for owner in (greatest, least))
        opened, closed = (np.bincount(x, None, 2 * size + 1) for x in (nearest, farthest + 1))
        is_needed = (opened - closed).cumsum() > 0
        return ((is_needed[1:size] | is_needed[size + 1 : -1]).nonzero()[0] + 1).tolist()
