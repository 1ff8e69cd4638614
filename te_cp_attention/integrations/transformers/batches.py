"""One forward's documents, and the ranks that hold them, read from its positions and padding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...encoding import content_of, decode, encode
from ...layout import CONTIGUOUS, check_divisible
from ...offsets import preview
from ...plan.runs import Ints, exclusive_sum
from ...plan.stripes import Stripes
from ...runtime.groups import Ranks, name_of, ranks_named
from ...sharding import gather
from .callers import refuse_stock_evaluation
from .documents import counted
from .host import host_function, on_host
from .rows import PADDING, Row, counted_shards, read_row, stripes_of_row
from .shards import EVIDENCE, WHOLE, Shards, check_digests, check_seams, message_of


class Batch(NamedTuple):
    encoded: Tensor  # a `Row`: all rows end to end, as one pack
    rows: int
    tokens: int  # of a whole row, with those that a cache has seen
    is_alike: bool  # The first row's documents are every row's.
    ranks: Ranks = Ranks()


def _room(rows: int, tokens: int) -> int:
    return 32 + 6 * rows * tokens


def _encoded(pack: Row, tokens: int) -> Tensor:
    """Its note says that each row is one document."""
    x = pack.stripes
    is_dense = len(pack.starts) * tokens == x.tokens and (pack.lengths == tokens).all()
    arrays = [x.size], x.bounds, x.first, x.ranks, x.passes, pack.starts, pack.lengths
    return encode(arrays, note=int(is_dense))


def pack_in(encoded: Tensor, tokens: int) -> Row:
    """Its first `tokens`, which are some whole rows."""
    (size,), bounds, *columns, starts, lengths = decode(content_of(encoded))
    count, kept = bounds.searchsorted(tokens), starts < tokens
    stripes = Stripes(int(size), bounds[: count + 1], *(column[:count] for column in columns))
    return Row(stripes, starts[kept], lengths[kept])


def _is_alike(rows: int, position_ids: Tensor | None, *others: Tensor | None) -> bool:
    """From shapes alone, so compiled and eager ranks agree."""
    has_one_row = position_ids is None or position_ids.dim() < 2 or position_ids.size(-2) == 1
    return rows == 1 or (has_one_row and all(x is None for x in others))


def whole_batch(
    position_ids: Tensor | None,
    padding: Tensor | None,
    cu_seq_lens: Tensor | None,
    shape: tuple[int, int],
    history: int,
) -> Batch:
    """Without CP. `history` is the tokens before the input, and `padding` covers them too."""
    rows, tokens = shape[0], history + shape[1]
    given = position_ids, padding, cu_seq_lens
    encoded = on_host(_read_whole, _room(rows, tokens), *given, *shape, history)
    is_dense = not torch.compiler.is_compiling() and bool(encoded[0])
    return Batch(encoded, rows, tokens, is_dense or _is_alike(rows, *given))


@host_function
def _read_whole(
    position_ids: Tensor | None,
    padding: Tensor | None,
    cu_seq_lens: Tensor | None,
    rows: int,
    tokens: int,
    history: int,
) -> Tensor:
    real = None if padding is None else padding.bool().cpu().numpy()
    if history:
        _refuse_documents_after_history(position_ids, real, history + tokens)
        position_ids, cu_seq_lens, tokens = None, None, history + tokens
    positions: Any = np.arange(tokens)
    if position_ids is not None:
        positions = (
            (counted(position_ids) if position_ids.dim() == 3 else position_ids).cpu().numpy()
        )
    positions = np.broadcast_to(positions.astype(np.int64), (rows, tokens))
    masks: Any = [None] * rows if real is None else real
    read = [read_row(row[None], mask) for row, mask in zip(positions, masks, strict=True)]
    return _checked_pack(read, _offsets(cu_seq_lens))


def _refuse_documents_after_history(position_ids: Tensor | None, real: Any, tokens: int) -> None:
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
    is_alike = _is_alike(rows, shards.position_ids, *shards.evidence[:2])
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
        own = stripes_of_row(layout, None, length, size).runs(ranks.rank).expanded()
        position_ids = torch.from_numpy(own)[None]
    message = message_of(tokens, position_ids, evidence, others[len(EVIDENCE) :])
    messages = gather(message[None], ranks.groups.keys, layout=CONTIGUOUS).cpu().numpy()
    check_digests(messages[:, : len(WHOLE)])
    planes = messages[:, len(WHOLE) :].reshape(size, -1, rows, local).transpose(2, 1, 0, 3)
    mask, offsets = evidence["attention_mask"], _offsets(evidence["cu_seq_lens_q"])
    is_whole = mask is not None and mask.size(1) == length
    masks: Any = mask.bool().cpu().numpy() if mask is not None and is_whole else [None] * rows
    read = []
    for number, (row, real) in enumerate(zip(planes, masks, strict=True)):
        cuts, kept, axes = _in_row(offsets, number, length), row[2] != 0, row[3:]
        positions = axes[0] if len(axes) == 1 else counted_shards(axes, kept, real, layout, cuts)
        read.append(read_row(np.where(kept, positions, PADDING), real, layout, cuts))
    check_seams(read, planes[:, 0], planes[:, 1])
    return _checked_pack(read, offsets)


def _offsets(cu_seq_lens: Tensor | None) -> Ints | None:
    if cu_seq_lens is None:
        return None
    offsets = cu_seq_lens.cpu().numpy().astype(np.int64)
    if offsets.ndim != 1 or (np.diff(offsets) < 0).any():
        raise ValueError(
            f"cu_seq_lens_q={preview(offsets.ravel())}. Pass one row of rising offsets."
        )
    return offsets


def _in_row(offsets: Ints | None, number: int, tokens: int) -> Ints | None:
    if offsets is None:
        return None
    inside = offsets[(offsets > number * tokens) & (offsets < (number + 1) * tokens)]
    return np.concatenate([[0], inside - number * tokens, [tokens]])


def _checked_pack(rows: list[Row], offsets: Ints | None) -> Tensor:
    tokens, dealt = rows[0].stripes.tokens, [row.stripes for row in rows]
    columns = zip(*((np.diff(x.bounds), x.first, x.ranks, x.passes) for x in dealt), strict=True)
    lengths, *others = map(np.concatenate, columns)
    pack = Row(
        Stripes(dealt[0].size, exclusive_sum(lengths), *others),
        np.concatenate([row.starts + number * tokens for number, row in enumerate(rows)]),
        np.concatenate([row.lengths for row in rows]),
    )
    if offsets is not None:
        _check_boundaries(offsets, pack)
    return _encoded(pack, tokens)


def _check_boundaries(given: Ints, pack: Row) -> None:
    """An offset may lie anywhere in padding. A document's may lie before its left padding."""
    ends, through_start = pack.starts + pack.lengths, given.searchsorted(pack.starts, "right")
    is_split = given.searchsorted(ends, "left") > through_start
    is_marked = through_start > given.searchsorted(np.append(0, ends[:-1]), "left")
    is_beyond = given.max(initial=0) > pack.stripes.tokens
    if is_beyond or is_split.any() or not is_marked[pack.lengths > 1].all():
        raise ValueError(
            f"cu_seq_lens_q={preview(given)}, but position_ids start documents at "
            f"{preview(pack.starts)} of the whole batch. Restart position_ids with each document, "
            "and count the offsets over all rows, with their padding."
        )


