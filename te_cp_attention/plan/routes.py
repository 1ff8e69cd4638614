"""Which rows travel between which ranks, when each rank needs some of the others' tokens.

Let rank 0 hold the tokens 0:2 and 6:8, and rank 1 hold 2:6. If rank 0 needs 2:3 and rank 1 needs
0:2 and 6:7, then rank 0 sends its rows 0, 1 and 2, and receives one row, which is token 2.
"""

from typing import NamedTuple

import numpy as np

from .runs import Bools, Ints, Rows, Runs, expand_runs
from .stripes import Stripes


class Route(NamedTuple):
    """This rank's part in one all-to-all. Gradients return along its transpose."""

    rows: Rows  # the local ones that go, grouped by destination
    sent: list[int]  # by rank
    received: list[int]
    order: Rows | None = None  # where the arrived rows belong, if they are sorted


class Needs(NamedTuple):
    """Every rank's runs of tokens, in the order of the ranks and then of the tokens."""

    rank: Ints
    start: Ints
    stop: Ints


class Transfers(NamedTuple):
    """Runs that go to other ranks, or come from them, in the order of the message."""

    peer: Ints
    start: Ints  # a local row if it goes, and a global position if it comes
    length: Ints

    def among(self, is_peer: Bools) -> "Transfers":
        kept = is_peer[self.peer]
        return Transfers(self.peer[kept], self.start[kept], self.length[kept])

    def rows_by_rank(self, size: int) -> list[int]:
        return np.bincount(self.peer, self.length, size).astype(int).tolist()


def transfers_for(needs: Needs, layout: Stripes, rank: int) -> tuple[Transfers, Transfers]:
    """What `rank` gives and what it gets. Both include what it needs of its own tokens."""
    own = layout.runs(rank)
    need, _, start, stop = own.meeting(needs.start, needs.stop)
    going = Transfers(needs.rank[need], own.before(start), stop - start)

    chunks, owners = layout.chunks
    is_mine = needs.rank == rank
    _, chunk, start, stop = chunks.meeting(needs.start[is_mine], needs.stop[is_mine])
    by_sender = owners[chunk].argsort(kind="stable")
    coming = Transfers(owners[chunk][by_sender], start[by_sender], (stop - start)[by_sender])
    return going, coming


def route_of(going: Transfers, coming: Transfers, size: int) -> Route:
    rows = Rows.of(going.start, going.length)
    return Route(rows, going.rows_by_rank(size), coming.rows_by_rank(size))


class Shift(NamedTuple):
    """How each row gets another token of its document."""

    route: Route | None  # None if no rank needs a row of another
    sources: Ints  # for each row, among: this rank's rows, those that arrive, and one of filling


def shift_for(documents: Runs, by: int, layout: Stripes, rank: int) -> Shift:
    """`documents` are the real tokens. With `by=1`, those in 0:5 give the rows 0:4 a successor."""
    size, (chunks, owners) = layout.size, layout.chunks
    served = documents.start + max(-by, 0), documents.stop - max(by, 0)
    _, chunk, start, stop = chunks.meeting(served[0], np.maximum(*served))
    by_rank = owners[chunk].argsort(kind="stable")
    needs = Needs(owners[chunk][by_rank], start[by_rank] + by, stop[by_rank] + by)

    is_other = np.arange(size) != rank
    going, coming = (each.among(is_other) for each in transfers_for(needs, layout, rank))
    need, chunk, _, _ = chunks.meeting(needs.start, needs.stop)
    is_local = (needs.rank[need] == owners[chunk]).all()

    own, is_mine = layout.indices(rank), needs.rank == rank
    at_hand = np.concatenate([own, expand_runs(coming.start, coming.length)])
    wanted = expand_runs(needs.start[is_mine], (needs.stop - needs.start)[is_mine])
    in_order = at_hand.argsort(kind="stable")
    sources = np.full(len(own), len(at_hand))
    sources[own.searchsorted(wanted - by)] = in_order[at_hand.searchsorted(wanted, sorter=in_order)]
    return Shift(None if is_local else route_of(going, coming, size), sources)
