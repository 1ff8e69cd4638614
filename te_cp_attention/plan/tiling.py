"""Turn slices of a rank's rows and of one buffer of keys into the few calls that every kernel has.

Every call is unmasked, or has a band aligned bottom right, with no more rows than keys and no empty
row. Fast kernels agree on those. One that takes a range of keys for each row needs only one call.

Let 4 queries see the last 3, 2, 1 and 0 of 3 keys. The call leaves out the last query, and takes
the rest in reverse, where they see 1, 2 and 3 keys: that is causal.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .problem import Problem
from .runs import Ints, Rows, Runs, ascend_apart, exclusive_sum, expand_runs
from .slices import Slices
from .tile import Positions, Segments, Tile

# A window's trailing triangle can run in place, but cuDNN then computes its whole square. Up to
# this many pairs that is cheaper than the launches that reverse it into a causal one.
SMALL_TRIANGLE_PAIRS = 1 << 25

# A kernel skips the gaps between sequences, but they are filled and merged like any row. So
# after a rank's first call, queries are copied out if they are less than this share of all.
LEAST_COVER = 0.75

MOST_COPIES = 8  # of a buffer's keys, in one call
MOST_DEPTH = 16  # of slices on the mean row, beyond which their hull takes too long to find
MOST_BLANK_ROWS = 4096  # Tiny documents would fill their blocks mostly with zeros.

Locate = Callable[[], Ints]  # the global position of each row of a buffer; seldom needed


class KernelCall(NamedTuple):
    rows: Rows  # of the queries; several copies are equal tiles, and run as a batch
    keys: Rows  # of the stage's keys
    tile: Tile
    documents: Ints | None = None  # of each sequence, in a pack
    locate: tuple[Locate, Locate] | None = None  # the buffers that `rows` and `keys` select from


class Keys(NamedTuple):
    """Where the keys that slices number `0:size` lie in a stage's buffer."""

    size: int
    scattered: tuple[Runs, Ints] | None = None  # runs of those numbers, and the row of each


class _Band(NamedTuple):
    left: int | None = None
    right: int | None = None
    backwards: bool = False


def _by_left_edge(x: Slices, right: int) -> Iterator[tuple[Slices, _Band]]:
    """A sequence that is too short to meet the left edge fits any that is far enough."""
    while x.size:
        left, most = x.k1 - x.q1 - x.lo, x.k1 - x.k0 - 1
        edges = left[left < most]
        if not len(edges):
            yield x, _Band(None, right)
            return
        fits = np.minimum(edges.max(), most) == left
        yield x.where(fits), _Band(int(edges.max()), right)
        x = x.where(~fits)


def _by_band(x: Slices) -> Iterator[tuple[Slices, _Band]]:
    rows, right = x.q1 - x.q0, x.hi - x.k1 + x.q1
    is_cut_right, is_cut_left = right < rows - 1, x.q1 - 1 + x.lo > x.k0
    if is_cut_right.any():
        edge = right[is_cut_right].max()
        fits = (np.minimum(edge, rows - 1) == right).all() and (rows <= x.k1 - x.k0).all()
        # To a kernel an edge off the diagonal is a window, which is slow unless it is square.
        if fits and (edge == 0 or is_cut_left.any() or (rows == x.k1 - x.k0).all()):
            yield from _by_left_edge(x, int(edge))
            return
    elif not is_cut_left.any():
        yield x, _Band()
        return
    # No one band fits, but each of three stretches of rows has one. Those cut on the right end on
    # the diagonal; those cut only on the left do too, once reversed; the rest see every key.
    cut_until = np.where(is_cut_right, np.minimum(x.k1 - x.hi, x.q1), x.q0)
    free_until = np.where(is_cut_left, np.maximum(x.k0 - x.lo, cut_until), x.q1)
    yield from _by_left_edge(x.with_rows(x.q0, cut_until), 0)
    yield x.with_rows(cut_until, free_until), _Band()
    yield x.with_rows(free_until, x.q1), _Band(None, 0, backwards=True)


