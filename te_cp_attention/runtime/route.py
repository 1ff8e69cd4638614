"""Move the rows of any tensor along a `Route`. Its transpose returns their gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..plan.routes import Route, Shift
from ..uploads import taken


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.transpose = received, sent, group
        arrived = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(arrived, x.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.transpose), None, None, None


def arriving(x: Tensor, route: Route, group: dist.ProcessGroup | None) -> Tensor:
    """The rows that the others send, in the order of their ranks. Tokens are the first axis."""
    return _AllToAll.apply(taken(x, 0, route.rows.index), route.sent, route.received, group)


def shifted(x: Tensor, shift: Shift, fill: Any, group: dist.ProcessGroup | None) -> Tensor:
    arrived = [] if shift.route is None else [arriving(x, shift.route, group)]
    at_hand = torch.cat([x, *arrived, x.new_full((1, *x.shape[1:]), fill)])
    return taken(at_hand, 0, shift.sources)
