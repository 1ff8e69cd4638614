"""Time sparse attention inside a model: the indexer, and attention's forward and backward.

The peer gathers every key, as Megatron, Automodel and slime do, and then runs our kernels. The
ideal is those kernels on the whole batch with nothing to send, over the CP size.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

from ...encoding import content_of
from ...layout import BALANCED, CONTIGUOUS, ZIGZAG
from ...mask import Mask
from ...mixers.batch import Batch
from ...mixers.kernels.sparse_protocol import Indexer, Selected
from ...mixers.sparse import fetching, indices, selection
from ...mixers.sparse.functional import attend_selected, select_keys
from ...partition import Partition
from ...plan.keys import Keys, Seen
from ...plan.slabs import slabs_for
from ...uploads import on_device
from ..sparse import Inputs, Sizes, choices, random_inputs
from ..workload import K, Workload
from .link import replayed_rank
from .steps import forget_packs
from .timing import Holds, milliseconds, peak_mib

ROWS = 8 * K  # of each rank
CASES = (
    Workload("web packs in a host", 8 * ROWS, web=True),
    Workload("one document", 8 * ROWS),
    Workload("web packs across hosts", 32 * ROWS, web=True, cp_size=32),
)
SIZES = Sizes()
LAYERS, PACKS = 4, 4
HOLD_MS = 12  # about the matrix products of a layer of GLM-5, on 8k tokens
_IDEAL_RANKS = 4  # whose rows the ideal takes at a time, so that they fit the GPU

Backward = Callable[[], Any]
Layer = Callable[[Inputs], Backward]


class Result(NamedTuple):
    case: str
    scheme: str
    ms: float  # for a layer: each pack's slowest rank, averaged over the packs
    ideal_ms: float
    peak_mib: float


@cache
def _tensors() -> Inputs:
    return random_inputs(SIZES, (_IDEAL_RANKS * ROWS,), torch.bfloat16, "cuda")


def _ours(part: Partition, x: Inputs) -> Backward:
    q, kv = (each.detach().requires_grad_() for each in (x.q, x.kv))
    chosen, fetched = select_keys(x.index_q, x.index_k, x.weights, part, prefetch=kv)
    out = attend_selected(q, fetched, chosen, part)
    return partial(torch.autograd.grad, out, (q, kv), x.dout)


def _keys_of(part: Partition) -> Keys:
    contents = content_of(part.mask.encoded), content_of(part.layout.encoded)
    rows = part.mask.tokens // part.cp_size
    return fetching.keys_of(Batch(*contents, 1, rows, part.cp_size, part.cp_rank), 1)


def _kernels_alone(keys: Keys) -> Layer:
    """For inputs whose keys are all at hand. Its backward gives their gradient."""
    settings = selection.Settings(SIZES.index_heads, SIZES.index_dim, SIZES.top_k, 1, 0, 1)
    plan = selection.Plan(settings, keys, slabs_for(keys, SIZES.top_k), keys)

    def layer(x: Inputs) -> Backward:
        chosen_kernels = choices(SIZES, False, x.q.dtype, x.q.device, with_trials=False)
        indexer = Indexer(x.index_q, x.index_k, x.weights.float())
        chosen = selection.chosen_by(chosen_kernels["select_keys"].kernel.select, indexer, plan)
        slots = indices.slots_of(chosen, keys, x.q.device)
        selected = Selected(x.q, x.kv, slots, None, SIZES.width**-0.5, SIZES.v_dim, False)
        kernel = chosen_kernels["attend_selected"].kernel
        out, lse = kernel.forward(selected)
        return lambda: kernel.backward(selected, out, lse, x.dout)[1]

    return layer


def _gathering(part: Partition) -> Layer:
    keys, ownership = _keys_of(part), part.layout.ownership
    seen = Seen(*keys.table)
    kernels = _kernels_alone(replace(keys, table=np.array(seen._replace(slot=seen.position))))
    places, order = ownership.places(), ownership.order()

    def reordered(x: Tensor, index: np.ndarray) -> Tensor:
        return x if ownership.passes.max() == 1 else x.index_select(0, on_device(index, x.device))

    def gathered(x: Tensor) -> Tensor:
        whole = x.new_empty(len(places), x.size(1))
        dist.all_gather_into_tensor(whole, x, group=part.group)
        return reordered(whole, places)

    def layer(x: Inputs) -> Backward:
        dkv = kernels(x._replace(index_k=gathered(x.index_k), kv=gathered(x.kv)))
        own = torch.empty_like(x.kv)
        return lambda: dist.reduce_scatter_tensor(own, reordered(dkv(), order), group=part.group)

    return layer


def _mask(case: Workload, layout: str, seed: int) -> Mask:
    """Zigzag needs each document padded."""
    real, stored = (
        [0, *accumulate(case.documents(seed))],
        replace(case, layout=layout).offsets(seed),
    )
    return Mask.documents(real, cu_seqlens_padded=stored)


def _step(
    case: Workload, layout: str, seed: int, group: Any, layers: int, hold: Callable[[], None]
) -> None:
    """Ours is in the balanced layout, and the peer in any other."""
    top_k = SIZES.top_k if layout == BALANCED else None
    part = Partition(_mask(case, layout, seed), group, layout, top_k=top_k)
    layer = partial(_ours, part) if layout == BALANCED else _gathering(part)
    x = Inputs._make(each[: part.mask.tokens // part.cp_size] for each in _tensors())
    backwards = []
    for _ in range(layers):
        backwards.append(layer(x))
        hold()
    while backwards:
        backwards.pop()()


def _timed(step: Callable[[int, Callable[[], None]], None]) -> float:
    forget_packs()
    holds = Holds(HOLD_MS)
    step(LAYERS, holds.hold)
    return holds.milliseconds_between() / LAYERS


def _ideal_ms(case: Workload, seed: int) -> float:
    mask, parts, total = (
        _mask(case, CONTIGUOUS, seed),
        case.cp_size // math.gcd(case.cp_size, _IDEAL_RANKS),
        0.0,
    )
    for rank in range(parts):
        keys = _keys_of(Partition.of_rank(mask, parts, rank, CONTIGUOUS))
        x = Inputs._make(each[: mask.tokens // parts] for each in _tensors())
        again = torch.arange(keys.slots.count, device=x.q.device) % len(x.q)
        x, layer = x._replace(index_k=x.index_k[again], kv=x.kv[again]), _kernels_alone(keys)
        total += milliseconds(lambda layer=layer, x=x: layer(x)())  # type: ignore[misc]
    return total / case.cp_size


def _ranks(case: Workload, layout: str, seed: int, one_rank: bool) -> Iterator[int]:
    """All ranks of the peer wait equally long for their keys, so its busiest is its slowest."""
    if layout == BALANCED:
        yield from [case.cp_size // 2] if one_rank else range(case.cp_size)
        return
    mask, ranks = _mask(case, layout, seed), range(case.cp_size)
    seen = np.array(
        [_keys_of(Partition.of_rank(mask, len(ranks), r, layout)).seen.keys for r in ranks]
    )
    yield from {int(x.sum(1).argmax()) for x in (seen, seen.clip(max=SIZES.top_k))}


def measure(
    case: Workload, gb_per_s: float, cluster: dist.ProcessGroup | None, one_rank: bool, rounds: int
) -> Iterator[Result]:
    """On the real ranks of `cluster`, or else as a replay over a link of `gb_per_s`."""
    case = replace(case, tokens=ROWS * case.cp_size)
    name = f"{case.name}, CP={case.cp_size}"
    seeds = range(PACKS if case.is_packed else 1)
    ideal = statistics.mean(_ideal_ms(case, seed) for seed in seeds)
    for layout in BALANCED, ZIGZAG, CONTIGUOUS:
        worst = torch.zeros(len(seeds), 2)
        for seed in seeds:
            ranks = () if cluster else _ranks(case, layout, seed, one_rank)
            replays: list[Any] = [replayed_rank(case.cp_size, rank, gb_per_s) for rank in ranks]
            for place in replays or [nullcontext(cluster)]:
                with place as group:
                    step = partial(_step, case, layout, seed, group)
                    peak = peak_mib(partial(step, 1, lambda: None))
                    ms = statistics.median(_timed(step) for _ in range(rounds))
                worst[seed] = worst[seed].maximum(torch.tensor([ms, peak]))
        if cluster:
            dist.all_reduce(worst := worst.cuda(), dist.ReduceOp.MAX, group=cluster)
        scheme = "ours" if layout == BALANCED else f"all-gather, {layout}"
        yield Result(name, scheme, worst[:, 0].mean().item(), ideal, worst[:, 1].max().item())


def table(results: list[Result]) -> str:
    own = {each.case: each.ms for each in results if each.scheme == "ours"}
    rows = [
        (
            x.case,
            x.scheme,
            f"{x.ms:.1f}",
            f"{x.ideal_ms / x.ms:.0%}",
            f"{x.ms / own[x.case]:.2f}x",
            f"{x.peak_mib:.0f}",
        )
        for x in results
    ]
    names = "Case", "Scheme", "Layer, ms", "Of the ideal", "Our speed-up", "Peak, MiB"
    return tabulate(rows, names, "github", disable_numparse=True)
