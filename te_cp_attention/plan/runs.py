"""Sets of tokens as runs, so that planning costs time for each run and not for each token."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger]
Bools = NDArray[np.bool_]

# Kept, because fresh pages take longer than the arithmetic of planning a pack.
_RAMP = np.arange(1 << 18, dtype=np.int32)
_ABSENT = np.iinfo(np.int32).min  # stays negative, whichever row is added


def exclusive_sum(lengths: Ints) -> Ints:
    """`[0, l0, l0 + l1, ...]`, one entry longer than `lengths`."""
    totals = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, 0, np.int64, totals[1:])
    return totals


def expand_runs(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `arange(start, start + length)` over all runs, in 32 bits."""
    index = (starts - exclusive_sum(lengths)[:-1]).astype(np.int32).repeat(lengths)
    count = len(index)
    index += _RAMP[:count] if count <= len(_RAMP) else np.arange(count, dtype=np.int32)
    return index


def ascend_apart(start: Ints, stop: Ints) -> bool:
    return not np.count_nonzero(start[1:] < stop[:-1])


class Runs:
    """Half-open intervals that ascend and do not overlap. Laid end to end, they are *rows*."""

    def __init__(self, start: Ints, stop: Ints) -> None:
        self.start, self.stop, self.length = start, stop, stop - start
        self.row = exclusive_sum(self.length)  # of each start; then the number of rows
        self.count = int(self.row[-1])

    @staticmethod
    def union(start: Ints, stop: Ints) -> "Runs":
        """Of intervals in any order."""
        if ascend_apart(start, stop):
            return Runs(start, stop)
        order = start.argsort(kind="stable")
        start, reach = start[order], np.maximum.accumulate(stop[order])
        (gaps,) = (start[1:] > reach[:-1]).nonzero()
        return Runs(start[np.append(0, gaps + 1)], reach[np.append(gaps, -1)])

    @cached_property
    def _corners(self) -> np.ndarray:
        corners = np.empty((2, len(self.start), 2))
        corners[0, :, 0], corners[0, :, 1] = self.start, self.stop
        corners[1, :, 0], corners[1, :, 1] = self.row[:-1], self.row[1:]
        return corners.reshape(2, -1)

    def before(self, points: Ints) -> Ints:
        """How many of these tokens lie before each point. So an interval is a range of rows."""
        if not len(self.start):
            return np.zeros_like(points)
        # Exact, as every slope is 0 or 1; and it searches from where the last point was.
        return np.interp(points, *self._corners).astype(np.int64)

    def meeting(self, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Each overlap with one of the intervals: which interval, which run, its start and stop."""
        first = self.stop.searchsorted(start, "right")
        counts = (self.start.searchsorted(stop) - first) * (stop > start)
        which = np.arange(len(start)).repeat(counts)
        run = np.arange(len(which)) + (first - exclusive_sum(counts)[:-1])[which]
        clipped = np.maximum(start[which], self.start[run]), np.minimum(stop[which], self.stop[run])
        return which, run, *clipped

    def tokens_at(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """The starts and lengths of the tokens behind ranges of rows."""
        _, run, start, stop = Runs(self.row[:-1], self.row[1:]).meeting(start, stop)
        return start + (self.start - self.row[:-1])[run], stop - start

    def expanded(self) -> Ints:
        return expand_runs(self.start, self.length)


class Strided(NamedTuple):
    """The runs at `start + step * copy`, in the C order of their broadcast shape.

    Ranks that hold alike pieces differ only in `copy`, so a plan's size is free of their number.
    """

    start: Ints
    length: Ints
    step: Ints | int = 0
    copy: Ints | int = 0

    def flat(self) -> tuple[Ints, Ints]:
        if isinstance(self.copy, int):
            return self.start, self.length
        start = self.start + self.step * self.copy
        length = np.empty_like(start)
        length[...] = self.length
        return start.ravel(), length.ravel()


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection along the token axis, in `copies` equal parts that a kernel takes as a batch.

    Without `runs`, the parts are ranges from `start` on, `step` apart, and so a view.
    """

    count: int
    start: int = 0
    copies: int = 1
    step: int = 0
    runs: tuple[Strided, ...] = ()
    backwards: bool = False
    distinct: bool = True

    @staticmethod
    def of(start: Ints, length: Ints, copies: int = 1, backwards: bool = False) -> "Rows":
        count, stop = int(length.sum()), start + length
        if not backwards and copies == 1 and (start[1:] == stop[:-1]).all():
            return Rows(count, int(start[0]) if count else 0)
        distinct = ascend_apart(start, stop)
        if not backwards and copies == len(start) and distinct:
            steps = np.diff(start)
            if (steps == steps[0]).all() and (length == length[0]).all():
                return Rows(count, int(start[0]), copies, int(steps[0]))
        distinct = distinct or ascend_apart(np.sort(start), np.sort(stop))
        return Rows(count, 0, copies, 0, (Strided(start, length),), backwards, distinct)

    def is_all_of(self, count: int) -> bool:
        """Of a tensor with `count` rows, in order."""
        return not self.runs and self.count == count

    def indexed(self) -> "Rows":
        """The same rows, such that taking them makes a copy."""
        return self if self.runs else Rows(self.count, 0, self.copies, 0, (Strided(*self.flat()),))

    def flat(self) -> tuple[Ints, Ints]:
        """The starts and lengths of all its runs."""
        if not self.runs:
            starts = self.start + self.step * np.arange(self.copies)
            return starts, np.full(self.copies, self.count // self.copies)
        parts = [each.flat() for each in self.runs]
        return parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts, strict=True)))  # type: ignore[return-value]

    @cached_property
    def index(self) -> Ints:
        index = expand_runs(*self.flat())
        return index[::-1].copy() if self.backwards else index

    @cached_property
    def _stretches(self) -> tuple[Ints, Ints, Ints]:
        """Rows that the same runs select: the start, the length, and `place - row` in each run."""
        start, length = self.flat()
        edges = np.unique(np.concatenate([start, start + length]))
        first = edges.searchsorted(start)
        counts = edges.searchsorted(start + length) - first
        stretch, lead = expand_runs(first, counts), exclusive_sum(length)[:-1] - start
        order, depth = stretch.argsort(kind="stable"), np.bincount(stretch)
        (used,), width = depth.nonzero(), int(depth.max())
        leads = np.full(len(used) * width, _ABSENT, np.int32)
        leads[expand_runs(np.arange(len(used)) * width, depth[used])] = lead.repeat(counts)[order]
        return edges[used], edges[used + 1] - edges[used], leads.reshape(-1, width)

    @property
    def covered(self) -> int:
        """How many distinct rows it selects."""
        return self.count if self.distinct else int(self._stretches[1].sum())

    @cached_property
    def transposed(self) -> tuple[Ints, Ints]:
        """The distinct rows, and for each the places where it is selected, padded with -1.

        Summing through this table needs no atomics, so the order of the sum is fixed.
        """
        start, length, leads = self._stretches
        distinct, table = expand_runs(start, length), leads.repeat(length, 0)
        for column in table.T:  # Numpy is slow to broadcast along a short axis.
            column += distinct
        if self.backwards:
            np.subtract(self.count - 1, table, table, where=table >= 0)
        return distinct, np.maximum(table, -1, out=table)
