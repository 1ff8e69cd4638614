"""What each rank would compute and fetch if queries stayed put. Every rank finds the same.

Take 8 causal tokens, of which rank 0 holds 0:2 and 6:8, and rank 1 holds 2:6. Rank 0 needs the keys
0:8 and fetches 4 of them; rank 1 needs 0:6 and fetches 2.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .problem import Problem
from .routes import Needs, by_rank
from .runs import Runs
from .tile import KERNEL_BLOCK

_SPAN = 1 << 32  # Each rank's tokens are moved on by this, so that one sort serves all ranks.


class Load(NamedTuple):
    """For one head. Work is the pairs in the blocks that a kernel visits."""

    work: float
    own_work: float  # of that, about how much needs no other rank's keys
    fetching_rows: float  # the queries that need some


class Traffic:
    def __init__(self, problem: Problem) -> None:
        self.problem, x = problem, problem.slices
        chunks, owners = problem.queries.layout.chunks
        # A *piece* is the part of a slice in one chunk of queries.
        self._slice, chunk, self._q0, self._q1 = chunks.meeting(x.q0, x.q1)
        self._rank, self._lo, self._hi = owners[chunk], x.lo[self._slice], x.hi[self._slice]
        self._k0 = np.maximum(x.k0[self._slice], self._q0 + self._lo)
        self._k1 = np.minimum(x.k1[self._slice], self._q1 + self._hi)
        self._is_fetching = (self._k0 < chunks.start[chunk]) | (self._k1 > chunks.stop[chunk])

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
        needed, (chunks, owners) = self._needed, self.problem.keys.layout.chunks
        order, shift = by_rank(owners), owners * _SPAN
        held = Runs((chunks.start + shift)[order], (chunks.stop + shift)[order])
        foreign = needed.length - held.before(needed.stop) + held.before(needed.start)
        return int(np.bincount(self.needs.rank, foreign, 1).max())

    @cached_property
    def loads(self) -> list[Load]:
        """By rank. They set prices, never what is sent."""
        rows, middle = self._q1 - self._q0, (self._q0 + self._q1) // 2
        seen = np.minimum(self._k1, middle + self._hi + 1) - np.maximum(self._k0, middle + self._lo)
        in_blocks = rows + -rows % KERNEL_BLOCK
        work = in_blocks * (seen + KERNEL_BLOCK)
        own = np.minimum(work, in_blocks * (rows + KERNEL_BLOCK))
        terms = work, own, rows * self._is_fetching
        sums = [np.bincount(self._rank, each, self.problem.size).tolist() for each in terms]
        return list(map(Load, *sums))

    @cached_property
    def distances(self) -> list[int]:
        """Every `d` above 0 for which some rank needs keys from the rank `d` before it."""
        size, needs = self.problem.size, self.needs
        need, least, greatest = self.problem.keys.layout.owners(needs.start, needs.stop)
        nearest, farthest = (needs.rank[need] + size - owner for owner in (greatest, least))
        opened, closed = (np.bincount(x, None, 2 * size + 1) for x in (nearest, farthest + 1))
        is_needed = (opened - closed).cumsum() > 0
        return ((is_needed[1:size] | is_needed[size + 1 : -1]).nonzero()[0] + 1).tolist()
