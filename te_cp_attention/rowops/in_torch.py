"""The row operations in plain torch: the CPU path, and the reference for the Triton kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan.program import Deal


def gather(
    target: Tensor, source: Tensor, where: Tensor | None, table: Tensor | None, accumulate: bool
) -> None:
    rows = slice(None) if where is None else where
    columns = () if table is None else (table if table.dim() == 2 else table[:, None]).unbind(1)
    total = source[columns[0]] if columns else source
    if accumulate or columns[1:]:
        total = total.to(torch.promote_types(source.dtype, torch.float32))
    if accumulate:
        total = target[rows] + total
    for column in columns[1:]:
        present = (column >= 0).view(-1, *[1] * (source.dim() - 1))
        total = total + torch.where(present, source[column], 0)
    target[rows] = total.to(target.dtype)


def _blocks(x: Tensor, deal: Deal, first_slot: int, width: int) -> Tensor:
    """`[tokens, batch, ranks, width, dim]`."""
    return x.unflatten(2, (deal.ranks, deal.slots))[:, :, :, first_slot : first_slot + width]


def _by_token(message: Tensor, deal: Deal) -> Tensor:
    """Laid out like `_blocks`."""
    return message.unflatten(0, (deal.ranks, len(message) // deal.ranks)).permute(1, 2, 0, 3, 4)


def spread(message: Tensor, x: Tensor, where: Tensor | None, deal: Deal, first_slot: int) -> None:
    x = x if where is None else x[where]
    if not deal.is_exact:
        x = x.repeat_interleave(deal.repeat, 2)
        x = F.pad(x, (0, 0, 0, deal.ranks * deal.slots - x.size(2)))
    blocks = _blocks(x, deal, first_slot, message.size(2))
    _by_token(message, deal).copy_(blocks)


def collect(message: Tensor, x: Tensor, where: Tensor | None, deal: Deal, first_slot: int) -> None:
    rows, blocks = slice(None) if where is None else where, _by_token(message, deal)
    if deal.is_exact:
        _blocks(x, deal, first_slot, message.size(2))[rows] = blocks
        return
    slots = blocks.flatten(2, 3)[:, :, : deal.heads * deal.repeat]
    repeats = slots.unflatten(2, (deal.heads, deal.repeat))
    x[rows] = repeats.sum(3, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)


def merge(out: Tensor, other: Tensor, lse: Tensor, other_lse: Tensor, where: Tensor | None) -> None:
    rows = slice(None) if where is None else where
    own_lse = lse[rows]
    # Two empty results would give -inf - -inf.
    lead = torch.where(other_lse == own_lse, 0, other_lse - own_lse)
    merged = out[rows] * torch.sigmoid(-lead) + other * torch.sigmoid(lead)
    out[rows] = merged.to(out.dtype)
    lse[rows] = torch.logaddexp(own_lse, other_lse)
