"""Which tokens of a batch this rank holds, and the tags that show who cut the batch."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.integrations.megatron.errors import WHOLE_ROW, SwitchError, cannot_follow
from te_cp_attention.integrations.megatron.masks import LayerMasks
from te_cp_attention.layout import (
    BALANCED,
    ZIGZAG,
    Layout,
    layout_named,
    ownership_named,
    slicers_top_k,
)
from te_cp_attention.mask import Mask
from te_cp_attention.partition import Partition
from te_cp_attention.plan.ownership import Ownership
from te_cp_attention.plan.runs import Ints
from te_cp_attention.runtime.plans import PACKED_PLANS_KEPT
from te_cp_attention.uploads import taken


def weigh_for(top_k: int | None) -> None:
    """A slicer sees no model, so it follows the first sparse one that is built under the switch."""
    if top_k and not slicers_top_k:
        slicers_top_k.append(top_k)


@dataclass(frozen=True)
class Cut:
    """What a slicer did, in terms that compare. A dense sequence is a pack of one document."""

    layout: str
    offsets: tuple[int, ...]  # where documents are stored, without empty ones
    size: int
    rank: int
    top_k: int | None = None  # if the layout weighs sparse work
    masks: LayerMasks | None = field(default=None, compare=False)
    own_positions: Ints | None = field(default=None, compare=False)  # of each token of the pack
    # Each layer asks for the same rows of the same RoPE table, for queries and for keys.
    _last_lookup: list[Tensor] = field(default_factory=list, compare=False, repr=False)

    @staticmethod
    def of(layout: str, offsets: Ints, size: int, rank: int, top_k: int | None = None) -> "Cut":
        top_k = (
            (top_k or next(iter(slicers_top_k), None)) if layout == BALANCED and size > 1 else None
        )
        return Cut(layout, (0, *np.unique(offsets)[1:].tolist()), size, rank, top_k)

    @property
    def is_named(self) -> bool:
        """Whether attention finds its rows from the layout's name and the offsets."""
        return self.layout != WHOLE_ROW and self.top_k is None

    @property
    def divides_for_zigzag(self) -> bool:
        """Whether each document can be cut in zigzag on its own."""
        return not (self._bounds % (2 * self.size)).any()

    @property
    def tokens(self) -> int:
        return self.offsets[-1]

    @cached_property
    def _bounds(self) -> Ints:
        return np.array(self.offsets if self.tokens else (0, 0))

    @cached_property
    def longest(self) -> int:
        """The rows that a RoPE table needs."""
        if self.own_positions is not None:
            return int(self.own_positions.max(initial=0)) + 1
        return int(np.diff(self._bounds).max())

    @cached_property
    def partition(self) -> Partition:
        """It has no group, since a batch may be cut in a data loader's worker.

        A middle pipeline stage has only the offsets, so the layout is the one that they name.
        """
        if self.masks is None:
            return _documents_in(self.layout, self.offsets, self.size, self.rank, self.top_k)
        mask = self.masks.for_window(None)
        if self.top_k and not mask.is_tree:
            return replace(self, masks=None).partition.with_mask(mask)
        layout = layout_named(self.layout, mask, self.size)
        return Partition.of_rank(mask, self.size, self.rank, layout)

    def _ownership(self, layout: str) -> Ownership:
        if layout == WHOLE_ROW:
            return ownership_named(ZIGZAG, "x", self._bounds[[0, -1]], self.size)
        return ownership_named(layout, "cu_seqlens_padded", self._bounds, self.size)

    @cached_property
    def positions(self) -> Ints:
        """Each row's place in its document, or the position that the batch gave it."""
        if self.own_positions is not None:
            return self.own_positions[self.partition.indices.numpy()]
        return _positions_in(self.partition)

    @cached_property
    def is_zigzag(self) -> bool:
        if not self.divides_for_zigzag:
            return False
        return np.array_equal(
            self.partition.layout.ownership.order(), self._ownership(ZIGZAG).order()
        )

    def looked_up(self, table: Tensor) -> Tensor:
        """For each of this rank's rows, the row of a RoPE table at its position."""
        if self._last_lookup and self._last_lookup[0] is table:
            return self._last_lookup[1]
        if len(table) < self.longest:
            what = f"the RoPE table has {len(table)} rows for a document of {self.longest} tokens"
            raise cannot_follow(self.layout, what, "Count padding in max_seqlen_q")
        rows = taken(table, 0, self.positions)
        if not table.requires_grad and not rows.is_inference():
            self._last_lookup[:] = table, rows
        return rows

    def check_rows(self, rows: int) -> None:
        if rows * self.size != self.tokens:
            what = (
                f"a tensor has {rows} tokens on each of {self.size} ranks, while the batch's "
                f"offsets end at {self.tokens}"
            )
            raise cannot_follow(self.layout, what, "Count trailing padding in the last offset")


@lru_cache(PACKED_PLANS_KEPT)
def _documents_in(
    layout: str, offsets: tuple[int, ...], size: int, rank: int, top_k: int | None
) -> Partition:
    """Planning ahead, the slicer and each mixer make equal cuts of one pack."""
    cut = Cut(layout, offsets, size, rank)
    mask = Mask.documents(cut._bounds)
    if top_k:
        return Partition.of_rank(mask, size, rank, layout, top_k=top_k)
    return Partition.of_rank(mask, size, rank, Layout.of(cut._ownership(layout)))