def _layers(x: Slices) -> Iterator[Slices]:
    """Each with ascending and distinct rows, and as far as can be of one kind, for one call."""
    if ascend_apart(x.q0, x.q1):
        yield from [x] * bool(x.size)
        return
    x = x.take(np.lexsort((-x.q1, x.q0)))
    is_cut_right = x.shared_keys[1] < x.k1
    for rest in x.where(is_cut_right), x.where(~is_cut_right):
        while rest.size:  # Slices that lie within another's rows come in a later round.
            is_outer = rest.q1 > np.append(-1, np.maximum.accumulate(rest.q1[:-1]))
            outer, rest = rest.where(is_outer), rest.where(~is_outer)
            depth = int((outer.q0.searchsorted(outer.q1) - np.arange(outer.size)).max())
            yield from (outer.take(slice(at, None, depth)) for at in range(depth))


def _ragged(slices: Slices) -> Iterator[tuple[Slices, _Band]]:
    """Parts of different layers share a call if they have the same band and other rows."""
    by_band: dict[_Band, list[Slices]] = {}
    for layer in _layers(slices):
        for x, band in _by_band(layer):
            by_band.setdefault(band, []).append(x)
    for band, parts in by_band.items():
        x = parts[0] if len(parts) == 1 else Slices(*np.concatenate(parts, 1))
        yield from ((layer, band) for layer in _layers(x))


