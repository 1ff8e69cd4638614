"""A GPTModel's door: a batch gets in only if its tokens are known to lie in our layout.

Its offsets then carry the cut, for RoPE, multi-token prediction and the attention to read.
"""

from typing import Any

import torch
from torch import Tensor

from te_cp_attention.integrations.megatron.batches import offsets_on_host
from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.layouts import obstacles
from te_cp_attention.integrations.megatron.layouts.calls import Call, size_and_rank
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Cut,
    Receipt,
    cut_elsewhere,
    dense_cut,
    leave_receipt,
    packs_own_cut,
    receipt_on,
    storage_offsets,
)


def admit(call: Call) -> Any:
    """`GPTModel.forward` and `build_schedule_plan`."""
    config, cut = call["self"].config, packs_own_cut(call["packed_seq_params"])
    has_positions = cut is not None and cut.own_positions is not None
    if has_positions:
        obstacles.refuse_own_positions(config)
    if has_positions or obstacles.is_imposed(call.layout, config):
        _check(call)
    return call.proceed()


@torch._disable_dynamo
def _check(call: Call) -> None:
    model, params = call["self"], call["packed_seq_params"]
    _inspect_once(call.layout, model)
    place = size_and_rank(getattr(params, "cp_group", None) or model.cp_group)
    # A middle stage may be handed tokens, cut or not, but it reads only the offsets.
    tokens = call["input_ids"] if model.pre_process or model.mtp_process else None
    labels = call["labels"] if model.post_process else None
    if storage_offsets(params) is not None:
        _admit_pack(call, place, tokens, labels)
        return
    for x in tokens, labels:
        if x is None:
            continue
        cut, receipt = dense_cut(call.layout, x.size(1) * place[0], *place), receipt_on(x)
        if receipt is not None:
            _require_same(cut, receipt.cut)
        elif not cut.is_zigzag:  # If it is, any slicer gives the right tokens.
            raise cut_elsewhere(call.layout)


def _inspect_once(layout: str, model: Any) -> None:
    """Parts that were built before the switch was on, or unpickled, have not been seen yet."""
    if vars(model).get("te_cp_layout") == layout:
        return
    for owner in model.modules():
        for name, part in owner.named_children():
            obstacles.refuse_part(layout, owner, name, part)
            if name == "core_attention":
                part.has_checked_batches = True
    vars(model)["te_cp_layout"] = layout


def _admit_pack(
    call: Call, place: tuple[int, int], tokens: Tensor | None, labels: Tensor | None
) -> None:
    model, params = call["self"], call["packed_seq_params"]
    offsets, key_offsets = storage_offsets(params), storage_offsets(params, "kv")
    assert offsets is not None
    on_offsets = receipt_on(offsets)
    # Only this one survives pickling, as by a data loader's worker.
    in_params = params.te_cp_pack.receipt if hasattr(params, "te_cp_pack") else None
    candidates = in_params, on_offsets, receipt_on(tokens), receipt_on(labels)
    receipts = [receipt for receipt in candidates if receipt and receipt.is_from_slicer]
    if not receipts and (model.pre_process or model.post_process or model.mtp_process):
        raise cut_elsewhere(call.layout)

    def cut_by(x: Tensor) -> Cut:
        return Cut.of(call.layout, offsets_on_host("packed_seq_params", x).numpy(), *place)

    if on_offsets and on_offsets.is_from_slicer:
        cut = on_offsets.cut
        _require_same(Cut(call.layout, cut.offsets, *place), cut)
    else:
        cut = cut_by(offsets)
        if in_params is not None:  # It may know more than the offsets do.
            _require_same(cut, in_params.cut)
            cut = in_params.cut
        leave_receipt(offsets, Receipt(cut, is_from_slicer=False))
    for receipt in receipts:
        _require_same(cut, receipt.cut)
    if key_offsets is not None and key_offsets.data_ptr() != offsets.data_ptr():
        _require_same(cut, cut_by(key_offsets))
        leave_receipt(key_offsets, Receipt(cut, is_from_slicer=False))
    if tokens is not None:
        cut.check_rows(tokens.size(1))
        if receipt_on(tokens) is None and receipts[0].shares:
            _require_a_copy(call.layout, tokens, receipts[0].shares)
    _refuse_regrouping(cut, model.config, params)
    # Megatron sizes its RoPE table by these, which a data set may give without the padding.
    for name in "max_seqlen_q", "max_seqlen_kv":
        if type(getattr(params, name)) is int:
            setattr(params, name, max(getattr(params, name), cut.longest))


def _require_same(wanted: Cut, found: Cut) -> None:
    def described(cut: Cut) -> str:
        offsets = ", ".join(map(str, cut.offsets[:8])) + ", ..." * (len(cut.offsets) > 8)
        return f"layout={cut.layout!r} for rank {cut.rank} of {cut.size}, at offsets [{offsets}]"

    if found != wanted:
        what = f"the batch was cut with {described(found)}, and the model needs {described(wanted)}"
        raise cannot_follow(wanted.layout, what, "Cut it that way")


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
