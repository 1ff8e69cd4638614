"""Who holds what."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments import instance, integer
from .encoding import check_encoded, content_of, decode, encode, of_any_length
from .mask import Mask
from .offsets import MOST_TOKENS
from .plan.runs import Ints
from .plan.stripes import Stripes

ZIGZAG = "zigzag"  # each document in 2 * size chunks; rank r holds r and 2 * size - 1 - r
CONTIGUOUS = "contiguous"  # the whole pack in `size` slices
CONTIGUOUS_BATCH = "contiguous batch"  # a contiguous dense batch, seen as a pack: each in slices
NAMES = ZIGZAG, CONTIGUOUS

# Whether each document is dealt on its own, and in how many passes over the ranks.
_DEALS = {ZIGZAG: (True, 2), CONTIGUOUS: (False, 1), CONTIGUOUS_BATCH: (True, 1)}


def size_of(cp_size: Any) -> int:
    return integer("cp_size", cp_size, 1, MOST_TOKENS)


def rank_of(cp_rank: Any, size: int) -> int:
    wanted = f"the rank inside the CP group, from 0 to {size - 1}"
    return integer("cp_rank", cp_rank, 0, size - 1, wanted)


def check_divisible(name: str, offsets: Ints, size: int, layout: str) -> None:
    """Refuse lengths that `layout` could only split by dropping tokens."""
    if size == 1:
        return
    by_document, passes = _DEALS[layout]
    multiple, spans = passes * size, offsets[1:] - offsets[:-1] if by_document else offsets[-1:]
    (uneven,) = (spans % multiple).nonzero()
    if len(uneven):
        span = int(spans[uneven[0]])
        which = f"document {uneven[0]}" if len(spans) > 1 else "the sequence"
        raise ValueError(
            f"{name}: {which} has {span} tokens, but the {layout} layout over {size} ranks needs a "
            f"multiple of {multiple}. Pad it to {span + -span % multiple}; "
            "te_cp_attention.pad_packed does that for packed input."
        )


@lru_cache(maxsize=64)
def _in_slices(tokens: int, size: int) -> Stripes:
    return Stripes.over_all(np.array([0, tokens]), size, 1)


def stripes_named(layout: str, name: str, offsets: Ints, size: int) -> Stripes:
    """A layout follows from the documents' offsets alone. `name` is their argument's."""
    check_divisible(name, offsets, size, layout)
    by_document, passes = _DEALS[layout]
    if by_document and size > 1:
        return Stripes.over_all(offsets, size, passes)
    return _in_slices(int(offsets[-1]), size)


def stripes_in(content: bytes) -> Stripes:
    (size,), *arrays = decode(content)
    return Stripes(int(size), *arrays)


@dataclass(frozen=True, eq=False)
class Layout:
    """The global positions that each rank holds: equally many, in ascending order.

    One layout serves all masks of its length, whatever their documents.
    """

    encoded: Tensor

    def __post_init__(self) -> None:
        check_encoded("Layout", self.encoded, "Layout.zigzag or Layout.contiguous")

    @staticmethod
    def of(x: Stripes) -> "Layout":
        return Layout(of_any_length(encode([[x.size], x.bounds, x.first, x.ranks, x.passes])))

    @staticmethod
    def zigzag(mask: Mask, cp_size: int) -> "Layout":
        """Rank `r` holds chunks `r` and `2 * cp_size - 1 - r` of each document."""
        return _named(ZIGZAG, mask, cp_size)

    @staticmethod
    def contiguous(mask: Mask, cp_size: int) -> "Layout":
        """Rank `r` holds the `r`-th of `cp_size` slices, wherever documents begin."""
        return _named(CONTIGUOUS, mask, cp_size)

    @property
    @torch._disable_dynamo
    def stripes(self) -> Stripes:
        return stripes_in(content_of(self.encoded))

    @property
    def cp_size(self) -> int:
        return self.stripes.size

    @torch._disable_dynamo
    def indices(self, cp_rank: int) -> Tensor:
        """The global position of each of that rank's rows, as int64 on the CPU."""
        stripes = self.stripes
        positions = stripes.runs(rank_of(cp_rank, stripes.size)).expanded()
        return torch.from_numpy(positions.astype(np.int64))

    def __repr__(self) -> str:
        return f"Layout({self.stripes.tokens} tokens over {self.cp_size} ranks)"


def check_fit(stripes: Stripes, size: int, tokens: int) -> Stripes:
    if (stripes.size, stripes.tokens) != (size, tokens):
        raise ValueError(
            f"layout deals {stripes.tokens} tokens to {stripes.size} ranks, but this call has "
            f"{tokens} tokens on {size}. Build it for this batch and this group."
        )
    return stripes


@torch._disable_dynamo
def _named(layout: str, mask: Mask, cp_size: int) -> Layout:
    offsets = instance("mask", mask, Mask, "a Mask").contents.query_offsets
    return Layout.of(stripes_named(layout, "mask", offsets, size_of(cp_size)))
