"""Everything about one call that is not a tensor, with TransformerEngine's defaults applied."""

import math
import os
import warnings
from collections.abc import Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from ..arguments import choose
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
        name = name.replace(",", "_")
    return choose(
        "attn_mask_type", "padding_causal" if name == "causal_padding" else name, MASK_TYPES
    )


def window_of(window_size: Any, mask_type: str) -> tuple[int, int]:
    """The window that TransformerEngine would use with this mask type."""
    causal = "causal" in mask_type
    if window_size is None:
        return -1, 0 if causal else -1
    is_pair = isinstance(window_size, Sequence) and len(window_size) == 2
    if not is_pair or not all(
        isinstance(side, Integral) and int(side) >= -1 for side in window_size
    ):
        raise ValueError(
            f"window_size={window_size!r} must be a pair of integers (left, right): the keys that "
            "a query sees on each side of itself, or -1 for all of them."
        )
    left, right = int(window_size[0]), int(window_size[1])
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
    if not isinstance(softcap, Real) or not 0 <= float(softcap) < math.inf:
        raise ValueError(f"softcap={softcap!r} must be a finite number above 0, or 0 for no cap.")
    return float(softcap)


def positive_float(name: str, value: Any) -> float | None:
    if value is not None and (getattr(value, "requires_grad", False) or not 0 < value < math.inf):
        raise ValueError(f"{name}={value} must be a finite constant above 0, or None.")
    return None if value is None else float(value)


def positive_int(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name}={value!r} must be a positive integer.")
    return int(value)


def heads_per_rank(heads: Any, groups: Any, tp_size: int) -> tuple[int, int]:
    positive_int("num_attention_heads", heads)
    if heads % positive_int("num_gqa_groups", groups):
        raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}.")
    if groups % positive_int("tp_size", tp_size):
        raise ValueError(
            f"tp_size={tp_size} must divide num_gqa_groups={groups}. If K/V heads are replicated "
            f"across tensor-parallel ranks, pass num_gqa_groups={tp_size}."
        )
    return int(heads // tp_size), int(groups // tp_size)


def head_sizes(kv_channels: Any) -> tuple[int, int]:
    is_pair = isinstance(kv_channels, Sequence) and len(kv_channels) == 2
    qk_dim, v_dim = kv_channels if is_pair else (kv_channels, kv_channels)
    return positive_int("kv_channels", qk_dim), positive_int("kv_channels", v_dim)


def is_contiguous(load_balancing_strategy: Any) -> bool:
    """Takes TransformerEngine's `CPLoadBalancingStrategy`, or its value."""
    name = load_balancing_strategy
    name = name.value if isinstance(name, Enum) else name
    choices = "dual_chunk_swap", "no_load_balance"
    return choose("load_balancing_strategy", name, choices) == "no_load_balance"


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
