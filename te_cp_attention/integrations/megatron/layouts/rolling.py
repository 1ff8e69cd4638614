"""What takes the place of `roll_tensor`, by which multi-token prediction looks one token ahead."""

from torch import Tensor

from te_cp_attention.integrations.megatron.layouts.calls import PatchedCall
from te_cp_attention.integrations.megatron.layouts.cuts import (
    cut_behind,
    dense_cut,
    layout_behind,
    storage_offsets,
)
from te_cp_attention.layout import CONTIGUOUS, ZIGZAG


def roll(call: PatchedCall) -> tuple[Tensor | None, Tensor | None]:
    """Each token's successor in its document, or the filling; and the sum of those on this rank."""
    x, axis, group = call["tensor"], call["dims"], call["cp_group"]
    offsets = storage_offsets(call["packed_seq_params"])
    layout = layout_behind(offsets, call.layout)
    is_megatrons = layout == ZIGZAG or call.get("cp_layout") == layout == CONTIGUOUS
    if x is None or group is None or group.size() == 1 or is_megatrons:
        return call.proceed()
    rows = x.size(axis)
    if offsets is None:
        cut = dense_cut(call.layout, rows * group.size(), group.size(), group.rank())
    else:
        cut = cut_behind(offsets, call.layout, rows)
    part, fill = cut.partition.on(group), call.get("fill_value") or 0
    rolled = part.shift(x, -call["shifts"], fill, axis).contiguous()
    return rolled, None if call.get("return_sum") is False else rolled.sum()
