"""Everything about one call that is not a tensor, with TransformerEngine's defaults applied."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from ..arguments import choose, instance, integer, number, refusal, window
from ..choices import MASK_TYPES
from ..layout import BALANCED, CONTIGUOUS, ZIGZAG
from ..mask import Mask

GIVEN_MASK = "a Mask"  # in place of a mask type
STRATEGIES = {ZIGZAG: "dual_chunk_swap", CONTIGUOUS: "no_load_balance", BALANCED: "balanced"}
_LAYOUTS = {strategy: layout for layout, strategy in STRATEGIES.items()}


class Settings(NamedTuple):
    """What says how to read the tensors of one call."""

    qkv_format: str
    mask_type: str
    window: tuple[int, int]
    bottom_right: bool
    corner_is_disputed: bool  # `bottom_right_diagonal` says one thing, and the mask type another.
    attention_type: str
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int | None  # None: whatever V has
    bias_type: str
    layout: str


def mask_type_of(name: Any) -> str:
    if isinstance(name, str):
        name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    return choose("attn_mask_type", name, MASK_TYPES)


def window_of(window_size: Any, mask_type: str) -> tuple[int, int]:
    """The keys that both the window and the mask type let a query see."""
    causal = "causal" in mask_type
    if window_size is None:
        return -1, 0 if causal else -1
    left, right = window("window_size", window_size)
    if causal and left == -1 and right > 0:
        raise ValueError(
            f"window_size={window_size!r} looks ahead, but attn_mask_type={mask_type!r} is causal. "
            "Use (-1, 0), or a mask type without 'causal'."
        )
    if not causal and (left, right) == (-1, 0):  # TransformerEngine drops this window.
        raise ValueError(
            f"window_size={window_size!r} is causal, but attn_mask_type={mask_type!r} is not. Use "
            "a causal mask type, or to see all keys, window_size=(-1, -1)."
        )
    return left, 0 if causal else right


def is_bottom_right(mask_type: str, bottom_right_diagonal: bool | None) -> bool:
    """A causal mask names its own corner; otherwise the argument does, by default bottom right."""
    if "causal" not in mask_type:
        return bottom_right_diagonal is None or bool(bottom_right_diagonal)
    return mask_type.endswith("bottom_right")


def settings_under(
    mask: Any, settings: Settings, window_size: Any, descriptions: dict[str, Any]
) -> Settings:
    """With `mask=`, which says everything about who sees whom."""
    instance("mask", mask, Mask, "a Mask, a Partition, or None. A tensor goes to attention_mask")
    for name, value in descriptions.items():
        if value is not None:
            raise refusal(name, value, "None, since mask= already says who sees whom")
    is_causal_by_type = window_size is None and settings.window == (-1, 0)
    asked = settings.window if window_size is None else window("window_size", window_size)
    if asked != (-1, -1) and not is_causal_by_type:
        raise ValueError(
            f"window_size={asked} cannot be used with mask=. Build the mask with that "
            "window_size, and pass window_size=(-1, -1) to this call."
        )
    return settings._replace(mask_type=GIVEN_MASK)


def is_batch_as_pack(settings: Settings) -> bool:
    """Whether a padded batch runs as one pack with gaps, which kernels skip."""
    dense = settings.qkv_format != "thd"
    return (
        dense and "padding" in settings.mask_type and not settings.bias_type.endswith("scale_bias")
    )


def heads_per_rank(heads: Any, groups: Any, tp_size: int) -> tuple[int, int]:
    heads, groups = integer("num_attention_heads", heads), integer("num_gqa_groups", groups)
    if heads % groups:
        raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}.")
    if groups % integer("tp_size", tp_size):
        raise ValueError(
            f"tp_size={tp_size} must divide num_gqa_groups={groups}. If K/V heads are replicated "
            f"across tensor-parallel ranks, pass num_gqa_groups={tp_size}."
        )
    return int(heads // tp_size), int(groups // tp_size)


def head_sizes(kv_channels: Any) -> tuple[int, int]:
    is_pair = isinstance(kv_channels, Sequence) and len(kv_channels) == 2
    qk_dim, v_dim = kv_channels if is_pair else (kv_channels, kv_channels)
    return integer("kv_channels", qk_dim), integer("kv_channels", v_dim)


def layout_of(load_balancing_strategy: Any) -> str:
    """Takes TransformerEngine's `CPLoadBalancingStrategy`, its value, or "balanced"."""
    name = load_balancing_strategy
    name = name.value if isinstance(name, Enum) else name
    return _LAYOUTS[choose("load_balancing_strategy", name, tuple(_LAYOUTS))]


def check_hint(name: str, hint: Any) -> Any:
    """A tensor is left unread, as reading it would wait for the device."""
    if hint is None or type(hint) is int or isinstance(hint, torch.Tensor):
        return hint
    return math.ceil(number(name, hint, "the length of the longest document, or None"))


def refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            shown = value if isinstance(value, int) else f"<{type(value).__name__}>"
            raise NotImplementedError(
                f"{name}={shown} is not supported. Leave it at its default, or use "
                "TransformerEngine's own DotProductAttention for this layer."
            )
