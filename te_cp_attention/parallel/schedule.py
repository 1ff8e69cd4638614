"""Plan how one rank's queries meet the keys of a group that shares the sequence.

There are four ways to cut the work; `docs/architecture.md` says when each applies.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..backends.tile import Shape
from ..indexing import Ints, Rows, exclusive_sum, expand_runs
from ..problem import Problem
from ..sharding import CONTIGUOUS
from .pieces import (
    Intervals,
    Pieces,
    held_within,
    pieces_of,
    visible_keys,
    visible_prefixes,
    without_overlap,
)
from .plan import Fetch, Overlap, PlannedCall, Schedule, Stage
from .tiling import Blocks, KeyBuffer, Tiler

# A halo is saved for backward if it adds no more than this to Q, K, V and the output.
SAVED_HALO_SHARE = 1 / 16


@dataclass(frozen=True)
class Ring:
    """One rank's view of the group."""

    problem: Problem
    size: int
    rank: int
    layout: str

    @cached_property
    def queries(self) -> Pieces:
        return pieces_of(self.problem.queries, self.size, self.layout)

    @cached_property
    def keys(self) -> Pieces:
        if self.problem.keys == self.problem.queries:
            return self.queries
        return pieces_of(self.problem.keys, self.size, self.layout)

    @cached_property
    def needs(self) -> Intervals:
        if splits_cleanly(self.problem):
            return visible_prefixes(self.problem, self.queries)
        return without_overlap(visible_keys(self.problem, self.queries))

    @cached_property
    def tiler(self) -> Tiler:
        rows, positions = self.problem.queries.tokens // self.size, None
        if self.is_positional:
            positions = self.positions(self.queries, rows, self.problem.shifts)
        return Tiler(self.problem, rows, positions)

    @cached_property
    def own_keys(self) -> KeyBuffer:
        count = self.problem.keys.tokens // self.size
        if not self.is_positional:
            return KeyBuffer(count)
        no_shift = np.zeros_like(self.problem.keys.lengths)
        return KeyBuffer(count, positions=self.positions(self.keys, count, no_shift))

    @property
    def is_positional(self) -> bool:
        return self.problem.alibi or self.problem.pairwise

    def positions(self, pieces: Pieces, count: int, shifts: Ints) -> Ints:
        own, positions = pieces.of(self.rank), np.zeros(count, np.int32)
        real = expand_runs(own.first + shifts[:, None], own.length)
        positions[expand_runs(own.row, own.length)] = real
        return positions

    def rounds(self, peers: int) -> Iterator[tuple[Ints, Ints]]:
        """The sources and the destinations of each stage, ascending as an all-to-all has them."""
        for nearest in range(1, self.size, peers):
            steps = np.arange(nearest, min(nearest + peers, self.size))
            yield np.sort((self.rank - steps) % self.size), np.sort((self.rank + steps) % self.size)

    def blocks(self, queries: Pieces, first: Ints, stop: Ints, address: Ints) -> Blocks:
        """Each of this rank's `[documents, runs]` pieces against the keys `first:stop`."""
        lowest, highest = (bound[:, None] + queries.first - first for bound in self.problem.bounds)
        document = np.arange(self.problem.queries.count)[:, None]
        columns = document, queries.row, queries.length, address, stop - first, lowest, highest
        return Blocks(*(column.ravel() for column in np.broadcast_arrays(*columns)))

    def fetched_blocks(self, first: Ints, stop: Ints) -> Blocks:
        address = self.problem.keys.starts[:, None] + first
        return self.blocks(self.queries.of(self.rank), first, stop, address)


@dataclass(frozen=True)
class Delivery:
    """The keys that one exchange moves to and from this rank."""

    ring: Ring
    needs: Intervals
    sources: Ints
    destinations: Ints

    @cached_property
    def arriving(self) -> Pieces:
        first, stop = (bound[self.ring.rank] for bound in self.needs)
        return held_within(self.ring.keys.of(self.sources), first, stop)

    def buffer(self, by_address: bool) -> KeyBuffer:
        """The arrived keys, addressed by global storage position or else by row."""
        arriving, documents = self.arriving, self.ring.problem.keys
        count, row_of = int(arriving.length.sum()), None
        if by_address:
            stored = expand_runs(arriving.first + documents.starts[:, None], arriving.length)
            row_of = np.empty(documents.tokens, np.int32)
            row_of[stored] = np.arange(count)
        positions = (
            expand_runs(arriving.first, arriving.length) if self.ring.is_positional else None
        )
        return KeyBuffer(count, row_of, positions)

    def stage(
        self, calls: list[PlannedCall], saved: bool = False, overlap: Overlap | None = None
    ) -> Stage:
        """`overlap` is that of the calls' keys, if it is known without counting them."""
        first, stop = (bound[self.destinations] for bound in self.needs)
        leaving = held_within(self.ring.keys.of(self.ring.rank), first, stop)
        sent, received = np.zeros((2, self.ring.size), np.int64)
        sent[self.destinations] = leaving.length.sum((1, 2))
        received[self.sources] = self.arriving.length.sum((1, 2))
        send = Rows.of(expand_runs(leaving.row, leaving.length))
        overlap = overlap or overlap_of([call.keys for call in calls], int(received.sum()))
        return Stage(Fetch(send, sent.tolist(), received.tolist(), overlap, saved), calls)


