"""Who holds what."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments import instance, integer
from .encoding import Encoded, content_of, decode, encode, of_any_length
from .mask import Contents, Mask
from .offsets import MOST_RANKS
from .plan.balance import balanced
from .plan.ownership import Ownership
from .plan.problem import Paths
from .plan.runs import Ints
from .plan.weighing import balanced_by_work

ZIGZAG = "zigzag"  # each document in 2 * size chunks; rank r holds r and 2 * size - 1 - r
CONTIGUOUS = "contiguous"  # the whole pack in `size` slices
BALANCED = "balanced"  # short documents whole, and long ones over just enough ranks
NAMES = ZIGZAG, CONTIGUOUS, BALANCED
# `attend` without `layout=`. It is zigzag where `shard` without arguments is sure to cut alike.
UNNAMED = f"{ZIGZAG} by default"
# After a name: a dense batch that is seen as a pack, so each sequence is dealt on its own.
OF_A_BATCH = " batch"

# While a framework's own slicer deals balanced packs for a sparse model, that model's `top_k`.
slicers_top_k: list[int] = []


def size_of(cp_size: Any) -> int:
    return integer("cp_size", cp_size, 1, MOST_RANKS)


def rank_of(cp_rank: Any, size: int) -> int:
    wanted = f"the rank inside the CP group, from 0 to {size - 1}"
    return integer("cp_rank", cp_rank, 0, size - 1, wanted)


def check_divisible(name: str, offsets: Ints, size: int, layout: str) -> None:
    """Refuse lengths that `layout` could only split by dropping tokens."""
    if size == 1:
        return
    by_document = layout == ZIGZAG or layout.endswith(OF_A_BATCH)
    multiple = size * (1 + layout.startswith(ZIGZAG))
    spans = offsets[1:] - offsets[:-1] if by_document else offsets[-1:]
    (uneven,) = (spans % multiple).nonzero()
    if len(uneven):
        span = int(spans[uneven[0]])
        which = f"document {uneven[0]}" if len(spans) > 1 else "the sequence"
        raise ValueError(
            f"{name}: {which} has {span} tokens, but the {layout} layout over {size} ranks needs a "
            f"multiple of {multiple}. Pad it to {span + -span % multiple}; "
            "te_cp_attention.pad_packed does that for packed input."
            + " Then cut each document on its own, and not the whole row."
            * (len(spans) > 1)
        )


@lru_cache(maxsize=64)
def _dealt(layout: str, content: bytes, size: int) -> Ownership:
    """Sharding, positions and attention all ask for a pack's layout."""
    offsets = np.frombuffer(content, np.int64)
    if layout.endswith(OF_A_BATCH):
        one = _dealt(layout.removesuffix(OF_A_BATCH), offsets[:2].tobytes(), size)
        return Ownership.end_to_end([one] * (len(offsets) - 1))
    if layout == BALANCED:
        return balanced(offsets, size)
    return Ownership.over_all(offsets, size, 1 + (layout == ZIGZAG))


@lru_cache(maxsize=64)
def _dealt_trees(offsets: bytes, paths: bytes, size: int) -> Ownership:
    """By their paths, whatever the window, so that one name serves all of a model's layers."""
    bounds, columns = np.frombuffer(offsets, np.int64), np.frombuffer(paths, np.int64)
    return balanced_by_work(Paths(*columns.reshape(3, -1)).as_causal(bounds[-1]), bounds, size)


def ownership_named(layout: str, name: str, offsets: Ints, size: int) -> Ownership:
    """A layout follows from the documents' offsets alone. `name` is their argument's."""
    check_divisible(name, offsets, size, layout)
    if size == 1 or layout == CONTIGUOUS:
        layout, offsets = CONTIGUOUS, np.array([0, offsets[-1]])
    return _dealt(layout, offsets.astype(np.int64).tobytes(), size)


