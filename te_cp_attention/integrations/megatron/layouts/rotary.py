"""What takes the place of Megatron's RoPE, which never reads `position_ids`.

Its kernels for packs work out zigzag positions by themselves. Its dense kernels, fused or not, pair
row `i` with row `i` of the table. So those get the pack as one sequence, with a table to match.
"""

from typing import Any

from torch import Tensor

from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.layouts.calls import PatchedCall, size_and_rank
from te_cp_attention.integrations.megatron.layouts.cuts import (
    cut_behind,
    dense_cut,
    has_own_positions,
    layout_behind,
)
from te_cp_attention.layout import ZIGZAG


def cut_table(call: PatchedCall) -> Tensor:
    """`get_pos_emb_on_this_cp_rank`, for dense input."""
    table, axis = call["pos_emb"], call["seq_dim"]
    cut = dense_cut(call.layout, table.size(axis), *size_and_rank(call["cp_group"]))
    return cut.partition.shard(table, axis)


def _is_megatrons(call: PatchedCall, offsets: Tensor | None, cp_size: int) -> bool:
    """Whether its own kernels find the right positions."""
    if offsets is None or layout_behind(offsets, call.layout) == ZIGZAG:
        return True
    return cp_size == 1 and not has_own_positions(offsets)


def rotate(call: PatchedCall) -> Tensor:
    """`apply_rotary_pos_emb`: RoPE and YaRN, and multi-latent attention without its fusion."""
    x, table, offsets = call["t"], call["freqs"], call["cu_seqlens"]
    if _is_megatrons(call, offsets, size_and_rank(call["cp_group"])[0]):
        return call.proceed()
    cut = cut_behind(offsets, call.layout, len(x))
    if len(table) > (call.get("max_seqlen") or len(table)):
        # That is how megatron-core 0.21 knows a table with a row for each token of the pack.
        what = f"the RoPE table has {len(table)} rows, more than max_seqlen={call['max_seqlen']}"
        raise cannot_follow(cut.layout, what, "Pass a table with one row for each position")
    rows = cut.looked_up(table)
    return call.proceed(t=x.unsqueeze(1), freqs=rows, cu_seqlens=None).squeeze(1)


def rotate_latent_queries(call: PatchedCall) -> Tensor:
    """`fused_apply_mla_rope_for_q`."""
    if _is_megatrons(call, call["cu_seqlens_q"], call["cp_size"]):
        return call.proceed()
    return call.proceed(**_as_dense(call, "cu_seqlens_q", "t")).squeeze(1)


def rotate_latent_keys(call: PatchedCall) -> tuple[Tensor, Tensor]:
    """`fused_apply_mla_rope_for_kv`."""
    if _is_megatrons(call, call["cu_seqlens_kv"], call["cp_size"]):
        return call.proceed()
    keys, values = call.proceed(**_as_dense(call, "cu_seqlens_kv", "kv", "k_pos_emb"))
    return keys.squeeze(1), values.squeeze(1)


def _as_dense(call: PatchedCall, offsets: str, *tensors: str) -> dict[str, Any]:
    cut = cut_behind(call[offsets], call.layout, len(call[tensors[0]]))
    return {
        **{name: call[name].unsqueeze(1) for name in tensors},
        **{name: cut.looked_up(call[name]) for name in ("cos", "sin")},
        offsets: None,
        "cp_rank": 0,
        "cp_size": 1,
    }
