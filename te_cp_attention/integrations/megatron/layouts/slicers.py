"""What takes the place of Megatron's batch slicers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from te_cp_attention.host_values import uploaded
from te_cp_attention.integrations.megatron.batches import (
    MARKS_OF_PADDING,
    offsets_on_host,
    with_padding_marked,
)
from te_cp_attention.integrations.megatron.errors import WHOLE_ROW, cannot_follow
from te_cp_attention.integrations.megatron.layouts import recent
from te_cp_attention.integrations.megatron.layouts.calls import PatchedCall, size_and_rank
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Cut,
    Tag,
    dense_cut,
    drop_tag,
    leave_tag,
    leave_tags,
)
from te_cp_attention.integrations.megatron.mask_tensors import note_documents
from te_cp_attention.integrations.megatron.steps import expected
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


def cut_batch(call: PatchedCall) -> dict[str, Any]:
    """`get_batch_on_this_cp_rank`. A batch with offsets is a pack, however it asks to be cut."""
    _refuse_dynamic_cp(call)
    size, rank = size_and_rank(call["cp_group"])
    if size == 1:
        return call.proceed()
    if call.get("use_contiguous_cp") and call.layout != CONTIGUOUS:
        raise cannot_follow(call.layout, "the batch is cut with use_contiguous_cp=True")
    batch = call["batch"]
    if batch.get("cu_seqlens") is not None:
        offsets, cut = _offsets_and_cut(batch, call.layout, size, rank)
        keys = [key for key in batch if key in _PER_TOKEN]
        if call.get("use_per_sequence_balancing"):  # which asks for every entry to be cut
            keys = _tensors_in(batch)
        recent.note_pack(call.layout, cut.tokens)
        _cut_pack(batch, keys, cut, offsets)
        return batch
    recent.note_dense(call.layout, batch)
    whole_mask = batch.get("attention_mask")
    for key in _tensors_in(batch):
        axis = 2 if key == "attention_mask" else 1
        cut = dense_cut(call.layout, batch[key].size(axis), size, rank)
        batch[key] = cut.partition.shard(batch[key], axis)
        leave_tag(batch[key], Tag(cut))
    note_documents(batch.get("attention_mask"), whole_mask)
    return batch


def cut_documents(call: PatchedCall) -> dict[str, Any]:
    """Megatron's zigzag over each document of a pack, where the TE that it needs is missing."""
    batch, (size, rank) = call["batch"], size_and_rank(call["cp_group"])
    if size > 1:
        offsets, cut = _offsets_and_cut(batch, ZIGZAG, size, rank)
        _cut_pack(batch, [key for key in batch if key in _PER_TOKEN], cut, offsets)
    return batch


def cut_whole_row(call: PatchedCall) -> dict[str, Any]:
    """Megatron's zigzag over a whole row, which from 0.19 on is also given packs.

    The script then hands the layers the documents' offsets, as it does after a cut of each
    document, and a middle pipeline stage has nothing else. So the offsets alone must decide the
    cut. Documents that all divide by twice the CP size are cut one by one, as all of Megatron
    assumes. Any others stay cut as a whole row, which nothing can mistake for that.
    """
    batch, (size, rank) = call["batch"], size_and_rank(call["cp_group"])
    if size == 1:
        return call.proceed()
    if batch.get("cu_seqlens") is None:
        recent.note_dense(WHOLE_ROW, batch)
        return call.proceed()
    offsets, cut = _offsets_and_cut(batch, ZIGZAG, size, rank)
    if len(cut.offsets) <= 2:
        return call.proceed()
    recent.note_pack(WHOLE_ROW, cut.tokens)
    if not cut.divides_for_zigzag:
        cut = replace(cut, layout=WHOLE_ROW)
    _cut_pack(batch, _tensors_in(batch), cut, offsets)
    return batch


def note_cut(call: PatchedCall) -> dict[str, Any]:
    """`get_batch_on_this_cp_rank` in zigzag. The caller may yet add offsets that it did not see."""
    whole_mask = call["batch"].get("attention_mask")
    for name in "cu_seqlens", "cu_seqlens_padded":
        if isinstance(offsets := call["batch"].get(name), Tensor):
            drop_tag(offsets)
    batch = call.proceed()
    is_contiguous = call.get("use_contiguous_cp")
    is_dynamic = call.get("dynamic_cp") or call.get("is_hybrid_cp")
    if is_dynamic or (batch.get("cu_seqlens") is not None and not is_contiguous):
        return batch
    size, rank = size_and_rank(call.get("cp_group"))
    if not is_contiguous:  # Its mask is cut in zigzag all the same.
        note_documents(batch.get("attention_mask"), whole_mask)
    for x in batch.get("tokens"), batch.get("input_ids"), batch.get("labels"):
        if isinstance(x, Tensor) and size > 1:
            layout = CONTIGUOUS if is_contiguous else WHOLE_ROW
            recent.note_row(x, Tag(dense_cut(layout, x.size(1) * size, size, rank)))
    return batch


