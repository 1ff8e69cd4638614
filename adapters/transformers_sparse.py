"""Where transformers' sparse attention can be entered, and the names of its sizes.

Each such model's source file has its own copy of these functions, and looks them up at each call.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Among `layer_types`. The last two see pooled keys, and a window of tokens.
INDEXED_LAYER = "indexed_attention"
POOLED_LAYERS = "compressed_sparse_attention", "heavily_compressed_attention"
SPARSE_LAYERS = INDEXED_LAYER, *POOLED_LAYERS
COUNTS = "compression"  # where such a layer finds its second mask, beside that of its window
CACHE, COMPRESSOR = "cache", "compressor"  # a layer's argument, and its name for the pooled keys

COUNTS_MASK, CHOSEN_MASK = "create_compression_mask", "build_attention_mask_from_topk"
PREPARE_KEYS, SELECT_TOKENS = "prepare_indexer_keys", "select_indexer_tokens"
PREPARE_GROUPS, SELECT_GROUPS = "prepare_compression_groups", "select_compression_indices"
COMPRESS, EXPAND, EAGER = "compress_kv", "expand_kv", "eager_attention_forward"

# The functions of each kind of file, and the parameters that each names.
_SELECT = "scores attention_mask budget"
_OF_TOKENS = {
    CHOSEN_MASK: "config topk_indices query_states kv_length",
    EAGER: "module query key value attention_mask scaling dropout",
}
KINDS_OF_FILES = {
    "tokens": _OF_TOKENS | {PREPARE_KEYS: "keys attention_mask", SELECT_TOKENS: _SELECT},
    "groups": _OF_TOKENS
    | {PREPARE_GROUPS: "states attention_mask group_size tail"}
    | {SELECT_GROUPS: f"{_SELECT} group_size include_tail"},
    "pooled": {EAGER: _OF_TOKENS[EAGER], SELECT_GROUPS: f"{_SELECT} group_size"}
    | {COMPRESS: "kv gate position_bias attention_mask tail overlap_groups"},
}
_OTHER_INDEXERS = {
    "Kolibri1_1Indexer": "it chooses in two rounds, from keys that are rounded to FP4",
    "MiniMaxM3VLIndexer": "it chooses blocks by their best key, for each K/V head apart",
}

# The names of a size, on an indexer or in a config. The first that is set holds.
TOP_K, INDEX_POOL = ("index_topk", "indexer_budget"), ("compress_rate", "index_group_size")
INDEX_HEADS = "index_n_heads", "indexer_n_heads"
INDEX_DIM = "index_head_dim", "indexer_head_dim"
LATENT, ROTATED = ("kv_lora_rank",), ("qk_rope_head_dim",)


def indexer_of(layer: Any) -> Any:
    """DeepSeek-V4's is inside its compressor."""
    owner = getattr(layer, "compressor", None) or layer
    return getattr(owner, "indexer", None)


def pool_of(layer: Any) -> int | None:
    """The tokens in each key that it attends to, if those are pooled."""
    return getattr(getattr(layer, "compressor", None), "compress_rate", None)


def is_sparse(layer: Any) -> bool:
    """One without an indexer takes an earlier layer's choice, or sees all pooled keys."""
    is_attention = "Attention" in type(layer).__name__
    return is_attention and bool(
        indexer_of(layer) is not None or pool_of(layer) or getattr(layer, "skip_topk", False)
    )


def tokens_chosen(config: Any) -> int | None:
    """From this place in a document on, a query has to choose. None without such a layer."""
    config = config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None) or ()
    top_k = next((getattr(config, name) for name in TOP_K if getattr(config, name, None)), None)
    if top_k and POOLED_LAYERS[0] in kinds:
        return top_k * config.compress_rates[POOLED_LAYERS[0]]
    return top_k if INDEXED_LAYER in kinds else None


def _parameters(function: Any) -> str:
    every = inspect.signature(function).parameters.values()
    return " ".join(x.name for x in every if x.kind is not x.VAR_KEYWORD)


def kind_of_file(names: Mapping[str, Any]) -> str | None:
    for kind, functions in KINDS_OF_FILES.items():
        if {COUNTS_MASK, *functions} <= names.keys() and all(
            _parameters(names[name]) == wanted for name, wanted in functions.items()
        ):
            return kind
    return None


def why_not(layer: Any) -> str:
    """For a sparse layer from no known kind of file."""
    from transformers import __version__

    moved = f"transformers {__version__} lacks the functions by which 5.27.1 runs its indexer"
    return _OTHER_INDEXERS.get(type(indexer_of(layer)).__name__, moved)


def counts_no_padding(config: Any) -> bool:
    """DeepSeek-V4's own positions skip it, as those of its pooled keys always do."""
    return not set(POOLED_LAYERS).isdisjoint(getattr(config, "layer_types", None) or ())


def compress_each(plain: Any, groups: Tensor, starts: Tensor, position_bias: Tensor) -> Tensor:
    """`compress_kv` of `[batch, groups, span, kv and gate]`, with each group as a row of its own.

    The row goes on from a cache: its counts begin at the group's place in its document, and the
    `tail` holds the overlap before an empty group.
    """
    (batch, count, span, _), pool = groups.shape, len(position_bias)
    before, own = groups.flatten(0, 1).split([span - pool, pool], 1)
    tail = torch.nn.functional.pad(before, (0, 0, 0, pool))
    counts = starts.repeat(batch)[:, None] + torch.arange(pool + 1, device=starts.device)
    pooled, *_ = plain(*own.chunk(2, -1), position_bias, counts, tail, span // pool - 1)
    return pooled.view(batch, count, -1)
