"""The keys that a rank's rows can see, for sparse attention, which picks among them on the GPU.

They lie in one buffer in ascending order, and a key's place there is its *slot*. Let a rank hold
the tokens 12:14 of a document at 8:20. It fetches 8:12, so position 8 is slot 0, and its two rows
see 5 and 6 slots. With a pool of 2, only the last token of each pair is a key: the positions 9, 11
and 13 are the slots 0, 1 and 2, and the rows see 2 and 3 of them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .routes import Needs, Route, route_between, shares_for
from .runs import BLANK, Ints, Rows, Runs, exclusive_sum, expand_runs
from .slices import Slices


class Numbering(NamedTuple):
    """All keys of a batch, counted through."""

    offsets: Ints  # of the documents, from whose starts the groups count
    pool: int

    def _document_of(self, positions: Ints) -> Ints:
        return self.offsets.searchsorted(positions, "right") - 1

    def before(self, positions: Ints) -> Ints:
        """How many keys lie before each position."""
        document, earlier = self._document_of(positions), np.diff(self.offsets) // self.pool
        return exclusive_sum(earlier)[document] + (positions - self.offsets[document]) // self.pool

    def next_key(self, positions: Ints) -> Ints:
        """The last token of each position's group."""
        inside = positions - self.offsets[self._document_of(positions)]
        return positions + self.pool - 1 - inside % self.pool


class Seen(NamedTuple):
    """Each row's intervals of keys, as `[intervals, rows]`. Only a tree or the like has several.

    The first three fields name an interval's first key, each in its own way. A row's intervals
    ascend, and its empty ones come last.
    """

    order: Ints  # among the keys that the row sees
    position: Ints  # in its sequence
    slot: Ints
    length: Ints

    @property
    def keys(self) -> Ints:
        """How many each row sees."""
        return self.length.sum(0)


@dataclass(frozen=True, eq=False)
class Keys:
    pool: int
    table: Ints  # the fields of `Seen`, in one array for one upload
    own: Ints | None  # the rows that hold a key, or None if all do
    route: Route  # among the rank's own keys
    is_local: bool  # No rank needs a key of another.
    arriving: Rows  # the slot of each key that the route brings

    @property
    def seen(self) -> Seen:
        return Seen(*self.table)

    @cached_property
    def slots(self) -> Rows:
        """For each slot, the key that fills it, among those that arrive.

        At least one slot of zeros follows, which -1 can name. Kernels keep a plan for each size of
        the buffer, so those are rounded up to eight for each power of two.
        """
        start, length, count = self.arriving.start, self.arriving.length, self.arriving.count
        order, step = start.argsort(), 1 << max(count.bit_length() - 4, 3)
        places = exclusive_sum(length)[order]
        return Rows(np.append(places, BLANK), np.append(length[order], step - count % step))


def _seen(x: Slices, numbering: Numbering, held: Runs, at_hand: Runs, sequence: int) -> Ints:
    """`x` are the slices of the `held` queries, and `sequence` the tokens of one of the batch."""
    heights = x.q1 - x.q0
    query, x = expand_runs(x.q0, heights), x.take(np.arange(x.size).repeat(heights))
    start, stop = np.maximum(x.k0, query + x.lo), np.minimum(x.k1, query + x.hi + 1)
    row, first = held.before(query), numbering.before(start)
    position, length = numbering.next_key(start) % sequence, numbering.before(stop) - first
    columns = position, at_hand.before(first), length
    order = np.lexsort((start, row))
    order = order[length[order] > 0]
    counts = np.bincount(row[order], minlength=held.count)
    table = np.zeros((len(Seen._fields), max(counts.max(), 1), held.count), np.int32)
    table[1:, expand_runs(0 * counts, counts), row[order]] = np.array(columns)[:, order]
    seen = Seen(*table)
    seen.order[:] = seen.length.cumsum(0) - seen.length
    return table


def keys_for(
    slices: Slices, numbering: Numbering, layout: Ownership, rank: int, sequence: int
) -> Keys:
    chunks, owners = layout.chunks
    pieces, chunk = slices.of_queries(chunks)
    bounds = numbering.before(chunks.row)
    (has_keys,) = np.diff(bounds).nonzero()
    key_chunks = Runs(bounds[has_keys], bounds[has_keys + 1])
    holders = Ownership.of_runs(key_chunks, owners[has_keys], layout.size)

    needs = Needs.union(owners[chunk], numbering.before(pieces.k0), numbering.before(pieces.k1))
    others = [peer for peer in range(layout.size) if peer != rank]
    route, arriving = route_between(*shares_for(needs, holders, rank), others, others, [rank])
    at_hand = Runs(needs.start[needs.rank == rank], needs.stop[needs.rank == rank])

    held, tokens = layout.runs(rank), layout.indices(rank)
    table = _seen(pieces.where(owners[chunk] == rank), numbering, held, at_hand, sequence)
    own = None if numbering.pool == 1 else np.flatnonzero(numbering.next_key(tokens) == tokens)
    slots = Rows(at_hand.before(arriving.start), arriving.length)
    return Keys(numbering.pool, table, own, route, needs.are_local(holders), slots)
