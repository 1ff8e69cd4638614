"""Read one forward's documents, and the ranks that hold them, from its positions and markers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layout import CONTIGUOUS, check_divisible
from ...offsets import preview
from ...plan.ownership import Ownership
from ...plan.runs import Ints
from ...runtime.groups import Ranks, name_of, ranks_named
from ...sharding import gather
from .batches import Batch, encoded_pack
from .callers import refuse_stock_evaluation
from .documents import counted
from .host import host_function, on_host
from .markers import Documents, numbers_in, offsets_in, unflattened
from .rows import PADDING, Marks, Row, counted_shards, ownership_of_row, read_row
from .shards import EVIDENCE, WHOLE, Planes, Shards, check_digests, message_of, whole_markers
from .targets import check_targets_of_shards


def _room(rows: int, tokens: int) -> int:
    return 32 + 6 * rows * tokens


def _is_alike(rows: int, position_ids: Tensor | None, *others: Tensor | None) -> bool:
    """From shapes alone, so compiled and eager ranks agree."""
    has_one_row = position_ids is None or position_ids.dim() < 2 or position_ids.size(-2) == 1
    return rows == 1 or (has_one_row and all(x is None for x in others))


def whole_batch(
    documents: Documents, padding: Tensor | None, shape: tuple[int, int], history: int
) -> Batch:
    """Without CP. `history` is the tokens before the input, and `padding` covers them too."""
    rows, tokens = shape[0], history + shape[1]
    given = *documents.flat(), padding
    encoded = on_host(_read_whole, _room(rows, tokens), padding, *shape, history, *documents.flat())
    is_dense = not torch.compiler.is_compiling() and bool(encoded[0])
    return Batch(encoded, rows, tokens, is_dense or _is_alike(rows, *given))


@host_function
def _read_whole(
    padding: Tensor | None, rows: int, tokens: int, history: int, *markers: Any
) -> Tensor:
    documents = unflattened(markers)
    real = None if padding is None else padding.bool().cpu().numpy()
    position_ids, numbers = documents.position_ids, numbers_in(documents, rows, tokens)
    offsets = offsets_in(documents, rows, tokens)
    if history:
        _refuse_documents_after_history(position_ids, numbers, real, history + tokens)
        position_ids, offsets, tokens = None, None, history + tokens
        numbers = np.zeros((rows, 0, tokens), np.int64)
    positions: Any = np.arange(tokens)
    if position_ids is not None:
        positions = (
            (counted(position_ids) if position_ids.dim() == 3 else position_ids).cpu().numpy()
        )
    positions = np.broadcast_to(positions.astype(np.int64), (rows, tokens))
    masks: Any = [None] * rows if real is None else real
    no_shards = np.zeros((0, 1, tokens), np.int64)
    read = [
        read_row(row[None], mask, marks=Marks(marks, no_shards))
        for row, mask, marks in zip(positions, masks, numbers, strict=True)
    ]
    return _checked_pack(read, offsets)


def _refuse_documents_after_history(
    position_ids: Tensor | None, numbers: Ints, real: Any, tokens: int
) -> None:
    if np.diff(numbers).any():
        raise NotImplementedError(
            "seq_idx or cu_seq_lens_q start a document after the cache's first token, and a cache "
            "does not keep documents apart. Give each document a row of its own."
        )
    if position_ids is None or position_ids.dim() != 2:
        return
    behind = position_ids[:, -1].cpu().numpy() + 1 < (tokens if real is None else real.sum(1))
    if (behind if real is None else behind & real[:, -1]).any():
        raise NotImplementedError(
            "position_ids start a document after the cache's first token, and a cache does not "
            "keep documents apart. Give each document a row of its own."
        )


def gather_batch(shards: Shards, layout: str, ranks: Ranks) -> Batch:
    """One gather. Every rank then holds the same facts, and so raises the same errors."""
    rows, tokens = shards.tokens.size(0), shards.tokens.size(1) * ranks.size
    settings = name_of(ranks), layout, torch.is_grad_enabled()
    tensors = shards.position_ids, *shards.evidence, *shards.pictures
    encoded = on_host(_read_shards, _room(rows, tokens), *settings, shards.tokens, *tensors)
    is_alike = _is_alike(rows, shards.position_ids, *shards.evidence[: EVIDENCE.index("input_ids")])
    return Batch(encoded, rows, tokens, is_alike, ranks)


@host_function
def _read_shards(
    groups: str,
    layout: str,
    has_gradients: bool,
    tokens: Tensor,
    position_ids: Tensor | None,
    *others: Any,
) -> Tensor:
    ranks, (rows, local) = ranks_named(groups), tokens.shape
    size, length = ranks.size, local * ranks.size
    evidence = dict(zip(EVIDENCE, others, strict=False))
    if not has_gradients:
        refuse_stock_evaluation()
    check_divisible(f"The input has {local} tokens per rank", np.array([0, length]), size, layout)
    if position_ids is None:
        own = ownership_of_row(layout, None, length, size).runs(ranks.rank).expanded()
        position_ids = torch.from_numpy(own)[None]
    message = message_of(tokens, position_ids, evidence, others[len(EVIDENCE) :])
    messages = gather(message[None], ranks.groups.keys, layout=CONTIGUOUS).cpu().numpy()
    check_digests(messages[:, : len(WHOLE)])
    sent = messages[:, len(WHOLE) :].reshape(size, -1, rows, local).transpose(2, 1, 0, 3)
    documents = whole_markers(evidence, length)
    offsets, numbers = offsets_in(documents, rows, length), numbers_in(documents, rows, length)
    masks: Any = documents.masks[0].bool().cpu().numpy() if documents.masks else [None] * rows
    read, planes = [], [Planes.of(row) for row in sent]
    for number, (row, real) in enumerate(zip(planes, masks, strict=True)):
        cuts, kept, axes = _in_row(offsets, number, length), row.mask != 0, row.axes
        positions = axes[0] if len(axes) == 1 else counted_shards(axes, kept, real, layout, cuts)
        marks = Marks(numbers[number], np.stack([row.mask, row.seq_idx]))
        read.append(read_row(np.where(kept, positions, PADDING), real, layout, cuts, marks))
    check_targets_of_shards(read, planes)
    return _checked_pack(read, offsets)


def _in_row(offsets: Ints | None, number: int, tokens: int) -> Ints | None:
    if offsets is None:
        return None
    inside = offsets[(offsets > number * tokens) & (offsets < (number + 1) * tokens)]
    return np.concatenate([[0], inside - number * tokens, [tokens]])


def _checked_pack(rows: list[Row], offsets: Ints | None) -> Tensor:
    tokens = rows[0].ownership.tokens
    pack = Row(
        Ownership.end_to_end([row.ownership for row in rows]),
        np.concatenate([row.starts + number * tokens for number, row in enumerate(rows)]),
        np.concatenate([row.lengths for row in rows]),
    )
    if offsets is not None:
        _check_covering(offsets, pack)
    return encoded_pack(pack, tokens)


def _check_covering(offsets: Ints, pack: Row) -> None:
    """Offsets that count one shard, one row, or only the real tokens would part the wrong ones."""
    # Where no mask marks padding, it looks like documents of one token, and offsets may omit it.
    is_text = (pack.lengths > 1) | (pack.lengths.sum() < pack.ownership.tokens)
    if (end := (pack.starts + pack.lengths)[is_text].max(initial=0)) > offsets[-1]:
        raise ValueError(
            f"cu_seq_lens_q or cu_seq_lens_k is {preview(offsets)}, but the batch's last document "
            f"ends at token {end}. Count the offsets over all whole rows, with their padding."
        )
