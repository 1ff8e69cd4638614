"""A workload as a module, its tensors and the arguments of its `forward`."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..attention import DotProductAttention
from ..comparison import Inputs, length_arguments
from ..layout import ZIGZAG
from ..te.settings import STRATEGIES
from .workload import Workload


def layer_for(
    workload: Workload,
    group: Any,
    comm_type: str = "auto",
    attention: Callable[..., Any] = DotProductAttention,
    **options: Any,
) -> Any:
    """`group` is None for no CP. `attention` is any class with TransformerEngine's arguments."""
    masks = ("padding_causal", "padding") if workload.is_packed else ("causal", "no_mask")
    options |= {"softcap": workload.softcap} if workload.softcap else {}
    options |= {"softmax_type": "learnable"} if workload.sinks else {}
    options |= {} if group is None else {"cp_group": group, "cp_comm_type": comm_type}
    layer = attention(
        num_attention_heads=workload.heads[0],
        kv_channels=workload.dims,
        num_gqa_groups=workload.heads[1],
        qkv_format="thd" if workload.is_packed else "sbhd",
        attn_mask_type=masks[not workload.causal],
        window_size=None if workload.pattern else workload.window_size,
        **options,
    )
    if workload.sinks:  # Large enough to take a real share of each row.
        layer.softmax_offset.data.copy_(torch.linspace(0, 6, workload.heads[0]))
    if group is not None and workload.layout != ZIGZAG:
        layer.set_context_parallel_group(group, None, None, comm_type, STRATEGIES[workload.layout])
    return layer


def random_inputs(
    workload: Workload, size: int, device: str, generator: torch.Generator | None = None
) -> Inputs:
    """With as many rows as one of `size` ranks holds."""
    rows = (workload.tokens // size,) + (() if workload.is_packed else (workload.batch,))
    (heads, kv_heads), (qk_dim, v_dim) = workload.heads, workload.dims
    widths = (heads, qk_dim), (kv_heads, qk_dim), (kv_heads, v_dim), (heads, v_dim)
    options: dict[str, Any] = {"generator": generator, "device": device, "dtype": workload.dtype}
    return Inputs(*(torch.randn(*rows, *width, **options) for width in widths))


def pack_arguments(workload: Workload, seed: int, device: str = "cuda") -> dict[str, Any]:
    if not workload.is_packed:
        return {}
    if workload.pattern:
        return {"mask": workload.mask(seed)}
    ends, offsets = [0, *accumulate(workload.documents(seed))], workload.offsets(seed)
    real = padded = torch.tensor(ends, dtype=torch.int32, device=device)
    if offsets != ends:
        padded = torch.tensor(offsets, dtype=torch.int32, device=device)
    longest = max(stop - start for start, stop in pairwise(offsets))
    return {"max_seqlen_q": longest, "max_seqlen_kv": longest, **length_arguments(real, padded)}
