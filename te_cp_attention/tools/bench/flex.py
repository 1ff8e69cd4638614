"""The peer for masks: torch's FlexAttention, in torch's own scheme of context parallelism.

One of torch's balancers orders the tokens, and every rank gathers all keys. The gather is written
here, because a replay cannot stand in for the functional collectives that torch's own uses.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...mask import Mask
from ...plan.runs import Ints, expand_runs

BALANCERS = "ptrr", "head_tail", "in_order"


def intervals_of(mask: Mask) -> tuple[Ints, Ints]:
    """As `Mask.intervals` takes them, and as few as can be, so that the peer's test is short."""
    x = mask.contents.slices
    row = expand_runs(x.q0, x.q1 - x.q0)
    x = x.take(np.arange(x.size).repeat(x.q1 - x.q0))
    start, stop = np.maximum(x.k0, row + x.lo), np.minimum(x.k1, row + x.hi + 1)
    order = np.lexsort((start, row))
    row, start, stop = row[order], start[order], stop[order]
    is_first = np.append(True, (row[1:] != row[:-1]) | (start[1:] != stop[:-1]))
    row, start, stop = row[is_first], start[is_first], stop[np.append(is_first[1:], True)]
    place = np.arange(len(row)) - row.searchsorted(row)
    starts, stops = np.zeros((2, place.max() + 1, mask.tokens), np.int32)
    starts[place, row], stops[place, row] = start, stop
    return starts, stops


@cache
def _compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False) if device == "cuda" else function


def _block_mask(mask: Mask, rows: Tensor, keys: Tensor) -> Any:
    """`rows` and `keys` are positions in the sequence."""
    from torch.nn.attention.flex_attention import create_block_mask

    starts, stops = (torch.from_numpy(x).to(rows.device)[:, rows] for x in intervals_of(mask))
    count = len(starts)

    def sees(_batch: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        key = keys[column]
        found = (starts[0, row] <= key) & (key < stops[0, row])
        for at in range(1, count):
            found = found | ((starts[at, row] <= key) & (key < stops[at, row]))
        return found

    create = _compiled(create_block_mask, rows.device.type)
    return create(sees, None, None, len(rows), len(keys), device=rows.device)


@lru_cache(maxsize=16)
def token_order(mask: Mask, balancer: str, size: int, device: str) -> Tensor:
    """Of all ranks' rows, end to end."""
    from torch.distributed.tensor.experimental._context_parallel import _load_balancer as torchs

    tokens = torch.arange(mask.tokens, dtype=torch.int32, device=device)
    if balancer == "in_order":
        return tokens
    chosen: Any = torchs._HeadTailLoadBalancer(mask.tokens, size, device)
    if balancer == "ptrr":
        chosen = torchs._PTRRLoadBalancer(_block_mask(mask, tokens, tokens), size)
    return chosen._generate_indices()[0].to(tokens)


@lru_cache(maxsize=16)
def ranks_block_mask(mask: Mask, balancer: str, size: int, rank: int, device: str) -> Any:
    order = token_order(mask, balancer, size, device)
    return _block_mask(mask, order.view(size, -1)[rank], order)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, whole = group, x.new_empty(group.size() * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        share = grad.new_empty(len(grad) // ctx.group.size(), *grad.shape[1:])
        dist.reduce_scatter_tensor(share, grad.contiguous(), group=ctx.group)
        return share, None


class FlexLayer(torch.nn.Module):
    """For `[tokens, heads, dim]`. Block masks are kept, so no timed step builds one."""

    def __init__(self, group: dist.ProcessGroup, balancer: str) -> None:
        super().__init__()
        self.group, self.balancer = group, balancer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        place, device = (self.group.size(), self.group.rank()), q.device.type
        blocks = ranks_block_mask(mask, self.balancer, *place, device)
        k, v = _Gather.apply(k, self.group), _Gather.apply(v, self.group)
        by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = _compiled(flex_attention, device)(*by_head, block_mask=blocks, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)
