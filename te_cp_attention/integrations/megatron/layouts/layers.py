"""What a layer checks in each call. Tokens in another layout would give a wrong result silently."""

from typing import Any

from te_cp_attention.integrations.megatron.errors import WHOLE_ROW, cannot_follow, unread_positions
from te_cp_attention.integrations.megatron.layouts import cuts
from te_cp_attention.integrations.megatron.layouts.patching import (
    followed_layout,
    follows_whole_rows,
)
from te_cp_attention.layout import ZIGZAG
from te_cp_attention.runtime.groups import Ranks


def check_layout(
    layout: str,
    params: Any,
    pack: cuts.Tag | None,
    ranks: Ranks,
    rows: int,
    *,
    is_megatrons: bool,
    has_checked_batches: bool,
) -> None:
    """`is_megatrons` says that Megatron keeps to `layout` without our patches."""
    given, offsets = pack and pack.cut, cuts.storage_offsets(params)
    if given and given.layout != layout:
        raise ValueError(
            f"The batch was sharded with layout={given.layout!r}, but this layer's "
            f"is {layout!r}. Give shard_packed_batch the layout of the cp_attention block, or "
            "without one, Megatron's attention_cp_layout."
        )
    is_followed = has_checked_batches and followed_layout() == layout
    if given and given.own_positions is not None and not is_followed:
        raise unread_positions()
    if ranks.size == 1:
        return
    refuse_other_patches(layout)
    if offsets is not None and cuts.is_whole_row(offsets):
        if not (layout == ZIGZAG and follows_whole_rows() and has_checked_batches):
            what = (
                "only a GPTModel or HybridModel in zigzag under the switch finds those tokens' "
                "positions"
            )
            raise cannot_follow(WHOLE_ROW, what, "Launch one through `run` or enable(config)")
        return
    if is_megatrons:
        return
    require_patches(layout)
    if offsets is not None:
        cut = cuts.cut_behind(offsets, layout, rows)
        if (cut.size, cut.rank) != (ranks.size, ranks.rank):
            what = f"the batch was cut for rank {cut.rank} of {cut.size}"
            raise cannot_follow(layout, what, f"Cut it for rank {ranks.rank} of {ranks.size}")
    elif not has_checked_batches:
        cut = cuts.dense_cut(layout, rows * ranks.size, ranks.size, ranks.rank)
        if not cut.is_zigzag:
            what = "outside a GPTModel or HybridModel, nothing shows how a dense batch was cut"
            raise cannot_follow(layout, what, "Pass a pack from shard_packed_batch")


def require_patches(layout: str) -> None:
    if followed_layout() != layout:
        what = "the switch is not on with it, so Megatron's RoPE would still assume zigzag"
        raise cannot_follow(layout, what, "Launch through `run` or call enable(config)")


def refuse_other_patches(layout: str) -> None:
    followed = followed_layout()
    if followed is not None and followed != layout:
        what = f"a layer has settings of its own, under which its layout is {layout}"
        raise cannot_follow(followed, what, "Build it after the switch and without layer_spec")
