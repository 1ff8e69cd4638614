"""Copy, sum and merge rows of `[tokens, batch, heads, dim]` tensors.

Each operation has a Triton kernel and a torch twin with the same result.
"""

import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..indexing import HeadSplit, Rows
from . import in_torch

_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST_TRITON_ROW = 1024  # Wider rows are biases, and each width would compile a kernel.


@cache
def _on_gpu(device: int) -> ModuleType:
    try:
        from . import in_triton

        rows = torch.zeros(2, 1, 1, 16, device=device)
        for _ in range(2):  # The second launch takes another route.
            in_triton.gather(rows[:1], None, rows[1:], None, accumulate=False)
    except Exception as error:  # Triton needs a C compiler at run time, which images often lack.
        warnings.warn(f"Triton cannot run ({error!r}); rows move with slower ops.", stacklevel=2)
        return in_torch
    return in_triton


def implementation_for(target: Tensor, source: Tensor) -> ModuleType:
    if not source.is_cuda or source.dtype not in _TRITON_DTYPES:
        return in_torch
    dim = source.shape[3]
    suits_triton = dim == 1 or (
        dim <= _WIDEST_TRITON_ROW and source.stride(3) == target.stride(3) == 1
    )
    return _on_gpu(source.get_device()) if suits_triton else in_torch


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_rows(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Allocate with tokens and batch in the memory order of `like`, so bshd needs no transpose."""
    tokens, batch, heads, dim = shape
    if batch == 1 or like.stride(1) <= like.stride(0):
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, (heads * dim, tokens * heads * dim, dim, 1), dtype=dtype)


def _gather(
    target: Tensor, where: Tensor | None, source: Tensor, table: Tensor | None, accumulate: bool
) -> None:
    if source.dim() == 3:  # an LSE
        target, source = target.unsqueeze(3), source.unsqueeze(3)
    implementation_for(target, source).gather(target, where, source, table, accumulate)


def as_batch(x: Tensor, batch: int) -> Tensor:
    """A view of `batch` equal sequences that lie end to end."""
    return x.view(batch, -1, *x.shape[2:]).transpose(0, 1)


def end_to_end(x: Tensor, batch: int) -> Tensor:
    """Undo `as_batch`, with a copy unless the sequences already lie that way."""
    if batch == 1:
        return x
    shape = (batch * x.size(0), 1, *x.shape[2:])
    if x.stride(1) == x.size(0) * x.stride(0):
        return x.transpose(0, 1).view(shape)
    joined = x.new_empty(shape)
    _gather(as_batch(joined, batch), None, x, None, accumulate=False)
    return joined


def take(x: Tensor, rows: Rows) -> Tensor:
    """`x[rows]`: a view for ranges, else a copy. Several `rows.copies` become a batch."""
    if rows.index is not None:
        taken = x.new_empty((len(rows), *x.shape[1:]))
        take_into(taken, x, rows)
        return taken if rows.copies == 1 else as_batch(taken, rows.copies)
    length = rows.stop - rows.start
    if rows.copies == 1:
        return x if length == x.shape[0] else x[rows.start : rows.stop]
    token, _, *inner = x.stride()
    shape, strides = (length, rows.copies, *x.shape[2:]), (token, rows.step * token, *inner)
    return x.as_strided(shape, strides, x.storage_offset() + rows.start * token)


def _located(x: Tensor, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """A view of `rows`, or else all of `x` and their index."""
    return (take(x, rows), None) if rows.index is None else (x, rows.index.on(x.device))


def _matching(x: Tensor, rows: Rows) -> Tensor:
    """`x`, which is shaped as `take` gives `rows`, as `_located` addresses them."""
    return x if rows.index is None else end_to_end(x, rows.copies)


def take_into(target: Tensor, x: Tensor, rows: Rows) -> None:
    _gather(target, None, *_located(x, rows), accumulate=False)


def put(target: Tensor, rows: Rows, x: Tensor) -> None:
    """`target[rows] = x`, for distinct rows."""
    _gather(*_located(target, rows), _matching(x, rows), None, accumulate=False)


def add(target: Tensor, rows: Rows, x: Tensor) -> None:
    """`target[rows] += x`. Repeated rows are summed in fp32, in order, and rounded once."""
    if rows.index is None:
        _gather(take(target, rows), None, x, None, accumulate=True)
    else:
        where, table = (None if each is None else each.on(x.device) for each in rows.transposed)
        _gather(target, where, end_to_end(x, rows.copies), table, accumulate=True)


def spread(message: Tensor, x: Tensor, rows: Rows, split: HeadSplit, first_slot: int) -> None:
    """Fill `[ranks * rows, batch, width, dim]` with each rank's slots from `first_slot` on."""
    implementation_for(message, x).spread(message, *_located(x, rows), split, first_slot)


def collect(message: Tensor, x: Tensor, rows: Rows, split: HeadSplit, first_slot: int) -> None:
    """The transpose of `spread`. Unless the split is exact, the message must hold all slots."""
    implementation_for(x, message).collect(message, *_located(x, rows), split, first_slot)


def merge(out: Tensor, lse: Tensor, rows: Rows, other_out: Tensor, other_lse: Tensor) -> None:
    """Fold attention over further keys into `out[rows]` and `lse[rows]`, computing in fp32."""
    (out, where), (lse, _) = _located(out, rows), _located(lse, rows)
    other_out, other_lse = _matching(other_out, rows), _matching(other_lse, rows)
    implementation_for(out, other_out).merge(out, lse, where, other_out, other_lse)
