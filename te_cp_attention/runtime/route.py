"""Move rows along a `Route`, which is the one transport. Its transpose returns their gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..plan.routes import Route, Shift
from ..uploads import beside, taken

Item = TypeVar("Item")
Posted = TypeVar("Posted")
Widths = Sequence[tuple[int, int]]  # the heads and the dim of each tensor in a message


def parts_of(message: Tensor, widths: Widths) -> list[Tensor]:
    """The tensors that lie side by side in each row of a `[tokens, batch, 1, width]` message."""
    (tokens, batch, _, width), offset, parts = message.shape, message.storage_offset(), []
    for heads, dim in widths:
        strides = batch * width, width, dim, 1
        parts.append(message.as_strided((tokens, batch, heads, dim), strides, offset))
        offset += heads * dim
    return parts


class Transfer:
    """One all-to-all along a route, or `back`. Fill `message`, then `post`, then `wait`.

    Tensors share a message, because a second one would hold up the kernel queued behind it.
    """

    def __init__(self, route: Route, group: Any, like: Tensor, widths: Widths, back: bool) -> None:
        """`like` gives the batch, the dtype and the device."""
        self.route, self.group, self.widths, self.back = route, group, widths, back
        tokens, width = route.arriving if back else route.leaving, sum(h * d for h, d in widths)
        self._buffers = [like.new_empty(tokens, like.size(1), 1, width)]
        self._work: Any = None

    @property
    def message(self) -> list[Tensor]:
        return parts_of(self._buffers[0], self.widths)

    def post(self) -> "Transfer":
        route, (message,) = self.route, self._buffers
        if self.group is None:  # A rank that is alone gets all that it sends.
            self._buffers.append(message)
            return self
        tokens = route.leaving if self.back else route.arriving
        arrived = message.new_empty(tokens, *message.shape[1:])
        if self.back:
            sent, received = route.received, route.sent
            kept, going = message.split([route.kept, sum(sent)])
            coming, own = arrived.split([sum(received), route.kept])
        else:
            sent, received = route.sent, route.received
            going, kept = message.split([sum(sent), route.kept])
            own, coming = arrived.split([route.kept, sum(received)])
        self._buffers.append(arrived)
        self._work = dist.all_to_all_single(
            coming, going, received, sent, group=self.group, async_op=True
        )
        if route.kept:
            own.copy_(kept)
        return self

    def wait(self) -> Tensor:
        """What arrived. It then holds neither buffer, so each is freed after its last use."""
        if self._work is not None:
            self._work.wait()
        (_, arrived), self._buffers, self._work = self._buffers, [], None
        return arrived


def one_ahead(
    items: Iterable[Item], post: Callable[[Item], Posted]
) -> Iterator[tuple[Item, Posted]]:
    """Yield each item once the next is posted too, so that its work hides the next transfer."""
    waiting: list[tuple[Item, Posted]] = []
    for item in items:
        waiting.append((item, post(item)))
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting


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
    """The rows that the others send of any tensor, differentiably. Tokens are the first axis."""
    return _AllToAll.apply(taken(x, 0, route.rows.index), route.sent, route.received, group)


def shifted(x: Tensor, shift: Shift, fill: Any, group: dist.ProcessGroup | None) -> Tensor:
    arrived = [] if shift.route is None else [arriving(x, shift.route, group)]
    at_hand = torch.cat([x, *arrived, x.new_full((1, *x.shape[1:]), fill)])
    return at_hand.index_select(0, beside(x, shift.sources)[0])
