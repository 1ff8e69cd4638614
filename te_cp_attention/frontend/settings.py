"""Everything about one call that is not a tensor, with TransformerEngine's defaults applied."""

import math
import os
import warnings
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from ..arguments import choose, integer, number, refusal
from ..choices import MASK_TYPES


class Settings(NamedTuple):
    """Only literals, so that a compiled graph can carry them as one string."""

    qkv_format: str
    mask_type: str
    window: tuple[int, int]
    bottom_right: bool
    attention_type: str
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int | None  # None: whatever V has
    scale: float
    softcap: float
    dropout: float
    bias_type: str
    max_logit: bool
    recompute: bool
    deterministic: bool
    backend: str
    follow_nvte: bool
    comm_type: str
    contiguous: bool
    link_gb_per_s: float | None
    check_ranks: bool


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():  # A compiled graph cannot hold a warning.
        warnings.warn(message, stacklevel=2)


def mask_type_of(name: Any) -> str:
    if isinstance(name, str):
        name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    return choose("attn_mask_type", name, MASK_TYPES)


def window_of(window_size: Any, mask_type: str) -> tuple[int, int]:
    """The window that TransformerEngine would use with this mask type."""
    causal = "causal" in mask_type
    if window_size is None:
        return -1, 0 if causal else -1
    wanted = "a pair of integers (left, right): the keys seen on each side, or -1 for all of them"
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise refusal("window_size", window_size, wanted)
    left = integer("window_size", window_size[0], -1, wanted=wanted)
    right = integer("window_size", window_size[1], -1, wanted=wanted)
    if causal and left == -1 and right > 0:
        raise ValueError(
            f"window_size={window_size!r} looks ahead, but attn_mask_type={mask_type!r} is causal. "
            "Use (-1, 0), or a mask type without 'causal'."
        )
    window = (left, 0) if causal else (-1, -1) if (left, right) == (-1, 0) else (left, right)
    if window != (left, right):
        warn(f"window_size={window_size!r} becomes {window} with attn_mask_type={mask_type!r}.")
    return window


def is_bottom_right(mask_type: str, bottom_right_diagonal: bool | None) -> bool:
    """A causal mask names its own corner; otherwise the argument does, by default bottom right."""
    if "causal" not in mask_type:
        return bottom_right_diagonal is None or bool(bottom_right_diagonal)
    corner = mask_type.endswith("bottom_right")
    if bottom_right_diagonal is not None and bottom_right_diagonal != corner:
        warn(
            f"attn_mask_type={mask_type!r} overrides bottom_right_diagonal={bottom_right_diagonal}."
        )
    return corner


def softcap_of(softcap: Any) -> float:
    return number("softcap", softcap, "a finite number above 0, or 0 for no cap")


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


def is_contiguous(load_balancing_strategy: Any) -> bool:
    """Takes TransformerEngine's `CPLoadBalancingStrategy`, or its value."""
    name = load_balancing_strategy
    name = name.value if isinstance(name, Enum) else name
    choices = "dual_chunk_swap", "no_load_balance"
    return choose("load_balancing_strategy", name, choices) == "no_load_balance"


def check_hint(name: str, hint: Any) -> Any:
    """A tensor is left unread, as reading it would wait for the device."""
    if torch.compiler.is_compiling():  # Any look at it would recompile for each new length.
        return None
    if hint is None or type(hint) is int or isinstance(hint, torch.Tensor):
        return hint
    return math.ceil(number(name, hint, "the length of the longest document, or None"))


def switch_is_on(variable: str, default: bool = False) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    on, off = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return choose(variable, value, on + off) in on if value else default


def refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            shown = value if isinstance(value, int) else f"<{type(value).__name__}>"
            raise NotImplementedError(
                f"{name}={shown} is not supported. Leave it at its default, or use "
                "TransformerEngine's own DotProductAttention for this layer."
            )
