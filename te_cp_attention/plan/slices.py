"""Who sees whom, and how that looks from the rows of one rank.

A causal document at 8:20 is the slice of the queries 8:20 and the keys 8:20, with `hi = 0`. For a
rank that holds only 16:20, it is the rows 0:4 and the keys 8:20, with `hi = 16`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .runs import Bools, Ints, Runs, expand_runs

UNBOUNDED = 1 << 40


class Slices(NamedTuple):
    """Rectangles of queries `q0:q1` and keys `k0:k1`, cut by `lo <= key - query <= hi`.

    No two overlap. All methods take and return *trimmed* slices, but for `trimmed` itself.
    """

    q0: Ints
    q1: Ints
    k0: Ints
    k1: Ints
    lo: Ints
    hi: Ints
    document: Ints

    @staticmethod
    def of(*columns: Ints | int) -> "Slices":
        """Trimmed, from columns of which some may be one number for all."""
        return Slices(*np.broadcast_arrays(*columns)).trimmed()

    @staticmethod
    def union(parts: Sequence["Slices"]) -> "Slices":
        """Of parts that do not overlap, in the order of their documents."""
        x = Slices(*map(np.concatenate, zip(*parts, strict=True)))
        return x.take(x.document.argsort(kind="stable"))

    @property
    def size(self) -> int:
        return len(self.q0)

    def take(self, at: Ints | slice) -> "Slices":
        return Slices(*[column[at] for column in self])

    def where(self, keep: Bools) -> "Slices":
        return self if keep.all() else self.take(keep.nonzero()[0])

    def trimmed(self) -> "Slices":
        """With every bound tight, so that each row and each key has a visible pair."""
        q0, q1 = np.maximum(self.q0, self.k0 - self.hi), np.minimum(self.q1, self.k1 - self.lo)
        k0, k1 = np.maximum(self.k0, q0 + self.lo), np.minimum(self.k1, q1 + self.hi)
        lo, hi = np.maximum(self.lo, k0 + 1 - q1), np.minimum(self.hi, k1 - 1 - q0)
        keep = (q1 > q0) & (k1 > k0) & (lo <= hi)
        return Slices(q0, q1, k0, k1, lo, hi, self.document).where(keep)

    def with_rows(self, q0: Ints, q1: Ints) -> "Slices":
        return Slices(q0, q1, *self[2:]).trimmed()

    def shifted(self, rows: Ints | int, keys: Ints | int) -> "Slices":
        q0, q1, k0, k1, lo, hi, document = self
        lead = keys - rows
        return Slices(q0 + rows, q1 + rows, k0 + keys, k1 + keys, lo + lead, hi + lead, document)

    @property
    def shared_keys(self) -> tuple[Ints, Ints]:
        """The last row's first key and the first row's stop. Beyond them lie the *fringes*."""
        return self.q1 - 1 + self.lo, self.q0 + 1 + self.hi

    @property
    def pairs(self) -> Ints:
        first, stop = self.shared_keys
        left, right = first - self.k0, self.k1 - stop
        hidden = (left * (left + 1) + right * (right + 1)) // 2
        return (self.q1 - self.q0) * (self.k1 - self.k0) - hidden

    @property
    def has_window(self) -> bool:
        """Whether a slice is cut on both sides. Other cuts become causal calls."""
        first, stop = self.shared_keys
        return bool(((first > self.k0) & (stop < self.k1)).any())

    def hull(self) -> "Slices":
        """With ascending and distinct rows, each of which sees from its first key to its last."""
        edges = np.union1d(self.q0, self.q1)
        which, at, q0, q1 = Runs(edges[:-1], edges[1:]).meeting(self.q0, self.q1)
        x = self.take(which).with_rows(q0, q1).take(at.argsort())
        (firsts,) = np.diff(x.q0, prepend=-1).nonzero()
        ends = (np.minimum, np.maximum) * 3 + (np.minimum,)
        return Slices(*[end.reduceat(column, firsts) for end, column in zip(ends, x, strict=True)])

    def of_queries(self, held: Runs) -> tuple["Slices", Ints]:
        """The pieces whose queries are `held`, numbered as its rows; and the run of each."""
        which, run, q0, q1 = held.meeting(self.q0, self.q1)
        pieces = self.take(which).with_rows(q0, q1)
        return pieces.shifted((held.row[:-1] - held.start)[run], 0), run

    def of_keys(self, held: Runs) -> "Slices":
        """The parts whose keys are `held`, numbered as its rows.

        An edge of a band stays a diagonal if its whole fringe is held, and vanishes if none of it
        is. Otherwise it would be a staircase, so the rows are first cut at its corners.
        """
        k0, k1 = held.before(self.k0), held.before(self.k1)
        (at,) = (k1 > k0).nonzero()
        x, k0, k1 = (self, k0, k1) if len(at) == self.size else (self.take(at), k0[at], k1[at])
        first, stop = x.shared_keys
        left, right = first - x.k0, x.k1 - stop
        held_left = held.before(first) - k0 if left.any() else left
        held_right = k1 - held.before(stop) if right.any() else right
        if (held_left * (left - held_left) + held_right * (right - held_right)).any():
            return x._cut_at_corners(held).of_keys(held)
        lo, hi = k0 + held_left + 1 - x.q1, k1 - held_right - 1 - x.q0
        return Slices(x.q0, x.q1, k0, k1, lo, hi, x.document).trimmed()

    def _cut_at_corners(self, held: Runs) -> "Slices":
        edges, number = np.union1d(held.start, held.stop), np.arange(self.size)
        first, stop = self.shared_keys
        owners, rows = [number, number], [self.q0, self.q1]
        for begin, end, lead in (self.k0, first, self.lo), (stop, self.k1, self.hi):
            at = edges.searchsorted(begin, "right")
            counts = np.maximum(edges.searchsorted(end) - at, 0)
            owners.append(number.repeat(counts))
            rows.append(edges[expand_runs(at, counts)] - lead[owners[-1]])
        owner, row = np.divmod(
            np.unique(np.concatenate(owners) << 32 | np.concatenate(rows)), 1 << 32
        )
        (at,) = (owner[1:] == owner[:-1]).nonzero()
        return self.take(owner[at]).with_rows(row[at], row[at + 1])

    def joined(self) -> "Slices":
        """With neighbours that lie one below the other, and form one slice, made one."""
        fits = (self.q1[:-1] == self.q0[1:]) & (self.document[:-1] == self.document[1:])
        if not fits.any():
            return self
        above, below = self.take(slice(None, -1)), self.take(slice(1, None))
        both = _spanning(above, below)
        fits &= _is_part(above, both) & _is_part(below, both)
        if (fits[1:] & fits[:-1]).any():  # Each link of a longer chain may fit, and the whole not.
            chain = np.append(0, np.cumsum(~fits))
            broken = chain[~_is_part(self, self._chains(fits).take(chain))]
            fits &= ~np.isin(chain[1:], broken)
        return self._chains(fits) if fits.any() else self

    def _chains(self, linked: Bools) -> "Slices":
        (ends,) = (~linked).nonzero()
        first, last = np.append(0, ends + 1), np.append(ends, self.size - 1)
        return Slices(
            *[
                column[at]
                for column, at in zip(self, (first, last) * 2 + (last, first, first), strict=True)
            ]
        )


def _spanning(top: Slices, bottom: Slices) -> Slices:
    return Slices(top.q0, bottom.q1, top.k0, bottom.k1, bottom.lo, top.hi, top.document)


def _is_part(part: Slices, whole: Slices) -> Bools:
    """Whether `whole` is `part` in the rows of `part`."""
    return (
        (np.maximum(whole.k0, part.q0 + whole.lo) == part.k0)
        & (np.minimum(whole.k1, part.q1 + whole.hi) == part.k1)
        & (np.maximum(whole.lo, part.k0 + 1 - part.q1) == part.lo)
        & (np.minimum(whole.hi, part.k1 - 1 - part.q0) == part.hi)
    )
