"""What `check --sparse` compares: an indexer, its loss and attention, with CP and without it."""

import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..comparison import Comparison, Results, compare_shards
from ..config import Config
from ..functional import deterministic_default, is_deterministic
from ..layout import BALANCED
from ..mask import Mask
from ..mixers.sparse.functional import attend_selected, indexer_loss, select_keys
from ..partition import Partition
from .sparse import Inputs, Sizes, choices, random_inputs
from .workload import Workload

_PER_TOKEN = "out", "dindex_q", "dindex_k", "dweights", "dq", "dkv"


def _results(sizes: Sizes, part: Partition | Mask, config: Config, x: Inputs) -> Results:
    *indexer, q, kv = leaves = [each.detach().requires_grad_() for each in x[:-1]]
    index_q, index_k, weights = indexer
    checks, deterministic = config.check_ranks, config.deterministic
    chosen, fetched = select_keys(
        index_q, index_k, weights, part, top_k=sizes.top_k, prefetch=kv, check_ranks=checks
    )
    given = q, fetched, chosen, part
    out = attend_selected(
        *given, v_dim=sizes.v_dim, deterministic=deterministic, check_ranks=checks
    )
    loss = indexer_loss(
        index_q, index_k, weights, *given, deterministic=deterministic, check_ranks=checks
    )
    found = out.detach(), *torch.autograd.grad([out, loss], leaves, [x.dout, torch.ones_like(loss)])
    return {name: each.flatten(2) for name, each in zip(_PER_TOKEN, found, strict=True)}


def compared(
    top_k: int, case: Workload, group: dist.ProcessGroup, device: str, config: Config
) -> Iterator[tuple[str, list[str], Comparison]]:
    """The layout, the kernel of each function, and the errors."""
    sizes = Sizes(case.heads[0], *case.dims, top_k=top_k)
    x = random_inputs(sizes, (case.batch, case.tokens), case.dtype, device)
    mask, wide = case.mask(), torch.float32 if case.dtype.itemsize == 2 else torch.float64
    part = Partition(mask, group, case.layout, top_k=top_k if case.layout == BALANCED else None)

    def own(whole: Tensor) -> Tensor:
        return part.shard(whole, 1)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs on plain torch")  # as a reference should
        whole = [_results(sizes, mask, config, Inputs._make(each.to(wide) for each in x))]
    whole.append(_results(sizes, mask, config, x))
    exact, without_cp = ({name: own(each) for name, each in found.items()} for found in whole)
    found = _results(sizes, part, config, Inputs._make(map(own, x)))
    deterministic = is_deterministic(deterministic_default(config.deterministic))
    kernels = choices(sizes, deterministic, case.dtype, x.q.device, with_trials=True).values()
    errors = compare_shards(group, found, exact, without_cp, _PER_TOKEN)
    yield case.layout, [each.kernel.name for each in kernels], errors
