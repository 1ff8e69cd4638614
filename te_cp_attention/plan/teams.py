"""Deal a pack's whole documents to teams of ranks, with equal tokens and about equal work.

A trade by heads repeats a K/V head for each rank that has one of its query heads. Within a team
there are fewer such ranks, and a team of one repeats nothing.
"""

import numpy as np

from .runs import Ints

# Every way to deal this many of the longest documents is tried. The first always goes left.
_SEARCHED = 10
_DEALS = (2 * np.arange(1 << _SEARCHED - 1)[:, None] + 1) >> np.arange(_SEARCHED) & 1
_GOLDEN_RATIO = 1.618034
_MOST_CANDIDATES = 48


def _candidates_among(first: int, stop: int) -> Ints:
    """Evenly spread places, few enough to search quickly and enough to make almost any total."""
    return np.arange(first, stop, max(1, -((first - stop) // _MOST_CANDIDATES)))


class _Subsets:
    """Which totals some of a few lengths can make."""

    def __init__(self, values: Ints) -> None:
        self._values: list[int] = values.tolist()
        self._totals = [1]  # Bit n of entry i is set if some of the first i values make n.
        for value in self._values:
            self._totals.append(self._totals[-1] | self._totals[-1] << value)

    def can_make(self, totals: Ints) -> np.ndarray:
        count = self._totals[-1].bit_length()
        packed = np.frombuffer(self._totals[-1].to_bytes(count // 8 + 1, "little"), np.uint8)
        bits = np.unpackbits(packed, bitorder="little").view(bool)
        return bits[np.where((totals >= 0) & (totals < count), totals, count)]

    def making(self, total: int) -> list[int] | None:
        """The places of the values, as early in the list as can be."""
        if not self._totals[-1] >> total & 1:
            return None
        places = []
        for place in reversed(range(len(self._values))):
            if not self._totals[place] >> total & 1:
                places.append(place)
                total -= self._values[place]
        return places


def _left_half(rooms: Ints, work: Ints) -> np.ndarray | None:
    """Marks documents with exactly half the tokens. Long ones balance work, and short ones tokens.

    Equal tokens keep messages and saved tensors the same size on every rank and for every pack.
    """
    rooms = rooms // np.gcd.reduce(rooms)
    count, (half, odd) = len(rooms), divmod(int(rooms.sum()), 2)
    searched = min(count, _SEARCHED)
    deals, candidates = _DEALS[: 1 << searched - 1, :searched], _candidates_among(searched, count)
    is_left = np.arange(count) >= searched
    is_left[candidates] = False
    is_left[is_left.nonzero()[0][::2]] = False  # Those between are dealt in turn.
    # Early candidates are taken first, so every start of the list must have a fair mix of lengths.
    candidates = candidates[(np.arange(len(candidates)) * _GOLDEN_RATIO % 1).argsort()]
    subsets = _Subsets(rooms[candidates])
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


def halved(teams: list[Ints], rooms: Ints, work: Ints) -> list[Ints] | None:
    """Twice as many teams, if there is such a deal. Each lists its documents longest first."""
    halves: list[Ints] = []
    for team in teams:
        is_left = _left_half(rooms[team], work[team])
        if is_left is None:
            return None
        halves += team[is_left], team[~is_left]
    return halves
