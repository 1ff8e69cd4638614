"""A workload as a contender runs it: forward and backward through its public module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...adapters import transformer_engine
from ...attention import DotProductAttention
from ...layout import CONTIGUOUS, ZIGZAG
from ...runtime.jobs import forget_plans
from ..layers import layer_for, pack_arguments, random_inputs
from ..workload import Workload
from .flex import FlexLayer
from .timing import milliseconds, peak_mib

LAYERS = 8  # that share each pack
PACKS, MOST_PACKS = 3, 201  # that are timed, and that a step may be prepared for
WARM_MS = 200  # A shorter step follows another, so that all run at the clock of sustained work.
LONGEST_STEP_MS = 64  # Slow cases take fewer layers.

OURS, TE, FLEX = "ours", "TE", "Flex"


class Contender(NamedTuple):
    library: str
    mode: str  # a cp_comm_type, or a balancer of FlexAttention
    keeps_zigzag: bool = False  # whatever the workload's layout, as all other libraries do

    def __str__(self) -> str:
        return f"{self.library} {self.mode}" + " in zigzag" * self.keeps_zigzag

    def sees(self, workload: Workload) -> Workload:
        follows = self.library in (OURS, FLEX) and not self.keeps_zigzag
        return workload if follows else replace(workload, layout=ZIGZAG)


@cache
def _te_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _te_attention(backend: Any = None, link_gb_per_s: Any = None, **options: Any) -> Any:
    """Contenders all get the same options, of which two are only ours."""
    if "cp_group" in options:
        options["cp_global_ranks"] = dist.get_process_group_ranks(options["cp_group"])
    return transformer_engine.attention_class()(**options, cp_stream=_te_stream())


class Library(NamedTuple):
    attention: Callable[..., torch.nn.Module]
    forget_plans: Callable[[], None] = lambda: None


# What a contender's name stands for. Add an entry to time another build beside these.
LIBRARIES = {OURS: Library(DotProductAttention, forget_plans), TE: Library(_te_attention)}


@lru_cache(maxsize=3)
def tensors_for(workload: Workload, size: int) -> tuple[Tensor, ...]:
    """Random q, k, v and dout of one of `size` ranks, with room for every pack's padding."""
    tokens = max(workload.offsets(seed)[-1] for seed in range(MOST_PACKS))
    q, k, v, dout = random_inputs(replace(workload, tokens=tokens), size, "cuda")
    return q, k, v, dout.flatten(-2)


@dataclass(frozen=True)
class Step:
    """As in training, several layers run forward, and then one backward runs through them all."""

    workload: Workload
    layers: list[torch.nn.Module]
    size: int  # of the group
    reads_offsets: bool = False  # from the GPU, as if no copy of them had been on the CPU

    @staticmethod
    def of(
        workload: Workload, contender: Contender, group: dist.ProcessGroup | None, **ours: Any
    ) -> "Step":
        if contender.library == FLEX:
            assert group is not None
            return Step(workload, [FlexLayer(group, contender.mode)] * LAYERS, group.size())
        how = group, contender.mode, LIBRARIES[contender.library].attention
        workload = contender.sees(workload) if group else replace(workload, layout=CONTIGUOUS)
        layers = [layer_for(workload, *how, **ours) for _ in range(LAYERS)]
        return Step(workload, layers, group.size() if group else 1)

    def prepared(self, seed: int, layers: int) -> Callable[[], object]:
        arguments = pack_arguments(self.workload, seed)
        if self.reads_offsets:
            copies = {id(x): x.clone() for x in arguments.values() if isinstance(x, Tensor)}
            arguments = {name: copies.get(id(x), x) for name, x in arguments.items()}
        rows = self.workload.offsets(seed)[-1] // self.size
        *shared, dout = (x[:rows] for x in tensors_for(self.workload, self.size))
        inputs = [[x.detach().requires_grad_() for x in shared] for _ in range(layers)]

        def step() -> None:
            outs = [layer(*x, **arguments) for layer, x in zip(self.layers, inputs, strict=False)]
            torch.autograd.grad(outs, [x for qkv in inputs for x in qkv], [dout] * layers)

        return step

    def warm_up(self) -> float:
        """Build every kernel that `time` will need. Returns one layer's peak memory, in MiB."""
        seeds = range(PACKS if self.workload.is_packed else 1)
        if self.workload.is_packed:  # The first pack also rehearses strategies that it never uses.
            self.prepared(0, layers=1)()
        return max(peak_mib(self.prepared(seed, layers=1)) for seed in seeds)

    def time(self, expected_ms: float) -> float:
        """Milliseconds per layer. Each pack is new to the library, so its planning counts."""
        layers = max(1, min(LAYERS, round(LONGEST_STEP_MS / expected_ms)))
        if not self.workload.is_packed:
            repeats = 2 if expected_ms < LONGEST_STEP_MS else 1
            return milliseconds(self.prepared(0, layers), repeats, expected_ms < WARM_MS) / layers
        steps = [self.prepared(seed, layers) for seed in range(PACKS)]
        for library in LIBRARIES.values():
            library.forget_plans()
        return milliseconds(lambda: [step() for step in steps], lead_in=False) / (PACKS * layers)
