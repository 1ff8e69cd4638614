"""A model's door: a batch gets in only if its tokens are known to lie in our layout.

Its offsets then carry the cut, for RoPE, multi-token prediction and the layers to read.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.integrations.megatron.batches import offsets_on_host, pack_of
from te_cp_attention.integrations.megatron.errors import WHOLE_ROW, cannot_follow, unread_positions
from te_cp_attention.integrations.megatron.layouts import objections, recent
from te_cp_attention.integrations.megatron.layouts.calls import (
    KNOWN_RELEASES,
    PatchedCall,
    size_and_rank,
)
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Cut,
    Tag,
    cut_elsewhere,
    dense_cut,
    drop_tag,
    is_whole_row,
    leave_tag,
    require_same,
    storage_offsets,
    tag_on,
)
from te_cp_attention.integrations.megatron.steps import expected
from te_cp_attention.layout import CONTIGUOUS, ZIGZAG


def check_batch(call: PatchedCall) -> Any:
    """`GPTModel.forward` and `build_schedule_plan`."""
    if call["packed_seq_params"] is not None:
        _recognize_offsets(call)
    _drop_inferred_cuts(call["packed_seq_params"])
    config, pack = call["self"].config, pack_of(call["packed_seq_params"])
    _require_one_row(call)
    has_positions = pack is not None and pack.cut.own_positions is not None
    if call.layout == ZIGZAG:
        if has_positions:
            raise unread_positions()
        if config.context_parallel_size > 1 and _was_cut_as_a_whole_row(call):
            _check(replace(call, layout=WHOLE_ROW))
        return call.proceed()
    if has_positions:
        objections.refuse_own_positions(config)
    if has_positions or objections.is_imposed(call.layout, config):
        _check(call)
    return call.proceed()


def check_hybrid_batch(call: PatchedCall) -> Any:
    """`HybridModel.forward`."""
    pack = pack_of(call["packed_seq_params"])
    if pack is not None and pack.cut.own_positions is not None:
        raise unread_positions()
    if call.layout == ZIGZAG and adapter.layouts_in(call["self"].decoder) - {ZIGZAG}:
        return call.proceed()  # Megatron cuts and converts the batch, and we changed neither.
    return check_batch(call)


@torch._disable_dynamo
def _recognize_offsets(call: PatchedCall) -> None:
    has_cp = call["self"].config.context_parallel_size > 1
    expected.recognize_all(call["packed_seq_params"], _place(call) if has_cp else (1, 0))


@torch._disable_dynamo
def _drop_inferred_cuts(params: Any) -> None:
    """They were worked out for an earlier batch, whose tensor of offsets this one reuses."""
    for offsets in storage_offsets(params), storage_offsets(params, "kv"):
        if offsets is not None and (tag := tag_on(offsets)) and not tag.is_from_slicer:
            drop_tag(offsets)


def _require_one_row(call: PatchedCall) -> None:
    """Megatron joins a microbatch's packs into one row, but its pipeline still receives several."""
    received = getattr(getattr(call["self"], "decoder", None), "input_tensor", None)
    is_pack = storage_offsets(call["packed_seq_params"]) is not None
    rows = received.size(1) if isinstance(received, Tensor) and received.dim() == 3 else 1
    if is_pack and rows > 1 and not call["self"].pre_process:
        raise ValueError(
            f"This pipeline stage received a pack as {rows} rows, which Megatron "
            "cannot run. Use --micro-batch-size 1, or set variable_seq_lengths=True."
        )


def _place(call: PatchedCall) -> tuple[int, int]:
    scheduled = getattr(call["packed_seq_params"], "cp_group", None)
    return size_and_rank(scheduled or getattr(call["self"], "cp_group", None))


def _tokens_and_labels(call: PatchedCall) -> tuple[Tensor | None, Tensor | None]:
    """A middle stage may be handed some, cut or not, but it reads only the offsets."""
    model = call["self"]
    reads_tokens = model.pre_process or getattr(model, "mtp_process", False)
    return call["input_ids"] if reads_tokens else None, call[
        "labels"
    ] if model.post_process else None


def _cut_by(offsets: Tensor, layout: str, place: tuple[int, int]) -> Cut:
    return Cut.of(layout, offsets_on_host("packed_seq_params", offsets).numpy(), *place)


@torch._disable_dynamo
def _was_cut_as_a_whole_row(call: PatchedCall) -> bool:
    """In zigzag a caller may cut by itself, so only a tag that says otherwise counts."""
    model, params = call["self"], call["packed_seq_params"]
    offsets, tensors = storage_offsets(params), _tokens_and_labels(call)
    if offsets is not None and tag_on(offsets) is None:
        for x in tensors:
            recent.recognize(x)
    cuts = [tag.cut for tag in map(tag_on, tensors) if tag]
    if any(cut.layout == CONTIGUOUS for cut in cuts):
        raise cannot_follow(ZIGZAG, "the batch was cut contiguously", "Write `layout: contiguous`")
    if offsets is None:
        if any(len(cut.offsets) > 2 and cut.size > 1 for cut in cuts):
            what = "the batch was cut as a pack of documents, and the model got no offsets"
            raise cannot_follow(ZIGZAG, what, "Pass its packed_seq_params")
        return False
    if getattr(params, "local_cp_size", None) == 1:
        return False
    if not (model.pre_process or model.post_process or getattr(model, "mtp_process", False)):
        # Its offsets went through no slicer, but they decide the cut: see `cut_whole_row`.
        return not _cut_by(offsets, ZIGZAG, _place(call)).divides_for_zigzag
    rows = [cut for cut in cuts if cut.layout == WHOLE_ROW]
    if is_whole_row(offsets) or any(len(cut.offsets) > 2 for cut in rows):
        return True
    if not rows:
        return False
    # Rows that were cut without offsets and then joined lie in zigzag, if each is one document.
    found = _cut_by(offsets, ZIGZAG, _place(call))
    return found.offsets != tuple(range(0, found.tokens + 1, rows[0].tokens))