def held_tokens(batch: Batch) -> Tensor:
    """`[rows, local tokens]`, on the CPU: where this rank's tokens lie in the rows end to end."""
    total, ranks = batch.rows * batch.tokens, batch.ranks
    return on_host(_held, total // ranks.size, batch.encoded, total, ranks.rank).view(
        batch.rows, -1
    )


@host_function
def _held(encoded: Tensor, total: int, rank: int) -> Tensor:
    return torch.from_numpy(pack_in(encoded, total).stripes.runs(rank).expanded()).long()


def joined(x: Tensor, batch: Batch) -> Tensor:
    """Integers of shape `[..., rows or 1, local tokens]`, as whole rows. One gather."""
    x = x.expand(*x.shape[:-2], batch.rows, -1)
    room = x.numel() * batch.ranks.size
    whole = on_host(_joined, room, x, batch.encoded, name_of(batch.ranks))
    return whole.view(*x.shape[:-1], batch.tokens).to(x.device, x.dtype)


@host_function
def _joined(x: Tensor, encoded: Tensor, groups: str) -> Tensor:
    parts = gather(
        x.flatten(-2).long(), ranks_named(groups).groups.keys, seq_dim=-1, layout=CONTIGUOUS
    )
    order = pack_in(encoded, parts.size(-1)).stripes.order().argsort()
    return parts.cpu()[..., torch.from_numpy(order)].flatten()
