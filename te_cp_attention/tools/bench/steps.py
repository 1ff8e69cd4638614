"""A workload as a contender runs it: forward and backward through its public module."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...adapters import transformer_engine
from ...attention import DotProductAttention
from ...parallel.planner import forget_plans
from .timing import milliseconds, peak_mib
from .workloads import Workload

LAYERS = 8  # that share each pack
PACKS = 3
WARM_MS = 200  # A shorter step follows another, so that all run at the clock of sustained work.
LONGEST_STEP_MS = 64  # Slow cases take fewer layers.

OURS, TE = "ours", "TE"


class Contender(NamedTuple):
    library: str
    mode: str  # a cp_comm_type

    def __str__(self) -> str:
        return f"{self.library} {self.mode}"


@cache
def _te_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def layer_for(
    workload: Workload, contender: Contender, group: dist.ProcessGroup | None, **ours: Any
) -> torch.nn.Module:
    options: dict[str, Any] = {
        "num_attention_heads": workload.heads[0],
        "kv_channels": workload.dims,
        "num_gqa_groups": workload.heads[1],
        "qkv_format": "thd" if workload.is_packed else "sbhd",
        "attn_mask_type": "padding_causal" if workload.is_packed else "causal",
        "window_size": workload.window and (workload.window - 1, 0),
    }
    if group is not None:
        options |= {"cp_group": group, "cp_global_ranks": dist.get_process_group_ranks(group)}
        options |= {"cp_comm_type": contender.mode}
    if contender.library == TE:
        return transformer_engine.attention_class()(**options, cp_stream=_te_stream())
    return DotProductAttention(**options, **ours)


@lru_cache(maxsize=2)
def tensors_for(workload: Workload, size: int) -> tuple[Tensor, ...]:
    """Random q, k, v and dout of one of `size` ranks."""
    shape = (workload.tokens // size,) + (() if workload.is_packed else (workload.batch,))
    (heads, kv_heads), (qk_dim, v_dim) = workload.heads, workload.dims
    sizes = (heads, qk_dim), (kv_heads, qk_dim), (kv_heads, v_dim), (heads * v_dim,)
    return tuple(torch.randn(*shape, *size, device="cuda", dtype=torch.bfloat16) for size in sizes)


def pack_arguments(workload: Workload, seed: int, device: str = "cuda") -> dict[str, Any]:
    if not workload.is_packed:
        return {}
    lengths = workload.documents(seed)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    arguments: dict[str, Any] = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
    names = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"
    return arguments | dict.fromkeys(names, offsets)


@dataclass(frozen=True)
class Step:
    """As in training, several layers run forward, and then one backward runs through them all."""

    workload: Workload
    layers: list[torch.nn.Module]
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(
        workload: Workload, contender: Contender, group: dist.ProcessGroup | None, **ours: Any
    ) -> "Step":
        layers = [layer_for(workload, contender, group, **ours) for _ in range(LAYERS)]
        return Step(workload, layers, tensors_for(workload, group.size() if group else 1))

    def prepared(self, seed: int, layers: int) -> Callable[[], object]:
        arguments, (*shared, dout) = pack_arguments(self.workload, seed), self.tensors
        inputs = [[x.detach().requires_grad_() for x in shared] for _ in range(layers)]

        def step() -> None:
            outs = [layer(*x, **arguments) for layer, x in zip(self.layers, inputs, strict=False)]
            torch.autograd.grad(outs, [x for qkv in inputs for x in qkv], [dout] * layers)

        return step

    def warm_up(self) -> float:
        """Build every kernel that `time` will need. Returns one layer's peak memory, in MiB."""
        seeds = range(PACKS if self.workload.is_packed else 1)
        return max(peak_mib(self.prepared(seed, layers=1)) for seed in seeds)

    def time(self, expected_ms: float) -> float:
        """Milliseconds per layer. Each pack is new to the library, so its planning counts."""
        layers = max(1, min(LAYERS, round(LONGEST_STEP_MS / expected_ms)))
        if not self.workload.is_packed:
            repeats = 2 if expected_ms < LONGEST_STEP_MS else 1
            return milliseconds(self.prepared(0, layers), repeats, expected_ms < WARM_MS) / layers
        steps = [self.prepared(seed, layers) for seed in range(PACKS)]
        forget_plans()
        return milliseconds(lambda: [step() for step in steps], lead_in=False) / (PACKS * layers)
