"""Refuse tensors that do not fit each other. Shapes are equal on all ranks, so all refuse."""

import torch
from torch import Tensor

from ..arguments import refusal
from ..capture import is_capturing
from ..sharding import MOST_TOKENS
from .host_values import read_once
from .settings import Settings

MOST_TOKENS_PER_RANK = 1 << 24

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_AXES = {"sbhd": "tokens, batch", "bshd": "batch, tokens", "thd": "tokens"}


def _by_name(q: object, k: object, v: object) -> str:
    return f"query_layer {q}, key_layer {k} and value_layer {v}"


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return _by_name(tuple(q.shape), tuple(k.shape), tuple(v.shape))


def check_inputs(q: Tensor, k: Tensor, v: Tensor, settings: Settings, cp_size: int) -> None:
    layout = settings.qkv_format
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise TypeError(
            f"The dtypes are {_by_name(q.dtype, k.dtype, v.dtype)}. Cast all three to one of "
            "bfloat16, float16 or float32, or run under torch.autocast."
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"The devices are {_by_name(q.device, k.device, v.device)}. Use one.")
    batch_axis = 0 if layout == "bshd" else 1
    if (
        not q.dim() == k.dim() == v.dim() == len(layout)
        or k.shape[:-1] != v.shape[:-1]
        or (layout != "thd" and not 0 < q.size(batch_axis) == k.size(batch_axis))
    ):
        raise ValueError(
            f"The shapes are {_shapes(q, k, v)}. qkv_format={layout!r} needs [{_AXES[layout]}, "
            "heads, size], with one non-empty batch, and the same tokens and heads in K and V."
        )
    if (q.size(-2), k.size(-2)) != (settings.heads, settings.kv_heads):
        raise ValueError(
            f"query_layer has {q.size(-2)} heads and key_layer has {k.size(-2)}, but "
            f"num_attention_heads and num_gqa_groups, divided by tp_size, are {settings.heads} and "
            f"{settings.kv_heads}. Correct those or qkv_format={layout!r}, and repeat no heads."
        )
    if not q.size(-1) == k.size(-1) == settings.qk_dim or v.size(-1) != (
        settings.v_dim or v.size(-1)
    ):
        raise ValueError(
            f"The head sizes are {_by_name(q.size(-1), k.size(-1), v.size(-1))}, but kv_channels "
            f"gives {settings.qk_dim} and {settings.v_dim}. For a V of another size, pass "
            "kv_channels=(qk_size, v_size)."
        )
    tokens = max(q.numel() // settings.heads, k.numel() // settings.kv_heads) // settings.qk_dim
    if tokens > MOST_TOKENS_PER_RANK or tokens * cp_size > MOST_TOKENS:
        raise ValueError(
            f"The batch has {tokens} tokens on each of {cp_size} ranks. The limits are "
            f"{MOST_TOKENS_PER_RANK} per rank and {MOST_TOKENS} in all; use a smaller microbatch."
        )


def check_pairwise(name: str, x: Tensor, q: Tensor, all_keys: int) -> None:
    """`q` is `[tokens, batch, heads, size]`."""
    whole = q.size(1), q.size(2), q.size(0), all_keys
    if (
        x.dim() != 4
        or x.size(3) != all_keys
        or any(x.size(i) != 1 and x.size(i) != whole[i] for i in range(3))
    ):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but needs [batch, heads, queries, keys] = "
            f"{list(whole)}, where the first three may be 1. Under context parallelism it has this "
            "rank's queries, and all keys in their natural order."
        )
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}. Move it to {q.device}, where the queries are.")


def check_slopes(slopes: Tensor | None) -> None:
    """A GPU tensor is read once, like the offsets, and not in a capture, which had a warm-up."""
    if slopes is None or is_capturing():
        return
    if not read_once([slopes], "slopes", lambda: bool(slopes.isfinite().all()), reader=None):
        raise ValueError(f"alibi_slopes={slopes.tolist()} holds NaN or inf. Pass finite slopes.")


def check_mask_dtype(mask: object) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise refusal("attention_mask", mask, "a bool tensor in which True hides")
