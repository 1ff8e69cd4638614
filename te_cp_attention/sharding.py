"""Which rank holds which token, and the helpers that cut and rejoin tensors that way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import (
    axis,
    choose,
    collection,
    filler,
    instance,
    integer,
    optional_group,
    refusal,
    tensor,
)
from .indexing import Ints, exclusive_sum, expand_runs
from .rowops import sum_dtype

ZIGZAG = "zigzag"  # each document in 2 * size chunks; rank r holds r and 2 * size - 1 - r
CONTIGUOUS = "contiguous"  # the whole pack in `size` slices
CONTIGUOUS_BATCH = "contiguous batch"  # a contiguous dense batch, seen as a pack: each in slices

MOST_TOKENS = 1 << 30  # Row indices are 32-bit.

Offsets = Tensor | Sequence[int]


class Chunks(NamedTuple):
    """Runs of stored tokens, each `[ranks, documents, runs]`, in each rank's local order."""

    start: Ints  # global storage position
    length: Ints
    row: Ints  # local row


def chunks_of(offsets: Ints, size: int, layout: str) -> Chunks:
    """Documents lie innermost in memory, as NumPy is slow to loop over an axis of two runs."""
    return Chunks(*(x.swapaxes(1, 2) for x in _chunks_by_run(offsets, size, layout)))


def _chunks_by_run(offsets: Ints, size: int, layout: str) -> tuple[Ints, Ints, Ints]:
    rank = np.arange(size)[:, None, None]
    begin, end = offsets[:-1], offsets[1:]
    if layout == CONTIGUOUS or size == 1:
        share = offsets[-1] // size
        start = np.clip(begin, rank * share, (rank + 1) * share)
        stop = np.clip(end, rank * share, (rank + 1) * share)
        return start, stop - start, start - rank * share
    which = np.concatenate([rank, 2 * size - 1 - rank], 1) if layout == ZIGZAG else rank
    runs = which.shape[1]
    length = (end - begin) // (runs * size)
    start, row = begin + which * length, begin // size + np.arange(runs)[:, None] * length
    return start, np.broadcast_to(length, start.shape), np.broadcast_to(row, start.shape)


def check_offsets(name: str, values: Ints) -> None:
    if values.ndim != 1 or len(values) < 2 or values[0] != 0:
        raise ValueError(
            f"{name}={preview(values)} must be a 1-D running total that starts at 0 and has an "
            "entry after each document, such as [0, 8, 24]."
        )
    falls = np.flatnonzero(values[1:] < values[:-1])
    if len(falls):
        at = falls[0]
        raise ValueError(
            f"{name} is not sorted: entry {at + 1} is {values[at + 1]}, after {values[at]}. Pass "
            "running totals, not lengths; repeat the last total to fill unused entries."
        )


def check_divisible(name: str, offsets: Ints, size: int, layout: str) -> None:
    """Refuse lengths that `layout` could only split by dropping tokens."""
    if size == 1:
        return
    if layout == CONTIGUOUS:
        multiple, spans = size, offsets[-1:]
    else:
        multiple, spans = 2 * size if layout == ZIGZAG else size, np.diff(offsets)
    uneven = np.flatnonzero(spans % multiple)
    if len(uneven):
        span = int(spans[uneven[0]])
        which = f"document {uneven[0]}" if len(spans) > 1 else "the sequence"
        raise ValueError(
            f"{name}: {which} has {span} tokens, but the {layout} layout over {size} ranks needs a "
            f"multiple of {multiple}. Pad it to {span + -span % multiple}; "
            "te_cp_attention.pad_packed does that for packed input."
        )


def preview(values: Ints) -> str:
    return np.array2string(values, separator=", ", threshold=8, formatter={"int": str})


def _host_offsets(name: str, offsets: Offsets, tokens: int) -> Ints:
    wanted = "integer running totals, such as [0, 8, 24]"
    instance(name, offsets, (Tensor, np.ndarray, Sequence), wanted)
    try:
        values = np.asarray(offsets.cpu() if isinstance(offsets, Tensor) else offsets)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged, or of no NumPy dtype
        raise refusal(name, offsets, wanted) from error
    if values.dtype.kind not in "iu":
        raise refusal(name, offsets, wanted)
    values = values.astype(np.int64)
    check_offsets(name, values)
    if values[-1] != tokens:
        raise ValueError(
            f"{name} ends at {values[-1]}, but the whole sequence has {tokens} tokens. The offsets "
            "are global, not divided by the CP size, and must cover every token."
        )
    return values


def _check_total(what: str, tokens: int) -> None:
    if tokens > MOST_TOKENS:
        raise ValueError(f"{what} {tokens} tokens, and the limit is {MOST_TOKENS}. Use fewer.")


