"""The row operations as Triton kernels. The package's `__init__` states what they compute.

A program handles several *cells*, each the vector of one token, batch entry and head. Lengths and
strides are run-time values and offsets are 64-bit, so a new pack compiles nothing and a long one
cannot wrap.
"""

# mypy: disable-error-code="no-untyped-def"

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plan.problem import HeadSplit
from .tables import Table

_ELEMENTS_PER_PROGRAM = 4096
_VECTOR = 8  # Strides come in this unit if they can, which lets the compiler load 16 bytes at once.
_SHARED = ["runs", "first", "last", "count", "batch", "heads", "a0", "a1", "a2", "b0", "b1", "b2"]


@triton.jit
def _cells(count, batch, heads, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr):
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column, live = tl.arange(0, PADDED_DIM)[None, :], cell < count
    number, entry = cell // (batch * heads), cell // heads % batch
    return number, entry, cell % heads, column, live, live[:, None] & (column < DIM)


@triton.jit
def _offset(row, entry, head, token_stride, batch_stride, head_stride):
    offset = row.to(tl.int64) * token_stride + entry.to(tl.int64) * batch_stride
    return offset + head.to(tl.int64) * head_stride


@triton.jit
def _at(x, row, entry, head, column, token_stride, batch_stride, head_stride, UNIT: tl.constexpr):
    offset = _offset(row, entry, head, token_stride, batch_stride, head_stride)
    return x + (offset * UNIT)[:, None] + column


@triton.jit
def _find(table, runs, first, number):
    """The run of each selected row, by bisection, and the row. Without runs, it is a range."""
    run, span = tl.zeros_like(number), runs
    while span > 1:
        half = span // 2
        run = tl.where(tl.load(table + run + half) <= number, run + half, run)
        span -= half
    row = first + number
    if runs > 0:
        row = tl.load(table + runs + run) + (number - tl.load(table + run))
    return run, row


@triton.jit
def _turned(place, last):
    return tl.where(last < 0, place, last - place)


