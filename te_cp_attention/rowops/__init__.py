"""Copy, sum and merge rows of `[tokens, batch, heads, dim]` tensors.

Each operation has a Triton kernel and a torch twin with the same result. A twin returns None, and a
kernel a `Repeat`, which runs it again on the addresses of other tensors of the same layouts.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from ..plan.program import Deal
from ..plan.runs import Rows
from ..uploads import on_device
from . import in_torch

Repeat = Callable[..., None]

_TRITON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WIDEST_TRITON_ROW = 1024  # Wider rows are biases, and each width would compile a kernel.


@cache
def _on_gpu(device: int) -> ModuleType:
    try:
        from . import in_triton

        rows = torch.zeros(2, 1, 1, 16, device=device)
        for _ in range(2):  # The second launch takes another route.
            in_triton.gather(rows[:1], rows[1:], None, None, accumulate=False)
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


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """On a GPU, which must be the current one, it allocates as compiled graphs do, undispatched."""
    if device.type == "cuda":
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return partial(allocate, tuple(shape), tuple(strides), dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def empty_rows(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Allocate with tokens and batch in the memory order of `like`, so bshd needs no transpose."""
    tokens, batch, heads, dim = shape
    if batch == 1 or like.stride(1) <= like.stride(0):
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, (heads * dim, tokens * heads * dim, dim, 1), dtype=dtype)


def gather(
    target: Tensor, source: Tensor, where: Tensor | None, table: Tensor | None, accumulate: bool
) -> Repeat | None:
    """`target[where[i]] (+)= sum of source[table[i, :]]`. None is the identity; -1 adds nothing."""
    return implementation_for(target, source).gather(target, source, where, table, accumulate)


def spread(
    message: Tensor, x: Tensor, where: Tensor | None, deal: Deal, first_slot: int
) -> Repeat | None:
    """Fill `[ranks * rows, batch, width, dim]` with each rank's slots from `first_slot` on."""
    return implementation_for(message, x).spread(message, x, where, deal, first_slot)


def collect(
    message: Tensor, x: Tensor, where: Tensor | None, deal: Deal, first_slot: int
) -> Repeat | None:
    """The transpose of `spread`. Unless the deal is exact, the message must hold all slots."""
    return implementation_for(x, message).collect(message, x, where, deal, first_slot)


def merge(
    out: Tensor, other: Tensor, lse: Tensor, other_lse: Tensor, where: Tensor | None
) -> Repeat | None:
    """Fold attention over further keys into `out[where]` and `lse[where]`, whose `dim` is 1."""
    return implementation_for(out, other).merge(out, other, lse, other_lse, where)


def as_batch(x: Tensor, batch: int) -> Tensor:
    """A view of `batch` equal sequences that lie end to end."""
    return x.view(batch, -1, *x.shape[2:]).transpose(0, 1)


def end_to_end(x: Tensor) -> Tensor:
    """Undo `as_batch`, with a copy unless the sequences already lie that way."""
    (tokens, batch, *rest), strides = x.shape, x.stride()
    if batch == 1 or strides[1] == tokens * strides[0]:
        return x.as_strided((batch * tokens, 1, *rest), strides)
    return x.transpose(0, 1).reshape(batch * tokens, 1, *rest)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.unsqueeze(3)  # an LSE


def take(x: Tensor, rows: Rows) -> Tensor:
    """`x[rows]`: a view for a range, else a copy."""
    if not rows.runs:
        return x[rows.start : rows.start + rows.count]
    taken = x.new_empty((rows.count, *x.shape[1:]))
    gather(_as_rows(taken), _as_rows(x), None, on_device(rows.index, x.device), False)
    return taken


def scattered(x: Tensor, rows: Rows, count: int, fill: float) -> Tensor:
    """Undo `take`, with `fill` in the other of `count` rows."""
    whole = x.new_full((count, *x.shape[1:]), fill)
    gather(_as_rows(whole), _as_rows(x), on_device(rows.index, x.device), None, False)
    return whole
