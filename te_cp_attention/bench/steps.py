"""A workload as a contender runs it: forward and backward through its public module."""

import itertools
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..adapters import transformer_engine
from ..attention import DotProductAttention
from ..parallel.planner import forget_plans
from .timing import milliseconds, peak_mib
from .workloads import Workload

LAYERS = 8  # that share each pack
PACKS = 3
SHORTEST_TIMING_MS = 30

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
        options |= {"cp_stream": _te_stream(), "cp_comm_type": contender.mode}
    if contender.library == TE:
        return transformer_engine.attention_class()(**options)
    return DotProductAttention(**options, **ours)


@lru_cache(maxsize=2)
def tensors_for(workload: Workload, size: int) -> tuple[Tensor, ...]:
    """Random q, k, v and dout of one of `size` ranks."""
    shape = (workload.tokens // size,) + (() if workload.is_packed else (workload.batch,))
    (heads, kv_heads), (qk_dim, v_dim) = workload.heads, workload.dims
    sizes = (heads, qk_dim), (kv_heads, qk_dim), (kv_heads, v_dim), (heads * v_dim,)
    return tuple(
        torch.randn(
            *shape, *size, device="cuda", dtype=torch.bfloat16, requires_grad=len(size) == 2
        )
        for size in sizes
    )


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
    workload: Workload
    layers: list[torch.nn.Module]
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(
        workload: Workload, contender: Contender, group: dist.ProcessGroup | None, **ours: Any
    ) -> "Step":
        count = LAYERS if workload.is_packed else 1
        layers = [layer_for(workload, contender, group, **ours) for _ in range(count)]
        return Step(workload, layers, tensors_for(workload, group.size() if group else 1))

    def run(self, layer: torch.nn.Module, arguments: dict[str, Any]) -> None:
        q, k, v, dout = self.tensors
        torch.autograd.grad(layer(q, k, v, **arguments), (q, k, v), dout)

    def warm_up(self) -> float:
        """Build every kernel that `time` will need. Returns the peak memory, in MiB."""
        packs = [
            pack_arguments(self.workload, n) for n in range(PACKS if self.workload.is_packed else 1)
        ]
        return max(peak_mib(lambda pack=pack: self.run(self.layers[0], pack)) for pack in packs)

    def time(self, expected_ms: float) -> float:
        """Milliseconds per layer. Each pack is new to the library, so its planning counts."""
        if not self.workload.is_packed:
            repeats = max(1, min(32, round(SHORTEST_TIMING_MS / expected_ms)))
            return milliseconds(lambda: self.run(self.layers[0], {}), repeats, lead_in=repeats > 1)
        packs = [pack_arguments(self.workload, seed) for seed in range(PACKS)]
        layers = self.layers if expected_ms < SHORTEST_TIMING_MS / 3 else self.layers[:2]
        forget_plans()

        def all_packs() -> None:
            for pack, layer in itertools.product(packs, layers):
                self.run(layer, pack)

        return milliseconds(all_packs, lead_in=False) / (len(packs) * len(layers))
