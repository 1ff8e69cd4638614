"""How a recurrence runs on a rank's rows: by passing states between pieces, or by trading heads.

A *piece* is a run of one document on one rank, and a *link* joins a piece to the next. Let rank 0
hold the tokens 0:3 and 9:12 of a document, and rank 1 hold 3:9. That makes three pieces and two
links. At the first link the piece 0:3 *gives* its last state, and the piece 3:9 *takes* it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .problem import Side
from .routes import Route, by_rank
from .runs import Bools, Ints, Rows, Runs, exclusive_sum, expand_runs
from .waves import AllToAll, route_to_heads, split_heads

CHUNK = 64  # rows; kernels cut each piece into such chunks, from its start
STATES, HEADS = "states", "heads"
STRATEGIES = "auto", STATES, HEADS


class Sizes(NamedTuple):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    element_size: int
    is_delta_rule: bool
    decays_by_channel: bool

    @property
    def summary_rows(self) -> int:
        """A state has a row for each value. The map of a piece follows, or only its diagonal."""
        return self.value_dim + (self.key_dim if self.is_delta_rule else 1)

    def bytes_of_states(self, giving: Ints, taking: Ints) -> Ints:
        """For a rank with so many of each kind of piece, in forward and backward."""
        rows = giving * (self.summary_rows + self.value_dim) + taking * 2 * self.value_dim
        return 4 * self.heads * self.key_dim * rows

    @property
    def bytes_of_a_traded_row(self) -> int:
        """The operands and the output, and their gradients."""
        vectors = 2 * (self.key_heads * self.key_dim + self.heads * self.value_dim)
        gates = self.is_delta_rule + (self.key_dim if self.decays_by_channel else 1)
        return 2 * (self.element_size * vectors + 4 * self.heads * gates)


class Jobs(NamedTuple):
    """Tables of pieces for one direction of the chain, with the columns of `Pieces.table`."""

    summarized: Ints  # Another piece waits for them.
    free: Ints  # They start from zeros.
    waiting: Ints


@dataclass(frozen=True, eq=False)
class Pieces:
    """Those of one rank. A *slot* numbers a piece among the rank's takers or givers, or is -1."""

    runs: Runs  # in rows
    rows: int  # with padding
    taking_slot: Ints
    giving_slot: Ints

    @staticmethod
    def of(runs: Runs, rows: int, takes: Bools, gives: Bools) -> "Pieces":
        return Pieces(runs, rows, *(np.where(x, x.cumsum() - 1, -1) for x in (takes, gives)))

    @staticmethod
    def whole(runs: Runs, rows: int) -> "Pieces":
        never = np.zeros(len(runs.start), bool)
        return Pieces.of(runs, rows, never, never)

    @cached_property
    def _first_chunks(self) -> Ints:
        return exclusive_sum(-(-self.runs.length // CHUNK))

    @property
    def chunk_count(self) -> int:
        return int(self._first_chunks[-1])

    @cached_property
    def table(self) -> Ints:
        """For each piece: its first row, its rows, its first chunk, and its two slots.

        The longest come first, since a GPU starts them in order.
        """
        columns = self.runs.start, self.runs.length, self._first_chunks[:-1]
        table = np.stack([*columns, self.taking_slot, self.giving_slot], 1).astype(np.int32)
        return table[(-self.runs.length).argsort(kind="stable")]

    @cached_property
    def jobs(self) -> tuple[Jobs, Jobs]:
        """Forward and backward. Gradients of states flow from the takers to the givers."""
        table, (takes, gives) = self.table, self.table[:, 3:].T >= 0
        takers, givers = table[takes], table[gives]
        return Jobs(givers, table[~takes], takers), Jobs(takers, table[~gives], givers)

    @cached_property
    def _chunks(self) -> tuple[Ints, Ints]:
        """The piece of each chunk, and its number in that piece."""
        counts = np.diff(self._first_chunks)
        return np.arange(len(counts)).repeat(counts), expand_runs(0 * counts, counts)

    @cached_property
    def chunks(self) -> Ints:
        """For each chunk: its first row, and the row after its last."""
        piece, number = self._chunks
        start = self.runs.start[piece] + CHUNK * number
        stop = np.minimum(start + CHUNK, self.runs.stop[piece])
        return np.stack([start, stop], 1).astype(np.int32)

    @cached_property
    def as_sequences(self) -> tuple[Ints, Ints]:
        """The offsets of sequences that cover all rows; and each chunk's sequence and number.

        Padding makes sequences of its own, which have no chunks.
        """
        offsets, (piece, number) = _bounds_of(self.runs, self.rows), self._chunks
        sequence = offsets.searchsorted(self.runs.start)[piece]
        return offsets.astype(np.int32), np.stack([sequence, number], 1).astype(np.int32)


def _bounds_of(runs: Runs, count: int) -> Ints:
    return np.unique(np.concatenate([[0, count], runs.start, runs.stop]))


class End(NamedTuple):
    """The givers or the takers of all links, as the scan reaches them.

    A rank's message has a row for each head and slot, heads first. With 2 slots, a rank that scans
    the heads 3 and 4 gets its rows 6:10, and finds slot 1 at their places 1 and 3.
    """

    route: Route  # Its own share is small, so it is not kept out of the transport.
    slots: int  # of this rank
    places: Ints  # [links, 2]: where a link's first head arrives, and the step to its next head


class Relay(NamedTuple):
    """Each rank scans some heads of every split document."""

    givers: End
    takers: End
    documents: Ints  # where the links of each begin, and their number
    heads: int  # that this rank scans


def _end_of(owner: Ints, heads: list[int], rank: int) -> End:
    """`owner` is the rank at this end of each link, and `heads` are those that each rank scans."""
    counts = np.bincount(owner, minlength=len(heads))
    first, own = exclusive_sum(counts), int(counts[rank])
    slot = by_rank(owner).argsort() - first[owner]
    places = np.stack([heads[rank] * first[owner] + slot, counts[owner]], 1).astype(np.int32)
    sent, received = [own * count for count in heads], (heads[rank] * counts).tolist()
    return End(Route(Rows.range(0, sum(sent)), sent, received), own, places)


def relay_for(owner: Ints, takes: Bools, heads: int, size: int, rank: int) -> Relay:
    """For all ranks' pieces, in the order of the tokens."""
    (taker,) = takes.nonzero()
    shares = np.diff(np.arange(size + 1) * heads // size).tolist()
    documents = np.append((~takes[taker - 1]).nonzero()[0], len(taker)).astype(np.int32)
    ends = (_end_of(owner[pieces], shares, rank) for pieces in (taker - 1, taker))
    return Relay(next(ends), next(ends), documents, shares[rank])


class Trade(NamedTuple):
    """As in Ulysses, a rank gets all documents, end to end, for some of the heads."""

    keys: AllToAll
    values: AllToAll


def _trade_for(documents: Runs, layout: Ownership, rank: int, sizes: Sizes) -> Trade:
    offsets = _bounds_of(documents, layout.tokens)
    chosen = offsets.searchsorted(documents.start)
    way = route_to_heads(Side(offsets, layout), chosen, rank, layout.size)
    values, keys = split_heads(sizes.heads, sizes.key_heads, layout.size)
    return Trade(*(AllToAll(*way, split, range(split.slots), rank) for split in (keys, values)))


class Recurrence(NamedTuple):
    """Without a split document it has neither a relay nor a trade, and sends nothing."""

    pieces: Pieces  # after the trade, if there is one
    padding: Ints  # this rank's rows that are in no document
    relay: Relay | None = None
    trade: Trade | None = None


def plan_recurrence(
    documents: Runs, layout: Ownership, rank: int, sizes: Sizes, strategy: str
) -> Recurrence:
    """`documents` are the real tokens, and none is empty."""
    (chunks, owners), size, rows = layout.chunks, layout.size, layout.tokens // layout.size
    document, chunk, start, stop = chunks.meeting(documents.start, documents.stop)
    owner, takes = owners[chunk], np.diff(document, prepend=-1) == 0
    # Neighbouring chunks of one rank, as in the middle of a zigzag, make one piece.
    begins = ~takes | (np.diff(owner, prepend=-1) != 0)
    start, stop = start[begins], stop[np.roll(begins, -1)]
    owner, takes = owner[begins], takes[begins]
    gives, is_own = np.roll(takes, -1), owner == rank

    held = layout.runs(rank)
    own = Runs(held.before(start[is_own]), held.before(stop[is_own]))
    padding = own.gaps(rows).astype(np.int64)
    if not takes.any():
        return Recurrence(Pieces.whole(own, rows), padding)
    if strategy == "auto":
        counts = (np.bincount(owner[x], minlength=size) for x in (gives, takes))
        states_weigh = sizes.bytes_of_states(*counts).max()
        strategy = HEADS if states_weigh > rows * sizes.bytes_of_a_traded_row else STATES
    if strategy == HEADS:
        end_to_end = Pieces.whole(Runs(documents.row[:-1], documents.row[1:]), documents.count)
        return Recurrence(end_to_end, padding, trade=_trade_for(documents, layout, rank, sizes))
    pieces = Pieces.of(own, rows, takes[is_own], gives[is_own])
    return Recurrence(pieces, padding, relay_for(owner, takes, sizes.heads, size, rank))
