"""Cut a tile's visible blocks into rounds, each of which fits one workspace of weights."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..plan.runs import Ints, expand_runs
from ..plan.tile import Tile

BLOCK = 128

# A *patch* is a rectangle of one sequence, as int32: its first row and the one after its last, the
# same for keys, its corner in the workspace in blocks, and the least and greatest `key - row` seen.
ROW, ROW_STOP, KEY, KEY_STOP, CORNER_ROW, CORNER_KEY, LO, HI = range(8)
FIELDS = 8


class Round(NamedTuple):
    """Ranges of patches that cover the same blocks. No two strips share what they write."""

    blocks: range
    row_strips: range  # one for each block of rows
    key_strips: range


class Rounds(NamedTuple):
    patches: Ints
    whole_rows: range  # each block of rows with all of its keys
    workspace: tuple[int, int]  # rows and keys
    each: list[Round]


def _starts(*labels: Ints) -> Ints:
    """Where the sorted labels change."""
    return np.flatnonzero(np.diff(np.stack(labels), prepend=-1).any(0))


def _joined(blocks: Ints, starts: Ints) -> Ints:
    """Bands are convex, so blocks that share their rows, or their keys, lie side by side."""
    strips, last = blocks[starts], blocks[np.append(starts[1:], len(blocks)) - 1]
    strips[:, [ROW_STOP, KEY_STOP]] = last[:, [ROW_STOP, KEY_STOP]]
    return strips


def rounds_of(tile: Tile, capacity: int) -> Rounds:
    """A round has at most `capacity` blocks."""
    x = tile.slices
    heights = -((x.q0 - x.q1) // BLOCK)
    x = x.take(np.arange(len(heights)).repeat(heights))
    row = x.q0 + BLOCK * expand_runs(0 * heights, heights)
    row_stop = np.minimum(row + BLOCK, x.q1)
    first = np.maximum(row + x.lo - x.k0, 0) // BLOCK
    widths = -((x.k0 - np.minimum(row_stop + x.hi, x.k1)) // BLOCK) - first
    down, across = np.arange(len(row)).repeat(widths), expand_runs(first, widths)

    # Wider than tall: K/V heads are few, so it takes many strips of keys to fill the GPU.
    wide = min(int(across.max()) + 1, 2 * math.isqrt(capacity), capacity)
    tall = min(len(row), capacity // wide)
    x = x.take(down)
    key = x.k0 + BLOCK * across
    sides = row[down], row_stop[down], key, np.minimum(key + BLOCK, x.k1)
    blocks = np.stack([*sides, down % tall, across % wide, x.lo, x.hi], 1)
    turn = down // tall * (across.max() + 1) + across // wide

    by_row, by_key = np.lexsort((down, turn)), np.lexsort((key, turn))
    turn = turn[by_row]
    row_starts, key_starts = _starts(turn, down[by_row]), _starts(turn, key[by_key])
    tables = [
        _joined(blocks, _starts(down))[::-1],  # The longest first, if it is causal.
        blocks[by_row],
        _joined(blocks[by_row], row_starts),
        _joined(blocks[by_key], key_starts),
    ]
    edges, at = np.append(_starts(turn), len(turn)), np.cumsum([len(table) for table in tables])
    cuts = edges, row_starts.searchsorted(edges), key_starts.searchsorted(edges)
    ranges = (
        [range(*ends) for ends in pairwise((cut + offset).tolist())]
        for cut, offset in zip(cuts, at, strict=False)
    )
    each = [Round(*parts) for parts in zip(*ranges, strict=True)]
    patches = np.concatenate(tables).astype(np.int32)
    return Rounds(patches, range(len(row)), (tall * BLOCK, wide * BLOCK), each)
