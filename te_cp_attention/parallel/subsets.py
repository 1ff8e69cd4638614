"""Find some of a few lengths that add up to an exact total."""

import numpy as np

from ..indexing import Ints

_MOST_CANDIDATES = 48


def candidates_among(first: int, stop: int) -> Ints:
    """Evenly spread places, few enough to search quickly and enough to make almost any total."""
    return np.arange(first, stop, max(1, -((first - stop) // _MOST_CANDIDATES)))


class Subsets:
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
