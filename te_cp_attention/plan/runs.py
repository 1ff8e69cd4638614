"""Sets of tokens as runs, so that planning costs time for each run and not for each token.

A rank that holds the tokens 0, 1, 6 and 7 has the runs 0:2 and 6:8. Token 6 is its *row* 2.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger]
Bools = NDArray[np.bool_]

# Kept, because fresh pages take longer than the arithmetic of planning a pack.
_RAMP = np.arange(1 << 18, dtype=np.int32)
BLANK = -(1 << 31)  # No row. It stays negative, whichever row is added.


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

    def expanded(self) -> Ints:
        return expand_runs(self.start, self.length)

    def gaps(self, count: int) -> Ints:
        """The tokens below `count` that are in none of the runs."""
        start = np.append(0, self.stop)
        return expand_runs(start, np.append(self.start, count) - start)


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection of a tensor's rows: runs in any order, which may overlap.

    The runs 6:8 and 0:3 select the rows [6, 7, 0, 1, 2], so row 0 is at *place* 2. A run that
    starts at `BLANK` selects zeros.
    """

    start: Ints
    length: Ints
    copies: int = 1  # equal parts, which a kernel takes as a batch
    backwards: bool = False  # The last row comes first.
    is_copied: bool = False  # even if it could be a view

    @staticmethod
    def range(start: int, count: int) -> "Rows":
        return Rows(np.array([start]), np.array([count]))

    @cached_property
    def count(self) -> int:
        return int(self.length.sum())

    @cached_property
    def view(self) -> tuple[int, int] | None:
        """If each part is one range: the first row, and the step from a part to the next."""
        start, length = self.start, self.length
        if self.backwards or self.is_copied or not len(start) or start[0] < 0:
            return None
        steps = start[1:] - start[:-1]
        if not np.count_nonzero(steps - length[:-1]):
            return int(start[0]), self.count // self.copies
        is_batch = self.copies == len(start) and (steps == steps[0]).all()
        return (int(start[0]), int(steps[0])) if is_batch and steps[0] > length[0] else None

    @property
    def as_slice(self) -> slice | None:
        if self.view is None or self.view[1] * self.copies != self.count:
            return None
        return slice(self.view[0], self.view[0] + self.count)

    def is_all_of(self, count: int) -> bool:
        """Of a tensor with `count` rows, in order."""
        return self.as_slice == slice(0, count)

    @cached_property
    def index(self) -> Ints:
        """The row at each place."""
        index = expand_runs(self.start, self.length)
        return index[::-1].copy() if self.backwards else index

    @cached_property
    def table(self) -> Ints:
        """What a GPU gets: a column for each run, with its first place, its first row, and 0.

        The last entry says that its rows are at those very places. `backwards` comes on top.
        """
        table = np.zeros((3, len(self.start)), np.int32)
        np.add.accumulate(self.length[:-1], out=table[0, 1:])
        table[1] = self.start
        return table

    @cached_property
    def has_blanks(self) -> bool:
        return bool(self.start.min(initial=0) < 0)

    @cached_property
    def is_distinct(self) -> bool:
        start, stop = np.maximum(self.start, 0), np.maximum(self.start + self.length, 0)
        return ascend_apart(np.sort(start), np.sort(stop))

    @cached_property
    def distinct_table(self) -> tuple[Ints, int]:
        """`table` for the distinct rows, and their number. Sums through it need no atomics.

        The runs 0:3 and 2:4 have the columns [0, 0, 0, BLANK], [2, 2, 0, 1] and [3, 3, 1, BLANK].
        The second says that distinct row 2 is row 2, and is selected at the places 2 + 0 and 2 + 1.
        """
        if self.is_distinct:
            return self.table, self.count
        edges = np.unique(np.concatenate([self.start, self.start + self.length]))
        first = edges.searchsorted(self.start)
        counts = edges.searchsorted(self.start + self.length) - first
        piece = expand_runs(first, counts)  # of each run, the pieces between two edges
        places = edges[piece] + (self.table[0] - self.start).repeat(counts)
        order = piece.argsort(kind="stable")
        used, column, depth = np.unique(piece[order], return_inverse=True, return_counts=True)
        bounds = exclusive_sum(edges[used + 1] - edges[used])
        table = np.full((2 + depth.max(), len(used)), BLANK, np.int32)
        table[0], table[1] = bounds[:-1], edges[used]
        table[2 + expand_runs(0 * depth, depth), column] = places[order] - bounds[column]
        return table, int(bounds[-1])


def overlap_deeply(terms: list[Rows]) -> bool:
    """Whether some row is in more than two terms, so that a running sum must be kept in fp32."""
    if len(terms) <= 2:
        return False
    start = np.concatenate([rows.start for rows in terms])
    stop = start + np.concatenate([rows.length for rows in terms])
    return bool((np.sort(start)[2:] < np.sort(stop)[:-2]).any())