def _refuse_dynamic_cp(call: PatchedCall) -> None:
    for name in "dynamic_cp", "is_hybrid_cp":
        if call.get(name):
            raise cannot_follow(call.layout, f"the batch is cut with {name}=True", "Use static CP")


def _offsets_and_cut(
    batch: dict[str, Any], layout: str, size: int, rank: int
) -> tuple[Tensor, Cut]:
    name = "cu_seqlens" if batch.get("cu_seqlens_padded") is None else "cu_seqlens_padded"
    drop_tag(batch[name])
    expected.recognize(batch[name])
    return batch[name], Cut.of(layout, offsets_on_host(name, batch[name]).numpy(), size, rank)


def cut_thd_batch(call: PatchedCall) -> tuple[dict[str, Any], Any]:
    """`get_thd_batch_on_this_cp_rank` of megatron-core 0.16 and 0.17."""
    size, rank = call["cp_size"], call["cp_rank"]
    size = size_and_rank(None)[0] if size is None else size
    if size == 1:
        return call.proceed()
    rank = size_and_rank(None)[1] if rank is None else rank
    batch = call["batch"]
    keys = [key for key in _tensors_in(batch) if key != "attention_mask"]
    offsets = {name: call[name] for name in ("cu_seqlens", "cu_seqlens_padded")}
    for key, x in offsets.items():
        if keys and x is not None and x.is_cpu:
            offsets[key] = uploaded(x, batch[keys[0]].device)
    stored, cut = _offsets_and_cut(offsets, call.layout, size, rank)
    _cut_pack(batch, keys, cut, stored)
    return call.proceed(cp_size=1, cp_rank=0, **offsets)  # which now only describes the pack


def cut_batches(call: PatchedCall) -> Any:
    """`get_batches_on_this_cp_rank` from megatron-core 0.20 on, which ends up in `cut_batch`."""
    group = call["cp_group"]
    _refuse_dynamic_cp(call)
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
    expected.recognize(batch["cu_seqlens"])
    expected.recognize(batch["cu_seqlens_padded"])
    real, padded = (offsets_on_host(name, batch[name]) for name in names)
    marks = {
        key: mark
        for key, mark in MARKS_OF_PADDING.items()
        if batch.get(key) is not None and batch[key].size(1) == padded[-1]
    }
    batch.update(with_padding_marked(batch, marks, real, padded))


def _tensors_in(batch: dict[str, Any]) -> list[str]:
    return [key for key, x in batch.items() if isinstance(x, Tensor) and key not in _NOT_PER_TOKEN]


def _cut_pack(batch: dict[str, Any], keys: list[str], cut: Cut, offsets: Tensor) -> None:
    whole = {key: batch[key] for key in keys if batch[key] is not None}
    mask = whole.pop("attention_mask") if "attention_mask" in whole else None
    if mask is not None:
        if mask.shape[2:3] != (cut.tokens,):
            raise ValueError(
                f"batch['attention_mask'] has shape {list(mask.shape)}, but the pack has "
                f"{cut.tokens} tokens in one row. Leave it out, as with "
                "--no-create-attention-mask-in-dataloader: the offsets keep documents apart."
            )
        batch["attention_mask"] = cut.partition.shard(mask, 2)
    for key, x in whole.items():
        if x.shape[:2] != (1, cut.tokens):
            raise ValueError(
                f"batch[{key!r}] has shape {list(x.shape)}, but the pack's offsets end at "
                f"{cut.tokens}. Pass the whole pack as [1, {cut.tokens}, ...], and count trailing "
                "padding in the last padded offset."
            )
    if not whole:  # a middle pipeline stage
        return
    batch.update({key: cut.partition.shard(x, 1) for key, x in whole.items()})
    if _asks_for_indices(whole):
        leave_tag(offsets, Tag(cut))
    else:
        leave_tags(cut, offsets, [batch[key] for key in whole])


def _asks_for_indices(whole: dict[str, Tensor]) -> bool:
    """Megatron-Bridge sends a range as the only tensor, and cuts its batch by what comes back."""
    if list(whole) != ["tokens"]:
        return False
    tokens = whole["tokens"][0]
    return torch.equal(tokens, torch.arange(len(tokens), dtype=tokens.dtype, device=tokens.device))
