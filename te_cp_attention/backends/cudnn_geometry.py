"""A tile as cuDNN graphs see it. Building a graph is slow, so ragged sizes come in buckets."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ..plan.runs import Ints
from ..plan.tile import Segments, Tile
from .protocol import Traits
from .splitting import BLOCK, power_of_two

Result = TypeVar("Result")

# Buckets of sequences. Fetched keys have few, and a bucket of 64 costs a balanced pack 3 to 5%.
FEW_SEQUENCES, MANY_SEQUENCES = 8, 64
SHORTEST_BUCKET = 1024
MOST_KEYS = 8  # times a rank's rows; one call rarely has more
LOOSEST_BOUND = 1 << 17
# Packs of this many rows have the graphs of other packs built along with their own.
FORESEEN_FROM = 2048
# Dense lengths get graphs of their own until there are this many; later ones run as ragged.
EXACT_DENSE_SHAPES = 48
# Backward runs a task for each block of keys and query head. With fewer than about six for each SM
# of an H100, the last ones leave much of it idle.
FEWEST_BACKWARD_TASKS = 768


class Sizes(NamedTuple):
    """The part of `adapters.cudnn.Spec` that the tile decides."""

    batch: int
    rows: int
    keys: int
    left: int | None
    right: int | None
    bottom_right: bool
    with_lengths: bool
    totals: tuple[int, int] | None


Stride = tuple[bool, int]  # whether a matrix is on the keys' side, and its token stride
# A model's matrices have a few strides, which are the same for every pack.
_recent_strides: deque[Stride] = deque(maxlen=24)


@dataclass(frozen=True)
class Geometry:
    sizes: Sizes
    lengths: Ints | None = None  # [2, batch]
    starts: Ints | None = None  # [2, batch + 1]
    # None is ever dropped, since a CUDA graph may have captured it.
    _tables: list[tuple[Ints, dict[Stride, int]]] = field(default_factory=list)

    def table(self, strides: Sequence[Stride] = ()) -> tuple[Ints, list[int]]:
        """For one upload: two rows of lengths, then where each sequence starts at each stride.

        With it come the rows of `strides`. It has those of recent calls too, so that one table
        serves both passes, and can be made before their matrices exist.
        """
        for table, row_of in self._tables:
            if all(stride in row_of for stride in strides):
                return table, [row_of[stride] for stride in strides]
        _recent_strides.extend(set(strides).difference(_recent_strides))
        known = [] if self.starts is None else list({*strides, *_recent_strides})
        self._tables.append((self._table_at(known), {x: row for row, x in enumerate(known, 2)}))
        return self.table(strides)

    def _table_at(self, strides: list[Stride]) -> Ints:
        """cuDNN gets only each row's address, so the lengths can be int32 inside int64 rows."""
        assert self.lengths is not None
        batch = self.sizes.batch
        table = np.zeros((2 + len(strides), batch + 2 - batch % 2), np.int64)  # 16-byte rows
        table[:2].view(np.int32)[:, :batch] = self.lengths
        if self.starts is not None and strides:
            sides, steps = np.array(strides, np.int64).T
            table[2:, : batch + 1] = self.starts[sides] * steps[:, None]
        return table


def _total_bucket(count: int) -> int:
    """Totals size the workspace, so their steps are finer: 2, 3, 4, 6, 8, ..."""
    bucket = power_of_two(count, SHORTEST_BUCKET)
    return bucket * 3 // 4 if SHORTEST_BUCKET < count <= bucket * 3 // 4 else bucket


def _loose(totals: tuple[int, int], usual_rows: int) -> tuple[int, int]:
    """Bounds on the longest sequence. They cost nothing, and change less often than true ones."""
    keys = max(totals[1], min(MOST_KEYS * usual_rows, LOOSEST_BOUND))
    return power_of_two(totals[0], BLOCK), power_of_two(keys, BLOCK)


def _ragged(tile: Tile, parts: Segments, tight: bool, longest_first: bool) -> Geometry:
    count = len(parts.q_len)
    bucket = FEW_SEQUENCES if count <= FEW_SEQUENCES else MANY_SEQUENCES
    batch = power_of_two(count, 1 if tight else bucket)
    given = np.array([parts.q_len, parts.k_len, parts.q_start, parts.k_start])
    lengths, starts = np.zeros((2, batch), np.int32), np.empty((2, batch + 1), np.int64)
    starts[:, count:] = given[2:, -1:] + given[:2, -1:]
    if longest_first:
        given = given[:, (-parts.k_len).argsort(kind="stable")]
    lengths[:, :count], starts[:, :count] = given[:2], given[2:]
    least = 0 if tight else tile.usual_rows
    totals = _total_bucket(max(tile.rows, least)), _total_bucket(max(tile.keys, least))
    rows, keys = (
        (power_of_two(n, BLOCK) for n in tile.shape[:2]) if tight else _loose(totals, least)
    )
    sizes = Sizes(batch, rows, keys, tile.left, tile.right, not tile.shape.square, True, totals)
    return Geometry(sizes, lengths, starts)


