"""What `bench --mixer` runs of its peers: Megatron's trade of heads, and fla's public functions."""

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_MEGATRON = "megatron.core.ssm.gated_delta_net.common"


def why_no_megatron() -> str | None:
    try:
        return None if hasattr(import_module(_MEGATRON), "a2a_cp_to_hp") else "it is too old"
    except Exception as error:  # A broken install raises anything.
        return f"{type(error).__name__}: {error}"


def megatron_trade(
    projected: Tensor,
    sections: tuple[int, ...],
    offsets: Tensor | None,
    group: Any,
    mix: Callable[[Tensor], Tensor],
) -> Tensor:
    """`mix` on this rank's heads of all tokens. Batches come first, and `offsets` mark a pack."""
    megatron, size = import_module(_MEGATRON), group.size()
    pack = None if offsets is None else SimpleNamespace(qkv_format="thd")
    tokens, sections = size * projected.size(1), tuple(filter(None, sections))
    moved, way_back = megatron.a2a_cp_to_hp(
        projected.transpose(0, 1), sections, size, group, offsets, tokens, pack
    )
    out = mix(moved.transpose(0, 1)).transpose(0, 1)
    return megatron.a2a_hp_to_cp(out, size, group, pack, way_back).transpose(0, 1)


def fla_zigzag(offsets: Tensor, on_host: Tensor, group: Any, width: int) -> Any:
    """fla's own context parallelism, which cuts the whole pack and not each document."""
    build = import_module("fla.ops.cp").build_cp_context
    return build(offsets, group, width, cu_seqlens_cpu=on_host, layout="zigzag")


def fla_convolve(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return import_module("fla.modules.causal_conv1d").causal_conv1d(x, weight, **options)[0]


def fla_recur(
    *qkv: Tensor, log_decay: Tensor, beta: Tensor, normalize: bool, **options: Any
) -> Tensor:
    if log_decay.dim() == 4:
        rule = import_module("fla.ops.kda").chunk_kda
    else:
        rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(*qkv, log_decay, beta, use_qk_l2norm_in_kernel=normalize, **options)[0]
