"""Move tokens between ranks, for packs whose documents were not each sharded on their own."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...indexing import Ints


class Route(NamedTuple):
    """This rank's part in one all-to-all. A token goes to at most one place."""

    group: dist.ProcessGroup
    sent: Tensor  # rows, grouped by destination
    sent_counts: list[int]
    rows_before: int
    received: Tensor  # rows, grouped by source
    received_counts: list[int]
    rows_after: int

    def reversed(self) -> "Route":
        group, sent, sent_counts, before, received, received_counts, after = self
        return Route(group, received, received_counts, after, sent, sent_counts, before)


def route_of(
    sources: Ints,
    targets: Ints,
    rows: tuple[int, int],
    group: dist.ProcessGroup,
    device: torch.device,
) -> Route:
    """A place is `rank * rows + row`, with `rows[0]` rows on each rank before, `rows[1]` after."""
    from_rank, from_row = np.divmod(sources, rows[0])
    to_rank, to_row = np.divmod(targets, rows[1])

    def side(own: Ints, peer: Ints, row: Ints) -> tuple[Tensor, list[int]]:
        mine = own == group.rank()
        by_peer = row[mine][np.argsort(peer[mine], kind="stable")]
        counts = np.bincount(peer[mine], minlength=group.size())
        return torch.from_numpy(by_peer).to(device, torch.long), counts.tolist()

    sent, received = side(from_rank, to_rank, from_row), side(to_rank, from_rank, to_row)
    return Route(group, *sent, rows[0], *received, rows[1])


def _exchange(x: Tensor, route: Route) -> Tensor:
    arrived = x.new_empty((len(route.received), *x.shape[1:]))
    leaving = x.index_select(0, route.sent.to(x.device))
    dist.all_to_all_single(arrived, leaving, route.received_counts, route.sent_counts, route.group)
    moved = x.new_zeros((route.rows_after, *x.shape[1:]))
    return moved.index_copy_(0, route.received.to(x.device), arrived)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return _exchange(x, route)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return move(grad, ctx.route.reversed()), None


def move(x: Tensor, route: Route) -> Tensor:
    """`x` is `[tokens, ...]`. Rows that receive nothing are zero. Collective and differentiable."""
    return _Move.apply(x, route)