def _token_order(tokens: int, size: int, offsets: Offsets | None, layout: str) -> Tensor:
    """`[size, tokens / size]`: the global position of each rank's rows."""
    choose("layout", layout, (ZIGZAG, CONTIGUOUS))
    _check_total("The whole tensor has", tokens)
    if offsets is None:
        name, bounds = "x", np.array([0, tokens])
    else:
        name, bounds = "cu_seqlens_padded", _host_offsets("cu_seqlens_padded", offsets, tokens)
    check_divisible(name, bounds, size, layout)
    chunks = chunks_of(bounds, size, layout)
    order = torch.from_numpy(expand_runs(chunks.start, chunks.length))
    return order.long().view(size, tokens // size)


def _size(cp_size: Any) -> int:
    return integer("cp_size", cp_size, 1, MOST_TOKENS)


def shard(
    x: Tensor,
    cp_size: int,
    cp_rank: int,
    *,
    seq_dim: int = 0,
    cu_seqlens_padded: Offsets | None = None,
    layout: str = ZIGZAG,
) -> Tensor:
    """The tokens of the whole tensor `x` that `cp_rank` holds. Differentiable."""
    seq_dim, cp_size = axis("seq_dim", seq_dim, tensor("x", x)), _size(cp_size)
    wanted = f"the rank inside the CP group, from 0 to {cp_size - 1}"
    cp_rank = integer("cp_rank", cp_rank, 0, cp_size - 1, wanted)
    order = _token_order(x.size(seq_dim), cp_size, cu_seqlens_padded, layout)
    return x.index_select(seq_dim, order[cp_rank].to(x.device))


def unshard(
    parts: Sequence[Tensor],
    *,
    seq_dim: int = 0,
    cu_seqlens_padded: Offsets | None = None,
    layout: str = ZIGZAG,
) -> Tensor:
    """Rejoin every rank's shard, given in rank order, into natural order. Differentiable."""
    wanted = "a list of tensors, one for each rank"
    collection("parts", parts, wanted)
    shapes = [tuple(tensor("parts", part, wanted).shape) for part in parts]
    if len(set(shapes)) != 1:
        raise ValueError(f"parts have shapes {shapes}. Pass one shard per rank, all of one shape.")
    seq_dim = axis("seq_dim", seq_dim, parts[0])
    joined = torch.cat(list(parts), seq_dim)
    order = _token_order(joined.size(seq_dim), len(parts), cu_seqlens_padded, layout)
    return joined.index_select(seq_dim, order.flatten().argsort().to(joined.device))


def refuse_second_derivative(name: str) -> None:
    """Called in a backward, which has gradients enabled only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} has no second derivative. Run backward without create_graph=True."
        )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        parts = x.new_empty((dist.get_world_size(group), *x.shape))
        dist.all_gather(list(parts), x.contiguous(), group=group)
        return parts

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("gather")
        # Not a reduce-scatter, which would round a 16-bit running sum at every hop.
        grad = grad.contiguous()
        shares = torch.empty_like(grad)
        dist.all_to_all_single(shares, grad, group=ctx.group)
        return shares.sum(0, dtype=sum_dtype(grad.dtype)).to(grad.dtype), None


def gather(
    x: Tensor,
    cp_group: dist.ProcessGroup | None,
    *,
    seq_dim: int = 0,
    cu_seqlens_padded: Offsets | None = None,
    layout: str = ZIGZAG,
) -> Tensor:
    """The whole tensor, in natural order, on every rank of `cp_group`. None means no CP.

    The gradient of `x` is the sum over all ranks' uses. If every rank computes the same loss from
    the result, divide that loss by the group's size.
    """
    seq_dim = axis("seq_dim", seq_dim, tensor("x", x))
    optional_group("cp_group", cp_group)
    size = 1 if cp_group is None else dist.get_world_size(cp_group)
    order = _token_order(x.size(seq_dim) * size, size, cu_seqlens_padded, layout)
    if size == 1:
        return x
    joined = torch.cat(_AllGather.apply(x, cp_group).unbind(0), seq_dim)
    return joined.index_select(seq_dim, order.flatten().argsort().to(x.device))


def pad_packed(
    x: Tensor,
    cu_seqlens: Offsets,
    cp_size: int,
    *,
    seq_dim: int = 0,
    value: float = 0,
    multiple: int = 1,
) -> tuple[Tensor, Tensor]:
    """Pad each document with `value` to a multiple of `2 * cp_size * multiple`.

    Returns the padded tensor and its int32 `cu_seqlens_padded`. With sequence parallelism, pass
    the tensor-parallel size as `multiple`. Differentiable.
    """
    seq_dim = axis("seq_dim", seq_dim, tensor("x", x))
    step = 2 * _size(cp_size) * integer("multiple", multiple, 1, MOST_TOKENS)
    lengths = np.diff(_host_offsets("cu_seqlens", cu_seqlens, x.size(seq_dim)))
    steps = -(-lengths // step)
    _check_total(
        f"With cp_size={cp_size} and multiple={multiple}, the pack has", int(steps.sum()) * step
    )
    offsets = exclusive_sum(steps * step)
    shape = list(x.shape)
    shape[seq_dim] = int(offsets[-1])
    real = torch.from_numpy(expand_runs(offsets[:-1], lengths)).to(x.device, torch.long)
    padded = x.new_full(shape, filler("value", value, x)).index_copy(seq_dim, real, x)
    device = cu_seqlens.device if isinstance(cu_seqlens, Tensor) else x.device
    return padded, torch.from_numpy(offsets).to(device, torch.int32)
