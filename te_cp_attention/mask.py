"""Who sees whom."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arguments import flag, refusal, window
from .encoding import check_encoded, content_of, decode, encode, of_any_length
from .offsets import MOST_TOKENS, Offsets, check_count, check_padded, host_offsets
from .plan.runs import Ints
from .plan.slices import UNBOUNDED, Slices


class Documents(NamedTuple):
    """The sequences of the queries or of the keys. Everything outside them is padding."""

    offsets: Ints  # [n + 1] bounds of each one's storage
    starts: Ints  # [n] where its first real token is stored
    lengths: Ints  # [n] real tokens

    @staticmethod
    def one(tokens: int) -> "Documents":
        offsets = np.array([0, tokens])
        return Documents(offsets, offsets[:1], offsets[1:])


class Contents(NamedTuple):
    """A mask's integers, in global positions."""

    slices: Slices
    query_offsets: Ints  # [documents + 1]; no slice leaves its document
    key_offsets: Ints
    diagonals: Ints  # per document, the `key - query` from which bands and ALiBi measure
    packed: bool  # The lengths change from step to step, so kernels take them as data.

    def encoded(self, note: int = 0) -> Tensor:
        return encode([*self.slices, *self[1:4], [int(self.packed)]], note)

    @staticmethod
    def is_packed(content: bytes) -> bool:
        """Without decoding the rest."""
        return any(content[-8:])

    @staticmethod
    def of(content: bytes) -> "Contents":
        *slices, query_offsets, key_offsets, diagonals, (packed,) = decode(content)
        return Contents(Slices(*slices), query_offsets, key_offsets, diagonals, bool(packed))


def banded(
    queries: Documents, keys: Documents, sides: tuple[int, int], bottom_right: bool, packed: bool
) -> Contents:
    """Each document sees itself, within `sides` of a diagonal through a corner. -1 is unbounded."""
    q0, k0 = queries.starts, keys.starts
    q1, k1 = q0 + queries.lengths, k0 + keys.lengths
    diagonals = k1 - q1 if bottom_right else k0 - q0
    left, right = (side if 0 <= side <= MOST_TOKENS else UNBOUNDED for side in sides)
    slices = Slices(q0, q1, k0, k1, diagonals - left, diagonals + right, np.arange(len(q0)))
    return Contents(slices.trimmed(), queries.offsets, keys.offsets, diagonals, packed)


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees, in the global positions of a whole sequence.

    Build it once for a batch, the same on every rank, and outside any compiled function.
    """

    encoded: Tensor

    def __post_init__(self) -> None:
        check_encoded("Mask", self.encoded, "Mask.documents")

    @staticmethod
    @torch._disable_dynamo
    def documents(
        cu_seqlens: Offsets,
        *,
        cu_seqlens_padded: Offsets | None = None,
        causal: bool = True,
        window_size: tuple[int, int] | None = None,
    ) -> "Mask":
        """Documents that lie one after another, and see only themselves.

        `cu_seqlens` count real tokens, and `cu_seqlens_padded` say where the documents start.
        `window_size` is the keys seen to the left and the right of a query, or -1 for all of them.
        """
        real = offsets = host_offsets("cu_seqlens", cu_seqlens)
        check_count("cu_seqlens", len(real) - 1)
        if cu_seqlens_padded is not None:
            offsets = host_offsets("cu_seqlens_padded", cu_seqlens_padded)
            check_padded("cu_seqlens", real, offsets)
        left, right = (-1, -1) if window_size is None else window("window_size", window_size)
        if causal is None:
            raise refusal("causal", causal, "True or False")
        if flag("causal", causal) and right > 0:
            raise refusal("window_size", window_size, f"({left}, 0), or causal=False to look ahead")
        documents = Documents(offsets, offsets[:-1], np.diff(real))
        packed = len(real) > 2 or real[-1] != offsets[-1]
        contents = banded(documents, documents, (left, 0 if causal else right), False, packed)
        return Mask(of_any_length(contents.encoded()))

    @property
    @torch._disable_dynamo
    def contents(self) -> Contents:
        return Contents.of(content_of(self.encoded))

    @property
    def tokens(self) -> int:
        """Over all ranks, with padding."""
        return int(self.contents.query_offsets[-1])

    def __repr__(self) -> str:
        return f"Mask({len(self.contents.diagonals)} documents in {self.tokens} tokens)"
