"""Deal a pack's whole documents to teams of ranks, with equal tokens and about equal work.

A relayout by heads repeats a K/V head for each rank that has one of its query heads. Within a team
there are fewer such ranks, and a team of one repeats nothing.
"""

from functools import lru_cache

import numpy as np

from ..indexing import Ints
from ..problem import Problem
from .grouping import longest_first
from .subsets import Subsets, candidates_among

# Every way to deal this many of the longest documents is tried. The first always goes left.
_SEARCHED = 10
_DEALS = (2 * np.arange(1 << _SEARCHED - 1)[:, None] + 1) >> np.arange(_SEARCHED) & 1
_GOLDEN_RATIO = 1.618034


def _left_half(rooms: Ints, work: Ints) -> np.ndarray | None:
    """Marks documents with exactly half the tokens. Long ones balance work, and short ones tokens.

    Equal tokens keep messages and saved tensors the same size on every rank and for every pack.
    """
    rooms = rooms // np.gcd.reduce(rooms)
    count, (half, odd) = len(rooms), divmod(int(rooms.sum()), 2)
    searched = min(count, _SEARCHED)
    deals, candidates = _DEALS[: 1 << searched - 1, :searched], candidates_among(searched, count)
    is_left = np.arange(count) >= searched
    is_left[candidates] = False
    is_left[is_left.nonzero()[0][::2]] = False  # Those between are dealt in turn.
    # Early candidates are taken first, so every start of the list must have a fair mix of lengths.
    candidates = candidates[(np.arange(len(candidates)) * _GOLDEN_RATIO % 1).argsort()]
    subsets = Subsets(rooms[candidates])
    missing = half - rooms[is_left].sum() - deals @ rooms[:searched]
    possible = subsets.can_make(missing)
    if odd or not possible.any():
        return None
    work_per_room = work[candidates].sum() / max(1, rooms[candidates].sum())
    expected = work[is_left].sum() + deals @ work[:searched] + missing * work_per_room
    best = np.where(possible, np.abs(expected - work.sum() / 2), np.inf).argmin()
    is_left[:searched] = deals[best]
    is_left[candidates[subsets.making(int(missing[best])) or []]] = True
    return is_left


@lru_cache(maxsize=16)
def teams_of(problem: Problem, count: int) -> list[Ints] | None:
    """Each team's documents, longest first, if there is such a deal. `count` is a power of two."""
    if count == 1:
        return [longest_first(problem.queries)]
    larger, teams = teams_of(problem, count // 2), list[Ints]()
    rooms, work = problem.queries.rooms, problem.queries.lengths * problem.reach
    for team in larger or ():
        is_left = _left_half(rooms[team], work[team])
        if is_left is None:
            return None
        teams += team[is_left], team[~is_left]
    return teams or None
