"""The row operations as Triton kernels. `in_torch` states what they compute.

A program handles several *cells*, each the vector of one token, batch entry and head. Lengths are
run-time values and offsets are 64-bit, so a new pack compiles nothing and a long one cannot wrap.
"""

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS_PER_PROGRAM = 4096


@triton.jit
def _cells(count: int, batch: int, heads: int, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = (cell // (batch * heads)).to(tl.int64)
    entry = (cell // heads % batch).to(tl.int64)
    return cell < count, row, entry, (cell % heads).to(tl.int64)


@triton.jit(do_not_specialize=["count", "batch", "heads", "width"])
def _gather(  # type: ignore[no-untyped-def]
    target, where, source, table, count, batch, heads, width,
    target_token, target_batch, target_head, source_token, source_batch, source_head,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    live, row, entry, head = _cells(count, batch, heads, BLOCK)
    column = tl.arange(0, PADDED_DIM)[None, :]
    inside = live[:, None] & (column < DIM)
    target_row = row
    if where is not None:
        target_row = tl.load(where + row, live, 0).to(tl.int64)
    target += (target_row * target_token + entry * target_batch + head * target_head)[:, None]
    source += (entry * source_batch + head * source_head)[:, None]
    source_row = row
    if table is not None:
        source_row = tl.load(table + row * width, live, 0).to(tl.int64)
    total = tl.load(source + (source_row * source_token)[:, None] + column, inside, 0.0)
    if ACCUMULATE:
        total = tl.load(target + column, inside, 0.0).to(tl.float32) + total.to(tl.float32)
        if table is not None:
            for place in range(1, width):
                more = tl.load(table + row * width + place, live, -1).to(tl.int64)
                present = inside & (more >= 0)[:, None]
                term = tl.load(source + (more * source_token)[:, None] + column, present, 0.0)
                total += term.to(tl.float32)
    tl.store(target + column, total, inside)


@triton.jit(
    do_not_specialize=[
        "count", "batch", "heads", "lse_token", "lse_batch", "lse_head",
        "other_lse_token", "other_lse_batch", "other_lse_head",
    ]
)  # fmt: skip
def _merge(  # type: ignore[no-untyped-def]
    out, lse, where, other, other_lse, count, batch, heads,
    out_token, out_batch, out_head, lse_token, lse_batch, lse_head,
    other_token, other_batch, other_head, other_lse_token, other_lse_batch, other_lse_head,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    live, row, entry, head = _cells(count, batch, heads, BLOCK)
    column = tl.arange(0, PADDED_DIM)[None, :]
    inside = live[:, None] & (column < DIM)
    own_row = row
    if where is not None:
        own_row = tl.load(where + row, live, 0).to(tl.int64)
    out += (own_row * out_token + entry * out_batch + head * out_head)[:, None] + column
    other += (row * other_token + entry * other_batch + head * other_head)[:, None] + column
    lse += own_row * lse_token + entry * lse_batch + head * lse_head
    other_lse += row * other_lse_token + entry * other_lse_batch + head * other_lse_head
    own_log, other_log = tl.load(lse, live, 0.0), tl.load(other_lse, live, 0.0)
    lead = tl.where(own_log == other_log, 0.0, other_log - own_log)
    merged = tl.load(out, inside, 0.0).to(tl.float32) * tl.sigmoid(-lead)[:, None]
    merged += tl.load(other, inside, 0.0).to(tl.float32) * tl.sigmoid(lead)[:, None]
    tl.store(out, merged, inside)
    tl.debug_barrier()  # Several warps read each LSE, and one of them overwrites it.
    tl.store(lse, tl.maximum(own_log, other_log) + tl.log(1 + tl.exp(-tl.abs(lead))), live)


def _blocks(rows: int, like: Tensor) -> tuple[tuple[int], tuple[int, ...], tuple[int, ...]]:
    """The grid, the run-time sizes and the compile-time sizes."""
    _, batch, heads, dim = like.shape
    padded_dim = 1 << (dim - 1).bit_length()
    block = min(_ELEMENTS_PER_PROGRAM // padded_dim, 256)
    count = rows * batch * heads
    return (-(-count // block),), (count, batch, heads), (dim, padded_dim, block)


def gather(
    target: Tensor, where: Tensor | None, source: Tensor, table: Tensor | None, accumulate: bool
) -> None:
    grid, sizes, constants = _blocks((source if table is None else table).size(0), source)
    width = 1 if table is None else table.size(1)
    strides = *target.stride()[:3], *source.stride()[:3]
    _gather[grid](target, where, source, table, *sizes, width, *strides, *constants, accumulate)


def merge(
    out: Tensor, lse: Tensor, where: Tensor | None, other_out: Tensor, other_lse: Tensor
) -> None:
    grid, sizes, constants = _blocks(other_out.size(0), other_out)
    strides = *out.stride()[:3], *lse.stride(), *other_out.stride()[:3], *other_lse.stride()
    _merge[grid](out, lse, where, other_out, other_lse, *sizes, *strides, *constants)
