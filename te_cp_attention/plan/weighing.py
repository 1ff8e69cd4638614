"""The balanced layout by a mask's real work, which is the pairs that each row sees.

Whole documents are dealt by their mean work, as in `balance.py`. That file also assumes that the
outermost rows of a document weigh its mean, which fails for padding and for trees. Take 100 causal
tokens and 100 of padding on two ranks: the outer half sees 1,275 pairs, and the inner half 3,775.
Such a document is dealt again among the same ranks, in *stretches* over which the work rises
evenly. Here those are the text and the padding, and each rank gets half of both.

In sparse attention a row pays in full for at most k keys, and an indexer's share for all of them.
"""

from typing import NamedTuple

import numpy as np

from .balance import BETWEEN_DOCUMENTS, Tolerance, balanced, deal
from .ownership import Ownership
from .runs import Ints, Runs
from .slices import Slices

# For dealing within a document, which comes on top of what dealing the documents tolerates. Also
# for sparse attention, whose keys are so small that one more cut costs little.
_STRICT = Tolerance(heaviest_rank=102, heaviest_rest=101)
# Shorter stretches are joined, or a rank's rows would be scattered, and need keys from everywhere.
_STRETCHES_PER_RANK = 32
# Attending to a key, forward and backward, takes 60 times the arithmetic of scoring it, both in
# DeepSeek-V3.2 and in GLM-5.
_SCORES_PER_PAIR = 60


def _pairs_in(slices: Slices, runs: Runs) -> Ints:
    pieces, run = slices.of_queries(runs)
    pairs = np.zeros(len(runs.start), np.int64)
    np.add.at(pairs, run, pieces.pairs)
    return pairs


class _Work(NamedTuple):
    attended: Slices
    scored: Slices | None = None  # by an indexer

    @staticmethod
    def sparse(x: Slices, top_k: int) -> "_Work":
        """Only their number counts, so each row of a slice attends to its last k keys."""
        is_causal = x.shared_keys[1] < x.k1
        lo = np.where(is_causal, np.maximum(x.lo, x.hi - top_k + 1), x.lo)
        k0 = np.where(is_causal, x.k0, np.maximum(x.k0, x.k1 - top_k))
        return _Work(x._replace(lo=lo, k0=k0).trimmed(), x)

    def of(self, runs: Runs) -> Ints:
        scores = 0 if self.scored is None else _pairs_in(self.scored, runs)
        return _pairs_in(self.attended, runs) + scores // _SCORES_PER_PAIR


def _weights(work: _Work, bounds: Ints) -> Ints:
    """Between each two bounds: the length of a causal document whose rows see as many keys."""
    runs = Runs(bounds[:-1], bounds[1:])
    return np.maximum(2 * work.of(runs) // runs.length - 1, 0)


def _stretches(slices: Slices, offsets: Ints, shortest: int) -> Ints:
    """Their bounds. The work bends where a slice begins or ends, and where a window fills up."""
    x = slices
    corners = np.clip([x.k0 - x.lo, x.k1 - x.hi - 1], x.q0, x.q1 - 1)
    is_inside = (corners > x.q0) & (corners < x.q1 - 1)
    bends = np.unique(np.concatenate([offsets, x.q0, x.q1, corners[is_inside]]))
    is_long = np.diff(bends) >= shortest
    is_far_enough = np.diff(bends // shortest, prepend=-1) > 0
    is_kept = is_far_enough | np.append(is_long, True) | np.append(True, is_long)
    return np.union1d(bends[is_kept], offsets)


def _is_even(work: _Work, layout: Ownership, tolerance: Tolerance) -> bool:
    chunks, owners = layout.chunks
    loads = np.zeros(layout.size, np.int64)
    np.add.at(loads, owners, work.of(chunks))
    # Rounding a document's weight costs up to one more percent.
    return 100 * layout.size * int(loads.max()) <= (tolerance.heaviest_rank + 1) * int(loads.sum())


def _dealt_by_stretch(work: _Work, offsets: Ints, layout: Ownership) -> Ownership:
    """Every rank keeps its number of rows in each document."""
    chunks, owners = layout.chunks
    document, chunk, start, stop = chunks.meeting(offsets[:-1], offsets[1:])
    owner, rows = owners[chunk], stop - start
    is_whole = np.bincount(document)[document] == 1
    starts, takers = [start[is_whole]], [owner[is_whole]]

    shortest = max(1, layout.tokens // layout.size // _STRETCHES_PER_RANK)
    bounds = _stretches(work.attended, offsets, shortest)
    weights = _weights(work, bounds)
    for number in np.unique(document[~is_whole]):
        parts = slice(*document.searchsorted([number, number + 1]))
        ranks, place = np.unique(owner[parts], return_inverse=True)
        quotas = np.bincount(place, rows[parts]).astype(int).tolist()
        first, last = bounds.searchsorted(offsets[number : number + 2])
        found = deal(bounds[first : last + 1], weights[first:last], quotas, _STRICT)
        starts.append(found.start)
        takers.append(ranks[found.taker])
    start, taker = np.concatenate(starts), np.concatenate(takers)
    return Ownership.of_starts(start, taker, layout.tokens, layout.size)


def balanced_by_work(
    slices: Slices, offsets: Ints, size: int, top_k: int | None = None
) -> Ownership:
    """The total divides by `size`. With `top_k`, the work is that of sparse attention."""
    work, tolerance = _Work(slices), BETWEEN_DOCUMENTS
    if top_k is not None:
        work, tolerance = _Work.sparse(slices, top_k), _STRICT
    offsets = np.unique(offsets)
    layout = balanced(offsets, size, _weights(work, offsets), tolerance)
    return layout if _is_even(work, layout, tolerance) else _dealt_by_stretch(work, offsets, layout)
