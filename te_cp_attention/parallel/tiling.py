"""Turn rectangles of queries and keys into the few kinds of call that every kernel has."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..backends.tile import Positions, Segments, Tile
from ..indexing import DeviceArray, Ints, Rows, exclusive_sum, expand_runs
from ..problem import Problem
from .plan import PlannedCall

# A window's trailing triangle can run in place, but cuDNN then computes its whole square. Up to
# this many pairs that is cheaper than the launches that reverse it into a causal one.
SMALL_TRIANGLE_PAIRS = 1 << 25


class Blocks(NamedTuple):
    """Rectangles with distinct, ascending rows, where row i sees key j if `lo <= j - i <= hi`."""

    document: Ints
    row: Ints
    rows: Ints
    key: Ints  # an address in the stage's `KeyBuffer`
    keys: Ints
    lo: Ints
    hi: Ints

    def where(self, keep: np.ndarray | slice) -> "Blocks":
        return Blocks(*(column[keep] for column in self))

    def cut(self, top: Ints | int, bottom: Ints, left: Ints | int, right: Ints) -> "Blocks":
        """Rows `top:bottom` and keys `left:right` of each rectangle, without the empty ones."""
        shift = top - left
        rows, keys = bottom - top, right - left
        lo, hi = self.lo + shift, self.hi + shift
        cut = Blocks(self.document, self.row + top, rows, self.key + left, keys, lo, hi)
        keep = (rows > 0) & (keys > 0)
        return cut if keep.all() else cut.where(keep)

    def trimmed(self) -> "Blocks":
        """Without rows and keys that the band misses, so that it holds both corners."""
        top, bottom = np.maximum(-self.hi, 0), np.minimum(self.rows, self.keys - self.lo)
        left, right = np.maximum(top + self.lo, 0), np.minimum(self.keys, bottom + self.hi)
        return self.cut(top, bottom, left, right)


class KeyBuffer(NamedTuple):
    """The keys of one stage."""

    size: int
    row_of: Ints | None = None  # address -> row; None if addresses are rows
    positions: Ints | None = None  # of each row, if the problem needs positions


@dataclass(frozen=True)
class Tiler:
    problem: Problem
    local_rows: int
    row_positions: Ints | None

    def banded(self, blocks: Blocks, buffer: KeyBuffer) -> list[PlannedCall]:
        """Calls that compute each visible pair of `blocks` once."""
        blocks = blocks.trimmed()
        if self.problem.packed or len(blocks.row) < 2:
            return self._by_regime(blocks, buffer)
        if self._folds(blocks):
            tiles = len(blocks.row)
            return [
                PlannedCall(call.rows.as_batch(tiles), call.keys.as_batch(tiles), call.tile)
                for call in self._by_regime(blocks, buffer)
            ]
        singles = (blocks.where(slice(at, at + 1)) for at in range(len(blocks.row)))
        return [call for single in singles for call in self._by_regime(single, buffer)]

    def _folds(self, blocks: Blocks) -> bool:
        alike = (blocks.rows, blocks.keys, blocks.lo, blocks.hi)
        plain = self.problem.batch == 1 and self.row_positions is None
        return plain and all((column == column[0]).all() for column in alike)

    def _by_regime(self, blocks: Blocks, buffer: KeyBuffer) -> list[PlannedCall]:
        if len(blocks.row) == 0:
            return []
        rows, keys, lo, hi = blocks.rows, blocks.keys, blocks.lo, blocks.hi
        right = hi - (keys - rows)
        cuts_right = hi < keys - 1
        shared = (right == right[0]).all() and (rows <= keys).all()
        if shared and (right[0] == 0 or cuts_right.any()):
            return self._one_band(blocks, buffer, int(right[0]))
        size = int(rows[0])
        is_small = size * size * self.problem.heads * self.problem.batch <= SMALL_TRIANGLE_PAIRS
        if not self.problem.packed and size == keys[0] > 1 and lo[0] == 0 and is_small:
            return self._calls(blocks, buffer, 0, size - 1)
        # A call has one band, but here its distance from the corner differs between documents, or
        # the tile is tall. Rows fall into three regimes, each of which has one band: those cut on
        # the right end on the diagonal; those cut only on the left do too, once reversed; and the
        # rest see every key.
        cut_until = np.where(cuts_right, np.minimum(keys - hi, rows), 0)
        free_until = np.where(-lo >= rows - 1, rows, np.maximum(-lo, cut_until))
        cut_right = blocks.cut(0, cut_until, 0, cut_until + hi)
        free = blocks.cut(cut_until, free_until, 0, keys)
        cut_left = blocks.cut(free_until, rows, np.maximum(free_until + lo, 0), keys)
        return [
            *self._one_band(cut_right, buffer, right=0),
            *self._calls(free, buffer, None, None),
            *self._calls(cut_left, buffer, None, 0, reverse=True),
        ]

    def _one_band(self, blocks: Blocks, buffer: KeyBuffer, right: int) -> list[PlannedCall]:
        cuts_left = (blocks.lo > 1 - blocks.rows).any()
        left = int(blocks.hi[0] - blocks.lo[0]) - right if cuts_left else None
        return self._calls(blocks, buffer, left, right)

    def _calls(
        self,
        blocks: Blocks,
        buffer: KeyBuffer,
        left: int | None,
        right: int | None,
        reverse: bool = False,
    ) -> list[PlannedCall]:
        if reverse:
            blocks = blocks.where(slice(None, None, -1))
        keys = (blocks.key, blocks.keys)
        return self.call(blocks.document, blocks.row, blocks.rows, keys, blocks.keys, buffer,
                         left, right, reverse)  # fmt: skip

    def call(
        self,
        document: Ints,
        row: Ints,
        rows: Ints,
        key_runs: tuple[Ints, Ints],
        keys: Ints,
        buffer: KeyBuffer,
        left: int | None = None,
        right: int | None = None,
        reverse: bool = False,
    ) -> list[PlannedCall]:
        """One call, or none if there is no sequence. Sequence s takes the next `keys[s]` keys."""
        if len(row) == 0:
            return []
        query_rows, q_start = self._select(row, rows, KeyBuffer(self.local_rows), rows, reverse)
        key_rows, k_start = self._select(*key_runs, buffer, keys, reverse)
        segments = Segments(q_start, rows, k_start, keys)
        positions = self._positions(query_rows, key_rows, segments, buffer)
        if not self.problem.packed:
            tile = Tile(int(rows[0]), int(keys[0]), left, right, None, positions)
            return [PlannedCall(query_rows, key_rows, tile)]
        tile = Tile(len(query_rows), len(key_rows), left, right, segments, positions)
        documents = DeviceArray(document) if self.problem.alibi else None
        return [PlannedCall(query_rows, key_rows, tile, documents=documents)]

    def _select(
        self, start: Ints, length: Ints, buffer: KeyBuffer, sequences: Ints, reverse: bool
    ) -> tuple[Rows, Ints]:
        """The rows that a call takes from a buffer, and where each sequence starts among them."""
        in_place = self.problem.packed and buffer.row_of is None and not reverse
        if in_place and start.ndim == 1 and (start[1:] >= (start + length)[:-1]).all():
            return Rows(0, buffer.size), start  # The kernel skips the gaps.
        index = (
            expand_runs(start[::-1], length[::-1])[::-1] if reverse else expand_runs(start, length)
        )
        if buffer.row_of is not None:
            index = buffer.row_of[index]
        return Rows.of(index), exclusive_sum(sequences)[:-1]

    def _positions(
        self, rows: Rows, keys: Rows, segments: Segments, buffer: KeyBuffer
    ) -> Positions | None:
        if self.row_positions is None or buffer.positions is None:
            return None
        at_row, at_key = self.row_positions[rows.host], buffer.positions[keys.host]
        stop = at_key[segments.k_start + segments.k_len - 1] + 1
        sides = (
            (at_row, segments.q_start, segments.q_len),
            (at_key, segments.k_start, segments.k_len),
        )
        natural = all(
            (at[expand_runs(start, length)] == expand_runs(stop - length, length)).all()
            for at, start, length in sides
        )
        return Positions(DeviceArray(at_row), DeviceArray(at_key), natural)
