"""Which rows travel between which ranks, when each rank needs some of the others' tokens.

Let rank 0 hold the tokens 0:2 and 6:8, and rank 1 hold 2:6. If rank 0 needs 2:3 and rank 1 needs
0:2 and 6:7, then rank 0 sends its rows 0, 1 and 2, and receives one row, which is token 2.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .runs import Ints, Rows, Runs, exclusive_sum, expand_runs


class Route(NamedTuple):
    """This rank's part in one all-to-all. Gradients return along its transpose.

    Rows that the rank has for itself are `kept` out of the transport, which copies slowly. They
    come last among those that go, and first among those that arrive.
    """

    rows: Rows  # the local ones that go, grouped by destination
    sent: list[int]  # by rank, with 0 for its own
    received: list[int]
    kept: int = 0

    @property
    def leaving(self) -> int:
        return sum(self.sent) + self.kept

    @property
    def arriving(self) -> int:
        return self.kept + sum(self.received)


class Needs(NamedTuple):
    """Every rank's runs of tokens, in the order of the ranks and then of the tokens."""

    rank: Ints
    start: Ints
    stop: Ints

    @staticmethod
    def union(rank: Ints, start: Ints, stop: Ints) -> "Needs":
        """Of intervals in any order, which may be empty."""
        # With the ranks' tokens laid far apart on one line, a single union serves them all.
        apart, is_any = int(stop.max(initial=0)) + 1, stop > start
        line = apart * rank.astype(np.int64)
        union = Runs.union((line + start)[is_any], (line + stop)[is_any])
        return Needs(union.start // apart, union.start % apart, union.stop % apart)

    def are_local(self, layout: Ownership) -> bool:
        """Whether every rank holds all that it needs."""
        chunks, owners = layout.chunks
        need, chunk, _, _ = chunks.meeting(self.start, self.stop)
        return bool((self.rank[need] == owners[chunk]).all())


def by_rank(ranks: Ints) -> Ints:
    """The stable order. In 16 bits NumPy finds it by counting, which is several times as fast."""
    return ranks.astype(np.int16).argsort(kind="stable")


class Shares(NamedTuple):
    """Runs that go to each rank, or come from it, in the order of the ranks."""

    first: Ints  # [ranks + 1]: where each rank's runs begin
    start: Ints  # a local row if it goes, and a global position if it comes
    length: Ints
    rows: list[int]  # by rank

    @staticmethod
    def of(peer: Ints, start: Ints, length: Ints, size: int) -> "Shares":
        first = peer.searchsorted(np.arange(size + 1))
        totals = exclusive_sum(length)[first]
        return Shares(first, start, length, (totals[1:] - totals[:-1]).tolist())

    def runs_of(self, peers: Sequence[int]) -> Rows:
        at = np.array(peers, int)
        runs = expand_runs(self.first[at], self.first[at + 1] - self.first[at])
        return Rows(self.start[runs], self.length[runs])

    def rows_of(self, peers: Sequence[int]) -> list[int]:
        """By rank, with 0 for the others."""
        counts = [0] * len(self.rows)
        for peer in peers:
            counts[peer] = self.rows[peer]
        return counts


def shares_for(needs: Needs, layout: Ownership, rank: int) -> tuple[Shares, Shares]:
    """What `rank` gives and what it gets. Both include what it needs of its own tokens."""
    own = layout.runs(rank)
    need, run, start, stop = own.meeting(needs.start, needs.stop)
    row = start + (own.row[:-1] - own.start)[run]
    going = Shares.of(needs.rank[need], row, stop - start, layout.size)

    chunks, owners = layout.chunks
    mine = slice(*needs.rank.searchsorted([rank, rank + 1]))
    _, chunk, start, stop = chunks.meeting(needs.start[mine], needs.stop[mine])
    order = by_rank(owners[chunk])
    return going, Shares.of(owners[chunk][order], start[order], (stop - start)[order], layout.size)


def route_between(
    going: Shares, coming: Shares, takers: list[int], givers: list[int], own: Sequence[int] = ()
) -> tuple[Route, Rows]:
    """With the global positions of what arrives. `own` is this rank, if it serves itself too."""
    counts = going.rows_of(takers), coming.rows_of(givers), sum(going.rows_of(own))
    return Route(going.runs_of([*takers, *own]), *counts), coming.runs_of([*own, *givers])


class Shift(NamedTuple):
    """How each row gets other tokens of its document."""

    route: Route | None  # None if no rank needs a row of another
    # [distances, rows], among: this rank's rows, those that arrive, and one of filling
    sources: Ints


def _needs_of_shifts(documents: Runs, by: Ints, layout: Ownership) -> Needs:
    """The tokens that lie beyond the chunk of the row that reads them."""
    (chunks, owners), ahead = layout.chunks, by[:, None]
    start, stop = documents.start + np.maximum(-ahead, 0), documents.stop - np.maximum(ahead, 0)
    which, chunk, start, stop = chunks.meeting(start.ravel(), np.maximum(start, stop).ravel())
    ahead = by.repeat(len(documents.start))[which]
    start = np.where(ahead < 0, start + ahead, np.maximum(start + ahead, chunks.stop[chunk]))
    stop = np.where(ahead < 0, np.minimum(stop + ahead, chunks.start[chunk]), stop + ahead)
    return Needs.union(owners[chunk], start, stop)


def _sources(documents: Runs, by: Ints, layout: Ownership, rank: int, arriving: Ints) -> Ints:
    """Most rows read a row just as far away. Only those near the edge of a run have to search."""
    held, own = layout.runs(rank), layout.indices(rank)
    document, run, start, stop = held.meeting(documents.start, documents.stop)
    first, length = start + (held.row[:-1] - held.start)[run], stop - start
    nothing, ahead = len(own) + len(arriving), by[:, None]
    sources = np.arange(len(own), dtype=np.int32) + ahead.astype(np.int32)
    sources[:, Runs(first, first + length).gaps(len(own))] = nothing

    counts = np.minimum(np.abs(ahead), length)  # [distances, parts of documents]
    rows = expand_runs((first + (ahead > 0) * (length - counts)).ravel(), counts.ravel())
    distance, part = np.divmod(np.arange(counts.size).repeat(counts.ravel()), max(len(first), 1))
    wanted, document = own[rows] + by[distance], document[part]
    is_there = (wanted >= documents.start[document]) & (wanted < documents.stop[document])
    at_hand, found = np.concatenate([own, arriving]), np.full(len(rows), nothing)
    in_order = at_hand.argsort(kind="stable")
    found[is_there] = in_order[at_hand.searchsorted(wanted[is_there], sorter=in_order)]
    sources[distance, rows] = found
    return sources


def shift_for(documents: Runs, distances: Sequence[int], layout: Ownership, rank: int) -> Shift:
    """`documents` are the real tokens. At a distance of 1, those in 0:5 give the rows 0:4 one."""
    by = np.array(distances)
    needs = _needs_of_shifts(documents, by, layout)
    if needs.are_local(layout):
        return Shift(None, _sources(documents, by, layout, rank, by[:0]))
    others = [peer for peer in range(layout.size) if peer != rank]
    route, arriving = route_between(*shares_for(needs, layout, rank), others, others)
    return Shift(route, _sources(documents, by, layout, rank, arriving.index))
