"""The row operations as Triton kernels. The package's `__init__` states what they compute.

A program handles several *cells*, each the vector of one token, batch entry and head. Lengths are
run-time values and offsets are 64-bit, so a new pack compiles nothing and a long one cannot wrap.
"""

# mypy: disable-error-code="no-untyped-def"

from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from ..plan.program import Deal
from . import Repeat

_ELEMENTS_PER_PROGRAM = 4096
_SIZES = ["count", "batch", "heads"]


@triton.jit
def _cells(count, batch, heads, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr):
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column, live = tl.arange(0, PADDED_DIM)[None, :], cell < count
    row, entry = (cell // (batch * heads)).to(tl.int64), (cell // heads % batch).to(tl.int64)
    return row, entry, cell % heads, column, live, live[:, None] & (column < DIM)


@triton.jit
def _at(x, row, entry, head, column, token_stride, batch_stride, head_stride):
    offset = row * token_stride + entry * batch_stride + head.to(tl.int64) * head_stride
    return x + offset[:, None] + column


@triton.jit
def _row_at(index, stride, row, live):
    """A stride of 0 stands for no index. As a constant it would compile a kernel in mid-run."""
    return tl.where(stride > 0, tl.load(index + row * stride, live & (stride > 0), 0), row)


@triton.jit(do_not_specialize=[*_SIZES, "accumulate", "has_where", "width"])
def _gather(
    target, source, where, table, count, batch, heads, accumulate, has_where, width,
    t0, t1, t2, s0, s1, s2, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, entry, head, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    targets = _at(target, _row_at(where, has_where, row, live), entry, head, column, t0, t1, t2)
    sources = _at(source, _row_at(table, width, row, live), entry, head, column, s0, s1, s2)
    total = tl.load(sources, inside, 0.0).to(tl.float32)
    if accumulate != 0:
        total = tl.load(targets, inside, 0.0).to(tl.float32) + total
    for place in range(1, width):
        more = tl.load(table + row * width + place, live, -1).to(tl.int64)
        present = inside & (more >= 0)[:, None]
        term = tl.load(_at(source, more, entry, head, column, s0, s1, s2), present, 0.0)
        total += term.to(tl.float32)
    tl.store(targets, total, inside)


_DEAL = [*_SIZES, "rows", "real_heads", "repeat", "slots", "first_slot", "width", "has_where"]


@triton.jit(do_not_specialize=_DEAL)
def _spread(
    message, x, where, count, batch, heads, rows, real_heads, repeat, slots, first_slot, width,
    has_where, m0, m1, m2, x0, x1, x2,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, entry, place, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    token = _row_at(where, has_where, row, live)
    rank, slot = (place // width).to(tl.int64), place % width
    head = (place // width * slots + first_slot + slot) // repeat
    is_real = inside & (head < real_heads)[:, None]
    value = tl.load(_at(x, token, entry, head, column, x0, x1, x2), is_real, 0.0)
    tl.store(_at(message, rank * rows + row, entry, slot, column, m0, m1, m2), value, inside)


@triton.jit(do_not_specialize=_DEAL)
def _collect(
    message, x, where, count, batch, heads, rows, real_heads, repeat, slots, first_slot, width,
    has_where, m0, m1, m2, x0, x1, x2,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, entry, number, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    token = _row_at(where, has_where, row, live)
    first = number * repeat
    head = (first // width * slots + first_slot + first % width) // repeat
    inside &= (head < real_heads)[:, None]
    total = tl.zeros((BLOCK, PADDED_DIM), tl.float32)
    for copy in range(repeat):
        rank, slot = ((first + copy) // width).to(tl.int64), (first + copy) % width
        term = tl.load(
            _at(message, rank * rows + row, entry, slot, column, m0, m1, m2), inside, 0.0
        )
        total += term.to(tl.float32)
    tl.store(_at(x, token, entry, head, column, x0, x1, x2), total, inside)


@triton.jit(do_not_specialize=[*_SIZES, "a0", "a1", "a2", "b0", "b1", "b2", "has_where"])
def _merge(
    out, other, lse, other_lse, where, count, batch, heads, a0, a1, a2, b0, b1, b2, has_where,
    t0, t1, t2, s0, s1, s2, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, entry, head, column, live, inside = _cells(count, batch, heads, DIM, PADDED_DIM, BLOCK)
    own_row = _row_at(where, has_where, row, live)
    outs = _at(out, own_row, entry, head, column, t0, t1, t2)
    others = _at(other, row, entry, head, column, s0, s1, s2)
    logs = lse + own_row * a0 + entry * a1 + head.to(tl.int64) * a2
    own_log = tl.load(logs, live, 0.0)
    other_log = tl.load(other_lse + row * b0 + entry * b1 + head.to(tl.int64) * b2, live, 0.0)
    lead = tl.where(own_log == other_log, 0.0, other_log - own_log)
    merged = tl.load(outs, inside, 0.0).to(tl.float32) * tl.sigmoid(-lead)[:, None]
    merged += tl.load(others, inside, 0.0).to(tl.float32) * tl.sigmoid(lead)[:, None]
    tl.store(outs, merged, inside)
    tl.debug_barrier()  # Several warps read each LSE, and one of them overwrites it.
    tl.store(logs, tl.maximum(own_log, other_log) + tl.log(1 + tl.exp(-tl.abs(lead))), live)


# Triton's own dispatch takes twice as long as the launch, and small steps are bound by the host.
# From 3.3 on, a compiled kernel takes the same arguments as its function.
# AMD's backend (as of 3.6) also compiles for whether each storage is under 2 GiB, with 32-bit
# offsets if so, and the key below does not hold that.
CAN_LAUNCH_DIRECTLY = Version(triton.__version__).release >= (3, 3) and not torch.version.hip
_MOST_COMPILED = 4096
_compiled: dict[tuple[Any, ...], Any] = {}


@cache
def _no_index(device: torch.device) -> Tensor:
    """It is never read."""
    return torch.empty(4, dtype=torch.int32, device=device)


def direct_launch(
    compiled: Any, programs: int, device: int, indices: Any, *constants: Any
) -> Repeat:
    """As compiled graphs launch a kernel: without Triton's lookups, and its profiler's hooks."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    rest = *[x.data_ptr() for x in indices], *constants

    def again(*addresses: int, _alive: Any = indices) -> None:
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *rest)

    return again


def _launch(
    kernel: Any,
    matrices: tuple[Tensor, ...],
    optional: tuple[Tensor | None, ...],
    cells: tuple[int, int, int],
    sizes: tuple[int, ...],
) -> Repeat | None:
    """The strides of the first two matrices are passed after the run-time `sizes`."""
    first, second = matrices[:2]
    (rows, batch, heads), dim = cells, first.shape[3]
    (a0, a1, a2, _), (b0, b1, b2, _) = first.stride(), second.stride()
    padded_dim = 1 << (dim - 1).bit_length()
    count, block = rows * batch * heads, min(_ELEMENTS_PER_PROGRAM // padded_dim, 256)
    if count == 0:
        return lambda *_: None
    many = batch > 1
    fixed = a0, a1 * many, a2, b0, b1 * many, b2, dim, padded_dim, block
    indices = [_no_index(first.device) if x is None else x for x in optional]
    # All that a kernel is compiled for. Sizes are not in it.
    kinds = [(x.dtype, x.data_ptr() % 16 == 0) for x in (*matrices, *indices)]
    key = id(kernel), first.get_device(), fixed, *kinds
    programs, compiled = -(-count // block), _compiled.get(key)
    constants = count, batch, heads, *sizes, *fixed
    if compiled is not None:
        again = direct_launch(compiled, programs, first.get_device(), indices, *constants)
        again(*[x.data_ptr() for x in matrices])
        return again
    compiled = kernel[programs, 1, 1](*matrices, *indices, *constants)
    if not CAN_LAUNCH_DIRECTLY:
        return None
    if len(_compiled) < _MOST_COMPILED:
        _compiled[key] = compiled
    return direct_launch(compiled, programs, first.get_device(), indices, *constants)


def gather(
    target: Tensor, source: Tensor, where: Tensor | None, table: Tensor | None, accumulate: bool
) -> Repeat | None:
    (rows, batch, heads, _), width = source.shape, 0
    if table is not None:
        rows, width = table.shape[0], table.shape[1] if table.dim() == 2 else 1
    sizes = int(accumulate), int(where is not None), width
    return _launch(_gather, (target, source), (where, table), (rows, batch, heads), sizes)


def _dealt(
    kernel: Any, message: Tensor, x: Tensor, where: Tensor | None, deal: Deal, first_slot: int
) -> Repeat | None:
    rows, (_, batch, width, _) = message.shape[0] // deal.ranks, message.shape
    sizes = rows, deal.heads, deal.repeat, deal.slots, first_slot, width, int(where is not None)
    heads = deal.ranks * width // (deal.repeat if kernel is _collect else 1)
    return _launch(kernel, (message, x), (where,), (rows, batch, heads), sizes)


spread, collect = partial(_dealt, _spread), partial(_dealt, _collect)


def merge(
    out: Tensor, other: Tensor, lse: Tensor, other_lse: Tensor, where: Tensor | None
) -> Repeat | None:
    rows, batch, heads, _ = other.shape
    sizes = *lse.stride()[:3], *other_lse.stride()[:3], int(where is not None)
    return _launch(_merge, (out, other, lse, other_lse), (where,), (rows, batch, heads), sizes)
