"""Order a pack's documents for the kernel, and divide them among the waves of a relayout."""

from itertools import pairwise

import numpy as np

from ..indexing import Ints, exclusive_sum
from ..problem import Documents
from .subsets import Subsets, candidates_among

# Of the tokens, in the second of two waves. Its short documents must hide the first one's return.
SECOND_WAVE_SHARE = 3 / 8


def longest_first(documents: Documents) -> Ints:
    """Kernels start sequences in order, so the short ones then fill the GPU at the end."""
    return np.argsort(-documents.lengths, kind="stable")


def _exact_tail(rooms: Ints) -> np.ndarray | None:
    """Marks late documents that hold exactly the second wave's share of the tokens, if some do."""
    rooms = rooms // np.gcd.reduce(rooms)
    after = np.cumsum(rooms[::-1])[::-1]
    wanted = int(after[0] * SECOND_WAVE_SHARE)
    first = max(0, int((after >= wanted).sum()) - 2)  # One document more than is enough.
    candidates = candidates_among(first, len(rooms))
    dropped = Subsets(rooms[candidates]).making(int(after[first]) - wanted)
    if dropped is None or wanted == 0:
        return None
    in_tail = np.arange(len(rooms)) >= first
    in_tail[candidates[dropped]] = False
    return in_tail


def document_groups(documents: Documents, waves: int) -> list[Ints]:
    """Two waves have the same sizes for most packs, which lets those packs share an outline."""
    order = longest_first(documents)
    if waves == 1 or documents.tokens == 0:
        return [order]
    rooms = documents.rooms[order]
    in_tail = _exact_tail(rooms) if waves == 2 else None
    if in_tail is not None:
        return [order[~in_tail], order[in_tail]]
    totals = exclusive_sum(rooms)
    shares = [1 - SECOND_WAVE_SHARE] if waves == 2 else np.arange(1, waves) / waves
    nearest = {int(np.abs(totals - share * totals[-1]).argmin()) for share in shares}
    cuts = sorted(cut for cut in nearest if 0 < totals[cut] < totals[-1])
    return [order[first:stop] for first, stop in pairwise([0, *cuts, None])]
