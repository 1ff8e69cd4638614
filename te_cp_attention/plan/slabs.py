"""The rows that an indexer must score, in *slabs* whose scores fit a fixed budget.

A row that sees at most k keys takes them all, and is in no slab. The others form *segments*: rows
whose keys move on by at most one from each to the next, as under a causal mask. A segment's scores
count their columns from its first row's first key.

With k = 4, let the rows 0:3 see the slots 0:4, 0:5 and 0:6, and the row 3 the slots 20:27. The slab
has the rows 1, 2 and 3, in two segments, which have 6 and 7 columns.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .keys import Keys, Seen
from .runs import Ints

_SCORES = 1 << 27  # of a slab: 512 MiB in fp32
_FEWEST_ROWS = 512  # With fewer, an indexer of 32 heads leaves most of a GPU idle.
# A kernel is compiled for each number of columns, so there are few: 16k, 64k, 256k and so on.
_COLUMNS = 1 << np.arange(14, 34, 2)
ROW_MULTIPLE = 256


class Segments(NamedTuple):
    """As `cu_seqlens` have them. Those allow no gap in the keys, so every other one has no rows."""

    rows: Ints  # [2 * segments]
    slots: Ints  # [2 * segments]
    diagonal: Ints  # [2 * segments - 1]: the last column that the first row sees


def _segment_of(start: Ints, stop: Ints) -> Ints:
    """Each row's number. A window's are cut short, or their columns would grow with the length."""
    steps, has_moved_far = np.diff([start, stop]), np.diff(start // (_COLUMNS[0] // 2)) > 0
    return np.append(0, np.cumsum(((steps < 0) | (steps > 1)).any(0) | has_moved_far))


def _origins(start: Ints, segment: Ints) -> Ints:
    """For each row, the slot in its segment's first column."""
    return start[segment.searchsorted(segment)]


@dataclass(frozen=True, eq=False)
class Slab:
    rows: Ints
    columns: int
    table: Ints  # as in `Keys`, with columns in place of slots
    segments: Segments

    @cached_property
    def bounds(self) -> Ints:
        """Each row's first column and its stop. Empty rows fill up to `ROW_MULTIPLE`."""
        bounds = np.array(_hull(Seen(*self.table)), np.int32)
        return np.pad(bounds, ((0, 0), (0, -len(self.rows) % ROW_MULTIPLE)))


def _hull(seen: Seen) -> tuple[Ints, Ints]:
    return seen.slot[0], ((seen.slot + seen.length) * (seen.length > 0)).max(0)


def _slab(keys: Keys, rows: Ints, segment: Ints, columns: int) -> Slab:
    table = np.ascontiguousarray(keys.table[:, :, rows])
    start, stop = _hull(Seen(*table))
    first = np.flatnonzero(np.diff(segment, prepend=-1))
    end = np.append(first[1:], len(rows))
    fields = (
        np.stack([first, end], 1).ravel(),
        np.stack([start[first], stop[end - 1]], 1).ravel(),
        (stop - start - 1)[first].repeat(2)[:-1],
    )
    Seen(*table).slot[:] -= _origins(start, segment)
    return Slab(rows, columns, table, Segments(*(each.astype(np.int32) for each in fields)))


def slabs_for(keys: Keys, top_k: int) -> list[Slab]:
    (rows,) = (keys.seen.keys > top_k).nonzero()
    if not len(rows):
        return []
    start, stop = (each[rows] for each in _hull(keys.seen))
    segment = _segment_of(start, stop)
    widths = _COLUMNS[_COLUMNS.searchsorted(stop - _origins(start, segment))]
    slabs = []
    for columns in np.unique(widths).tolist():
        alike, height = np.flatnonzero(widths == columns), max(_SCORES // columns, _FEWEST_ROWS)
        parts = np.split(alike, range(height, len(alike), height))
        slabs += [_slab(keys, rows[part], segment[part], columns) for part in parts]
    return slabs
