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
from ...mixers.passes import forget_mixer_plans
from ...partition import Partition
from ...runtime.plans import forget_plans
from ...te.boundaries import forget_documents
from ..layers import layer_for, pack_arguments, random_inputs
from ..workload import Workload
from .flex import FlexLayer
from .timing import Holds, peak_mib

LAYERS = 8  # that share each pack
PACKS, MOST_PACKS = 6, 201  # that are timed, and that a step may be prepared for
MASKS = 2  # of other kinds, which take the peer far longer
LONGEST_STEP_MS = 64  # Slow cases take fewer layers.

OURS, TE, FLEX = "ours", "TE", "Flex"


class Contender(NamedTuple):
    library: str
    mode: str  # a cp_comm_type, or a balancer of FlexAttention
    keeps_zigzag: bool = False  # whatever the workload's layout, as all other libraries do
    has_partition: bool = False  # made from offsets on the CPU, in place of `cu_seqlens` on the GPU

    def __str__(self) -> str:
        how = " in zigzag" * self.keeps_zigzag + " with a Partition" * self.has_partition
        return f"{self.library} {self.mode}{how}"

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


def forget_packs() -> None:
    """So that a pack that another round or rank has had is new again."""
    forget_plans()
    forget_documents()
    forget_mixer_plans()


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
    group: dist.ProcessGroup | None
    has_partition: bool = False

    @staticmethod
    def of(
        workload: Workload, contender: Contender, group: dist.ProcessGroup | None, **ours: Any
    ) -> "Step":
        if contender.library == FLEX:
            assert group is not None
            return Step(workload, [FlexLayer(group, contender.mode)] * LAYERS, group)
        attention = _te_attention if contender.library == TE else DotProductAttention
        how = group, contender.mode, attention
        workload = contender.sees(workload) if group else replace(workload, layout=CONTIGUOUS)
        layers = [layer_for(workload, *how, **ours) for _ in range(LAYERS)]
        return Step(workload, layers, group, contender.has_partition or bool(workload.pattern))

    def prepared(self, seed: int, layers: int) -> Callable[..., None]:
        """A function that runs the step. It calls its argument, if any, after each layer."""
        workload, size = self.workload, self.group.size() if self.group else 1
        arguments, rows = pack_arguments(workload, seed), workload.offsets(seed)[-1] // size
        mask = workload.mask(seed) if self.has_partition else None
        *shared, dout = (x[:rows] for x in tensors_for(self.workload, size))
        inputs = [[x.detach().requires_grad_() for x in shared] for _ in range(layers)]

        def step(after_layer: Callable[[], None] = lambda: None) -> None:
            given, outs = arguments, []
            if mask is not None:
                given = {
                    "mask": Partition(mask, self.group, workload.layout),
                    "window_size": (-1, -1),
                }
            for layer, x in zip(self.layers, inputs, strict=False):
                outs.append(layer(*x, **given))
                after_layer()
            torch.autograd.grad(outs, [x for qkv in inputs for x in qkv], [dout] * layers)

        return step

    @property
    def _seeds(self) -> range:
        return range(MASKS if self.workload.pattern else PACKS if self.workload.is_packed else 1)

    def warm_up(self) -> float:
        """Build every kernel that `time` will need. Returns one layer's peak memory, in MiB."""
        self.prepared(0, layers=1)()  # The first pack also builds kernels for later ones.
        return max(peak_mib(self.prepared(seed, layers=1)) for seed in self._seeds)

    def time(self, expected_ms: float) -> float:
        """Milliseconds per layer, inside a model. Each pack is new, so its planning counts."""
        layers = max(1, min(LAYERS, round(LONGEST_STEP_MS / expected_ms)))
        steps = [self.prepared(seed, layers) for seed in self._seeds]
        if self.workload.is_packed:
            forget_packs()
        holds = Holds()
        for step in steps:
            step(holds.hold)
        return holds.milliseconds_between() / (len(steps) * layers)