def _with_few_keys(x: Slices, most: int) -> Iterator[Slices]:
    """Slices that share keys each get a copy, so one call must not take too many."""
    totals = (x.k1 - x.k0).cumsum()
    if totals[-1] <= most:
        yield x
        return
    cuts = np.diff(totals // most).nonzero()[0] + 1
    yield from (x.take(slice(*ends)) for ends in pairwise([0, *cuts, x.size]))


@dataclass(frozen=True)
class Tiler:
    problem: Problem
    rows: int
    locate: tuple[Locate, Locate]
    least_rows: int = 0  # of the buffers of other packs, if those vary in size

    def calls(self, slices: Slices, keys: Keys) -> list[KernelCall]:
        """They compute each pair of `slices` once."""
        if call := self._irregular_call(slices, keys):
            return [call]
        most = MOST_COPIES * max(keys.size, self.rows)
        parts = _ragged(slices) if self.problem.is_ragged else self._dense(slices)
        groups = [(x, band) for part, band in parts for x in _with_few_keys(part, most)]
        return [self._call(x, band, keys, not at) for at, (x, band) in enumerate(groups)]

    def _irregular_call(self, x: Slices, keys: Keys) -> KernelCall | None:
        """Without the rows that see nothing and the keys that none sees, which may hold NaN."""
        if not (self.problem.tensors.irregular and self.problem.is_ragged):
            return None
        is_square = (x.q1 - x.q0 == x.k1 - x.k0).all()
        if ascend_apart(x.q0, x.q1) and (is_square or not x.has_window):  # Bands are as fast.
            return None
        if not 0 < (x.q1 - x.q0).sum() <= MOST_DEPTH * self.rows:
            return None
        seeing, seen = Runs.union(x.q0, x.q1), Runs.union(x.k0, x.k1)
        x = x.shifted(seeing.before(x.q0) - x.q0, seen.before(x.k0) - x.k0)
        hull = x.hull()
        if hull.pairs.sum() > x.pairs.sum():  # Some row has two ranges.
            return None
        rows = Rows(seeing.start, seeing.length)
        columns = self._select(seen.start, seen.stop, keys, _Band(), skips=False)[0]
        tile = Tile(rows.count, columns.count, irregular=hull)
        if tile.in_blocks and tile.in_blocks[0].rows > max(2 * self.rows, MOST_BLANK_ROWS):
            return None
        return KernelCall(rows, columns, tile, None, self.locate)

    def _dense(self, slices: Slices) -> Iterator[tuple[Slices, _Band]]:
        return (part for layer in _layers(slices) for part in self._batches(layer))

    def _batches(self, x: Slices) -> Iterator[tuple[Slices, _Band]]:
        """A call for each slice, or for each batch of equal ones."""
        tensors, batches = self.problem.tensors, dict[object, tuple[list[Slices], _Band]]()
        may_batch = tensors.batch == 1 and not tensors.is_positional
        for single in (x.take(slice(at, at + 1)) for at in range(x.size)):
            for part, band in _by_band(single):
                if not part.size:
                    continue
                rows, width = int((part.q1 - part.q0)[0]), int((part.k1 - part.k0)[0])
                is_small = rows * rows * tensors.heads * tensors.batch <= SMALL_TRIANGLE_PAIRS
                if band.backwards and rows == width and is_small:
                    band = _Band(0, rows - 1)
                kind = (rows, width, band) if may_batch else len(batches)
                batches.setdefault(kind, ([], band))[0].append(part)
        for parts, band in batches.values():
            yield Slices(*np.concatenate(parts, 1)), band

    def _call(self, x: Slices, band: _Band, keys: Keys, is_first: bool) -> KernelCall:
        skips = self.problem.is_ragged and not band.backwards
        if keys.scattered is not None or not is_first:
            skips &= bool((x.q1 - x.q0).sum() >= LEAST_COVER * self.rows)
        rows, q_start, q_len = self._select(x.q0, x.q1, Keys(self.rows), band, skips)
        columns, k_start, k_len = self._select(x.k0, x.k1, keys, band, skips)
        segments = Segments(q_start, q_len, k_start, k_len)
        sizes = rows.count // rows.copies, columns.count // rows.copies
        tile = Tile(*sizes, band.left, band.right)
        documents = x.document[::-1] if band.backwards else x.document
        if self.problem.is_ragged:
            tile = Tile(
                *sizes, band.left, band.right, segments, None, max(self.rows, self.least_rows)
            )
        if self.problem.tensors.is_positional:
            tile = replace(tile, positions=self._positions(rows, columns, segments, documents))
        if self.problem.tensors.alibi and self.problem.paths is not None:
            # Slopes belong to trees, and a document holds several if their nodes are mixed.
            documents = self.problem.paths.tree_of(self.locate[0]()[rows.index[q_start]])
        return KernelCall(
            rows, columns, tile, documents if self.problem.packed else None, self.locate
        )

    def _select(
        self, start: Ints, stop: Ints, source: Keys, band: _Band, skips: bool
    ) -> tuple[Rows, Ints, Ints]:
        """The rows that a call takes, and each sequence's start and length among them."""
        length, is_ragged = stop - start, self.problem.is_ragged
        copies = 1 if is_ragged else len(start)
        if source.scattered is not None:
            numbers, row = source.scattered
            sequence, run, first, last = numbers.meeting(start, stop)
            runs = np.array([first + (row - numbers.start)[run], last - first])
            if not is_ragged and band == _Band() and not self.problem.tensors.is_positional:
                # The order of unmasked keys is free, and in that of their arrival they are a view.
                runs = runs[:, np.lexsort((runs[0], sequence))]
            # A view would have the message's strides, for which ragged graphs are built again.
            rows = Rows(runs[0], runs[1], copies, band.backwards, is_copied=is_ragged)
        elif skips and ascend_apart(start, stop):
            return Rows.range(0, source.size), start, length  # The kernel skips the gaps.
        else:
            rows = Rows(start, length, copies, band.backwards)
        length = length[::-1] if band.backwards else length
        return rows, exclusive_sum(length)[:-1], length

    def _positions(self, rows: Rows, keys: Rows, parts: Segments, documents: Ints) -> Positions:
        at_row, at_key = self.locate[0]()[rows.index], self.locate[1]()[keys.index]
        stored_keys, paths = None, self.problem.paths
        if paths is not None:
            stored_keys = at_key
            at_row, at_key = paths.position_of(at_row), paths.position_of(at_key)
        real_rows = expand_runs(parts.q_start, parts.q_len)
        at_row[real_rows] += self.problem.diagonals[documents].repeat(parts.q_len)
        stop = at_key[parts.k_start + parts.k_len - 1] + 1
        sides = (at_row, parts.q_start, parts.q_len), (at_key, parts.k_start, parts.k_len)
        natural = all(
            (at[expand_runs(start, length)] == expand_runs(stop - length, length)).all()
            for at, start, length in sides
        )
        return Positions(at_row, at_key, natural, stored_keys)
