"""The names that transformers gives to its models' arguments, and its models' own formulas."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

CACHES = "past_key_values", "cache"  # as 5.17 and 5.27 call it

# Integers that a processor makes for each token.
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
# What a decoder may be handed as `[batch, tokens, ...]`.
PER_TOKEN = "input_ids", "inputs_embeds", "per_layer_inputs", "visual_pos_masks", *TOKEN_TYPES
# Lists of tensors with a row for each token that another argument marks.
PER_MARKED_TOKEN = {"deepstack_visual_embeds": "visual_pos_masks"}
# They travel with a model's keyword arguments, and change no hidden state.
BYSTANDERS = (
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cache_position"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
)

ROUTER_FLAG, ROUTER_LOSS = "output_router_logits", "load_balancing_loss_func"
ROUTER_WEIGHTS = "router_aux_loss_coef", "aux_loss_coef"


def cache_in(arguments: Mapping[str, Any]) -> Any:
    caches = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    return caches[0] if caches else None


def tunes_temperature(owner: Any) -> bool:
    """Llama 4 scales queries by their index in the input, whatever `position_ids` say.

    `owner` is a config, or an attention module. Only layers without RoPE do it.
    """
    return getattr(owner, "attn_temperature_tuning", False) and not getattr(owner, "use_rope", 0)


def temperature(attention: Any, index: Tensor) -> Tensor:
    steps = torch.floor((index.float() + 1) / attention.floor_scale)
    return 1 + attention.attn_scale * torch.log1p(steps)


def counts_from_its_padding_id(decoder: Any) -> bool:
    """RoBERTa and its relatives, whose own positions do not start at 0."""
    return hasattr(getattr(decoder, "embeddings", None), "create_position_ids_from_input_ids")
