"""Slice a packed batch for one CP rank. Megatron's own slicing of these needs TE."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_cp_attention.sharding import pad_packed, shard


class Pack(NamedTuple):
    """What `PackedSeqParams` has no field for."""

    cu_seqlens: Tensor
    layout: str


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
) -> tuple[dict[str, Tensor | None], Any]:
    """This rank's share of a pack, and the `PackedSeqParams` to pass with it.

    Each tensor of `batch` is `[1, tokens, ...]`, with labels already shifted; None stays None.
    Documents are padded with zeros to a multiple of `2 * cp_size * multiple`, unless
    `cu_seqlens_padded` says where they already lie. Sequence parallelism needs the TP size as
    `multiple`. `pad_to` extends the last document's padding to that many tokens over all ranks,
    since pipeline stages exchange tensors of one size. The result always has a `loss_mask`, which
    is zero in all padding.
    """
    from megatron.core.packed_seq_params import PackedSeqParams

    tensors = {name: tensor for name, tensor in batch.items() if tensor is not None}
    real = _offsets(cu_seqlens)
    padded = real if cu_seqlens_padded is None else _offsets(cu_seqlens_padded)
    _check_shapes(tensors, int(padded[-1]))
    device = next(iter(tensors.values())).device
    tensors.setdefault("loss_mask", torch.ones(1, int(padded[-1]), device=device))
    if cu_seqlens_padded is None:
        for name, tensor in tensors.items():
            tensors[name], padded = pad_packed(tensor, real, cp_size, seq_dim=1, multiple=multiple)
        padded = _offsets(padded)
    else:
        is_padding = _padding_mask(real, padded).to(device)
        tensors["loss_mask"] = tensors["loss_mask"].masked_fill(is_padding, 0)
    if pad_to is not None:
        extra = pad_to - int(padded[-1])
        if extra < 0:
            raise ValueError(
                f"pad_to={pad_to} is less than the {int(padded[-1])} tokens of the padded "
                "documents. Raise it, or pack fewer tokens."
            )
        for name, tensor in tensors.items():
            tensors[name] = torch.cat([tensor, tensor.new_zeros(1, extra, *tensor.shape[2:])], 1)
        padded = torch.cat([padded[:-1], padded[-1:] + extra])
    if int(padded[-1]) % (cp_size * multiple):
        raise ValueError(
            f"The pack has {int(padded[-1])} tokens with its padding. Set pad_to to a multiple "
            f"of 2 * cp_size * multiple = {2 * cp_size * multiple}."
        )

    local = {
        name: shard(tensor, cp_size, cp_rank, seq_dim=1, cu_seqlens_padded=padded, layout=layout)
        for name, tensor in tensors.items()
    }
    # Megatron sizes its RoPE table by this, so it has to cover the padding.
    longest = int(padded.diff().max())
    real, padded = real.to(device), padded.to(device)
    # Before 0.21, multi-token prediction and MLA locate documents by `cu_seqlens_q`. So Megatron
    # gets padded offsets in both pairs, as from Megatron-LM, and the attention gets the real ones.
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=padded,
        cu_seqlens_kv=padded,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
    )
    params.te_cp_pack = Pack(real, layout)
    return {**batch, **local}, params


def _offsets(values: Tensor | Sequence[int]) -> Tensor:
    offsets = torch.as_tensor(values).cpu()
    if offsets.dim() == 2:  # a data loader adds the batch axis
        offsets = offsets.squeeze(0)
    if offsets.dim() != 1 or len(offsets) < 2 or offsets.is_floating_point():
        raise ValueError(f"cu_seqlens must be integers such as [0, 5, 12], got {values}.")
    return offsets.to(torch.int32)


def _check_shapes(tensors: Mapping[str, Tensor], tokens: int) -> None:
    if not tensors:
        raise ValueError("batch holds no tensor. Every pipeline stage needs at least the tokens.")
    for name, tensor in tensors.items():
        if tensor.shape[:2] != (1, tokens):
            raise ValueError(
                f"batch['{name}'] has shape {list(tensor.shape)}, but the offsets describe "
                f"[1, {tokens}, ...]. Pass the whole pack, with per-token tensors only."
            )


def _padding_mask(real: Tensor, padded: Tensor) -> Tensor:
    if len(real) != len(padded) or (real.diff() > padded.diff()).any():
        raise ValueError(
            f"cu_seqlens_padded={padded.tolist()} must give each document of "
            f"cu_seqlens={real.tolist()} at least its own length."
        )
    real_end = (padded[:-1] + real.diff()).repeat_interleave(padded.diff())
    return torch.arange(len(real_end)) >= real_end
