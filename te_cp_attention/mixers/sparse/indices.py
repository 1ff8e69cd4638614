"""Rename keys on the device: by their order among those that a row sees, their position, or slot.

A key that the row cannot see becomes -1 under any name, so no kernel ever reads it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...offsets import MOST_TOKENS
from ...plan.keys import Keys, Seen
from ...plan.runs import Ints
from ...runtime.agreement import ShardError
from ...uploads import on_device

ORDER, POSITION, SLOT, _LENGTH = range(len(Seen._fields))


class Names(NamedTuple):
    table: Tensor  # [fields of `Seen`, intervals, rows]
    pool: int

    @staticmethod
    def of(table: Ints, pool: int, device: torch.device) -> "Names":
        return Names(on_device(table, device), pool)

    def of_rows(self, rows: slice) -> "Names":
        return Names(self.table[:, :, rows], self.pool)

    def _interval_of(self, index: Tensor, old: int, new: int) -> list[Tensor]:
        """The only one that can hold each index: its first key by both names, and its length."""
        fields = [self.table[field].T for field in (old, new, _LENGTH)]
        if self.table.size(1) == 1:
            return fields
        starts = torch.where(fields[2] > 0, fields[0], MOST_TOKENS)[:, 1:].to(index.dtype)
        index = index.expand(len(starts), -1)
        at = torch.searchsorted(starts.contiguous(), index.contiguous(), right=True)
        return [field.gather(1, at) for field in fields]

    def renamed(self, index: Tensor, old: int, new: int) -> Tensor:
        """`index` is `[rows, k]`, or `[k]` for all rows alike."""
        old_start, new_start, length = self._interval_of(index, old, new)
        step = index - old_start
        if old == POSITION and self.pool > 1:
            step = torch.where(step % self.pool == 0, step // self.pool, -1)
        named = new_start.add(step, alpha=self.pool if new == POSITION else 1)
        return torch.where((step >= 0) & (step < length), named, -1).int()

    def is_hidden(self, slots: int) -> Tensor:
        """`[rows, slots]`: whether each lies outside the row's intervals."""
        start, length = self.table[SLOT].T.long().clamp_min(0), self.table[_LENGTH].T
        edges, ones = length.new_zeros(len(length), slots + 1), torch.ones_like(length)
        edges.scatter_add_(1, start, ones).scatter_add_(1, start + length, -ones)
        return edges.cumsum_(1)[:, :-1] == 0

    def first(self, count: int, new: int) -> Tensor:
        """`[rows, count]`: the earliest keys that each row sees."""
        order = torch.arange(count, dtype=torch.int32, device=self.table.device)
        return self.renamed(order, ORDER, new)


def slots_of(chosen: Tensor | None, keys: Keys, device: torch.device) -> Tensor:
    """None stands for every visible key, and gives a power of two of columns."""
    names = Names.of(keys.table, keys.pool, device)
    if chosen is None:
        return names.first(1 << int(max(keys.seen.keys.max(), 1) - 1).bit_length(), SLOT)
    return names.renamed(chosen, POSITION, SLOT)


_ADVICE = (
    "Pass -1, or global positions of visible keys in the query's own document, as select_keys "
    "gives them for the same part and pool."
)


def _is_stray(chosen: Tensor, slots: Tensor) -> Tensor:
    return (slots < 0) & (chosen != -1)


def refuse_strays(chosen: Tensor, keys: Keys) -> None:
    """This waits for the device."""
    strays = _is_stray(chosen, slots_of(chosen, keys, chosen.device)).nonzero()
    if len(strays):
        row, column = strays[0].tolist()
        raise ShardError(
            f"chosen holds {int(chosen[row, column])} for row {row}, which cannot see such a key. "
            + _ADVICE,
            chosen.device,
        )


def checked_slots(chosen: Tensor | None, keys: Keys, device: torch.device) -> Tensor:
    """A GPU checks without making the host wait, and stops the process if it finds a stray."""
    slots = slots_of(chosen, keys, device)
    if chosen is not None and chosen.is_cuda:
        message = f"chosen holds a key that its row cannot see. {_ADVICE}"
        torch._assert_async(~_is_stray(chosen, slots).any(), message)
    return slots