def ownership_for(layout: bytes | str, mask: Contents, offsets: Ints, size: int) -> Ownership:
    """Of one side of a mask, from a `Layout`'s content or a name."""
    if isinstance(layout, bytes):
        return check_fit(ownership_in(layout), size, int(offsets[-1]))
    if layout == UNNAMED and mask.packed and size > 1:
        raise ValueError(
            "layout is None, but under context parallelism any mask other than one plain document "
            "needs it, since attention cannot see how its rows were cut. Cut them with a "
            "Partition(mask, group), and pass that as the mask. Or build layout="
            f"Layout.balanced(mask, {size}) or Layout.zigzag(mask, {size}), and pass it to both "
            "shard and attend. Rows cut by shard(..., cu_seqlens_padded=...) take layout='zigzag'."
        )
    layout = ZIGZAG if layout == UNNAMED else layout
    if mask.paths is None:
        return ownership_named(layout, "mask", offsets, size)
    if layout != BALANCED or size == 1:
        return ownership_named(layout, "mask", offsets[[0, -1]], size)
    check_divisible("mask", offsets, size, layout)
    return _dealt_trees(offsets.tobytes(), np.array(mask.paths).tobytes(), size)


def forget_layouts() -> None:
    for cached in _dealt, _dealt_trees, ownership_in:
        cached.cache_clear()


@lru_cache(maxsize=64)
def ownership_in(content: bytes) -> Ownership:
    (size,), *arrays = decode(content)
    return Ownership(int(size), *arrays)


class Layout(Encoded):
    """The global positions that each rank holds: equally many, in ascending order.

    One layout serves all masks of its length, whatever their documents.
    """

    MAKERS = "Layout.zigzag, contiguous or balanced"

    @staticmethod
    def of(x: Ownership) -> "Layout":
        return Layout(of_any_length(encode([[x.size], x.bounds, x.first, x.ranks, x.passes])))

    @staticmethod
    def zigzag(mask: Mask, cp_size: int) -> "Layout":
        """Rank `r` holds chunks `r` and `2 * cp_size - 1 - r` of each document."""
        return layout_named(ZIGZAG, mask, cp_size)

    @staticmethod
    def contiguous(mask: Mask, cp_size: int) -> "Layout":
        """Rank `r` holds the `r`-th of `cp_size` slices, wherever documents begin."""
        return layout_named(CONTIGUOUS, mask, cp_size)

    @staticmethod
    def balanced(mask: Mask, cp_size: int) -> "Layout":
        """Short documents stay whole, and all ranks get nearly the same causal work.

        Only the total must divide by `cp_size`. A later release may deal differently.
        """
        return layout_named(BALANCED, mask, cp_size)

    @property
    @torch._disable_dynamo
    def ownership(self) -> Ownership:
        return ownership_in(content_of(self.encoded))

    @property
    def cp_size(self) -> int:
        return self.ownership.size

    @torch._disable_dynamo
    def indices(self, cp_rank: int) -> Tensor:
        """The global position of each of that rank's rows, as int64 on the CPU."""
        ownership = self.ownership
        positions = ownership.indices(rank_of(cp_rank, ownership.size))
        return torch.from_numpy(positions.astype(np.int64))

    def __repr__(self) -> str:
        return f"Layout({self.ownership.tokens} tokens over {self.cp_size} ranks)"


torch.serialization.add_safe_globals([Layout])


def check_fit(ownership: Ownership, size: int, tokens: int) -> Ownership:
    if (ownership.size, ownership.tokens) != (size, tokens):
        raise ValueError(
            f"layout deals {ownership.tokens} tokens to {ownership.size} ranks, but this call has "
            f"{tokens} tokens on {size}. Build it for this batch and this group."
        )
    return ownership


@torch._disable_dynamo
def layout_named(layout: str, mask: Mask, cp_size: int) -> Layout:
    contents = instance("mask", mask, Mask, "a Mask").contents
    return Layout.of(ownership_for(layout, contents, contents.query_offsets, size_of(cp_size)))


@torch._disable_dynamo
def layout_by_work(mask: Mask, size: int, top_k: int | None = None) -> Layout:
    """Only a `Partition` deals so, as no name beside offsets could say it."""
    if size == 1:
        return layout_named(CONTIGUOUS, mask, size)
    contents = mask.contents
    check_divisible("mask", contents.query_offsets, size, BALANCED)
    return Layout.of(balanced_by_work(contents.slices, contents.query_offsets, size, top_k))
