"""What `check --mixer` compares: a convolution and a recurrence, with CP and without it."""

import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..comparison import Comparison, Results, compare_shards
from ..mixers.kernels.protocol import Kind
from ..mixers.kernels.selection import recurrent_choice
from ..partition import Partition
from ..plan.recurrence import HEADS, STATES
from ..plan.waves import split_heads
from .mixers import Kernels, Mixer, mixed, ours, random_inputs
from .workload import Workload

_PER_TOKEN = "out", "dq", "dk", "dv", "dgates"


def _results(mixer: Mixer, kernels: Kernels, *inputs: Tensor) -> Results:
    *leaves, dout = inputs
    projected, weight = (each.detach().requires_grad_() for each in leaves)
    out = mixed(mixer, projected, weight, kernels)
    dprojected, dweight = torch.autograd.grad(out, (projected, weight), dout)
    dq, dk, dv, _, dgates = dprojected.split([*mixer.sections[:4], sum(mixer.sections[4:])], 2)
    per_token = zip(_PER_TOKEN, (out.detach(), dq, dk, dv, dgates), strict=True)
    return dict(per_token, dweight=dweight)


def _kernel_of(mixer: Mixer, strategy: str, size: int, like: Tensor) -> str:
    if strategy == HEADS:
        values, keys = split_heads(mixer.heads, mixer.key_heads, size)
        mixer = mixer._replace(key_heads=keys.slots, heads=values.slots)
    kind = Kind(mixer.sizes(like.dtype), mixer.is_delta_rule, like.dtype, like.device)
    return recurrent_choice(kind).kernel.name


def compared(
    mixer: Mixer, case: Workload, group: dist.ProcessGroup, device: str, check_ranks: bool | None
) -> Iterator[tuple[str, list[str], Comparison]]:
    """For each strategy: its name, the kernel of its recurrence, and the errors."""
    mixer = mixer._replace(heads=case.heads[0], key_heads=case.heads[1])
    mixer = mixer._replace(key_dim=case.dims[0], value_dim=case.dims[1])
    inputs = [x.to(device, case.dtype) for x in random_inputs(mixer, case.tokens, case.batch)]
    part, (projected, weight, dout) = Partition(case.mask(), group, case.layout), inputs
    wide = torch.float32 if case.dtype.itemsize == 2 else torch.float64
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs on plain torch")  # as a reference should
        whole = [_results(mixer, ours(part.mask), *(x.to(wide) for x in inputs))]
    whole.append(_results(mixer, ours(part.mask), *inputs))
    exact, without_cp = (
        {name: part.shard(x, 1) if name in _PER_TOKEN else x for name, x in results.items()}
        for results in whole
    )
    own = part.shard(projected, 1), weight, part.shard(dout, 1)
    for strategy in STATES, HEADS:
        found = _results(mixer, ours(part, check_ranks, strategy=strategy), *own)
        found["dweight"] = found["dweight"].to(wide)
        dist.all_reduce(found["dweight"], group=group)
        errors = compare_shards(group, found, exact, without_cp, _PER_TOKEN)
        yield strategy, [_kernel_of(mixer, strategy, group.size(), projected)], errors
