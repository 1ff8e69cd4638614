"""What takes the place of Megatron's batch slicers."""

from typing import Any

import torch
from torch import Tensor

from te_cp_attention.host_values import uploaded
from te_cp_attention.integrations.megatron.batches import offsets_on_host, padding_mask
from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.layouts.calls import Call, size_and_rank
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Cut,
    Receipt,
    dense_cut,
    leave_receipt,
    leave_receipts,
)
from te_cp_attention.layout import CONTIGUOUS, ZIGZAG

_NOT_PER_TOKEN = {"cu_seqlens", "cu_seqlens_padded", "max_seqlen", "dataset_id", "local_cp_size"}
# Of a pack, megatron-core 0.21 cuts these and leaves any other entry whole.
_PER_TOKEN = {
    "tokens",
    "labels",
    "loss_mask",
    "position_ids",
    "decoder_input",
    "mtp_input_mask",
    "padding_mask",
}


def cut_batch(call: Call) -> dict[str, Any]:
    """`get_batch_on_this_cp_rank`. A batch with offsets is a pack, however it asks to be cut."""
    if call.get("dynamic_cp"):
        raise cannot_follow(call.layout, "the batch is cut with dynamic_cp=True", "Use static CP")
    size, rank = size_and_rank(call["cp_group"])
    if size == 1:
        return call.proceed()
    if call.get("use_contiguous_cp") and call.layout != CONTIGUOUS:
        raise cannot_follow(call.layout, "the batch is cut with use_contiguous_cp=True")
    batch = call["batch"]
    if batch.get("cu_seqlens") is not None:
        name = "cu_seqlens" if batch.get("cu_seqlens_padded") is None else "cu_seqlens_padded"
        cut = Cut.of(call.layout, offsets_on_host(name, batch[name]).numpy(), size, rank)
        _cut_pack(batch, [key for key in batch if key in _PER_TOKEN], cut, batch[name])
        return batch
    for key in _tensors_in(batch):
        axis = 2 if key == "attention_mask" else 1
        cut = dense_cut(call.layout, batch[key].size(axis), size, rank)
        batch[key] = cut.share_of(batch[key], axis)
        leave_receipt(batch[key], Receipt(cut))
    return batch


def cut_thd_batch(call: Call) -> tuple[dict[str, Any], Any]:
    """`get_thd_batch_on_this_cp_rank` of megatron-core 0.16."""
    size, rank = call["cp_size"], call["cp_rank"]
    size = size_and_rank(None)[0] if size is None else size
    if size == 1:
        return call.proceed()
    rank = size_and_rank(None)[1] if rank is None else rank
    batch = call["batch"]
    keys = [key for key in _tensors_in(batch) if key != "attention_mask"]
    offsets = {name: call[name] for name in ("cu_seqlens", "cu_seqlens_padded")}
    name = "cu_seqlens" if offsets["cu_seqlens_padded"] is None else "cu_seqlens_padded"
    cut = Cut.of(call.layout, offsets_on_host(name, offsets[name]).numpy(), size, rank)
    for key, x in offsets.items():
        if keys and x is not None and x.is_cpu:
            offsets[key] = uploaded(x, batch[keys[0]].device)
    _cut_pack(batch, keys, cut, offsets[name])
    return call.proceed(cp_size=1, cp_rank=0, **offsets)  # which now only describes the pack


def cut_batches(call: Call) -> Any:
    """`get_batches_on_this_cp_rank` of megatron-core 0.21, which ends up in `cut_batch`."""
    group = call["cp_group"]
    if call["dynamic_cp"]:
        raise cannot_follow(call.layout, "the batch is cut with dynamic_cp=True", "Use static CP")
    if group is None or group.size() == 1:
        return call.proceed()
    # Megatron's default, zigzag, is the name under which the caller will get our layout.
    asked = {call["boundary_layout"], *call["additional_layouts"]}
    if asked not in ({ZIGZAG}, {call.layout}):
        raise cannot_follow(call.layout, f"the batch is asked for as {' and '.join(sorted(asked))}")
    batch = dict(call["batch"])
    if call["use_per_sequence_balancing"] and asked == {ZIGZAG}:
        _mask_padding(batch)
    # With that option, Megatron would pad each document and cut the pack by itself.
    return call.proceed(batch=batch, use_per_sequence_balancing=False)


def _mask_padding(batch: dict[str, Any]) -> None:
    """As Megatron does when it pads the documents."""
    names = "cu_seqlens", "cu_seqlens_padded"
    if any(batch.get(name) is None for name in names):
        return
    is_padding = padding_mask(*(offsets_on_host(name, batch[name]) for name in names))
    for key, filler in ("loss_mask", 0), ("mtp_input_mask", 0), ("padding_mask", True):
        if batch.get(key) is not None and batch[key].size(1) == len(is_padding):
            batch[key] = batch[key].masked_fill(uploaded(is_padding, batch[key].device), filler)


def _tensors_in(batch: dict[str, Any]) -> list[str]:
    return [key for key, x in batch.items() if isinstance(x, Tensor) and key not in _NOT_PER_TOKEN]


def _cut_pack(batch: dict[str, Any], keys: list[str], cut: Cut, offsets: Tensor) -> None:
    whole = {key: batch[key] for key in keys if batch[key] is not None}
    for key, x in whole.items():
        if x.shape[:2] != (1, cut.tokens):
            raise ValueError(
                f"batch[{key!r}] has shape {list(x.shape)}, but the pack's offsets end at "
                f"{cut.tokens}. Pass the whole pack as [1, {cut.tokens}, ...], and count trailing "
                "padding in the last padded offset."
            )
    if not whole:  # a middle pipeline stage
        return
    batch.update({key: cut.share_of(x, 1) for key, x in whole.items()})
    if _asks_for_indices(whole):
        leave_receipt(offsets, Receipt(cut))
    else:
        leave_receipts(cut, offsets, [batch[key] for key in whole])


def _asks_for_indices(whole: dict[str, Tensor]) -> bool:
    """Megatron-Bridge sends a range as the only tensor, and cuts its batch by what comes back."""
    if list(whole) != ["tokens"]:
        return False
    tokens = whole["tokens"][0]
    return torch.equal(tokens, torch.arange(len(tokens), dtype=tokens.dtype, device=tokens.device))
