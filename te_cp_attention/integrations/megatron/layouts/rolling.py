"""What takes the place of `roll_tensor`, by which multi-token prediction looks one token ahead."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_cp_attention.integrations.megatron.layouts.calls import Call
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Shift,
    cut_behind,
    dense_cut,
    layout_behind,
    storage_offsets,
)
from te_cp_attention.layout import CONTIGUOUS, ZIGZAG
from te_cp_attention.uploads import on_device


def roll(call: Call) -> tuple[Tensor | None, Tensor | None]:
    """Each token's successor in its document, or zero; and the sum of those on this rank."""
    x, axis, group = call["tensor"], call["dims"], call["cp_group"]
    offsets = storage_offsets(call["packed_seq_params"])
    layout = layout_behind(offsets, call.layout)
    is_megatrons = layout == ZIGZAG or call.get("cp_layout") == layout == CONTIGUOUS
    if x is None or group is None or group.size() == 1 or is_megatrons:
        return call.proceed()
    if call["shifts"] != -1 or call.get("fill_value"):
        raise NotImplementedError(
            f"roll_tensor got shifts={call['shifts']} and fill_value={call.get('fill_value')}, but "
            f"under the {layout} layout it only shifts by -1 and fills with 0."
        )
    rows = x.size(axis)
    if offsets is None:
        cut = dense_cut(call.layout, rows * group.size(), group.size(), group.rank())
    else:
        cut = cut_behind(offsets, call.layout, rows)
    rolled = _shifted(x.movedim(axis, 0), cut.shift, group).movedim(0, axis).contiguous()
    return rolled, None if call.get("return_sum") is False else rolled.sum()


def _shifted(x: Tensor, shift: Shift, group: dist.ProcessGroup) -> Tensor:
    received = x[:0]
    if not shift.is_local:
        sent = x.index_select(0, on_device(shift.sent_rows, x.device))
        received = _Exchange.apply(sent, shift.sent_counts, shift.received_counts, group)
    pool = torch.cat([x, received, x.new_zeros(1, *x.shape[1:])])
    return pool.index_select(0, on_device(shift.sources, x.device))


class _Exchange(torch.autograd.Function):
    """Embeddings can be rolled too, and their gradients go back the way they came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None
