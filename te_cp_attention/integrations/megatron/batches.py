"""Slice a packed batch for one CP rank. Megatron's own slicing of these needs TE."""

from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from te_cp_attention.arguments import choose, filler, instance, integer, optional_tensor, refusal
from te_cp_attention.host_values import known_on_host, uploaded
from te_cp_attention.integrations.megatron.layouts.cuts import (
    Cut,
    Tag,
    leave_tag,
    leave_tags,
    require_same,
    storage_offsets,
    tag_on,
)
from te_cp_attention.layout import BALANCED, NAMES, ZIGZAG, check_divisible, rank_of, size_of
from te_cp_attention.offsets import MOST_TOKENS, check_offsets, preview
from te_cp_attention.sharding import pad_packed

_UNUSED = -1  # Megatron-Bridge fills its offsets up to a fixed count with this.
# The entries of a batch that say which tokens are padding, and the value that says so. Zero fills
# any other entry, which also suits a tokenizer's `attention_mask`.
MARKS_OF_PADDING = {"loss_mask": 0, "mtp_input_mask": 0, "padding_mask": True, "labels": -100}


def shard_packed_batch(
    batch: Mapping[str, Tensor | None],
    cu_seqlens: Tensor | Sequence[int],
    cp_size: int,
    cp_rank: int,
    *,
    cu_seqlens_padded: Tensor | Sequence[int] | None = None,
    pad_to: int | None = None,
    multiple: int = 1,
    layout: str = "zigzag",
    pad_values: Mapping[str, float] | None = None,
    top_k: int | None = None,
) -> tuple[dict[str, Tensor | None], Any]:
    """This rank's share of a pack, and the `PackedSeqParams` to pass with it.

    Each tensor of `batch` is `[1, tokens, ...]`, with labels already shifted; None stays None.
    Documents are padded to a multiple of `2 * cp_size * multiple`, unless
    `cu_seqlens_padded` says where they already lie. Sequence parallelism needs the TP size as
    `multiple`. `pad_to` extends the last document's padding to that many tokens over all ranks,
    since pipeline stages exchange tensors of one size. Offsets may be filled up to a fixed count,
    with their last total or -1.

    The result always has a `loss_mask`. In all padding that is zero, a `padding_mask` is true and
    `labels` are -100. Other entries are padded with zeros, or marked with their `pad_values`.

    `layout` must be the layers'. With "balanced" no document is padded, only the pack's end, to a
    multiple of `cp_size * multiple`. Offsets that are given on the CPU are never read from a GPU.
    For a sparse model that this process has not built, "balanced" needs its `dsa_indexer_topk`.
    """
    cp_size = size_of(cp_size)
    cp_rank = rank_of(cp_rank, cp_size)
    multiple = integer("multiple", multiple)
    pad_to = None if pad_to is None else integer("pad_to", pad_to, 0, MOST_TOKENS)
    choose("layout", layout, NAMES)
    top_k = None if top_k is None else integer("top_k", top_k)
    real = offsets_on_host("cu_seqlens", cu_seqlens)
    step, rule = 2 * cp_size * multiple, "2 * cp_size * multiple"
    if layout == BALANCED:
        step, rule = cp_size * multiple, "cp_size * multiple"
    too_long = f"less: with cp_size={cp_size}, the padded pack exceeds {MOST_TOKENS} tokens"
    if cu_seqlens_padded is None and layout == BALANCED:
        padded, tokens = real.clone(), int(real[-1])
        tensors = tensors_of(batch, "cu_seqlens", tokens)
        if pad_to is None and (pad_to := tokens + -tokens % step) > MOST_TOKENS:
            raise refusal("multiple", multiple, too_long)
    elif cu_seqlens_padded is None:
        tensors = tensors_of(batch, "cu_seqlens", int(real[-1]))
        if sum(length + -length % step for length in real.diff().tolist()) > MOST_TOKENS:
            raise refusal("multiple", multiple, too_long)
        for name, tensor in tensors.items():
            tensors[name], padded = pad_packed(tensor, real, cp_size, seq_dim=1, multiple=multiple)
    else:
        padded = offsets_on_host("cu_seqlens_padded", cu_seqlens_padded)
        tensors = tensors_of(batch, "cu_seqlens_padded", int(padded[-1]))
        _check_room(real, padded)
    marks = _marks(tensors, pad_values)

    tokens = int(padded[-1])
    total = tokens if pad_to is None else pad_to
    is_uneven = pad_to is not None and layout == ZIGZAG and cp_size > 1 and total % (2 * cp_size)
    if total < tokens or is_uneven or total % (cp_size * multiple):
        wanted = (
            f"a multiple of {rule} = {step} that is at least the {tokens} tokens of the padded "
            "documents"
        )
        raise refusal("pad_to", pad_to, wanted)
    if total > tokens:
        for name, tensor in tensors.items():
            filling = tensor.new_zeros(1, total - tokens, *tensor.shape[2:])
            tensors[name] = torch.cat([tensor, filling], 1)
        # Unused entries move with the end of the last document, and so stay empty.
        padded = torch.cat([padded[:1], padded[1:].masked_fill(padded[1:] == tokens, total)])

    check_divisible("cu_seqlens_padded", padded.numpy(), cp_size, layout)
    tensors |= with_padding_marked(tensors, marks, real, padded)
    cut = Cut.of(layout, padded.numpy(), cp_size, cp_rank, top_k)
    local, params = shares_of(tensors, cut, real, padded)
    return {**batch, **local}, params