def overlap_of(selections: list[Rows], count: int) -> Overlap:
    if len(selections) == 1 and selections[0].is_all_of(count):
        return Overlap.NONE
    terms = np.zeros(count, np.int8)  # 2 stands for any more
    has_repeats = sum(map(len, selections)) > count
    for number, rows in enumerate(selections, 1):
        if number == len(selections) and has_repeats and terms.max() < 2:
            return Overlap.SHALLOW  # Whatever the last one takes, which is slow to count.
        more = np.zeros_like(terms)
        if rows.index is None and rows.copies == 1:
            more[rows.start : rows.stop] = 1
        else:
            np.minimum(np.bincount(rows.host, minlength=count), 2, out=more, casting="unsafe")
        if ((terms > 1) & (more > 0)).any():
            return Overlap.DEEP
        terms += more
    return Overlap.NONE if (terms == 1).all() else Overlap.SHALLOW


def _most_keys(needs: Intervals) -> int:
    """On any rank."""
    return int((needs.stop - needs.first).sum((1, 2)).max())


def _alone(ring: Ring) -> Stage:
    """With every key at hand. Each new pack waits for this, so the usual mask takes a short cut."""
    problem, documents = ring.problem, ring.problem.queries
    if not splits_cleanly(problem) or documents != problem.keys:
        return _own_piece_by_piece(ring)
    (at,) = documents.lengths.nonzero()
    runs = documents.starts[at], documents.lengths[at]
    return Stage(
        None, ring.tiler.call(at, *runs, runs, runs[1], ring.own_keys, None, problem.band.right)
    )


def _own_piece_by_piece(ring: Ring) -> Stage:
    queries, keys = ring.queries.of(ring.rank), ring.keys.of(ring.rank)
    calls = []
    for run in range(keys.first.shape[1]):
        first, stop, row = (column[:, run, None] for column in keys)
        calls += ring.tiler.banded(ring.blocks(queries, first, stop, row), ring.own_keys)
    return Stage(None, calls)


def _split(ring: Ring, peers: int) -> Iterator[Stage]:
    """No window: a remote piece is wholly visible or wholly hidden, so its calls need no mask."""
    causal = ring.problem.band.right is not None
    queries = ring.queries.of(ring.rank)
    row, rows = queries.joined()
    key, keys = ring.keys.of(ring.rank).joined()
    at = np.flatnonzero((rows > 0) & (keys > 0))
    own = (key[at], keys[at]), keys[at], ring.own_keys
    yield Stage(None, ring.tiler.call(at, row[at], rows[at], *own, right=0 if causal else None))
    for sources, destinations in ring.rounds(peers):
        delivery = Delivery(ring, ring.needs, sources, destinations)
        arriving, buffer = delivery.arriving, delivery.buffer(by_address=False)
        length = arriving.length
        start = exclusive_sum(length.ravel())[:-1].reshape(length.shape)
        seen_by_all = (arriving.stop <= queries.first[:, :1]) | (not causal)
        audiences = [(seen_by_all, row, rows)]
        if causal:
            audiences.append((~seen_by_all, queries.row[:, -1], queries.length[:, -1]))
        calls = []
        for seen, first_row, count in audiences:
            visible = (length * seen).swapaxes(0, 1)
            total = visible.sum((1, 2))
            at = np.flatnonzero((count > 0) & (total > 0))
            runs = start.swapaxes(0, 1)[at], visible[at]
            calls += ring.tiler.call(at, first_row[at], count[at], runs, total[at], buffer)
        yield delivery.stage(calls, overlap=Overlap.NONE)  # Each key has one audience.