@lru_cache(maxsize=16)
def _positions_in(part: Partition) -> Ints:
    return part.positions.numpy()


@lru_cache(maxsize=16)
def dense_cut(layout: str, tokens: int, size: int, rank: int) -> Cut:
    return Cut(layout, (0, tokens), size, rank)


class Tag:
    """On a batch's offsets, or on a tensor that was cut.

    It is no dataclass or tuple, which FSDP2 would take apart and rebuild in each layer.
    """

    def __init__(
        self,
        cut: Cut,
        shares: tuple[Tensor, ...] = (),
        cu_seqlens: Tensor | None = None,
        is_from_slicer: bool = True,
    ) -> None:
        self.cut = cut
        # On offsets: the integer tensors that were cut by them. The model's tokens must be one.
        self.shares = shares
        # From our own helpers: the offsets of real tokens, for which Megatron has no field left.
        self.cu_seqlens = cu_seqlens
        # False where a model worked the cut out from the offsets, which says nothing of any tokens.
        self.is_from_slicer = is_from_slicer


def _version(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def leave_tag(x: Tensor, tag: Tag) -> None:
    """On the memory, since scripts drop the batch axis or unused entries, which makes a view."""
    tags = vars(x.untyped_storage()).setdefault("te_cp_tags", {})
    tags[x.storage_offset()] = _version(x), tag


def drop_tag(x: Tensor) -> None:
    """A collective can fill the same memory with the next batch, and leaves its version alone."""
    vars(x.untyped_storage()).get("te_cp_tags", {}).pop(x.storage_offset(), None)


@torch._disable_dynamo
def tag_on(x: Tensor | None) -> Tag | None:
    """None also if the tensor has been written to since."""
    if x is None:
        return None
    tags = vars(x.untyped_storage()).get("te_cp_tags", {})
    version, tag = tags.get(x.storage_offset(), (None, None))
    return tag if version == _version(x) else None


def leave_tags(
    cut: Cut, offsets: Tensor | None, shares: list[Tensor], cu_seqlens: Tensor | None = None
) -> Tag:
    """For a slicer. Returns the tag of the offsets."""
    for share in shares:
        leave_tag(share, Tag(cut))
    tag = Tag(cut, tuple(x for x in shares if not x.is_floating_point()), cu_seqlens)
    if offsets is not None:
        leave_tag(offsets, tag)
    return tag


def storage_offsets(params: Any, side: str = "q") -> Tensor | None:
    """The offsets that locate a pack's documents, or None for dense input."""
    if getattr(params, "qkv_format", None) != "thd":
        return None
    padded = getattr(params, f"cu_seqlens_{side}_padded")
    return getattr(params, f"cu_seqlens_{side}") if padded is None else padded


def require_same(wanted: Cut, found: Cut) -> None:
    def described(cut: Cut) -> str:
        offsets = ", ".join(map(str, cut.offsets[:8])) + ", ..." * (len(cut.offsets) > 8)
        return f"layout={cut.layout!r} for rank {cut.rank} of {cut.size}, at offsets [{offsets}]"

    if found != wanted == replace(found, top_k=wanted.top_k):
        what = (
            f"the batch was cut for top_k={found.top_k}, and the model needs top_k={wanted.top_k}"
        )
        fix = "Build a sparse model before any batch is cut, or give shard_packed_batch its top_k"
        raise cannot_follow(wanted.layout, what, fix)
    if found != wanted:
        what = f"the batch was cut with {described(found)}, and the model needs {described(wanted)}"
        raise cannot_follow(wanted.layout, what, "Cut it that way")


def is_whole_row(x: Tensor | None) -> bool:
    tag = tag_on(x)
    return tag is not None and tag.cut.layout == WHOLE_ROW


def layout_behind(offsets: Tensor | None, followed: str) -> str:
    """The layout of the pack at `offsets`, where Megatron is patched for `followed`."""
    is_possible = followed == ZIGZAG and offsets is not None
    return WHOLE_ROW if is_possible and is_whole_row(offsets) else followed


def has_own_positions(offsets: Tensor | None) -> bool:
    tag = tag_on(offsets)
    return tag is not None and tag.cut.own_positions is not None


def cut_elsewhere(layout: str) -> SwitchError:
    if layout == WHOLE_ROW:
        what = "these tokens did not come out of that slicer with these offsets"
        return cannot_follow(layout, what, "Give the model what get_batch_on_this_cp_rank returns")
    return cannot_follow(
        layout,
        "this batch was not cut by shard_packed_batch or by Megatron's get_batch_on_this_cp_rank. "
        "A caller that slices zigzag itself, as NeMo and ms-swift do, would put tokens at "
        "wrong positions",
        "Give one of those the batch with its offsets, and give the model what it returns",
    )


def cut_behind(offsets: Tensor | None, layout: str, rows: int) -> Cut:
    """For the layers, which get a pack's offsets and `rows` of its tokens."""
    tag = tag_on(offsets)
    if tag is None or tag.cut.layout != layout_behind(offsets, layout):
        raise cut_elsewhere(layout)
    tag.cut.check_rows(rows)
    return tag.cut