def shares_of(
    tensors: dict[str, Tensor], cut: Cut, real: Tensor, padded: Tensor
) -> tuple[dict[str, Tensor], Any]:
    """With the `PackedSeqParams` that say how they were cut."""
    from te_cp_attention.integrations.megatron.packed_params import ShardedSeqParams

    local = {name: cut.partition.shard(tensor, 1) for name, tensor in tensors.items()}
    device = next(iter(tensors.values())).device
    real, padded = uploaded(real.clone(), device), uploaded(padded, device)
    # Before 0.21, multi-token prediction and MLA locate documents by `cu_seqlens_q`. So Megatron
    # gets padded offsets in both pairs, as from Megatron-LM, and the attention gets the real ones.
    params = ShardedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=padded,
        cu_seqlens_kv=padded,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=cut.longest,  # It sizes Megatron's RoPE table, so it covers the padding.
        max_seqlen_kv=cut.longest,
        te_cp_pack=leave_tags(cut, padded, list(local.values()), real),
    )
    return local, params


@torch._disable_dynamo
def pack_of(params: Any) -> Tag | None:
    """What our helpers know of a batch, if one of them cut it.

    The tag travels both in a field and on the offsets. Pickling and moving the tensors lose the
    second, which is put back here once the offsets prove unchanged. Copying Megatron's own fields
    into new parameters loses the first.
    """
    offsets = storage_offsets(params)
    pack = getattr(params, "te_cp_pack", None) or tag_on(offsets)
    if pack is None or pack.cu_seqlens is None:
        return None
    if offsets is None:
        raise refusal("packed_seq_params.qkv_format", params.qkv_format, "'thd', as it was cut")
    cut, stored = pack.cut, (offsets, storage_offsets(params, "kv"))
    for x in *stored, params.cu_seqlens_q, params.cu_seqlens_kv:
        if x is None or tag_on(x) is pack:
            continue
        found = offsets_on_host("packed_seq_params", x)
        is_stored = any(x is each for each in stored)
        if is_stored or not found.equal(offsets_on_host("cu_seqlens", pack.cu_seqlens)):
            require_same(Cut.of(cut.layout, found.numpy(), cut.size, cut.rank, cut.top_k), cut)
        leave_tag(x, pack)
    if pack.cu_seqlens.device != offsets.device:
        pack.cu_seqlens = uploaded(pack.cu_seqlens.cpu(), offsets.device)
    return pack


