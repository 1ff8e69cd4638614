"""What the ranks would compute and fetch if queries stayed put. Every rank finds the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .problem import Problem
from .routes import Needs
from .runs import Bools, Ints, Runs
from .slices import Slices
from .stripes import Stripes

KERNEL_BLOCK = 128  # Kernels work on blocks of this many rows and keys.
# Up to this many chunks, beyond a few for each stretch, all ranks can be looked at at once.
MOST_CHUNKS = 2048


def work_of(x: Slices) -> np.ndarray:
    """For each slice, the pairs in the blocks that a kernel visits."""
    rows = x.q1 - x.q0
    return (rows + -rows % KERNEL_BLOCK) * (x.pairs / rows + KERNEL_BLOCK)


class Share(NamedTuple):
    """About what the busiest rank has, for one head. It sets prices, never what is sent."""

    work: float
    own_work: float  # of that, on its own keys
    fetched: float  # keys


class _Seen(NamedTuple):
    pieces: Slices
    owner: Ints  # of each piece
    needs: Runs  # of keys, with each rank's moved on by `rank * _SPAN`


_SPAN = 1 << 32


def _seen_from(slices: Slices, runs: Runs, owners: Ints) -> _Seen:
    pieces, run = slices.of_queries(runs)
    shift = owners[run] * _SPAN
    return _Seen(pieces, owners[run], Runs.union(pieces.k0 + shift, pieces.k1 + shift))


def _even_share(x: Slices, layout: Stripes) -> Share:
    """If each slice is dealt evenly to all ranks. A new pack waits for this, so it is a formula."""
    at, rows, keys = layout.bounds[1:-1].searchsorted(x.q0, "right"), x.q1 - x.q0, x.k1 - x.k0
    chunk, seen = layout.chunk[at], x.pairs / rows
    pieces = np.maximum(rows / (chunk * layout.size), 1)
    work = pieces * (chunk + -chunk % KERNEL_BLOCK) * (seen + KERNEL_BLOCK)
    own = np.minimum(work, pieces * (chunk + KERNEL_BLOCK) * chunk)
    fetched = np.minimum(keys * (1 - 1 / layout.size), pieces * (seen - 1))
    return Share(float(work.sum()), float(own.sum()), float(fetched @ (keys > chunk)))


@dataclass(frozen=True)
class Survey:
    problem: Problem

    @cached_property
    def is_exact(self) -> bool:
        layouts = self.problem.queries.layout, self.problem.keys.layout
        return all((x.ranks * x.passes - 4).sum() <= MOST_CHUNKS + x.size for x in layouts)

    @cached_property
    def _all(self) -> _Seen:
        return _seen_from(self.problem.slices, *self.problem.queries.layout.chunks)

    @property
    def _is_even(self) -> bool:
        """Whether each slice is likely to be dealt to all ranks alike."""
        layout = self.problem.queries.layout
        return layout.is_zigzag and self.problem.slices.size <= len(layout.first)

    @property
    def is_listed(self) -> bool:
        """Whether no two ranks are likely to be alike, so that `needs` is the quickest guide."""
        is_even = self._is_even and self.problem.keys.layout.is_zigzag
        return self.is_exact and self.problem.is_ragged and not is_even

    @property
    def keeps_documents_whole(self) -> bool:
        return self.is_listed and not self.problem.keys.layout.is_zigzag

    @cached_property
    def needs(self) -> Needs:
        """Of keys, a rank's own too."""
        rank, start = np.divmod(self._all.needs.start, _SPAN)
        return Needs(rank, start, start + self._all.needs.length)

    @cached_property
    def fetched(self) -> np.ndarray:
        """By each rank."""
        needs, (runs, owners) = self._all.needs, self.problem.keys.layout.chunks
        order, shift = owners.argsort(kind="stable"), owners * _SPAN
        held = Runs((runs.start + shift)[order], (runs.stop + shift)[order])
        foreign = needs.length - held.before(needs.stop) + held.before(needs.start)
        return np.bincount(self.needs.rank, foreign, self.problem.size)

    @cached_property
    def share(self) -> Share:
        layout = self.problem.queries.layout
        if not self.is_exact or (self.problem.packed and self._is_even and not self.is_listed):
            return _even_share(self.problem.slices, layout)
        pieces, owner, _ = self._all
        work, rows = work_of(pieces), pieces.q1 - pieces.q0
        own = np.minimum(work, (rows + KERNEL_BLOCK) * rows)
        whole, own = (np.bincount(owner, each, layout.size) for each in (work, own))
        at = self.fetched.argmax() if self.is_listed else whole.argmax()
        return Share(float(whole.max()), float(own[at]), float(self.fetched.max()))

    def fetches_at_most(self, keys: float) -> bool:
        """Whether that surely holds for every rank."""
        return self.is_exact and self.share.fetched <= 1.25 * keys and self.fetched.max() <= keys

    def _distances_of(self, needs: Runs) -> Bools:
        size, (needer, start) = self.problem.size, np.divmod(needs.start, _SPAN)
        which, least, greatest = self.problem.keys.layout.owners(start, start + needs.length)
        nearest, farthest = (needer[which] + size - owner for owner in (greatest, least))
        steps = np.bincount(nearest, None, 2 * size + 1) - np.bincount(
            farthest + 1, None, 2 * size + 1
        )
        found = steps.cumsum() > 0
        return found[:size] | found[size:-1]

    @cached_property
    def distances(self) -> list[int]:
        """Every `d` above 0 for which some rank needs keys from the rank `d` before it."""
        x, size = self.problem.slices, self.problem.size
        found = np.zeros(size, bool)
        for needs in self._all_needs() if x.size else ():
            found |= self._distances_of(needs)
            if found[1:].all():
                break
        return (found[1:].nonzero()[0] + 1).tolist()

    def _all_needs(self) -> Iterator[Runs]:
        """In parts. The longest slice alone often needs every distance, and is quick to ask."""
        x, layout = self.problem.slices, self.problem.queries.layout
        longest = x.take(np.argmax(x.q1 - x.q0, keepdims=True))
        turns = [(part, rank) for part in (longest, x) for rank in range(layout.size)]
        for part, rank in turns[:1] if self.is_exact else turns:
            runs = layout.runs(rank)
            yield _seen_from(part, runs, np.full(len(runs.start), rank)).needs
        if self.is_exact:
            yield self._all.needs
