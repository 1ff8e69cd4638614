"""What one pipeline stage's layers cost for a pack, over all of its tensor-parallel ranks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch.nn import Module

from te_cp_attention.adapters.megatron import derives_from, is_sparse
from te_cp_attention.dealing import AttentionWork, ModelWork
from te_cp_attention.integrations.megatron import options

# An embedding is only looked up, and the output layer may share its weight.
_COUNTED_APART = {"embedding", "output_layer", "experts"}


def unwrapped(chunk: Module) -> Any:
    while isinstance(inner := getattr(chunk, "module", None), Module):
        chunk = inner
    return chunk


def _reached(experts: Any) -> float:
    """The parameters of a token's own experts, wherever those are."""
    config, held = experts.config, sum(x.numel() for x in experts.parameters())
    ranks = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    return held * ranks * config.moe_router_topk / config.num_moe_experts


def _parameters(model: Any) -> float:
    config = model.config
    total = sum(_reached(x) for name, x in model.named_modules() if name.endswith(".experts"))
    for name, x in model.named_parameters():
        if _COUNTED_APART.isdisjoint(name.split(".")):
            is_split = getattr(x, "tensor_model_parallel", False)
            total += x.numel() * (config.tensor_model_parallel_size if is_split else 1)
    if hasattr(model, "output_layer") and getattr(model, "post_process", False):
        uses = 1 + (getattr(config, "mtp_num_layers", None) or 0)
        total += uses * config.hidden_size * model.vocab_size
    return total


def _forward_only(heads: int, dim: int, most_keys: int | None = None) -> AttentionWork:
    """One matrix product, where attention has four of the queries' width."""
    return AttentionWork(1, heads, max(dim // 4, 1), 0, most_keys)


def _indexer(config: Any, heads: int, qk_dim: int) -> Iterator[AttentionWork]:
    """It scores every earlier token, or every pool. `heads` and `qk_dim` are the attention's."""
    index_heads, dim = config.dsa_indexer_n_heads or 1, config.dsa_indexer_head_dim
    yield _forward_only(index_heads, dim // getattr(config, "dsa_indexer_kpool", 1))
    if config.dsa_indexer_loss_coeff:
        most_keys = config.dsa_indexer_topk if config.dsa_indexer_use_sparse_loss else None
        yield _forward_only(heads, qk_dim, most_keys)  # the target
        yield _forward_only(index_heads, 3 * dim, most_keys)  # the scores again, and two gradients


def _attention(owner: Any) -> Iterator[AttentionWork]:
    """Of the module that holds a `core_attention`."""
    config, slot = owner.config, owner.core_attention
    sizes = config.kv_channels, config.kv_channels
    if config.multi_latent_attention:
        sizes = config.qk_head_dim + config.qk_pos_emb_head_dim, config.v_head_dim
    if derives_from(owner, "AbsorbedMLASelfAttention"):
        sizes = config.kv_lora_rank + config.qk_pos_emb_head_dim, config.kv_lora_rank
    window = options.window_size(config, owner.layer_number)
    most_keys = None if window is None or window[0] < 0 else window[0] + 1
    if is_sparse(slot):
        most_keys = config.dsa_indexer_topk
        if getattr(slot, "indexer", None) is not None:
            yield from _indexer(config, config.num_attention_heads, sizes[0])
    yield AttentionWork(1, config.num_attention_heads, *sizes, most_keys)


def work_of(chunk: Module) -> ModelWork:
    """The towers of a model with pictures do not run on the pack's tokens, and are left out."""
    whole = unwrapped(chunk)
    if (model := getattr(whole, "language_model", whole)) is None:
        return ModelWork(0)
    owners = (
        x
        for x in model.modules()
        if hasattr(x, "core_attention") and getattr(x, "attention_type", None) == "self"
    )
    layers = tuple(work for owner in owners for work in _attention(owner))
    return ModelWork(round(_parameters(model)), layers)


def total_of(parts: Iterable[ModelWork]) -> ModelWork:
    """With one entry for each kind of attention, so that a pack is quick to weigh."""
    parameters, layers = 0, Counter[AttentionWork]()
    for part in parts:
        parameters += part.parameters
        for work in part.attention:
            layers[replace(work, layers=1)] += work.layers
    return ModelWork(parameters, tuple(replace(work, layers=n) for work, n in layers.items()))
