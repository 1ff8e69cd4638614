"""Run Megatron's sparse attention through `select_keys` and `attend_selected`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from te_cp_attention import attend_selected, indexer_loss, select_keys
from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.config import Config
from te_cp_attention.integrations.foreign import patched_forward
from te_cp_attention.integrations.megatron import options
from te_cp_attention.integrations.megatron.batches import pack_of
from te_cp_attention.integrations.megatron.errors import WHOLE_ROW
from te_cp_attention.integrations.megatron.layouts import cuts, objections
from te_cp_attention.integrations.megatron.mixers import cut_and_group
from te_cp_attention.integrations.megatron.steps import progress
from te_cp_attention.layout import CONTIGUOUS
from te_cp_attention.mask import Mask
from te_cp_attention.mixers.kernels import sparse_cudnn
from te_cp_attention.mixers.kernels.sparse_protocol import AttentionKind, IndexerKind, LossKind
from te_cp_attention.mixers.sparse.pooling import Groups
from te_cp_attention.runtime.agreement import sharing_errors
from te_cp_attention.runtime.groups import ranks_of
from te_cp_attention.te.boundaries import Boundaries, Frame, documents_of


def serve(settings: Config, owner: Module, name: str, part: Module | None) -> None:
    """`part` is about to be the submodule `name` of `owner`, which decides how it is called."""
    if name == "decoder":  # Only the whole model's config is sure to be alike on every stage.
        cuts.weigh_for(getattr(getattr(owner, "config", None), "dsa_indexer_topk", None))
    if name != "core_attention" or part is None or isinstance(part, adapter.Served):
        return
    if not adapter.is_sparse(part):
        return
    objection = adapter.why_not_sparse(owner, part) or patched_forward(part)
    if objection := objection or _why_slower(part.config, settings):
        vars(part)[objections.NOTE] = objection
        return
    settings.refuse_to_share_prefixes("Megatron's own forward step")
    object.__setattr__(part, "__class__", adapter.subclass_of(adapter.SPARSE, "DSAttention"))
    vars(part).update(
        operations_for=partial(_operations, settings), is_mtp_layer=owner.is_mtp_layer
    )


def _why_slower(config: Any, settings: Config) -> str | None:
    """Plain torch must not take the place of Megatron's own cuDNN kernels."""
    if config.dsa_kernel_backend != "cudnn":
        return None
    where = config.params_dtype, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    index, top_k = (
        (config.dsa_indexer_n_heads, config.dsa_indexer_head_dim),
        config.dsa_indexer_topk,
    )
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    width = config.kv_lora_rank + config.qk_pos_emb_head_dim
    is_deterministic = bool(options.deterministic(config, settings))
    found = sparse_cudnn.objections_to_attention(
        AttentionKind(heads, width, config.kv_lora_rank, top_k, is_deterministic, *where)
    )
    found += sparse_cudnn.objections_to_indexer(
        IndexerKind(*index, top_k // config.dsa_indexer_kpool, *where)
    )
    if config.dsa_indexer_loss_coeff:
        keys = top_k if config.dsa_indexer_use_sparse_loss else None
        kind = LossKind(*index, heads, width, keys, is_deterministic, *where)
        found += sparse_cudnn.objections_to_loss(kind)
    reasons = "; ".join(dict.fromkeys(found))
    return (
        f"it has dsa_kernel_backend='cudnn', and ours would run on plain torch: {reasons}"
        if found
        else None
    )


def mask_of_pack(offsets: Boundaries, cut: cuts.Cut, reader: int) -> Mask:
    """It leaves out the padding, from which the indexer must not learn."""
    layout = CONTIGUOUS if cut.layout == WHOLE_ROW else cut.layout  # Any lengths will do for both.
    frame = Frame((cut.tokens, cut.tokens), 0, cut.size, layout)
    found = documents_of(offsets, offsets, frame, reader).queries
    return Mask.documents(np.append(0, found.lengths.cumsum()), cu_seqlens_padded=found.offsets)


@torch._disable_dynamo
def _operations(
    settings: Config, layer: Any, layer_group: Any, params: Any, rows: int
) -> adapter.SparseOperations:
    if settings.balance_microbatches and layer.training and torch.is_grad_enabled():
        progress.require_a_step(is_training=True)
    scheduled = getattr(params, "cp_group", None)
    with sharing_errors(ranks_of(scheduled or layer_group), settings.check_ranks):
        cut, group = cut_and_group(settings, layer, layer_group, params, rows)
        part = cut.partition.on(group)
        if cut.masks is None and cuts.storage_offsets(params) is not None:
            real = getattr(pack_of(params), "cu_seqlens", params.cu_seqlens_q)
            offsets = Boundaries(real, params.cu_seqlens_q_padded)
            part = part.with_mask(mask_of_pack(offsets, cut, id(layer)))
    shared: dict[str, Any] = {"part": part, "check_ranks": settings.check_ranks}
    is_deterministic = options.deterministic(layer.config, settings)
    return adapter.SparseOperations(
        partial(select_keys, **shared),
        partial(attend_selected, **shared, deterministic=is_deterministic),
        partial(indexer_loss, **shared, deterministic=is_deterministic),
        partial(Groups, part),
        group,
        real_rows=max(int(part.mask.contents.real_tokens.length.sum()), 1) / cut.size,
    )
