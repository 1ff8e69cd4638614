"""Time a hybrid's convolution and recurrence inside a model, beside Megatron's and fla's schemes.

A peer runs twice: on fla's public kernels, as its users have it, and on ours, which leaves only its
scheme to differ. Every contender starts a step from offsets that the host knows.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import Tensor

from ...adapters import fla, mixer_peers
from ...layout import BALANCED, ZIGZAG
from ...mask import Mask
from ...partition import Partition
from ..mixers import WIDTH, Kernels, Mixer, mixed, ours, random_inputs
from ..workload import K, Workload
from .link import replayed_rank
from .steps import LAYERS, PACKS, forget_packs
from .timing import Holds, peak_mib

CASES = (
    Workload("web 64k", 64 * K, web=True, layout=BALANCED),
    Workload("one document of 64k", 64 * K, layout=BALANCED),
)
HOLD_MS = 6  # about the matrix products of a layer of Qwen3.5-35B, on 8k tokens

OURS, TRADE, FLA = "ours", "Megatron's trade", "fla's zigzag"
Layer = Callable[[Tensor, Tensor], Tensor]  # from the projected rows and the weight


class Contender(NamedTuple):
    scheme: str
    on_fla: bool = False  # fla's zigzag keeps its own recurrence even without it

    def __str__(self) -> str:
        if self.scheme == OURS:
            return OURS
        own = "our convolution" if self.scheme == FLA else "our kernels"
        return f"{self.scheme}, on {'its own kernels' if self.on_fla else own}"


class Result(NamedTuple):
    case: str
    contender: str
    ms: float  # for a layer: each pack's slowest rank, averaged over the packs
    peak_mib: float


def missing_peers(mixer: Mixer, cp_size: int) -> dict[str, str]:
    """Why each cannot run here."""
    uneven = f"{cp_size} ranks do not divide its key heads" * bool(mixer.key_heads % cp_size)
    no_fla = fla.why_unavailable() if mixer.is_delta_rule else "it has no CP for this recurrence"
    reasons = {TRADE: uneven or mixer_peers.why_no_megatron(), FLA: no_fla}
    return {peer: why for peer, why in reasons.items() if why}


def contenders_for(mixer: Mixer, cp_size: int) -> list[Contender]:
    missing = missing_peers(mixer, cp_size)
    peers, kernels = [x for x in (TRADE, FLA) if x not in missing], [True] * (FLA not in missing)
    return [Contender(OURS), *(Contender(x, on_fla) for x in peers for on_fla in [*kernels, False])]


def _on_fla(**where: Any) -> Kernels:
    return Kernels(
        *(partial(f, **where) for f in (mixer_peers.fla_convolve, mixer_peers.fla_recur))
    )


def _layer(who: Contender, mixer: Mixer, case: Workload, offsets: Tensor, group: Any) -> Layer:
    """All that a step does once for its batch. `offsets` are on the CPU."""
    if who.scheme == OURS:
        kernels = ours(Partition(Mask.documents(offsets), group, case.layout))
        return partial(mixed, mixer, kernels=kernels)
    on_gpu, size = offsets.to("cuda", non_blocking=True), group.size()
    if who.scheme == FLA:
        kernels = _on_fla(cp_context=mixer_peers.fla_zigzag(on_gpu, offsets, group, WIDTH))
        if not who.on_fla:
            mask = Mask.documents(offsets)
            layout = Partition(Mask.documents([0, mask.tokens]), group, ZIGZAG).layout
            kernels = kernels._replace(convolve=ours(Partition(mask, group, layout)).convolve)
        return partial(mixed, mixer, kernels=kernels)
    where = {"cu_seqlens": on_gpu, "cu_seqlens_cpu": offsets}
    kernels = _on_fla(**where) if who.on_fla else ours(Mask.documents(offsets))
    share = mixer._replace(key_heads=mixer.key_heads // size, heads=mixer.heads // size)

    def traded(projected: Tensor, weight: Tensor) -> Tensor:
        mix = partial(mixed, share, weight=weight[: share.channels], kernels=kernels)
        pack = on_gpu if case.is_packed else None
        return mixer_peers.megatron_trade(projected, mixer.sections, pack, group, mix)

    return traded


@lru_cache(maxsize=1)
def _tensors(mixer: Mixer, rows: int) -> list[Tensor]:
    return [x.bfloat16() for x in random_inputs(mixer, rows, device="cuda")]


def prepared(
    who: Contender, mixer: Mixer, case: Workload, seed: int, group: Any, layers: int = LAYERS
) -> Callable[..., None]:
    """A function that runs the step. It calls its argument, if any, after each layer's forward."""
    bounds = [0, *accumulate(case.documents(seed))]
    if who.scheme == TRADE:  # It needs each document padded for zigzag.
        bounds = replace(case, layout=ZIGZAG).offsets(seed)
    offsets, rows = torch.tensor(bounds, dtype=torch.int32), bounds[-1] // group.size()
    projected, weight, dout = _tensors(mixer, 2 * case.tokens // group.size())
    inputs = [
        [x.detach().requires_grad_() for x in (projected[:, :rows], weight)] for _ in range(layers)
    ]

    def step(after_layer: Callable[[], None] = lambda: None) -> None:
        layer, outs = _layer(who, mixer, case, offsets, group), []
        for x in inputs:
            outs.append(layer(*x))
            after_layer()
        torch.autograd.grad(outs, [x for pair in inputs for x in pair], [dout[:, :rows]] * layers)

    return step


def _timed(step: Callable[..., None]) -> float:
    forget_packs()
    holds = Holds(HOLD_MS)
    step(holds.hold)
    return holds.milliseconds_between() / LAYERS


def _groups(case: Workload, who: Contender, gb_per_s: float, one_rank: bool) -> Iterator[Any]:
    """Only a balanced pack differs much between ranks. Otherwise the middle one is the busiest."""
    size = case.cp_size
    is_even = one_rank or who.scheme != OURS or not case.is_packed
    return (
        replayed_rank(size, rank, gb_per_s) for rank in ([size // 2] if is_even else range(size))
    )


def measure(
    who: Contender,
    mixer: Mixer,
    case: Workload,
    gb_per_s: float,
    cluster: dist.ProcessGroup | None = None,
    one_rank: bool = False,
    rounds: int = 3,
) -> Result:
    """On the real ranks of `cluster`, or else as a replay over a link of `gb_per_s`."""
    seeds, found = range(PACKS if case.is_packed else 1), []
    for place in [nullcontext(cluster)] if cluster else _groups(case, who, gb_per_s, one_rank):
        with place as group:
            prepared(who, mixer, case, PACKS, group)()
            peak = max(peak_mib(prepared(who, mixer, case, seed, group, 1)) for seed in seeds)
            step = partial(prepared, who, mixer, case, group=group)
            times = [statistics.median(_timed(step(s)) for _ in range(rounds)) for s in seeds]
            found.append([peak, *times])
    worst = torch.tensor(found, device="cuda").amax(0)
    if cluster:
        dist.all_reduce(worst, dist.ReduceOp.MAX, group=cluster)
    return Result(case.name, str(who), worst[1:].mean().item(), worst[0].item())


def table(results: list[Result]) -> str:
    own = {each.case: each.ms for each in results if each.contender == OURS}
    rows = [
        (x.case, x.contender, f"{x.ms:.2f}", f"{x.ms / own[x.case]:.2f}x", f"{x.peak_mib:.0f}")
        for x in results
    ]
    names = "Case", "Scheme", "Layer, ms", "Our speed-up", "Peak, MiB"
    return tabulate(rows, names, "github", disable_numparse=True)