def _halo(ring: Ring, may_save: bool) -> Iterator[Stage]:
    """A dense window: each piece against itself, while the keys just outside it travel."""
    queries, visible = ring.queries, visible_keys(ring.problem, ring.queries)
    own = queries.of(ring.rank)
    yield Stage(None, ring.tiler.banded(ring.blocks(own, *own), ring.own_keys))
    sides = Intervals(visible.first, queries.first), Intervals(queries.stop, visible.stop)
    first, stop = (np.concatenate(bounds, 2) for bounds in zip(*sides, strict=True))
    first, stop = first * (stop > first), stop * (stop > first)
    ascending = first.argsort(2)
    needs = Intervals(*(np.take_along_axis(bound, ascending, 2) for bound in (first, stop)))
    everyone = np.arange(ring.size)
    delivery = Delivery(ring, without_overlap(needs), everyone, everyone)
    buffer = delivery.buffer(by_address=True)
    fringes = (ring.fetched_blocks(side.first[ring.rank], side.stop[ring.rank]) for side in sides)
    calls = [call for side in fringes for call in ring.tiler.banded(side, buffer)]
    problem, most = ring.problem, _most_keys(delivery.needs)
    share = problem.keys.tokens // ring.size * (problem.heads + problem.kv_heads)
    yield delivery.stage(calls, may_save and most * problem.kv_heads <= SAVED_HALO_SHARE * share)


def _whole_rows(ring: Ring) -> Iterator[Stage]:
    """Each query meets all its keys in one call, so nothing is merged."""
    everyone = np.arange(ring.size)
    delivery = Delivery(ring, ring.needs, everyone, everyone)
    lengths = ring.problem.keys.lengths[:, None]
    blocks = ring.fetched_blocks(np.zeros_like(lengths), lengths)
    yield delivery.stage(ring.tiler.banded(blocks, delivery.buffer(by_address=True)))


def _piece_by_piece(ring: Ring, peers: int) -> Iterator[Stage]:
    """Any band in bounded memory, at the price of a call for each piece of keys."""
    yield _own_piece_by_piece(ring)
    for sources, destinations in ring.rounds(peers):
        delivery = Delivery(ring, ring.needs, sources, destinations)
        buffer, calls = delivery.buffer(by_address=True), []
        for source in sources:
            for first, stop in zip(
                ring.keys.first[source].T, ring.keys.stop[source].T, strict=True
            ):
                blocks = ring.fetched_blocks(first[:, None], stop[:, None])
                calls += ring.tiler.banded(blocks, buffer)
        yield delivery.stage(calls)


def splits_cleanly(problem: Problem) -> bool:
    left, right, _ = problem.band
    return left is None and (right is None or (right == 0 and problem.queries == problem.keys))


def _fits_one_stage(ring: Ring, peers: int) -> bool:
    return _most_keys(ring.needs) <= (peers + 1) * (ring.problem.keys.tokens // ring.size)


def _shape_on_any_rank(ring: Ring, peers: int, square: bool, natural: bool) -> Shape:
    problem, (left, right, _) = ring.problem, ring.problem.band
    rows, keys = (int(side.lengths.max()) for side in (problem.queries, problem.keys))
    if ring.layout != CONTIGUOUS:
        rows, keys = -(-rows // ring.size), -(-keys * min(peers + 1, ring.size) // ring.size)
    return Shape(
        rows=rows,
        keys=keys,
        sequences=problem.queries.count,
        varlen=problem.packed,
        causal=right is not None,
        windowed=left is not None or bool(right),
        square=square,
        natural=natural,
    )


def shape_of_any_part(problem: Problem) -> Shape:
    """Stands for the call of a rank that holds some of the documents of a self attention, whole."""
    return _shape_on_any_rank(Ring(problem, 1, 0, CONTIGUOUS), 1, square=True, natural=True)


def schedule_for(
    problem: Problem, size: int, rank: int, layout: str, peers: int, may_save: bool = False
) -> Schedule:
    """Every choice here follows from the global problem, so all ranks post the same exchanges."""
    ring = Ring(problem, size, rank, layout)
    same_documents = problem.queries == problem.keys
    if size == 1:
        stages = [_alone(ring)]
        shapes = [call.tile.shape for call in stages[0].calls]
    elif splits_cleanly(problem) and not (problem.alibi and peers >= size - 1):
        stages = list(_split(ring, peers))
        shapes = [_shape_on_any_rank(ring, peers, square=True, natural=False)]
    elif not _fits_one_stage(ring, peers):
        stages = list(_piece_by_piece(ring, peers))
        shapes = [_shape_on_any_rank(ring, peers, square=False, natural=False)]
    elif same_documents and not problem.packed and not problem.alibi:
        stages = list(_halo(ring, may_save))
        shapes = [_shape_on_any_rank(ring, peers, square=False, natural=False)]
    else:  # Kernels measure ALiBi from a tile's own diagonal, which whole causal rows preserve.
        stages = list(_whole_rows(ring))
        natural = problem.band.right == 0
        shapes = [_shape_on_any_rank(ring, peers, square=False, natural=natural)]
    rows = [call.rows for stage in stages for call in stage.calls]
    keys: list[Rows] = []
    for stage in stages:
        keys += [call.keys for call in stage.calls] if stage.fetch is None else [stage.fetch.send]
    row_overlap = overlap_of(rows, ring.tiler.local_rows)
    return Schedule(stages, row_overlap, overlap_of(keys, ring.own_keys.size), shapes)