def offsets_on_host(name: str, values: Any) -> Tensor:
    """On the host, in int32, with the last total in every unused entry."""
    wanted = f"integer running totals up to {MOST_TOKENS}, such as [0, 5, 12]"
    try:
        offsets = known_on_host(torch.as_tensor(values)).cpu()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise refusal(name, values, wanted) from error
    if offsets.dim() == 2:  # a data loader adds the batch axis
        offsets = offsets.squeeze(0)
    if offsets.dim() != 1 or offsets.is_floating_point() or offsets.is_complex():
        raise refusal(name, values, wanted)
    totals = offsets.long().numpy().copy()
    used = (totals != _UNUSED).nonzero()[0]
    if len(used):
        totals[used[-1] :] = totals[used[-1]]
    check_offsets(name, totals)
    if totals[-1] > MOST_TOKENS:
        raise refusal(name, totals.tolist(), wanted)
    return torch.from_numpy(totals).int()


def tensors_of(batch: Any, offsets_name: str, tokens: int) -> dict[str, Tensor]:
    """The entries to slice, which always include a `loss_mask`."""
    instance("batch", batch, Mapping, "a dict of tensors, such as {'tokens': tokens}")
    tensors, wanted = {}, "a tensor of shape [1, tokens, ...], or None"
    for key, value in batch.items():
        name = f"batch[{key!r}]"
        if optional_tensor(name, value, wanted) is None:
            continue
        if value.shape[:2] != (1, tokens):
            whole = f"the whole pack as [1, {tokens}, ...], since {offsets_name} ends at {tokens}"
            raise refusal(name, value, f"{whole}, and only tensors with an entry for each token")
        tensors[key] = value
    if not tensors:
        raise refusal("batch", batch, "at least the tokens, on every pipeline stage")
    device = next(iter(tensors.values())).device
    tensors.setdefault("loss_mask", torch.ones(1, tokens, device=device))
    return tensors


def _marks(tensors: dict[str, Tensor], pad_values: Any) -> dict[str, Any]:
    """What marks padding in each entry that has such a value."""
    instance("pad_values", pad_values, (Mapping, NoneType), "a dict such as {'labels': 0}, or None")
    given = dict(pad_values or {})
    if given.keys() - tensors.keys():
        raise refusal("pad_values", given, f"values for the batch's tensors only: {list(tensors)}")
    marks = {key: mark for key, mark in (MARKS_OF_PADDING | given).items() if key in tensors}
    for key, mark in marks.items():
        name, x = f"pad_values[{key!r}]", tensors[key]
        marks[key] = filler(name, mark, x)
        if marks[key] < 0 and not x.dtype.is_signed:
            raise refusal(name, mark, f"a number that fits {x.dtype}")
    return marks


def _check_room(real: Tensor, padded: Tensor) -> None:
    if len(real) != len(padded) or (real.diff() > padded.diff()).any():
        wanted = (
            f"as many entries as cu_seqlens={preview(real.numpy())} has, which give each of its "
            "documents at least its own length"
        )
        raise refusal("cu_seqlens_padded", padded.tolist(), wanted)


def with_padding_marked(
    tensors: Mapping[str, Tensor], marks: Mapping[str, Any], real: Tensor, padded: Tensor
) -> dict[str, Tensor]:
    """The tensors of a whole pack that `marks` names, each with its mark in all padding."""
    _check_room(real, padded)
    real_end = (padded[:-1] + real.diff()).repeat_interleave(padded.diff())
    is_padding, marked = torch.arange(len(real_end), device="cpu") >= real_end, {}
    for key, mark in marks.items():
        x = tensors[key]
        if is_padding.device != x.device:
            is_padding = uploaded(is_padding.cpu(), x.device)
        marked[key] = x.masked_fill(is_padding.view(-1, *[1] * (x.dim() - 2)), mark)
    return marked
