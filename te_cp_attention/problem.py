"""One attention call as integers, in global token positions. Equal on all ranks."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .indexing import Ints, exclusive_sum

UNBOUNDED = 1 << 40


@dataclass(frozen=True)
class Documents:
    """The sequences of the queries or of the keys. Everything outside them is padding."""

    offsets: Ints = field(compare=False)  # [n + 1] bounds of each one's storage
    starts: Ints = field(compare=False)  # [n] where its first real token is stored
    lengths: Ints = field(compare=False)  # [n] real tokens
    fingerprint: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        joined = np.concatenate([self.offsets, self.starts, self.lengths], dtype=np.int64)
        object.__setattr__(self, "fingerprint", joined.tobytes())

    @property
    def count(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return int(self.offsets[-1])

    @property
    def rooms(self) -> Ints:
        """Stored tokens, with padding."""
        return self.offsets[1:] - self.offsets[:-1]

    def part(self, chosen: Ints) -> "Documents":
        """The `chosen` documents in that order, as a pack of their own."""
        offsets = exclusive_sum(self.rooms[chosen])
        starts = offsets[:-1] + (self.starts - self.offsets[:-1])[chosen]
        return Documents(offsets, starts, self.lengths[chosen])


@lru_cache(maxsize=256)
def one_document(length: int) -> Documents:
    return Documents(np.array([0, length]), np.array([0]), np.array([length]))


class Band(NamedTuple):
    """Query i sees key j of its document if `-left <= j - i - shift <= right`; None is unbounded.

    The shift is 0, or `keys - queries` of that document when `bottom_right`.
    """

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False


class Problem(NamedTuple):
    queries: Documents
    keys: Documents
    band: Band
    packed: bool  # False: one unpadded document, repeated over the batch
    batch: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    element_size: int = 2
    alibi: bool = False
    pairwise: bool = False  # a bias or a mask has a value for each query and key

    @property
    def shifts(self) -> Ints:
        shifts = self.keys.lengths - self.queries.lengths
        return shifts if self.band.bottom_right else np.zeros_like(shifts)

    @property
    def reach(self) -> Ints:
        """Per document, the keys that an average query sees."""
        half, (left, right, _) = self.keys.lengths // 2, self.band
        before, after = (half if side is None else np.minimum(side, half) for side in (left, right))
        return before + after + 1

    @property
    def bounds(self) -> tuple[Ints, Ints]:
        """Per document, the least and the greatest visible `key - query`."""
        left, right = (UNBOUNDED if side is None else side for side in self.band[:2])
        shifts = self.shifts
        return shifts - left, shifts + right
