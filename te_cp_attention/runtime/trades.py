"""Trade tokens for heads, and back, for named `[tokens, batch, heads, dim]` tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import rowops
from ..plan.waves import AllToAll
from .route import Transfer, parts_of

Ways = dict[str, AllToAll]


class Message(NamedTuple):
    transfer: Transfer
    ways: Ways  # of the tensors in it


def _messages(ways: Ways, x: dict[str, Tensor], group: Any, back: bool) -> Iterator[Message]:
    """Tensors of one route, dtype and batch share a message."""
    kinds: dict[object, Ways] = {}
    for name, way in ways.items():
        kinds.setdefault((way.order, x[name].dtype, x[name].size(1)), {})[name] = way
    for alike in kinds.values():
        widths = [(len(way.slots), x[name].size(3)) for name, way in alike.items()]
        name, way = next(iter(alike.items()))
        yield Message(Transfer(way.route, group, x[name], widths, back), alike)


def post_to_heads(ways: Ways, local: dict[str, Tensor], group: Any) -> list[Message]:
    messages = list(_messages(ways, local, group, back=False))
    for transfer, alike in messages:
        for part, (name, way) in zip(transfer.message, alike.items(), strict=True):
            rowops.spread(part, local[name], way.route.rows, way.split, way.slots.start, way.rank)
        transfer.post()
    return messages


def wait_for_heads(
    messages: list[Message], new: Callable[[Tensor, Sequence[int]], Tensor] = Tensor.new_empty
) -> dict[str, Tensor]:
    moved = {}
    for transfer, ways in messages:
        parts = parts_of(transfer.wait(), transfer.widths)
        for part, (name, way) in zip(parts, ways.items(), strict=True):
            moved[name] = new(part, part.shape)
            rowops.put(moved[name], way.order, part)
    return moved


def post_to_tokens(ways: Ways, moved: dict[str, Tensor], group: Any) -> list[Message]:
    messages = list(_messages(ways, moved, group, back=True))
    for transfer, alike in messages:
        for part, (name, way) in zip(transfer.message, alike.items(), strict=True):
            rowops.copy(part, moved[name], way.order)
        transfer.post()
    return messages


def wait_for_tokens(messages: list[Message], local: dict[str, Tensor]) -> None:
    """Fills the rows of `local` that the route has."""
    for transfer, ways in messages:
        parts = parts_of(transfer.wait(), transfer.widths)
        for part, (name, way) in zip(parts, ways.items(), strict=True):
            rowops.collect(part, local[name], way.route.rows, way.split, way.slots.start, way.rank)
