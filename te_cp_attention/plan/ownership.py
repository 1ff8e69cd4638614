"""Who holds what: the integers behind a `Layout`.

The tokens 0:8 in two passes over the ranks 1 and 2 give rank 1 the runs 0:2 and 6:8, and rank 2
the runs 2:4 and 4:6.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from .runs import Ints, Runs, exclusive_sum, expand_runs


@dataclass(frozen=True, eq=False)
class Ownership:
    """Stretches of tokens, each dealt in equal chunks to some neighbouring ranks.

    A stretch has one pass over its ranks, or two, of which the second goes back. With one rank it
    is a plain run, so any layout can be written. A rank keeps its tokens in ascending order.
    """

    size: int
    bounds: Ints  # [n + 1]; no stretch is empty
    first: Ints  # rank
    ranks: Ints
    passes: Ints

    @staticmethod
    def over_all(bounds: Ints, size: int, passes: int) -> "Ownership":
        bounds = np.concatenate([bounds[:1], bounds[1:][bounds[1:] > bounds[:-1]]])
        ones = np.ones(len(bounds) - 1, np.int64)
        return Ownership(size, bounds, 0 * ones, size * ones, passes * ones)

    @staticmethod
    def of_runs(runs: Runs, owners: Ints, size: int) -> "Ownership":
        """`runs` cover every token."""
        return Ownership(size, runs.row, owners, np.ones_like(owners), np.ones_like(owners))

    @staticmethod
    def of_starts(starts: Ints, owners: Ints, tokens: int, size: int) -> "Ownership":
        """Of runs in any order, each of which ends where another starts, or at `tokens`."""
        order = starts.argsort()
        (first,) = np.diff(owners[order], prepend=-1).nonzero()
        bounds = np.append(starts[order][first], tokens)
        return Ownership.of_runs(Runs(bounds[:-1], bounds[1:]), owners[order][first], size)

    @staticmethod
    def end_to_end(parts: Sequence["Ownership"]) -> "Ownership":
        """The rows of a batch, each with a layout of its own, as one pack."""
        columns = [(np.diff(x.bounds), x.first, x.ranks, x.passes) for x in parts]
        lengths, first, ranks, passes = map(np.concatenate, zip(*columns, strict=True))
        return Ownership(parts[0].size, exclusive_sum(lengths), first, ranks, passes)

    @property
    def tokens(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def chunk(self) -> Ints:
        return (self.bounds[1:] - self.bounds[:-1]) // (self.ranks * self.passes)

    @cached_property
    def is_zigzag(self) -> bool:
        return bool((self.ranks * self.passes == 2 * self.size).all())

    def runs(self, rank: int) -> Runs:
        place = rank - self.first
        inset, start = place * self.chunk, np.empty((len(place), 2), np.int64)
        start[:, 0], start[:, 1] = self.bounds[:-1] + inset, self.bounds[1:] - inset - self.chunk
        starts, lengths = start.ravel(), self.chunk.repeat(2)
        if not self.is_zigzag:
            passes = self.passes * ((place >= 0) & (place < self.ranks))
            held = (passes[:, None] > (0, 1)).ravel()
            starts, lengths = starts[held], lengths[held]
        return Runs(starts, starts + lengths)

    def indices(self, rank: int) -> Ints:
        """The position of each of its rows. The same array comes back, to be uploaded only once."""
        return _indices(self, rank)

    @cached_property
    def chunks(self) -> tuple[Runs, Ints]:
        """All ranks' runs, and the owner of each."""
        counts = self.ranks * self.passes
        if len(counts) == counts.sum():
            return Runs(self.bounds[:-1], self.bounds[1:]), self.first
        bounds, number = exclusive_sum(self.chunk.repeat(counts)), expand_runs(0 * counts, counts)
        place = np.minimum(number, 2 * self.ranks.repeat(counts) - 1 - number)
        return Runs(bounds[:-1], bounds[1:]), self.first.repeat(counts) + place

    def order(self) -> Ints:
        """For all ranks' rows, end to end, the position of each."""
        runs, owners = self.chunks
        by_rank = owners.argsort(kind="stable")
        return expand_runs(runs.start[by_rank], runs.length[by_rank])

    def places(self) -> Ints:
        """For each position, where it lies among all ranks' rows, end to end."""
        places = np.empty(self.tokens, np.int32)
        places[self.order()] = np.arange(self.tokens)
        return places

    def owners(self, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints]:
        """For each interval's part in each stretch: which interval, its least and greatest rank."""
        which, at, start, stop = Runs(self.bounds[:-1], self.bounds[1:]).meeting(start, stop)
        begin, chunk, turn = self.bounds[at], self.chunk[at], self.ranks[at]
        low, high = (start - begin) // chunk, (stop - 1 - begin) // chunk
        least = np.minimum(low, 2 * turn - 1 - high)
        greatest = np.minimum(np.minimum(high, 2 * turn - 1 - low), turn - 1)
        return which, self.first[at] + least, self.first[at] + greatest

    def merged(self, ranks: int) -> "Ownership":
        """With each `ranks` neighbours as one."""
        if not (self.first % ranks).any() and not (self.ranks % ranks).any():
            fewer = self.first // ranks, self.ranks // ranks
            return Ownership(self.size // ranks, self.bounds, *fewer, self.passes)
        runs, owners = self.chunks
        return Ownership.of_runs(runs, owners // ranks, self.size // ranks)


@lru_cache(maxsize=16)
def _indices(ownership: Ownership, rank: int) -> Ints:
    return ownership.runs(rank).expanded()
