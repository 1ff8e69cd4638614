"""The one transport: an asynchronous all-to-all, and the two things that travel by it.

Every rank posts every exchange, in the same order, even with nothing to send.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import rowops, tape
from ..indexing import Rows
from .plan import Fetch, Move

Group = dist.ProcessGroup | None
Item = TypeVar("Item")
Posted = TypeVar("Posted")


def _post(
    group: Group,
    arrived: Tensor,
    message: Tensor,
    receive_counts: list[int] | None,
    send_counts: list[int] | None,
) -> Any:
    return dist.all_to_all_single(
        arrived,
        message,
        output_split_sizes=receive_counts,
        input_split_sizes=send_counts,
        group=group,
        async_op=True,
    )


def _wait(work: Any, *buffers: Tensor) -> None:
    """A tape frees a buffer after the last step that names it, so this one names both."""
    work.wait()


class Transfer:
    """Posted on construction. It holds the message until `wait`, and neither buffer afterwards."""

    def __init__(
        self,
        group: Group,
        message: Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> None:
        rows = message.size(0) if receive_counts is None else sum(receive_counts)
        arrived = message.new_empty((rows, *message.shape[1:]))
        work = tape.call(_post, group, arrived, message, receive_counts, send_counts)
        self._in_flight = [(work, arrived, message)]

    def wait(self) -> Tensor:
        work, arrived, message = self._in_flight.pop()
        tape.call(_wait, work, arrived, message)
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


def columns(message: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """The tensors that share a message. They lie side by side, as their widths may differ."""
    return message.split_with_sizes(widths, -1)


def fetch_keys(group: Group, fetch: Fetch, k: Tensor, v: Tensor) -> Transfer:
    widths = k.size(3), v.size(3)
    message = k.new_empty((len(fetch.send), k.size(1), k.size(2), sum(widths)))
    if len(fetch.send):
        for part, x in zip(columns(message, widths), (k, v), strict=True):
            rowops.take_into(part, x, fetch.send)
    return Transfer(group, message, fetch.send_counts, fetch.receive_counts)


Shape = tuple[int, int, int, int]
Load = tuple[Move, Tensor]  # a tensor in the caller's layout, and how it is traded


def _messages(loads: dict[str, Load]) -> Iterable[dict[str, Load]]:
    """Like tensors share a message: a second one would hold up the kernel queued behind it."""
    messages: dict[tuple[Rows, torch.dtype], dict[str, Load]] = {}
    for name, (move, x) in loads.items():
        messages.setdefault((move.order, x.dtype), {})[name] = move, x
    return messages.values()


def _shapes(loads: dict[str, Load]) -> list[Shape]:
    """Of each tensor once it is traded."""
    return [
        (len(move.order), x.shape[1], move.slots.stop - move.slots.start, x.shape[3])
        for move, x in loads.values()
    ]


def _parts(message: Tensor, shapes: list[Shape]) -> Iterator[Tensor]:
    """A row of a message holds that row of each of its tensors, side by side."""
    width, offset = message.shape[1], 0
    for shape in shapes:
        _, batch, slots, dim = shape
        yield message.as_strided(shape, (width, slots * dim, dim, 1), offset)
        offset += batch * slots * dim


def _empty_message(like: Tensor, shapes: list[Shape]) -> Tensor:
    width = sum([batch * slots * dim for _, batch, slots, dim in shapes])
    return like.new_empty((shapes[0][0], width))


Trade = list[tuple[dict[str, Load], list[Shape], Transfer]]  # messages in flight


def post_to_heads(group: Group, loads: dict[str, Load]) -> Trade:
    trade: Trade = []
    for together in _messages(loads):
        shapes = _shapes(together)
        message = _empty_message(next(iter(together.values()))[1], shapes)
        for (move, x), part in zip(together.values(), _parts(message, shapes), strict=True):
            rowops.spread(part, x, move.rows, move.split, move.slots.start)
        trade.append((together, shapes, Transfer(group, message)))
    return trade


def wait_for_heads(trade: Trade) -> dict[str, Tensor]:
    moved = {}
    for together, shapes, transfer in trade:
        parts = _parts(transfer.wait(), shapes)
        for (name, (move, _)), shape, part in zip(together.items(), shapes, parts, strict=True):
            moved[name] = part.new_empty(shape)
            rowops.take_into(moved[name], part, move.order)
    return moved


def post_to_tokens(group: Group, moved: dict[str, Tensor], targets: dict[str, Load]) -> Trade:
    """Send `moved` back to the owners of its tokens, who will write it into `targets`."""
    trade: Trade = []
    for together in _messages(targets):
        shapes = _shapes(together)
        message = _empty_message(next(iter(together.values()))[1], shapes)
        for (name, (move, _)), part in zip(together.items(), _parts(message, shapes), strict=True):
            rowops.put(part, move.order, moved.pop(name))
        trade.append((together, shapes, Transfer(group, message)))
    return trade


def wait_for_tokens(trade: Trade) -> None:
    for together, shapes, transfer in trade:
        for (move, x), part in zip(together.values(), _parts(transfer.wait(), shapes), strict=True):
            rowops.collect(part, x, move.rows, move.split, move.slots.start)
