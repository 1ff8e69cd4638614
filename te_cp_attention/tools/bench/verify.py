"""Check a timed path, at its full size and on real ranks, against the same attention without CP."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...sharding import shard
from .steps import Contender, layer_for, pack_arguments
from .workloads import Workload

# Two correct bf16 results differ by about one rounding. A misplaced or missing block gives about 1.
MOST_ROW_ERROR = 8 * torch.finfo(torch.bfloat16).eps


def _results(layer: torch.nn.Module, tensors: list[Tensor], pack: dict[str, Any]) -> list[Tensor]:
    leaves, dout = [x.detach().requires_grad_() for x in tensors[:3]], tensors[3]
    out = layer(*leaves, **pack).view(dout.shape)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def _worst_row(found: Tensor, right: Tensor) -> Tensor:
    right = right.flatten(-2).float()
    gap, size = (found.flatten(-2) - right).norm(dim=-1), right.norm(dim=-1)
    return (gap / size.clamp(min=size.median())).nan_to_num(torch.inf).max()


def worst_row_error(
    workload: Workload, contender: Contender, group: dist.ProcessGroup, device: str, **ours: Any
) -> float:
    """Of the output and the gradients on any rank, relative to that row or a typical one."""
    (heads, kv_heads), (qk_dim, v_dim) = workload.heads, workload.dims
    pack, generator = pack_arguments(workload, 0, device), torch.Generator(device).manual_seed(0)
    shape = (workload.tokens,) + (() if workload.is_packed else (workload.batch,))
    sizes = (heads // kv_heads, qk_dim), (1, qk_dim), (1, v_dim), (heads // kv_heads, v_dim)
    unsharded = layer_for(replace(workload, heads=(heads // kv_heads, 1)), contender, None, **ours)

    def own(tensors: list[Tensor]) -> list[Tensor]:
        offsets = pack.get("cu_seqlens_q")
        return [shard(x, group.size(), group.rank(), cu_seqlens_padded=offsets) for x in tensors]

    inputs, wanted = [], []
    for _ in range(kv_heads):  # The whole sequence is held for one K/V head at a time.
        options: dict[str, Any] = {
            "generator": generator,
            "device": device,
            "dtype": torch.bfloat16,
        }
        whole = [torch.randn(*shape, *size, **options) for size in sizes]
        inputs.append(own(whole))
        wanted.append(own(_results(unsharded, whole, pack)))
    local = [torch.cat(parts, -2) for parts in zip(*inputs, strict=True)]
    right = [torch.cat(parts, -2) for parts in zip(*wanted, strict=True)]
    layer = layer_for(workload, contender, group, **ours)
    errors = list(map(_worst_row, _results(layer, local, pack), right))
    # The timed passes are played from a tape, so record one on other values and check that too.
    _results(layer, [-x for x in local], pack)
    errors += map(_worst_row, _results(layer, local, pack), right)
    error = torch.stack(errors).max()
    dist.all_reduce(error, dist.ReduceOp.MAX, group=group)
    return error.item()
