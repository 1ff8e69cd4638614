"""The one transport: an asynchronous all-to-all, and the two things that travel by it.

Every rank posts every exchange, in the same order, even with nothing to send.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import rowops
from .plan import Fetch, HeadSplit, Move

Group = dist.ProcessGroup | None
Item = TypeVar("Item")
Posted = TypeVar("Posted")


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
        work = dist.all_to_all_single(
            arrived,
            message,
            output_split_sizes=receive_counts,
            input_split_sizes=send_counts,
            group=group,
            async_op=True,
        )
        self._in_flight = [(work, arrived, message)]

    def wait(self) -> Tensor:
        work, arrived, _ = self._in_flight.pop()
        work.wait()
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
    return (message,) if len(widths) == 1 else message.split_with_sizes(widths, -1)


def fetch_keys(group: Group, fetch: Fetch, k: Tensor, v: Tensor) -> Transfer:
    widths = k.size(3), v.size(3)
    message = k.new_empty((len(fetch.send), k.size(1), k.size(2), sum(widths)))
    if len(fetch.send):
        for part, x in zip(columns(message, widths), (k, v), strict=True):
            rowops.take_into(part, x, fetch.send)
    return Transfer(group, message, fetch.send_counts, fetch.receive_counts)


def _copy_by_rank(by_token: Tensor, by_rank: Tensor, move: Move, outward: bool) -> None:
    """Between `[tokens, batch, ranks * slots, dim]` and `[ranks * tokens, batch, slots, dim]`."""
    if rowops.in_16_byte_words(by_token) and rowops.in_16_byte_words(by_rank):
        # torch's strided copy moves one element per thread; wide elements reach full bandwidth.
        by_token, by_rank = by_token.view(torch.complex128), by_rank.view(torch.complex128)
    ranks, slots = move.split.ranks, move.split.slots
    by_token = by_token.unflatten(2, (ranks, slots))[:, :, :, move.slots].permute(2, 0, 1, 3, 4)
    by_rank = by_rank.view(by_token.shape)
    by_rank.copy_(by_token) if outward else by_token.copy_(by_rank)


def spread_heads(x: Tensor, split: HeadSplit) -> Tensor:
    if split.repeat > 1:
        x = x.unsqueeze(3).expand(-1, -1, -1, split.repeat, -1).flatten(2, 3)
    missing = split.ranks * split.slots - x.size(2)
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def _sum_repeats(arrived: Tensor, split: HeadSplit) -> Tensor:
    """The transpose of `spread_heads`, applied to a message that holds all slots."""
    x = arrived.unflatten(0, (split.ranks, -1)).permute(1, 2, 0, 3, 4).flatten(2, 3)
    x = x[:, :, : split.heads * split.repeat]
    if split.repeat == 1:
        return x
    return x.unflatten(2, (split.heads, split.repeat)).sum(3, dtype=rowops.sum_dtype(x.dtype))


class Arriving(NamedTuple):
    move: Move
    widths: list[int]
    transfer: Transfer

    def wait(self) -> Sequence[Tensor]:
        return columns(rowops.take(self.transfer.wait(), self.move.order), self.widths)


class Returning(NamedTuple):
    move: Move
    targets: Sequence[Tensor]
    transfer: Transfer

    def wait(self) -> None:
        parts = columns(self.transfer.wait(), [x.size(3) for x in self.targets])
        for target, part in zip(self.targets, parts, strict=True):
            if part.numel() and self.move.split.is_exact:
                _copy_by_rank(target[self.move.rows], part, self.move, outward=False)
            elif part.numel():
                target[self.move.rows] = _sum_repeats(part, self.move.split)


def to_heads(group: Group, move: Move, *tensors: Tensor) -> Arriving:
    widths, slots = [x.size(3) for x in tensors], move.slots.stop - move.slots.start
    message = tensors[0].new_empty((len(move.order), tensors[0].size(1), slots, sum(widths)))
    for part, x in zip(columns(message, widths), tensors, strict=True):
        _copy_by_rank(spread_heads(x[move.rows], move.split), part, move, outward=True)
    return Arriving(move, widths, Transfer(group, message))


def to_tokens(
    group: Group, move: Move, tensors: Sequence[Tensor], targets: Sequence[Tensor]
) -> Returning:
    """Send `tensors` back to the owners of their tokens, who write them into `targets`."""
    widths = [x.size(3) for x in tensors]
    message = tensors[0].new_empty((*tensors[0].shape[:3], sum(widths)))
    for part, x in zip(columns(message, widths), tensors, strict=True):
        rowops.take_into(part, x, move.undo)
    return Returning(move, targets, Transfer(group, message))
