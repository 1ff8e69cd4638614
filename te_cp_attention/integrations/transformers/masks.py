"""What a model gets when it asks transformers for a mask: a description, not a square tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .batches import Batch
from .forwards import CURRENT, NAME


class NoTensorError(NotImplementedError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


@dataclass(eq=False)
class CausalMask:
    """Made once per forward for each kind of layer, and kept for a checkpointed layer's rerun.

    It is the one thing that every model hands to its attention, so the batch travels on it.
    """

    padding: Tensor | None  # [batch, keys]; True is a real token
    key_count: int
    window: int | None  # the keys that a query sees, counting its own
    has_history: bool  # a cache holds earlier tokens
    is_packed: bool  # transformers saw documents in the positions
    position_ids: Tensor | None  # as the model got them
    batch: Batch | None  # without CP, filled in by the first layer

    def _refuse_use(self, _: object) -> NoReturn:
        raise NoTensorError(
            f"attn_implementation={NAME!r} never builds the attention mask, but this model uses it "
            "as a tensor. Use attn_implementation='eager', without context parallelism."
        )

    __getattr__ = __getitem__ = __add__ = __radd__ = _refuse_use


def _refuse(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"attn_implementation={NAME!r} runs causal and sliding-window masks, but this model asks "
        f"for {what}. Use attn_implementation='sdpa'."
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
    forward = CURRENT.get()
    return CausalMask(
        padding=None if attention_mask is None else attention_mask[:, kv_offset:],
        key_count=kv_length,
        window=local_size,
        has_history=bool(q_offset > 0),
        is_packed=local_size != 1 and not is_unbroken,
        position_ids=forward.given.get("position_ids") if forward else None,
        batch=forward.batch if forward else None,
    )
