"""Copy, sum and merge rows of `[tokens, batch, heads, dim]` tensors. An LSE has a `dim` of 1.

Each operation has a Triton kernel and a torch twin with the same result. Both find their rows in a
table of runs, so a new pack uploads a few numbers for each document and none for each token.
"""

import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..plan.problem import HeadSplit
from ..plan.runs import Rows
from . import in_torch
from .tables import Table, table_of

_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST_TRITON_ROW = 1024  # Wider rows are biases, and each width would compile a kernel.


@cache
def _on_gpu(device: int) -> ModuleType:
    try:
        from . import in_triton

        rows = torch.zeros(2, 1, 1, 16, device=device)
        in_triton.take(rows[:1], rows[1:], Table(1))
    except Exception as error:  # Triton needs a C compiler at run time, which images often lack.
        warnings.warn(f"Triton cannot run ({error!r}); rows move with slower ops.", stacklevel=2)
        return in_torch
    return in_triton


def runs_triton(device: torch.device) -> bool:
    return _on_gpu(device.index) is not in_torch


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


def prepare(rows: Rows, device: torch.device) -> None:
    """Upload the tables by which any operation finds these rows."""
    table_of(rows, device)
    table_of(rows, device, distinct=True)


def copy(target: Tensor, source: Tensor, rows: Rows | None = None) -> Tensor:
    """`target[:] = source[rows]`. torch's own copy is slow between strided tensors."""
    table = Table(len(source)) if rows is None else table_of(rows, source.device)
    implementation_for(target, source).take(target, source, table)
    return target


def take(x: Tensor, rows: Rows) -> Tensor:
    """`x[rows]`, with the parts of `rows` as a batch: a view where one serves, and else a copy."""
    if rows.view is None:
        x = copy(x.new_empty((rows.count, *x.shape[1:])), x, rows)
        return x if rows.copies == 1 else as_batch(x, rows.copies)
    first, step = rows.view
    if rows.copies == 1:
        return x if rows.count == len(x) else x[first : first + rows.count]
    token, _, *others = x.stride()
    shape, offset = (rows.count // rows.copies, rows.copies, *x.shape[2:]), first * token
    return x.as_strided(shape, (token, step * token, *others), x.storage_offset() + offset)


def put(target: Tensor, rows: Rows, source: Tensor, add: bool = False) -> None:
    """`target[rows] = source`, or `+=`. Repeats are summed in fp32, in order, and rounded once."""
    table = table_of(rows, source.device, distinct=True)
    implementation_for(target, source).put(target, source, table, add)


def merge(out: Tensor, lse: Tensor, rows: Rows, other: Tensor, other_lse: Tensor) -> None:
    """Fold attention over further keys into `out[rows]` and `lse[rows]`, computing in fp32."""
    implementation_for(out, other).merge(out, other, lse, other_lse, table_of(rows, out.device))


def spread(
    message: Tensor, x: Tensor, rows: Rows, split: HeadSplit, first_slot: int, own: int
) -> None:
    """Fill `[ranks * rows, batch, width, dim]` with each rank's slots from `first_slot` on.

    The ranks are in order, but for `own`, which comes last.
    """
    table = table_of(rows, x.device)
    implementation_for(message, x).spread(message, x, table, split, first_slot, own)


def collect(
    message: Tensor, x: Tensor, rows: Rows, split: HeadSplit, first_slot: int, own: int
) -> None:
    """The transpose of `spread`. Unless the split is exact, the message must hold all slots."""
    table = table_of(rows, x.device)
    implementation_for(x, message).collect(message, x, table, split, first_slot, own)


def as_batch(x: Tensor, batch: int) -> Tensor:
    """A view of `batch` equal sequences that lie end to end."""
    return x.view(batch, -1, *x.shape[2:]).transpose(0, 1)


def end_to_end(x: Tensor) -> Tensor:
    """Undo `as_batch`, with a copy unless the sequences already lie that way."""
    (tokens, batch, *rest), strides = x.shape, x.stride()
    if batch == 1 or strides[1] == tokens * strides[0]:
        return x.as_strided((batch * tokens, 1, *rest), strides)
    return x.transpose(0, 1).reshape(batch * tokens, 1, *rest)


def scattered(x: Tensor, rows: Rows, count: int, fill: float) -> Tensor:
    """Undo `take`, with `fill` in the other of `count` rows."""
    whole = x.new_empty((count, *x.shape[1:]))
    if rows.length[rows.start >= 0].sum() < count:
        whole.fill_(fill)
    put(whole, rows, x)
    return whole