def sizes_of_other_packs(tile: Tile, sizes: Sizes) -> list[Sizes]:
    """With other numbers of documents; and of keys, unless these are as many as the rows."""
    assert sizes.totals is not None
    batches = FEW_SEQUENCES, MANY_SEQUENCES, 2 * MANY_SEQUENCES, 4 * MANY_SEQUENCES
    found = [sizes._replace(batch=batch) for batch in batches]
    halves = range(2, 2 * MOST_KEYS + 1) if sizes.bottom_right or not tile.shape.causal else ()
    for total in sorted({_total_bucket(tile.usual_rows * n // 2) for n in halves}):
        totals = sizes.totals[0], total
        longer = sizes._replace(keys=_loose(totals, tile.usual_rows)[1], totals=totals)
        found += [longer._replace(batch=batch) for batch in {*batches[:2], sizes.batch}]
    return found


def _dense(tile: Tile, batch: int, top_left: bool) -> Geometry:
    left, right, extra = tile.left, tile.right, tile.keys - tile.rows
    if top_left and right is not None:  # The same band, measured from the other corner.
        left, right = None if left is None else left - extra, right + extra
    # Without lengths, backward takes exp(0 - lse) for the keys that fill its last block, which
    # overflows into dQ when all scores are very negative.
    with_lengths = tile.keys % 128 != 0
    bottom_right = not top_left and not tile.shape.square
    sizes = Sizes(batch, tile.rows, tile.keys, left, right, bottom_right, with_lengths, None)
    lengths = np.repeat(np.array([[tile.rows], [tile.keys]], np.int32), batch, 1)
    return Geometry(sizes, lengths if with_lengths else None)


_derived: WeakKeyDictionary[Tile, dict[Hashable, Any]] = WeakKeyDictionary()
_exact_shapes: set[tuple[int, int, int]] = set()


def _kept_with_the_tile(derive: Callable[..., Result]) -> Callable[..., Result]:
    """A CUDA graph capture cannot upload a table, so it must find that of the warm-up."""

    def cached(tile: Tile, *arguments: Hashable) -> Result:
        known, key = _derived.setdefault(tile, {}), (derive, *arguments)
        if key not in known:
            known[key] = derive(tile, *arguments)
        return known[key]

    return cached


@_kept_with_the_tile
def _geometry(tile: Tile, batch: int, top_left: bool, tight: bool, longest_first: bool) -> Geometry:
    if tile.segments is None:
        return _dense(tile, batch, top_left)
    return _ragged(tile, tile.segments, tight, longest_first)


def geometry_of(tile: Tile, batch: int, top_left: bool, traits: Traits) -> Geometry:
    """It is kept under only the traits that it reads, since a capture changes another one."""
    # Sequences start in the order of the table, and short ones at the end fill the idle SMs. The
    # documentation has only ascending offsets, so this stays where it was proven, behind a trial.
    longest_first = traits.hardware.capability == (9, 0) and not traits.deterministic
    # A deterministic backward's workspace is the product of the buckets, so they stay tight.
    return _geometry(tile, batch, top_left, traits.deterministic_in_cudnn, longest_first)


def runs_as_ragged(tile: Tile, batch: int) -> bool:
    """Whether a dense tile should share a bucket. The answer for a shape never changes."""
    shape = batch, tile.rows, tile.keys
    if tile.keys == 1 or tile.rows == 1:  # cuDNN treats these as decoding, with fewer features.
        return True
    if len(_exact_shapes) < EXACT_DENSE_SHAPES:
        _exact_shapes.add(shape)
    return shape not in _exact_shapes


@_kept_with_the_tile
def batch_as_pack(tile: Tile, batch: int) -> Tile:
    entry, ones = np.arange(batch), np.ones(batch, np.int64)
    parts = Segments(entry * tile.rows, ones * tile.rows, entry * tile.keys, ones * tile.keys)
    return Tile(batch * tile.rows, batch * tile.keys, tile.left, tile.right, parts)


def heads_to_fold(keys: int, heads: int) -> int:
    """How many query heads can become rows of one head, and still leave the GPU enough tasks."""
    most = min(heads, keys // BLOCK * heads // FEWEST_BACKWARD_TASKS)
    return next((fold for fold in range(most, 1, -1) if heads % fold == 0), 1)


@_kept_with_the_tile
def with_heads_as_rows(tile: Tile, fold: int) -> Tile:
    """Of a dense tile without a band."""
    return Tile(fold * tile.rows, tile.keys)
