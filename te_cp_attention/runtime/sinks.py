"""A sink is one more key with a value of zero. It enters once, after all keys are merged."""

import torch
from torch import Tensor

from .calls import of_heads
from .context import Named


def forward(sinks: Tensor, first_head: int, out: Tensor, lse: Tensor) -> None:
    """In place. Empty rows stay 0 and -inf, whatever the sinks hold."""
    sinks, is_empty = of_heads(sinks, first_head, out.size(2))[:, None], lse == -torch.inf
    out.mul_(torch.sigmoid(lse - sinks).masked_fill_(is_empty, 0))
    lse.copy_(torch.where(is_empty, lse, torch.logaddexp(lse, sinks)))


def backward(sinks: Tensor, first_head: int, x: Named, dsinks: Tensor) -> None:
    """It adds to `dsinks`."""
    lse, heads = x["lse"], x["lse"].size(2)
    pull = x.get("dlse", 0) - (x["out"].to(lse.dtype) * x["dout"]).sum(-1, keepdim=True)
    weights = torch.exp(of_heads(sinks, first_head, heads)[:, None] - lse)
    total = dsinks[first_head : first_head + heads]
    total += (weights * pull).masked_fill_(lse.isinf(), 0).sum((0, 1, 3))[: len(total)]
