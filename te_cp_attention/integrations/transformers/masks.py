"""What a model gets when it asks transformers for a mask: a description, not a square tensor."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batches import Batch


@dataclass(eq=False)
class CausalMask:
    """Made once per forward for each kind of layer, and kept for a checkpointed layer's rerun."""

    padding: Tensor | None  # [batch, keys]; True is a real token
    window: int | None  # the keys that a query sees, counting its own
    has_history: bool  # a cache holds earlier tokens
    is_packed: bool  # transformers saw documents in the positions
    batch: Batch | None = None  # without CP, filled in by the first layer


def _refuse(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"attn_implementation='te_cp' runs causal and sliding-window masks, but this model asks "
        f"for {what}. Use attn_implementation='sdpa'."
    )


def refuse_own_attention(config: Any) -> None:
    """Refuse a model of transformers that defines attention but never looks up an implementation.

    Models defined elsewhere are not judged, since they may inherit their layers.
    """
    config = config.get_text_config(decoder=True)
    source = type(config).__module__.replace(".configuration_", ".modeling_")
    if not source.startswith("transformers.models.") or source not in sys.modules:
        return
    names = vars(sys.modules[source])
    if "ALL_ATTENTION_FUNCTIONS" in names:
        return
    for name, x in names.items():
        if "Attention" in name and isinstance(x, type) and issubclass(x, torch.nn.Module):
            if x.__module__ != source:
                continue
            raise NotImplementedError(
                f"attn_implementation='te_cp' cannot run {config.model_type} models: {name} "
                "bypasses transformers' attention interface. Use attn_implementation='eager', "
                "without context parallelism."
            )


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,  # how to build a tensor, and none is built
) -> CausalMask:
    refuse_own_attention(config)
    if use_vmap:
        raise _refuse("a mask function of its own")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise _refuse(f"chunked attention (attention_chunk_size={local_size})")
    # The predicate is opaque, but one step to each side of the diagonal tells what it is.
    row = torch.arange(batch_size, device=device)[:, None]
    token = torch.arange(q_length - 1, device=device)[None] + q_offset
    ahead, behind = mask_function(row, 0, token, token + 1), mask_function(row, 0, token + 1, token)
    looks_ahead, is_unbroken = torch.stack([ahead.any(), behind.all()]).tolist()
    if looks_ahead:
        raise _refuse("attention to later tokens")
    if q_offset + q_length != kv_offset + kv_length:
        raise NotImplementedError(
            f"The cache or attention_mask spans {kv_offset + kv_length} tokens, but the input ends "
            f"at token {int(q_offset) + q_length}. attn_implementation='te_cp' needs the default "
            "dynamic cache, and a mask with one entry for each token so far."
        )
    padding = None if attention_mask is None else attention_mask[:, kv_offset:]
    return CausalMask(padding, local_size, bool(q_offset > 0), local_size != 1 and not is_unbroken)