@torch._disable_dynamo
def _check(call: PatchedCall) -> None:
    model, params = call["self"], call["packed_seq_params"]
    if call.why_not:
        raise cannot_follow(call.layout, call.why_not, f"Use megatron-core {KNOWN_RELEASES}")
    _inspect_once(call.layout, model)
    place, (tokens, labels) = _place(call), _tokens_and_labels(call)
    if storage_offsets(params) is not None:
        _check_pack(call, place, tokens, labels)
        return
    for x in tokens, labels:
        if x is None:
            continue
        cut, tag = dense_cut(call.layout, x.size(1) * place[0], *place), tag_on(x)
        if tag is not None:
            require_same(cut, tag.cut)
        elif not cut.is_zigzag:  # If it is, any slicer gives the right tokens.
            raise cut_elsewhere(call.layout)


def _inspect_once(layout: str, model: Any) -> None:
    """Parts that were built before the switch was on, or unpickled, have not been seen yet."""
    if vars(model).get("te_cp_layout") == layout:
        return
    for owner in model.modules():
        for name, part in owner.named_children():
            objections.refuse_part(layout, owner, name, part)
            if hasattr(part, "has_checked_batches"):
                part.has_checked_batches = True
    vars(model)["te_cp_layout"] = layout


def _check_pack(
    call: PatchedCall, place: tuple[int, int], tokens: Tensor | None, labels: Tensor | None
) -> None:
    model, params = call["self"], call["packed_seq_params"]
    offsets, key_offsets = storage_offsets(params), storage_offsets(params, "kv")
    assert offsets is not None
    on_offsets = tag_on(offsets)
    candidates = on_offsets, tag_on(tokens), tag_on(labels)
    tags = [tag for tag in candidates if tag and tag.is_from_slicer]
    if not tags and (model.pre_process or model.post_process or model.mtp_process):
        raise cut_elsewhere(call.layout)
    if on_offsets and on_offsets.is_from_slicer:
        cut = on_offsets.cut
        require_same(Cut.of(call.layout, np.array(cut.offsets), *place), cut)
    else:
        cut = _cut_by(offsets, call.layout, place)
        leave_tag(offsets, Tag(cut, is_from_slicer=False))
    for tag in tags:
        if tag.cut == dense_cut(WHOLE_ROW, cut.tokens, *place) != cut:
            _require_one_stage(model.config)
        else:
            require_same(cut, tag.cut)
    on_keys = tag_on(key_offsets)
    if key_offsets is not None and (on_keys is None or on_keys.cut is not cut):
        require_same(cut, _cut_by(key_offsets, call.layout, place))
        leave_tag(key_offsets, Tag(cut, is_from_slicer=False))
    if tokens is not None:
        cut.check_rows(tokens.size(1))
        if tag_on(tokens) is None and tags[0].shares:
            _require_a_copy(call.layout, tokens, tags[0].shares)
    _refuse_regrouping(cut, model.config, params)
    # Megatron sizes its RoPE table by these, which a data set may give without the padding.
    for name in "max_seqlen_q", "max_seqlen_kv":
        if type(getattr(params, name)) is int:
            setattr(params, name, max(getattr(params, name), cut.longest))


def _require_one_stage(config: Any) -> None:
    """For a row that was cut without its offsets, of which only the tokens show how."""
    if config.pipeline_model_parallel_size > 1:
        what = "it did not see the documents, and other pipeline stages cannot know that"
        fix = "From megatron-core 0.19 on, put cu_seqlens into the batch before it is cut"
        raise cannot_follow(WHOLE_ROW, what, fix)


def _require_a_copy(layout: str, tokens: Tensor, shares: tuple[Tensor, ...]) -> None:
    """The offsets went through a slicer, but the tokens are not the tensor that it returned."""
    alike = [x.to(tokens.device, non_blocking=True) for x in shares if x.shape == tokens.shape]
    is_copy = torch.stack([(x == tokens).all() for x in alike]).any() if alike else None
    what = "the model's input_ids are not the tokens that were cut with this pack's offsets"
    error = cannot_follow(layout, what, "Make any change to them before the batch is cut")
    if is_copy is None or (is_copy.is_cpu and not is_copy):
        raise error
    torch._assert_async(is_copy, str(error)[:250])  # To read it would drain the GPU.


def _refuse_regrouping(cut: Cut, config: Any, params: Any) -> None:
    """megatron-core 0.21 takes each `tokens_per_sample` of a rank's rows for one sample."""
    per_sample = getattr(params, "tokens_per_sample", None)
    is_used = config.num_moe_experts and "seq_aux_loss" in config.moe_router_load_balancing_type
    if is_used and per_sample and cut.tokens // cut.size >= 2 * per_sample:
        what = f"seq_aux_loss would take each tokens_per_sample={per_sample} rows for one sample"
        raise cannot_follow(cut.layout, what, "Use aux_loss or a smaller microbatch")
