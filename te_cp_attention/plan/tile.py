"""The geometry of one kernel call: sequences of rows and keys, and the band between them.

`Tile(2, 4, left=1, right=0)` is a window: row 0 sees the keys 1 and 2, and row 1 sees 2 and 3.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .runs import BLANK, Ints, Rows, exclusive_sum
from .slices import UNBOUNDED, Slices

KERNEL_BLOCK = 128  # Kernels work on blocks of this many rows and keys.


class Shape(NamedTuple):
    """A tile as selection sees it."""

    rows: int  # of the longest sequence
    keys: int
    sequences: int = 1
    varlen: bool = False
    causal: bool = False  # the band ends on the diagonal
    windowed: bool = False  # the band has a left edge, or a right edge off the diagonal
    square: bool = True  # there is no band, or every sequence has as many rows as keys
    natural: bool = True  # ALiBi's distance is the distance from the tile's own diagonal
    irregular: bool = False  # each row has a range of keys, and they form no band


@dataclass(frozen=True, eq=False)
class Segments:
    """Independent, non-empty, ascending sequences inside tensors of batch 1."""

    q_start: Ints
    q_len: Ints
    k_start: Ints
    k_len: Ints

    @cached_property
    def cu_q(self) -> Ints:
        """flash-attn's int32 running totals, which locate the segments if there are no gaps."""
        return exclusive_sum(self.q_len).astype(np.int32)

    @cached_property
    def cu_k(self) -> Ints:
        return exclusive_sum(self.k_len).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Positions:
    """Where rows and keys lie in their sequences. ALiBi's distance is `abs(row - key)`."""

    rows: Ints
    keys: Ints
    natural: bool
    stored_keys: Ints | None = None  # in a tree, whose sequences are its paths

    @cached_property
    def key_columns(self) -> Rows:
        """The columns of a dense bias or mask that belong to these keys."""
        stored = self.keys if self.stored_keys is None else self.stored_keys
        return Rows(stored, np.ones_like(stored))


def _filling_blocks(start: Ints, stop: Ints, first: Ints) -> tuple[Rows, Ints]:
    """For one side of slices, whose documents begin at `first`: the rows, and each slice's move."""
    start, stop, counts = (
        np.minimum.reduceat(start, first),
        np.maximum.reduceat(stop, first),
        np.diff(first, append=len(start)),
    )
    lengths = np.stack([stop - start, (start - stop) % KERNEL_BLOCK], 1)
    starts = np.stack([start, np.full_like(start, BLANK)], 1)
    shift = exclusive_sum(lengths.sum(1))[:-1] - start
    return Rows(starts.ravel(), lengths.ravel()), shift.repeat(counts)


@dataclass(frozen=True, eq=False)
class Tile:
    """In a sequence of m rows and n keys, row i sees key j if `-left <= j - i - (n - m) <= right`.

    None is unbounded. The planner promises that a tile with a bound has m <= n and a `right`, so no
    row is empty and no kernel meets the tall windows that some of them get wrong.
    """

    rows: int
    keys: int
    left: int | None = None
    right: int | None = None
    segments: Segments | None = None  # None: each batch entry is one sequence
    positions: Positions | None = None  # given when a bias, a mask or ALiBi needs them
    # Other packs' tiles have up to as many rows, so a kernel that is built for a size may round up.
    usual_rows: int = 0
    # In place of a band and segments: slices whose rows follow each other.
    irregular: Slices | None = None

    @cached_property
    def shape(self) -> Shape:
        parts, banded = self.segments, self.right is not None
        equal = self.rows == self.keys if parts is None else (parts.q_len == parts.k_len).all()
        return Shape(
            rows=self.rows if parts is None else int(parts.q_len.max()),
            keys=self.keys if parts is None else int(parts.k_len.max()),
            sequences=1 if parts is None else len(parts.q_len),
            varlen=parts is not None or self.irregular is not None,
            causal=self.right == 0,
            windowed=self.left is not None or bool(self.right),
            square=not banded or bool(equal),
            natural=self.positions is None or self.positions.natural,
            irregular=self.irregular is not None,
        )

    @cached_property
    def has_gaps(self) -> bool:
        parts = self.segments
        if parts is None:
            return False
        return bool(parts.q_len.sum() < self.rows or parts.k_len.sum() < self.keys)

    @cached_property
    def compacted(self) -> tuple["Tile", Rows, Rows]:
        """The same sequences end to end, with the rows and the keys that they come from."""
        parts = self.segments
        assert parts is not None
        rows, keys = Rows(parts.q_start, parts.q_len), Rows(parts.k_start, parts.k_len)
        q_start, k_start = exclusive_sum(parts.q_len)[:-1], exclusive_sum(parts.k_len)[:-1]
        tight = Segments(q_start, parts.q_len, k_start, parts.k_len)
        at = self.positions
        if at is not None:
            at = Positions(at.rows[rows.index], at.keys[keys.index], at.natural)
        return Tile(rows.count, keys.count, self.left, self.right, tight, at), rows, keys

    @cached_property
    def in_blocks(self) -> tuple["Tile", Rows, Rows] | None:
        """As `compacted`, but with zeros that fill each document's last block. None if none shares.

        A kernel multiplies whole blocks, and a weight of 0 does not stop a neighbour's NaN.
        """
        x = self.slices
        # By their keys, since `Mask.intervals` does not say where its documents begin.
        reach, following = np.maximum.accumulate(x.k1), np.minimum.accumulate(x.k0[::-1])[::-1]
        (first,) = np.append(True, reach[:-1] <= following[1:]).nonzero()
        if len(first) == 1 and not self.has_gaps:
            return None
        rows, row_shift = _filling_blocks(x.q0, x.q1, first)
        keys, key_shift = _filling_blocks(x.k0, x.k1, first)
        return Tile(rows.count, keys.count, irregular=x.shifted(row_shift, key_shift)), rows, keys

    @cached_property
    def slices(self) -> Slices:
        """A band has one for each sequence."""
        if self.irregular is not None:
            return self.irregular
        parts = self.segments or Segments(*np.array([[0], [self.rows], [0], [self.keys]]))
        q1, k1 = parts.q_start + parts.q_len, parts.k_start + parts.k_len
        left, right = (UNBOUNDED if side is None else side for side in (self.left, self.right))
        band = k1 - q1 - left, k1 - q1 + right
        return Slices(parts.q_start, q1, parts.k_start, k1, *band, np.arange(len(q1))).trimmed()

    @cached_property
    def row_ranges(self) -> Ints:
        """`[3, rows]`: each row's first key, the key after its last, and its sequence.

        A row in a gap gets an empty range.
        """
        row, x = np.arange(self.rows, dtype=np.int32), np.array(self.slices, np.int32)
        counts = np.diff(self.slices.q1[:-1], prepend=0, append=self.rows)
        q0, q1, k0, k1, lo, hi, sequence = (column.repeat(counts) for column in x)
        first, stop = np.maximum(k0, row + lo), np.minimum(k1, row + hi + 1)
        return np.stack([first, np.where((q0 <= row) & (row < q1), stop, first), sequence])
