"""The names that transformers gives to its models' arguments, and its models' own formulas."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

CACHES = "past_key_values", "cache"  # as 5.17 and 5.27 call it
SHARED_KEYS = "shared_kv_states"  # a layer's argument: the dict where it leaves or finds K and V

# Integers that a processor makes for each token.
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
# What a decoder may be handed as `[batch, tokens, ...]`.
PER_TOKEN = (
    *("input_ids", "inputs_embeds", "per_layer_inputs", "ple_input_ids", "visual_pos_masks"),
    *TOKEN_TYPES,
)
# Lists of tensors with a row for each token that another argument marks.
PER_MARKED_TOKEN = {"deepstack_visual_embeds": "visual_pos_masks"}
# Integers for each token that only the model around a decoder reads, and their value in padding.
PER_TOKEN_OF_PICTURES = {"image_embeds_position_mask": 0, "cross_attention_mask": 0}
OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k"
MARKERS = *OFFSETS, "seq_idx"
LENGTH_BOUNDS = "max_length_q", "max_length_k"  # They size flash-attn's launch, and mark nothing.
# They travel with a model's keyword arguments, and change no hidden state.
BYSTANDERS = (
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cache_position"),
    "margin",  # of the loss of TRL's RewardTrainer, which hands the model its whole batch
    *MARKERS,
    *LENGTH_BOUNDS,
)
# What any model may be given, whether or not its `forward` names it. The last are of TRL's head.
KEYWORDS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *BYSTANDERS, *TOKEN_TYPES),
    *("use_cache", *CACHES, "return_dict", "is_causal", "ignore_index"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("fused_lm_head", "router_aux_loss_coef", "support_ids", "score_ids"),
)
OF_TOWERS = "image_", "video_", "audio_"  # how the names of their inputs and results begin
# Packages whose wrappers hand a model's arguments and results on as they are.
PLAIN_WRAPPERS = "peft.", "torch.", "deepspeed."

ROUTER_FLAG, ROUTER_LOSS = "output_router_logits", "load_balancing_loss_func"
ROUTER_WEIGHTS = "router_aux_loss_coef", "aux_loss_coef"

# A hybrid's source file has its own copy of these functions, and looks them up at each call.
MIXER_MASK, CONVOLUTION = "create_recurrent_attention_mask", "causal_conv1d_fn"
DELTA_RULES = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
MAMBA2_SCAN, MAMBA2_FUSED = "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"
# Qwen4's layers of n-grams: their numbers in a config, their table, and its method that looks back.
NGRAM_LAYERS, NGRAM_TABLE, NGRAM_SHIFT = "ple_layer_ids", "ple_embedding", "_shift_right_ignore_eos"
MIXER_MASK_ARGUMENTS = "attention_mask", "conv_mask"  # Those layers take the second.
# What a mixer calls one of its own arguments when it hands that to such a function.
RENAMED_BY_MIXERS = {"cu_seqlens": "cu_seq_lens_q"}
# Among `layer_types`: those with a mixer. The last has attention beside it.
CONVOLUTION_LAYER, RECURRENT_LAYER, PARALLEL_LAYER = "conv", "linear_attention", "hybrid"
SLIDING_LAYER, CHUNKED_LAYER = "sliding_attention", "chunked_attention"

# The names of a size, on a layer or in a config. The first that is set holds.
WINDOW, CHUNK = ("sliding_window",), ("attention_chunk_size",)
WIDTH, WORDS = ("hidden_size",), ("vocab_size",)
HEADS = "num_heads", "num_attention_heads"
QK_DIM, V_DIM = ("qk_head_dim", "head_dim"), ("v_head_dim", "head_dim")
EXPERTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
EXPERTS_PER_TOKEN = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)


def cache_in(arguments: Mapping[str, Any]) -> Any:
    caches = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    return caches[0] if caches else None


def shortest_reach(config: Any) -> int | None:
    """The tokens in the shortest window or chunk of any layer, if there is one."""
    names = *WINDOW, *CHUNK
    reaches = [getattr(config, name) for name in names if getattr(config, name, None)]
    return min(reaches) if reaches else None


def shares_keys(config: Any) -> bool:
    """Some layers of Gemma 3n, Gemma 4 and Mistral Large 4 take an earlier layer's K and V."""
    sources = getattr(config, "kv_source_layers", None) or ()
    return bool(getattr(config, "num_kv_shared_layers", 0)) or len(set(sources)) < len(sources)


def tunes_temperature(owner: Any) -> bool:
    """Llama 4 scales queries by their index in the input, whatever `position_ids` say.

    `owner` is a config, or an attention module. Only layers without RoPE do it.
    """
    return getattr(owner, "attn_temperature_tuning", False) and not getattr(owner, "use_rope", 0)


def temperature(attention: Any, index: Tensor) -> Tensor:
    steps = torch.floor((index.float() + 1) / attention.floor_scale)
    return 1 + attention.attn_scale * torch.log1p(steps)


def counts_from_its_padding_id(decoder: Any) -> bool:
    """RoBERTa, its relatives and Kosmos, whose own positions do not start at 0."""
    parts = getattr(decoder, "embeddings", None), getattr(decoder, "embed_positions", None)
    return any(hasattr(x, "create_position_ids_from_input_ids") for x in parts)


def has_state(cache: Any) -> bool:
    """Whether a mixer has written to it. In 5.17 only attention layers count their tokens."""
    flags = [getattr(layer, "has_previous_state", {}) for layer in cache.layers]
    return any(any(each.values()) for each in flags)


def without_caches(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A mixer's arguments. Most of those in 5.17 have a third name for the cache."""
    return {name: x for name, x in arguments.items() if name not in (*CACHES, "cache_params")}
