"""Turn one forward's positions and padding into the arguments that all its layers share."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...indexing import Ints, exclusive_sum, expand_runs
from ...sharding import CONTIGUOUS, ZIGZAG, check_divisible, gather, preview
from .moving import Route, route_of
from .rows import PADDING, Row, read_row, token_order


class Batch(NamedTuple):
    arguments: dict[str, Any]  # for `DotProductAttention.forward`
    route: Route | None = None  # to a pack in which each document is sharded on its own


def read_batch(
    position_ids: Tensor,
    attention_mask: Tensor | None,
    shape: tuple[int, int],
    group: dist.ProcessGroup | None,
    cu_seq_lens: Tensor | None,
) -> Batch:
    """`shape` is this rank's `(batch, tokens)`. One gather, and one wait for the device."""
    (batch, tokens), size = shape, 1 if group is None else group.size()
    whole = batch, tokens * size
    if position_ids.shape not in (shape, (1, tokens)):
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}, but the input is {shape}. Pass "
            "one position for each token, sharded as the input is."
        )
    if attention_mask is not None and attention_mask.shape not in (shape, whole):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but the input is {shape}. "
            "Pass a padding mask of that shape, and describe packed documents with position_ids."
        )
    check_divisible(
        f"The input has {tokens} tokens per rank", np.array([0, whole[1]]), size, ZIGZAG
    )
    device, positions = position_ids.device, position_ids.long().expand(shape)
    masks: Any = [None] * batch
    if attention_mask is not None and attention_mask.shape == shape:
        positions = positions.masked_fill(attention_mask.to(device) == 0, PADDING)
    elif attention_mask is not None:
        masks = attention_mask.bool().cpu().numpy()
    shards = gather(positions, group, seq_dim=1, layout=CONTIGUOUS).cpu().numpy()
    rows = [read_row(row.reshape(size, -1), real) for row, real in zip(shards, masks, strict=True)]
    pack = _end_to_end(rows, whole[1])
    if cu_seq_lens is not None:
        _check_boundaries(cu_seq_lens.cpu().numpy(), pack)
    if all(len(row.cuts) == 2 and len(row.starts) <= 1 for row in rows):
        return _unpacked(pack, whole, device)
    if group is not None and not np.isin(pack.starts, pack.cuts).all():
        return _moved(pack, group, device)
    cuts = np.union1d(pack.cuts, pack.starts)  # Without CP, a pack can be cut anywhere.
    lengths = np.zeros(len(cuts) - 1, np.int64)
    lengths[cuts.searchsorted(pack.starts)] = pack.lengths
    return Batch(_thd_arguments(lengths, cuts))


def _end_to_end(rows: list[Row], tokens: int) -> Row:
    cuts = [row.cuts[:-1] + number * tokens for number, row in enumerate(rows)]
    return Row(
        np.append(np.concatenate(cuts), len(rows) * tokens),
        np.concatenate([row.starts + number * tokens for number, row in enumerate(rows)]),
        np.concatenate([row.lengths for row in rows]),
    )


def _check_boundaries(given: Ints, pack: Row) -> None:
    bounds = np.concatenate([pack.cuts, pack.starts, pack.starts + pack.lengths])
    if not np.isin(given, bounds).all() or not np.isin(pack.starts[pack.lengths > 1], given).all():
        raise ValueError(
            f"cu_seq_lens_q={preview(given)}, but position_ids start documents at "
            f"{preview(pack.starts)} of the whole batch. Restart position_ids at 0 with each "
            "document; cu_seq_lens_q can then be left out."
        )


def _unpacked(pack: Row, shape: tuple[int, int], device: torch.device) -> Batch:
    if pack.lengths.sum() == pack.cuts[-1]:
        return Batch({"qkv_format": "bshd", "attn_mask_type": "causal"})
    hidden = np.ones(pack.cuts[-1], bool)
    hidden[expand_runs(pack.starts, pack.lengths)] = False
    mask = torch.from_numpy(hidden).to(device).view(shape[0], 1, 1, shape[1])
    return Batch({"qkv_format": "bshd", "attn_mask_type": "padding_causal", "attention_mask": mask})


def _thd_arguments(lengths: Ints, offsets: Ints) -> dict[str, Any]:
    real, padded = (torch.from_numpy(x).int() for x in (exclusive_sum(lengths), offsets))
    return {
        "qkv_format": "thd",
        "attn_mask_type": "padding_causal",
        "cu_seqlens_q": real,
        "cu_seqlens_kv": real,
        "cu_seqlens_q_padded": padded,
        "cu_seqlens_kv_padded": padded,
    }


def _moved(pack: Row, group: dist.ProcessGroup, device: torch.device) -> Batch:
    size = group.size()
    offsets = exclusive_sum(pack.lengths + -pack.lengths % (2 * size))
    sources = np.argsort(token_order(pack.cuts, size))[expand_runs(pack.starts, pack.lengths)]
    targets = np.argsort(token_order(offsets, size))[expand_runs(offsets[:-1], pack.lengths)]
    rows = int(pack.cuts[-1]) // size, int(offsets[-1]) // size
    return Batch(
        _thd_arguments(pack.lengths, offsets), route_of(sources, targets, rows, group, device)
    )
