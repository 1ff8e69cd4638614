"""The row operations in plain torch: the CPU path, and the reference for the Triton kernels."""

import torch
from torch import Tensor


def gather(
    target: Tensor, where: Tensor | None, source: Tensor, table: Tensor | None, accumulate: bool
) -> None:
    """`target[where[i]] (+)= sum of source[table[i, :]]`. None is the identity; -1 adds nothing."""
    rows = slice(None) if where is None else where
    total = source if table is None else source[table[:, 0]]
    if accumulate:
        total = target[rows].to(torch.promote_types(source.dtype, torch.float32)) + total
    for column in () if table is None else table.unbind(1)[1:]:
        present = (column >= 0).view(-1, *[1] * (source.dim() - 1))
        total = total + torch.where(present, source[column], 0)
    target[rows] = total.to(target.dtype)


def merge(
    out: Tensor, lse: Tensor, where: Tensor | None, other_out: Tensor, other_lse: Tensor
) -> None:
    rows = slice(None) if where is None else where
    own_lse = lse[rows]
    # Two empty results would give -inf - -inf.
    lead = torch.where(other_lse == own_lse, 0, other_lse - own_lse).unsqueeze(-1)
    merged = out[rows] * torch.sigmoid(-lead) + other_out * torch.sigmoid(lead)
    out[rows] = merged.to(out.dtype)
    lse[rows] = torch.logaddexp(own_lse, other_lse)
