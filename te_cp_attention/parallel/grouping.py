"""Order a pack's documents for the kernel, and divide them among the waves of a relayout."""

from itertools import pairwise

import numpy as np

from ..indexing import Ints, exclusive_sum
from ..problem import Documents

# Of the tokens, in the second of two waves. Its short documents must hide the first one's return.
SECOND_WAVE_SHARE = 3 / 8
_MOST_CANDIDATES = 64


def _subset_with_sum(values: list[int], total: int) -> list[int] | None:
    """The places of some `values` that add up to `total`, as early in the list as can be."""
    reachable = [1]  # Bit n of entry i is set if the first i values can make n.
    for value in values:
        reachable.append(reachable[-1] | reachable[-1] << value)
    if not reachable[-1] >> total & 1:
        return None
    places = []
    for place in reversed(range(len(values))):
        if not reachable[place] >> total & 1:
            places.append(place)
            total -= values[place]
    return places


def _exact_tail(rooms: Ints, share: float) -> np.ndarray | None:
    """Marks late documents that hold exactly `share` of the tokens, if some do."""
    rooms = rooms // np.gcd.reduce(rooms)
    after = np.cumsum(rooms[::-1])[::-1]
    wanted = int(after[0] * share)
    first = max(0, int((after >= wanted).sum()) - 2)  # One document more than is enough.
    candidates = np.arange(first, len(rooms), -((first - len(rooms)) // _MOST_CANDIDATES))
    dropped = _subset_with_sum(rooms[candidates].tolist(), int(after[first]) - wanted)
    if dropped is None or wanted == 0:
        return None
    in_tail = np.arange(len(rooms)) >= first
    in_tail[candidates[dropped]] = False
    return in_tail


def document_groups(documents: Documents, waves: int) -> list[Ints]:
    """Longest first: kernels start sequences in order, so short ones fill the GPU at the end.

    Two waves have the same sizes for most packs, which lets those packs share an outline.
    """
    order = np.argsort(-documents.lengths, kind="stable")
    if waves == 1 or documents.tokens == 0:
        return [order]
    rooms = documents.rooms[order]
    in_tail = _exact_tail(rooms, SECOND_WAVE_SHARE) if waves == 2 else None
    if in_tail is not None:
        return [order[~in_tail], order[in_tail]]
    totals = exclusive_sum(rooms)
    shares = [1 - SECOND_WAVE_SHARE] if waves == 2 else np.arange(1, waves) / waves
    nearest = {int(np.abs(totals - share * totals[-1]).argmin()) for share in shares}
    cuts = sorted(cut for cut in nearest if 0 < totals[cut] < totals[-1])
    return [order[first:stop] for first, stop in pairwise([0, *cuts, None])]
