"""The row operations in plain torch: the CPU path, and the reference for the Triton kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan.problem import HeadSplit
from .tables import Table


def _rows_and_places(table: Table) -> tuple[Tensor, Tensor]:
    """`[size]` rows, and `[width, size]` places where each is selected. Negative ones are none."""
    assert table.runs is not None
    number = torch.arange(table.size, dtype=torch.int32, device=table.runs.device)
    columns = table.runs[:, torch.searchsorted(table.runs[0], number, right=True) - 1].long()
    places = columns[2:] + number
    if table.last_place >= 0:
        places = torch.where(places < 0, places, table.last_place - places)
    return columns[1] - columns[0] + number, places


def _rows(table: Table) -> Tensor | slice:
    """At each place."""
    if table.runs is None:
        return slice(table.first, table.first + table.size)
    rows = _rows_and_places(table)[0]
    return rows if table.last_place < 0 else rows.flip(0)


def _or_zeros(x: Tensor, rows: Tensor) -> Tensor:
    return torch.where((rows >= 0)[:, None, None, None], x[rows.clamp(min=0)], 0)


def take(target: Tensor, source: Tensor, table: Table) -> None:
    rows = _rows(table)
    has_blanks = table.has_blanks and isinstance(rows, Tensor)
    target.copy_(_or_zeros(source, rows) if has_blanks else source[rows])  # type: ignore[arg-type]


def put(target: Tensor, source: Tensor, table: Table, add: bool) -> None:
    rows, terms = _rows(table._replace(runs=None)), [source]
    if table.runs is not None:
        rows, places = _rows_and_places(table)
        if table.has_blanks:
            rows, places = rows[rows >= 0], places[:, rows >= 0]
        terms = [source[places[0]], *(_or_zeros(source, each) for each in places[1:])]
    total, *others = [target[rows], *terms] if add else terms
    for term in others:
        total = total.to(torch.promote_types(total.dtype, torch.float32)) + term
    target[rows] = total.to(target.dtype)


def _blocks(x: Tensor, split: HeadSplit, first_slot: int, width: int) -> Tensor:
    """`[tokens, batch, ranks, width, dim]`."""
    return x.unflatten(2, (split.ranks, split.slots))[:, :, :, first_slot : first_slot + width]


def _by_token(message: Tensor, split: HeadSplit) -> Tensor:
    """Laid out like `_blocks`, but for the order of the ranks."""
    return message.unflatten(0, (split.ranks, len(message) // split.ranks)).permute(1, 2, 0, 3, 4)


def spread(
    message: Tensor, x: Tensor, table: Table, split: HeadSplit, first_slot: int, own: int
) -> None:
    x = x[_rows(table)]
    if not split.is_exact:
        x = x.repeat_interleave(split.repeat, 2)
        x = F.pad(x, (0, 0, 0, split.ranks * split.slots - x.size(2)))
    blocks, sent = _blocks(x, split, first_slot, message.size(2)), _by_token(message, split)
    sent[:, :, :own], sent[:, :, own:] = blocks[:, :, :own], blocks[:, :, own:].roll(-1, 2)


def collect(
    message: Tensor, x: Tensor, table: Table, split: HeadSplit, first_slot: int, own: int
) -> None:
    rows, sent = _rows(table), _by_token(message, split)
    blocks = torch.cat([sent[:, :, :own], sent[:, :, own:].roll(1, 2)], 2)
    if split.is_exact:
        _blocks(x, split, first_slot, message.size(2))[rows] = blocks
        return
    slots = blocks.flatten(2, 3)[:, :, : split.heads * split.repeat]
    repeats = slots.unflatten(2, (split.heads, split.repeat))
    x[rows] = repeats.sum(3, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)


def merge(out: Tensor, other: Tensor, lse: Tensor, other_lse: Tensor, table: Table) -> None:
    rows = _rows(table)
    own_lse = lse[rows]
    # Two empty results would give -inf - -inf.
    lead = torch.where(other_lse == own_lse, 0, other_lse - own_lse)
    merged = out[rows] * torch.sigmoid(-lead) + other * torch.sigmoid(lead)
    out[rows] = merged.to(out.dtype)
    lse[rows] = torch.logaddexp(own_lse, other_lse)
