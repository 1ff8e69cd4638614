"""A program's places as tensors: new buffers, and strided views of those in the slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import rowops
from ..backends.protocol import Traits
from ..backends.selection import Allowed
from ..plan.program import Place

Slots = dict[int, Any]  # by buffer: tensors, groups and the handles of transfers
Action = Callable[[Slots], Any]


class Setting(NamedTuple):
    """All that steps need beyond the program."""

    device: torch.device
    traits: Traits
    allowed: Allowed
    scale: float
    softcap: float
    dropout: float
    batch_major: bool  # the memory order of the caller's tensors, which results follow
    lse_by_token: bool  # as ragged kernels have it; else `[batch, heads, tokens]`

    def dtype(self, place: Place) -> torch.dtype:
        own = self.traits.dtype
        if place.dtype in ("input", "sum"):
            return own if place.dtype == "input" else rowops.sum_dtype(own)
        return torch.bool if place.dtype == "bool" else self.traits.bias_dtype or own

    def geometry(self, place: Place) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides of a new buffer."""
        _, tokens, batch, heads, dim, *_ = place
        if not dim:
            by_token, by_head = (batch * heads, heads, 1), (1, heads * tokens, tokens)
            return (tokens, batch, heads), by_token if self.lse_by_token else by_head
        row, is_batch_major = heads * dim, self.batch_major and place.column is None
        outer = (row, tokens * row) if is_batch_major else (batch * row, row)
        return (tokens, batch, heads, dim), (*outer, dim, 1)


class View(NamedTuple):
    """Always of four axes; that of an LSE ends in one of length 1."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    start: int = 0  # the offset in bytes
    is_whole: bool = False

    def of(self, slots: Slots) -> Tensor:
        buffer, shape, strides, offset, _, is_whole = self
        x = slots[buffer]
        return x if is_whole else x.as_strided(shape, strides, x.storage_offset() + offset)


def view_of(place: Place, slots: Slots, copies: int = 1) -> View:
    """Rows that need an index are left to the caller. A whole place is cut into `copies`."""
    buffer, tokens, batch, heads, dim, _, rows, first_head, column = place
    base = slots[buffer]
    own = base.stride()
    token, entry, head, last = own if len(own) == 4 else (*own, 1)
    if column is not None:
        head = dim or 1
    offset, step = (column or 0) + first_head * head, tokens // copies
    if rows is not None and not rows.runs:
        tokens, copies, step = rows.count, rows.copies, rows.step
        offset += rows.start * token
    if copies > 1:
        tokens, batch, entry = tokens // copies, copies, step * token
    shape, strides = (tokens, batch, heads, dim or 1), (token, entry, head, last)
    is_whole = offset == 0 and strides == own and shape == base.shape
    return View(buffer, shape, strides, offset, offset and offset * base.itemsize, is_whole)


def allocation(buffer: int, *layout: Any) -> Action:
    """`layout` is a shape, strides, a dtype and a device."""
    allocate = rowops.allocator(*layout)

    def action(slots: Slots) -> None:
        slots[buffer] = allocate()

    return action


def row_action(operation: Callable[..., Any], views: list[View], *more: Any) -> Action:
    """Once a row kernel has run, it needs only the addresses, so no view is made again."""
    again: rowops.Repeat | None = None

    def action(slots: Slots) -> None:
        nonlocal again
        if again is None:
            again = operation(*[x.of(slots) for x in views], *more)
        else:
            again(*[slots[x.buffer].data_ptr() + x.start for x in views])

    return action
