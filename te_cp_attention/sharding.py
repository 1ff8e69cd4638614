"""Cut tensors into the shards of a layout, and rejoin them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import axis, choose, collection, filler, integer, optional_group, refusal, tensor
from .layout import (
    BALANCED,
    CONTIGUOUS,
    NAMES,
    ZIGZAG,
    Layout,
    check_fit,
    ownership_named,
    rank_of,
    size_of,
    slicers_top_k,
)
from .offsets import MOST_TOKENS, Offsets, check_total, host_offsets
from .plan.ownership import Ownership
from .plan.runs import Ints, exclusive_sum, expand_runs
from .rowops import sum_dtype
from .runtime.groups import group_of
from .runtime.tracing import refuse_second_derivative
from .shard_marks import leave_mark
from .uploads import taken


def _covering(name: str, offsets: Offsets, tokens: int) -> Ints:
    values = host_offsets(name, offsets)
    if values[-1] != tokens:
        raise ValueError(
            f"{name} ends at {values[-1]}, but the whole sequence has {tokens} tokens. The offsets "
            "are global, not divided by the CP size, and must cover every token."
        )
    return values


@torch._disable_dynamo
def _ownership(tokens: int, size: int, offsets: Offsets | None, layout: Layout | str) -> Ownership:
    if isinstance(layout, Layout):
        if offsets is not None:
            raise refusal("cu_seqlens_padded", offsets, "None, since a Layout has its own")
        return check_fit(layout.ownership, size, tokens)
    choose("layout", layout, NAMES)
    check_total("The whole tensor has", tokens)
    if offsets is None and layout == BALANCED:
        raise ValueError(
            "layout='balanced' follows from the documents, but cu_seqlens_padded is None. Pass "
            f"their offsets, which for one document are [0, {tokens}], or layout=Layout.balanced("
            "mask, cp_size)."
        )
    if layout == BALANCED and slicers_top_k and size > 1:
        raise ValueError(
            "layout='balanced' names other rows than this sparse model's packs have. Use the shard "
            f"or gather of Partition(Mask.documents(offsets), group, top_k={slicers_top_k[0]})."
        )
    if offsets is None:
        return ownership_named(layout, "x", np.array([0, tokens]), size)
    name = "cu_seqlens_padded"
    return ownership_named(layout, name, _covering(name, offsets, tokens), size)


@torch._disable_dynamo
def _shard(
    x: Tensor, seq_dim: int, size: int, rank: int, offsets: Offsets | None, layout: Layout | str
) -> Tensor:
    ownership = _ownership(x.size(seq_dim), size, offsets, layout)
    part = taken(x, seq_dim, ownership.indices(rank))
    if layout != CONTIGUOUS:  # That is also how to cut a tensor that is already in rank order.
        leave_mark(part, ownership, rank)
    return part


@torch._disable_dynamo
def _in_order(joined: Tensor, seq_dim: int, ownership: Ownership) -> Tensor:
    """From every rank's rows, end to end."""
    return taken(joined, seq_dim, ownership.places())


def shard(
    x: Tensor,
    cp_size: int,
    cp_rank: int,
    *,
    seq_dim: int = 0,
    cu_seqlens_padded: Offsets | None = None,
    layout: Layout | str = ZIGZAG,
) -> Tensor:
    """The tokens of the whole tensor `x` that `cp_rank` holds. Differentiable."""
    seq_dim, size = axis("seq_dim", seq_dim, tensor("x", x)), size_of(cp_size)
    rank = rank_of(cp_rank, size)
    return _shard(x, seq_dim, size, rank, cu_seqlens_padded, layout)


def unshard(
    parts: Sequence[Tensor],
    *,
    seq_dim: int = 0,
    cu_seqlens_padded: Offsets | None = None,
    layout: Layout | str = ZIGZAG,
) -> Tensor:
    """Rejoin every rank's shard, given in rank order, into natural order. Differentiable."""
    wanted = "a list of tensors, one for each rank"
    collection("parts", parts, wanted)
    shapes = [tuple(tensor("parts", part, wanted).shape) for part in parts]
    if len(set(shapes)) != 1:
        raise ValueError(f"parts have shapes {shapes}. Pass one shard per rank, all of one shape.")
    seq_dim = axis("seq_dim", seq_dim, parts[0])
    size = size_of(len(parts))
    ownership = _ownership(parts[0].size(seq_dim) * size, size, cu_seqlens_padded, layout)
    return _in_order(torch.cat(list(parts), seq_dim), seq_dim, ownership)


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
    layout: Layout | str = ZIGZAG,
) -> Tensor:
    """The whole tensor, in natural order, on every rank of `cp_group`. None means no CP.

    The gradient of `x` is the sum over all ranks' uses. If every rank computes the same loss from
    the result, divide that loss by the group's size.
    """
    seq_dim = axis("seq_dim", seq_dim, tensor("x", x))
    cp_group = optional_group("cp_group", group_of("cp_group", cp_group))
    size = 1 if cp_group is None else dist.get_world_size(cp_group)
    ownership = _ownership(x.size(seq_dim) * size, size, cu_seqlens_padded, layout)
    if size == 1:
        return x
    joined = torch.cat(_AllGather.apply(x, cp_group).unbind(0), seq_dim)
    return _in_order(joined, seq_dim, ownership)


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
    step = 2 * size_of(cp_size) * integer("multiple", multiple, 1, MOST_TOKENS)
    lengths = np.diff(_covering("cu_seqlens", cu_seqlens, x.size(seq_dim)))
    steps = -(-lengths // step)
    check_total(
        f"With cp_size={cp_size} and multiple={multiple}, the pack has", int(steps.sum()) * step
    )
    offsets = exclusive_sum(steps * step)
    shape = list(x.shape)
    shape[seq_dim] = int(offsets[-1])
    real = torch.from_numpy(expand_runs(offsets[:-1], lengths)).to(x.device, torch.long)
    padded = x.new_full(shape, filler("value", value, x)).index_copy(seq_dim, real, x)
    device = cu_seqlens.device if isinstance(cu_seqlens, Tensor) else x.device
    return padded, torch.from_numpy(offsets).to(device, torch.int32)
