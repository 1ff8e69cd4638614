"""Feed the comparison a timed path at its full size, on ranks that may all share one GPU."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ...comparison import Comparison, Inputs, compare_shards, results_of
from ...sharding import shard
from ..layers import layer_for, pack_arguments, random_inputs
from ..workload import Workload


def compare_at_full_size(
    workload: Workload, comm_type: str, group: dist.ProcessGroup, device: str, **options: Any
) -> Comparison:
    """Against the same dtype without CP, as a wider one would take minutes at 128k tokens.

    It does not cover sinks, which the benchmark's cases do not have.
    """
    heads, kv_heads = workload.heads
    part = replace(workload, heads=(heads // kv_heads, 1))
    pack, generator = pack_arguments(workload, 0, device), torch.Generator(device).manual_seed(0)
    unsharded, layout = layer_for(part, None, **options), workload.layout_of(workload.mask())

    def own(x: torch.Tensor) -> torch.Tensor:
        return shard(x, group.size(), group.rank(), layout=layout)

    inputs, wanted = [], []
    for _ in range(kv_heads):  # The whole sequence is held for one K/V head at a time.
        whole = random_inputs(part, 1, device, generator)
        inputs.append([own(x) for x in whole])
        wanted.append({name: own(x) for name, x in results_of(unsharded, whole, pack).items()})
    local = Inputs(*(torch.cat(parts, -2) for parts in zip(*inputs, strict=True)))
    right = {name: torch.cat([each[name] for each in wanted], -1) for name in wanted[0]}
    layer = layer_for(workload, group, comm_type, **options)
    first = compare_shards(group, results_of(layer, local, pack), right)
    # The timed calls reuse what earlier ones prepared, so check one that follows other values.
    results_of(layer, Inputs(*(-x for x in local)), pack)
    later = compare_shards(group, results_of(layer, local, pack), right)
    return Comparison(first.errors + later.errors)
