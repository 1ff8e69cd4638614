"""The real tokens that each rank holds, and the keys that it needs."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..indexing import Ints
from ..problem import Documents, Problem
from ..sharding import chunks_of


class Pieces(NamedTuple):
    """Runs of real tokens, each `[ranks, documents, runs]`. Positions restart in each document.

    A rank's pieces of one document ascend, and their real tokens are adjacent in local storage.
    """

    first: Ints
    stop: Ints
    row: Ints  # local row of `first`

    @property
    def length(self) -> Ints:
        return self.stop - self.first

    def of(self, ranks: int | Ints) -> "Pieces":
        return Pieces(self.first[ranks], self.stop[ranks], self.row[ranks])

    def joined(self) -> tuple[Ints, Ints]:
        """For one rank: the first local row and the number of real tokens of each document."""
        length = self.length
        return np.where(length[:, 0] > 0, self.row[:, 0], self.row[:, -1]), length.sum(1)


class Intervals(NamedTuple):
    """Key positions `first:stop`, each `[ranks, documents, intervals]`."""

    first: Ints
    stop: Ints


def pieces_of(documents: Documents, size: int, layout: str) -> Pieces:
    chunks = chunks_of(documents.offsets, size, layout)
    position = chunks.start - documents.starts[:, None]
    lengths = documents.lengths[:, None]
    first = np.minimum(np.maximum(position, 0), lengths)
    stop = np.minimum(np.maximum(position + chunks.length, 0), lengths)
    return Pieces(first, stop, chunks.row + first - position)


def visible_keys(problem: Problem, queries: Pieces) -> Intervals:
    """For each piece, the keys that any of its queries sees; `0:0` if none."""
    lowest, highest = (bound[:, None] for bound in problem.bounds)
    first = np.maximum(queries.first + lowest, 0)
    stop = np.minimum(queries.stop + highest, problem.keys.lengths[:, None])
    sees = (queries.stop > queries.first) & (stop > first)
    return Intervals(first * sees, stop * sees)


def visible_prefixes(problem: Problem, queries: Pieces) -> Intervals:
    """Without a left edge, a rank's pieces of a document see one run of keys, from the first."""
    stop = queries.stop * (queries.stop > queries.first)
    last = reduce(np.maximum, np.moveaxis(stop, 2, 0))  # `max` is slow along so short an axis.
    stop = np.clip(last + problem.bounds[1], 0, problem.keys.lengths) * (last > 0)
    return Intervals(np.zeros_like(stop)[..., None], stop[..., None])


def without_overlap(intervals: Intervals) -> Intervals:
    """The same keys, each once. The non-empty intervals must ascend by `first`."""
    first, stop = intervals.first.copy(), intervals.stop.copy()
    for later in range(1, first.shape[-1]):
        first[..., later] = np.maximum(first[..., later], stop[..., later - 1])
        stop[..., later] = np.maximum(stop[..., later], first[..., later])
    return Intervals(first, stop)


def held_within(held: Pieces, first: Ints, stop: Ints) -> Pieces:
    """The parts of `held` inside the intervals, as `[ranks, documents, runs * intervals]`."""
    begin = np.maximum(held.first[..., None], first[..., None, :])
    end = np.maximum(np.minimum(held.stop[..., None], stop[..., None, :]), begin)
    row = (held.row - held.first)[..., None] + begin
    shape = (*begin.shape[:2], -1)
    return Pieces(begin.reshape(shape), end.reshape(shape), row.reshape(shape))
