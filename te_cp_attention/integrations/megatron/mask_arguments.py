"""Turn what Megatron says of who sees whom into the arguments of `DotProductAttention`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from te_cp_attention.arguments import tensor
from te_cp_attention.encoding import content_of
from te_cp_attention.host_values import read_once, unwatched
from te_cp_attention.integrations.megatron import mask_tensors
from te_cp_attention.integrations.megatron.batches import offsets_on_host
from te_cp_attention.integrations.megatron.layouts import cuts
from te_cp_attention.integrations.megatron.masks import Window
from te_cp_attention.mask import Mask
from te_cp_attention.offsets import MOST_TOKENS
from te_cp_attention.partition import Partition
from te_cp_attention.runtime.groups import Ranks
from te_cp_attention.te.settings import window_of
from te_cp_attention.te.unread import Sight, check_unread

_PACKED_MASK_TYPE = {
    "no_mask": "padding",
    "causal": "padding_causal",
    "causal_bottom_right": "padding_causal_bottom_right",
}
_LENGTHS = (
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "cu_seqlens_q_padded",
    "cu_seqlens_kv_padded",
    "max_seqlen_q",
    "max_seqlen_kv",
    "pad_between_seqs",
)


@dataclass(frozen=True)
class Layer:
    """One attention layer, in one call."""

    mask_type: str
    window: Window
    ranks: Ranks
    device: torch.device
    stages: int  # of the pipeline, with the virtual ones
    identity: int


def mask_arguments(layer: Layer, mask: Any, params: Any, pack: cuts.Tag | None) -> dict[str, Any]:
    """`mask` is Megatron's `attention_mask`, and `params` its `PackedSeqParams`."""
    qkv_format, mask_type = getattr(params, "qkv_format", None) or "sbhd", layer.mask_type
    is_applied = qkv_format != "thd" and ("padding" in mask_type or mask_type == "arbitrary")
    if mask_tensors.is_a_tokenizers(mask):
        if is_applied:  # Bridge's Qwen3-VL inverts its mask only for instances of TE's class.
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, like a tokenizer's mask, where true "
                "keeps a token. Pass Megatron's form, [batch, 1, 1, tokens], where true hides it."
            )
        mask = mask_tensors.in_megatrons_form(mask)
    arguments: dict[str, Any] = {"attention_mask": mask, "qkv_format": qkv_format}
    if qkv_format == "thd":
        if (own := _partition(layer, mask, params, pack)) is not None:
            return {"mask": own, "qkv_format": qkv_format, "window_size": (-1, -1)}
        mask_type = _PACKED_MASK_TYPE.get(mask_type, mask_type)
    elif mask_type == "padding" and mask_tensors.has_a_row_per_query(mask):
        mask_type = "arbitrary"  # BERT and T5 give the local attention their padding in this form.
    elif mask_type == "causal" and mask_tensors.parts_documents(mask, layer.ranks.size):
        _require_a_mask_on_every_stage(layer.stages)
        left = MOST_TOKENS if layer.window is None else layer.window[0]
        mask_type, arguments["window_size"] = "arbitrary", (left, 0)
    # Hybrid CP attaches one document's lengths to dense input, where they mean nothing.
    if "padding" in mask_type:
        arguments |= {name: getattr(params, name, None) for name in _LENGTHS}
        if pack is not None:
            arguments["cu_seqlens_q"] = arguments["cu_seqlens_kv"] = pack.cu_seqlens
    return arguments | {"attn_mask_type": mask_type}


def _require_a_mask_on_every_stage(stages: int) -> None:
    if stages > 2:
        raise ValueError(
            "attention_mask keeps documents apart, as with --reset-attention-mask, but Megatron "
            f"gives it only to the first and the last of these {stages} pipeline stages. Pass the "
            "documents in packed_seq_params instead, as --dataloader-inter-document-masking does."
        )


@torch._disable_dynamo
def _partition(layer: Layer, given: Any, params: Any, pack: cuts.Tag | None) -> Partition | None:
    """For a pack that TransformerEngine's arguments cannot describe."""
    stored = cuts.storage_offsets(params)
    tag = cuts.tag_on(stored)
    with unwatched():
        if pack is not None and pack.cut.masks is not None:
            cut, mask = pack.cut, pack.cut.masks.for_window(layer.window)
        elif stored is not None and tag is not None and not tag.cut.is_named:
            real = getattr(pack, "cu_seqlens", params.cu_seqlens_q)
            cut, mask = tag.cut, _documents_mask(layer, real, stored)
        else:
            return None
        part = cut.partition.with_mask(mask)
        if given is not None:
            _require_no_effect(layer, tensor("attention_mask", given), part)
    return part


def _require_no_effect(layer: Layer, attention_mask: Tensor, part: Partition) -> None:
    """Where a row of its mask sees several ranges, the tensor may hide nothing between them."""
    mask, slices = part.mask, part.mask.contents.slices
    is_causal, has_one_range = (slices.hi <= 0).all(), (slices.q0[1:] >= slices.q1[:-1]).all()
    sight = Sight(
        mask=content_of(mask.encoded) if has_one_range else None,
        mask_type="causal" if is_causal else "no_mask",
        window=(-1, 0 if is_causal else -1),
        is_self=True,
        batch=0,
        layout=content_of(part.layout.encoded),
        size=layer.ranks.size,
        rank=layer.ranks.rank,
        device=layer.device,
    )
    check_unread([attention_mask], sight, layer.identity)


def _documents_mask(layer: Layer, real: Tensor, stored: Tensor) -> Mask:
    def built() -> Mask:
        return Mask.documents(
            offsets_on_host("cu_seqlens_q", real),
            cu_seqlens_padded=offsets_on_host("cu_seqlens_q_padded", stored),
            causal="causal" in layer.mask_type,
            window_size=window_of(layer.window, layer.mask_type),
        )

    context = Mask, layer.mask_type, layer.window
    return read_once([real, stored], context, built, layer.identity)
