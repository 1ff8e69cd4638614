"""Turn one forward's positions and padding into the arguments that all its layers share."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ...indexing import Ints, exclusive_sum, expand_runs
from ...sharding import CONTIGUOUS, gather, preview
from .moving import Route, route_of
from .rows import Row, read_row, token_order
from .shards import WHOLE, Shards, check_digests, check_seams, message_of


class Batch(NamedTuple):
    arguments: dict[str, Any]  # for `DotProductAttention.forward`
    route: Route | None = None  # to a pack in which each document is sharded on its own


@torch.compiler.disable  # Tracing this NumPy work only breaks the graph many more times.
def whole_batch(shards: Shards) -> Batch:
    """Without CP. One wait for the device."""
    return _batch_of([read_row(row[None]) for row in shards.positions.cpu().numpy()], shards, None)


@torch.compiler.disable
def gather_batch(shards: Shards, group: dist.ProcessGroup) -> Batch:
    """One gather. Every rank then holds the same facts, and so raises the same errors."""
    size, mask = group.size(), shards.whole_mask
    messages = gather(message_of(shards)[None], group, layout=CONTIGUOUS).cpu().numpy()
    check_digests(messages[:, : len(WHOLE)])
    planes = messages[:, len(WHOLE) :].reshape(size, 3, *shards.positions.shape)
    positions, ids, targets = planes.transpose(1, 2, 0, 3)  # each [batch, ranks, tokens]
    masks: Any = [None] * len(positions) if mask is None else mask.bool().cpu().numpy()
    rows = [read_row(row, real) for row, real in zip(positions, masks, strict=True)]
    check_seams(rows, ids, targets)
    return _batch_of(rows, shards, group)


def _batch_of(rows: list[Row], shards: Shards, group: dist.ProcessGroup | None) -> Batch:
    whole, device = (len(rows), int(rows[0].cuts[-1])), shards.positions.device
    pack = _end_to_end(rows, whole[1])
    if shards.cu_seq_lens is not None:
        _check_boundaries(shards.cu_seq_lens.cpu().numpy(), pack)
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