@triton.jit(do_not_specialize=_SHARED)
def _take(
    target, source, table, runs, first, last, count, batch, heads, a0, a1, a2, b0, b1, b2,
    UNIT: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, entry, head, column, _, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    _, row = _find(table, runs, first, _turned(place, last))
    sources = _at(source, row, entry, head, column, b0, b1, b2, UNIT)
    value = tl.load(sources, inside & (row >= 0)[:, None], 0.0)
    tl.store(_at(target, place, entry, head, column, a0, a1, a2, UNIT), value, inside)


@triton.jit(do_not_specialize=[*_SHARED, "width", "add"])
def _put(
    target, source, table, runs, first, last, count, batch, heads, a0, a1, a2, b0, b1, b2,
    width, add,
    UNIT: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, entry, head, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    run, row = _find(table, runs, first, number)
    inside &= (row >= 0)[:, None]
    targets = _at(target, row, entry, head, column, a0, a1, a2, UNIT)
    total = tl.load(targets, inside & (add != 0), 0.0).to(tl.float32)
    for repeat in range(width):
        place = number + tl.load(table + (2 + repeat) * runs + run, live & (runs > 0), 0)
        terms = _at(source, _turned(place, last), entry, head, column, b0, b1, b2, UNIT)
        total += tl.load(terms, inside & (place >= 0)[:, None], 0.0).to(tl.float32)
    tl.store(targets, total, inside)


_SPLIT = [*_SHARED, "rows", "real_heads", "repeat", "ranks", "slots", "first_slot", "width", "own"]


@triton.jit
def _block_of(rank, ranks, own):
    return tl.where(rank == own, ranks - 1, rank - (rank > own).to(tl.int32))


@triton.jit(do_not_specialize=_SPLIT)
def _spread(
    message, x, table, runs, first, last, count, batch, heads, a0, a1, a2, b0, b1, b2,
    rows, real_heads, repeat, ranks, slots, first_slot, width, own,
    UNIT: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, entry, number, column, _, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    _, token = _find(table, runs, first, _turned(place, last))
    rank, slot = number // width, number % width
    head = (rank * slots + first_slot + slot) // repeat
    is_real = inside & (head < real_heads)[:, None]
    value = tl.load(_at(x, token, entry, head, column, b0, b1, b2, UNIT), is_real, 0.0)
    row = _block_of(rank, ranks, own) * rows + place
    tl.store(_at(message, row, entry, slot, column, a0, a1, a2, UNIT), value, inside)


@triton.jit(do_not_specialize=_SPLIT)
def _collect(
    message, x, table, runs, first, last, count, batch, heads, a0, a1, a2, b0, b1, b2,
    rows, real_heads, repeat, ranks, slots, first_slot, width, own,
    UNIT: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, entry, number, column, _, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    _, token = _find(table, runs, first, _turned(place, last))
    begin = number * repeat
    head = (begin // width * slots + first_slot + begin % width) // repeat
    inside &= (head < real_heads)[:, None]
    total = tl.zeros((BLOCK, PADDED_DIM), tl.float32)
    for copy in range(repeat):
        row = _block_of((begin + copy) // width, ranks, own) * rows + place
        terms = _at(message, row, entry, (begin + copy) % width, column, a0, a1, a2, UNIT)
        total += tl.load(terms, inside, 0.0).to(tl.float32)
    tl.store(_at(x, token, entry, head, column, b0, b1, b2, UNIT), total, inside)


@triton.jit(do_not_specialize=[*_SHARED, "c0", "c1", "c2", "d0", "d1", "d2"])
def _merge(
    out, other, table, runs, first, last, count, batch, heads, a0, a1, a2, b0, b1, b2,
    lse, other_lse, c0, c1, c2, d0, d1, d2,
    UNIT: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, entry, head, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    _, row = _find(table, runs, first, _turned(place, last))
    outs = _at(out, row, entry, head, column, a0, a1, a2, UNIT)
    others = _at(other, place, entry, head, column, b0, b1, b2, UNIT)
    logs = lse + _offset(row, entry, head, c0, c1, c2)
    own_log = tl.load(logs, live, 0.0)
    other_log = tl.load(other_lse + _offset(place, entry, head, d0, d1, d2), live, 0.0)
    lead = tl.where(own_log == other_log, 0.0, other_log - own_log)
    merged = tl.load(outs, inside, 0.0).to(tl.float32) * tl.sigmoid(-lead)[:, None]
    merged += tl.load(others, inside, 0.0).to(tl.float32) * tl.sigmoid(lead)[:, None]
    tl.store(outs, merged, inside)
    tl.debug_barrier()  # Several warps read each LSE, and one of them overwrites it.
    tl.store(logs, tl.maximum(own_log, other_log) + tl.log(1 + tl.exp(-tl.abs(lead))), live)


@cache
def _no_runs(device: torch.device) -> Tensor:
    """It is never read."""
    return torch.empty(3, 4, dtype=torch.int32, device=device)


def _launch(kernel: Any, a: Tensor, b: Tensor, table: Table, heads: int, *more: Any) -> None:
    _, batch, _, dim = a.shape
    padded_dim, count = 1 << (dim - 1).bit_length(), table.size * batch * heads
    block = min(_ELEMENTS_PER_PROGRAM // padded_dim, 256)
    if count == 0:
        return
    (a0, a1, a2, _), (b0, b1, b2, _) = a.stride(), b.stride()
    strides = a0, a1 * (batch > 1), a2, b0, b1 * (batch > 1), b2
    unit = 1 if dim == 1 or any(stride % _VECTOR for stride in strides) else _VECTOR
    runs = (_no_runs(a.device), 0) if table.runs is None else (table.runs, table.runs.size(1))
    kernel[(-(-count // block),)](
        a, b, *runs, table.first, table.last_place, count, batch, heads,
        *[stride // unit for stride in strides], *more, unit, dim, padded_dim, block,
    )  # fmt: skip


def take(target: Tensor, source: Tensor, table: Table) -> None:
    _launch(_take, target, source, table, source.size(2))


def put(target: Tensor, source: Tensor, table: Table, add: bool) -> None:
    width = 1 if table.runs is None else len(table.runs) - 2
    _launch(_put, target, source, table, source.size(2), width, int(add))


def spread(
    message: Tensor, x: Tensor, table: Table, split: HeadSplit, first_slot: int, own: int
) -> None:
    width = message.size(2)
    sizes = table.size, split.heads, split.repeat, split.ranks, split.slots, first_slot, width, own
    _launch(_spread, message, x, table, split.ranks * width, *sizes)


def collect(
    message: Tensor, x: Tensor, table: Table, split: HeadSplit, first_slot: int, own: int
) -> None:
    width = message.size(2)
    sizes = table.size, split.heads, split.repeat, split.ranks, split.slots, first_slot, width, own
    _launch(_collect, message, x, table, split.ranks * width // split.repeat, *sizes)


def merge(out: Tensor, other: Tensor, lse: Tensor, other_lse: Tensor, table: Table) -> None:
    logs = lse, other_lse, *lse.stride()[:3], *other_lse.stride()[:3]
    _launch(_merge, out, other, table, other.size(2), *logs)
