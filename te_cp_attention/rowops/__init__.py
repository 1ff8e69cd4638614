"""Copy, sum and merge rows of `[tokens, batch, heads, dim]` tensors.

Each indexed operation has a Triton kernel and a torch twin with the same result.
"""

import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..indexing import Rows
from . import in_torch

_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST_TRITON_ROW = 1024  # Wider rows are biases, and each width would compile a kernel.


@cache
def _triton(device: torch.device) -> ModuleType:
    try:
        from . import in_triton

        rows = torch.zeros(2, 1, 1, 16, device=device)
        in_triton.gather(rows[:1], None, rows[1:], None, accumulate=False)
    except Exception as error:  # Triton needs a C compiler at run time, which images often lack.
        warnings.warn(f"Triton cannot run ({error!r}); rows move with slower ops.", stacklevel=2)
        return in_torch
    return in_triton


def _implementation(target: Tensor, source: Tensor) -> ModuleType:
    suits_triton = (
        source.is_cuda
        and source.dtype in _TRITON_DTYPES
        and source.dim() == 4
        and source.size(3) <= _WIDEST_TRITON_ROW
        and source.stride(3) == target.stride(3) == 1
    )
    return _triton(source.device) if suits_triton else in_torch


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_rows(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Allocate with tokens and batch in the memory order of `like`, so bshd needs no transpose."""
    if shape[1] > 1 and like.stride(1) > like.stride(0):
        return like.new_empty((shape[1], shape[0], *shape[2:]), dtype=dtype).transpose(0, 1)
    return like.new_empty(shape, dtype=dtype)


def in_16_byte_words(x: Tensor) -> bool:
    """Whether every head vector starts and ends on a 16-byte boundary."""
    per_word = 16 // x.element_size()
    token, batch, head, last = x.stride()
    return last == 1 and not (token | batch | head | x.size(3) | int(x.storage_offset())) % per_word


def take(x: Tensor, rows: Rows) -> Tensor:
    """`x[rows]`: a view for a range, else a copy."""
    if rows.index is None:
        return x if len(rows) == x.size(0) else x[rows.start : rows.stop]
    taken = x.new_empty((len(rows), *x.shape[1:]))
    take_into(taken, x, rows)
    return taken


def take_into(target: Tensor, x: Tensor, rows: Rows) -> None:
    if rows.index is None:
        target.copy_(x[rows.start : rows.stop])
    else:
        table = rows.index.on(x.device).unsqueeze(1)
        _implementation(target, x).gather(target, None, x, table, accumulate=False)


def put(target: Tensor, rows: Rows, x: Tensor) -> None:
    """`target[rows] = x`, for distinct rows."""
    if rows.index is None:
        target[rows.start : rows.stop].copy_(x)
    else:
        where = rows.index.on(x.device)
        _implementation(target, x).gather(target, where, x, None, accumulate=False)


def add(target: Tensor, rows: Rows, x: Tensor) -> None:
    """`target[rows] += x`. Repeated rows are summed in fp32, in order, and rounded once."""
    if rows.index is None:
        target[rows.start : rows.stop].add_(x)
    else:
        where, table = (array.on(x.device) for array in rows.transposed)
        _implementation(target, x).gather(target, where, x, table, accumulate=True)


def merge(out: Tensor, lse: Tensor, rows: Rows, other_out: Tensor, other_lse: Tensor) -> None:
    """Fold attention over further keys into `out[rows]` and `lse[rows]`, computing in fp32."""
    where = None
    if rows.index is None:
        out, lse = take(out, rows), take(lse, rows)
    else:
        where = rows.index.on(out.device)
    _implementation(out, other_out).merge(out, lse, where, other_out, other_lse)
