"""Find the documents of one batch row, and how it was sharded, from every rank's positions.

A reading counts only if it puts every position in order. Zigzag cuts either the whole row, or each
padded document on its own, and both are tried. The balanced layout cannot be told from positions.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...layout import BALANCED, ZIGZAG, ownership_named
from ...mask import Mask
from ...offsets import preview
from ...plan.ownership import Ownership
from ...plan.runs import Ints, exclusive_sum, expand_runs
from .documents import counted
from .markers import check_numbers, marked_starts

PADDING = -1  # in place of the position of a token that the attention mask hides


class Row(NamedTuple):
    ownership: Ownership
    starts: Ints  # of the documents, in the whole row
    lengths: Ints


class Marks(NamedTuple):
    """What a row's other markers say: a number for each token, which changes with the document."""

    whole: Ints  # [markers, tokens]
    shards: Ints  # [markers, ranks, local tokens]. The first is the attention mask.


def mask_of(starts: Ints, lengths: Ints, tokens: int, **options: Any) -> Mask:
    """Of a row's documents. `options` are those of `Mask.documents`."""
    if not len(starts) or starts[0]:  # An empty document holds the padding before the first.
        starts, lengths = np.append(0, starts), np.append(0, lengths)
    stored = np.append(starts, tokens)
    return Mask.documents(exclusive_sum(lengths), cu_seqlens_padded=stored, **options)


def _in_order(shards: Ints, ownership: Ownership) -> Ints:
    whole = np.empty(shards.size, np.int64)
    whole[ownership.order()] = shards.ravel()
    return whole


def _whole(shards: Ints, ownership: Ownership, real: NDArray[np.bool_] | None) -> Ints:
    positions = _in_order(shards, ownership)
    return positions if real is None else np.where(real, positions, PADDING)


def _documents(positions: Ints, ownership: Ownership, marks: Marks | None) -> Row | None:
    """None unless each document is one unbroken run that starts where a marker says so.

    Positions say so by returning to 0, or to where the first document starts.
    """
    real = positions != PADDING
    marked = np.zeros_like(real)
    if marks is not None:
        numbers = [*marks.whole, *(_in_order(x, ownership) for x in marks.shards)]
        marked = marked_starts(np.array(numbers, np.int64).reshape(-1, len(real)), real)
    continues = np.append(False, real[:-1] & (np.diff(positions) == 1)) & ~marked
    starts = np.flatnonzero(real & ~continues)
    if not (np.isin(positions[starts], [0, *positions[starts[:1]]]) | marked[starts]).all():
        return None
    ends = np.flatnonzero(real & ~np.append(continues[1:], False)) + 1
    return Row(ownership, starts, ends - starts)


def _cuts_by_document(first_shard: Ints, size: int) -> Ints | None:
    """Rank 0 holds each document's first chunk, c positions in order, and then c more tokens.

    A document that ends inside its first chunk seems to have a smaller c. The rest of it is then
    padding on every rank, and comes out as empty stretches, which is the same attention.
    """
    run_ends = np.append(np.flatnonzero(np.diff(first_shard) != 1) + 1, len(first_shard))
    local = [0]
    while (at := local[-1]) < len(first_shard):
        if first_shard[at] == PADDING:
            local.append(at + 2)
        elif first_shard[at] in (0, first_shard[0]):
            local.append(2 * int(run_ends[run_ends.searchsorted(at, "right")]) - at)
        else:
            return None
    return np.array(local) * size if local[-1] == len(first_shard) else None


def _read_by_document(
    shards: Ints, real: NDArray[np.bool_] | None, offsets: Ints | None, marks: Marks | None
) -> Row | None:
    size = len(shards)
    # Positions that run on through the documents do not show the cuts, but the offsets may.
    can_cut = offsets is not None and not (offsets % (2 * size)).any()
    for cuts in _cuts_by_document(shards[0], size), offsets if can_cut else None:
        if cuts is None or len(cuts) == 2:
            continue
        ownership = ownership_named(ZIGZAG, "position_ids", cuts, size)
        row = _documents(_whole(shards, ownership, real), ownership, marks)
        # Unmasked zeros from `pad_packed` look like documents of one token. No other may lie there.
        if row and np.isin(row.starts[row.lengths > 1], cuts).all():
            return row
    return None


def _predecessors(row: Row) -> Ints:
    """For each stored token, where the one before it in its document is stored, or -1."""
    order = row.ownership.order()
    stored, before = row.ownership.places(), np.full(len(order), -1)
    later = expand_runs(row.starts + 1, row.lengths - 1)
    before[later] = stored[later - 1]
    return before[order]


def ownership_of_row(layout: str, offsets: Ints | None, tokens: int, size: int) -> Ownership:
    """For zigzag, the reading as a whole row."""
    cuts = offsets if layout == BALANCED and offsets is not None else np.array([0, tokens])
    return ownership_named(layout, "position_ids", cuts, size)


def counted_shards(
    axes: Ints,
    kept: NDArray[np.bool_],
    real: NDArray[np.bool_] | None,
    layout: str,
    offsets: Ints | None,
) -> Ints:
    """`[ranks, local tokens]` positions that count, from `[axes, ranks, local tokens]` that do not.

    `kept` and `real` are the attention mask, as shards and whole.
    """
    order = ownership_of_row(layout, offsets, kept.size, len(kept)).order()
    stored = order.argsort()
    whole = axes.reshape(len(axes), -1)[:, stored]
    is_real = kept.ravel()[stored] & (True if real is None else real)
    counts = counted(torch.from_numpy(whole)[:, None])[0].numpy()
    # All axes agree on text, and on a picture's first and last patch.
    is_text = is_real & (whole == whole[0]).all(0)
    is_inside_text = is_text[:-2] & is_text[1:-1] & is_text[2:] & (counts[2:] > 0)
    is_pack = ((counts == 1) & is_real).sum() > 1
    if (is_inside_text & (np.diff(whole[0])[1:] != 1)).any() or (is_pack and layout == ZIGZAG):
        raise ValueError(
            f"position_ids have {len(axes)} axes, of which the first is {preview(whole[0])}. They "
            f"are not those of one document in the {layout} layout. Shard their last dimension as "
            "input_ids is. For a pack, put an axis in front that counts each document's tokens, or "
            "use the balanced layout."
        )
    return counts[order].reshape(kept.shape)


def read_row(
    shards: Ints,
    real: NDArray[np.bool_] | None = None,
    layout: str = ZIGZAG,
    offsets: Ints | None = None,
    marks: Marks | None = None,
) -> Row:
    """`shards` is `[ranks, local tokens]`. `real` is a whole attention mask, if one was given.

    `offsets` are the row's part of `cu_seq_lens_q`, from 0 to its length.
    """
    size, is_balanced = len(shards), layout == BALANCED and len(shards) > 1
    ownership = ownership_of_row(layout, offsets, shards.size, size)
    positions = _whole(shards, ownership, real)
    by_row = _documents(positions, ownership, marks)
    if is_balanced and offsets is None and (by_row is None or len(by_row.starts) > 1):
        raise ValueError(
            "cu_seq_lens_q is missing, and position_ids are not those of one document in the "
            "balanced layout. Pass the offsets that shard() got as cu_seqlens_padded, whole."
        )
    is_zigzag = size > 1 and layout == ZIGZAG
    by_document = _read_by_document(shards, real, offsets, marks) if is_zigzag else None
    if by_row and by_document and (_predecessors(by_row) != _predecessors(by_document)).any():
        raise ValueError(
            "position_ids fit two packs: one sharded as a whole row, and one sharded with "
            f"cu_seqlens_padded={preview(by_document.ownership.bounds)}. For the second, let "
            "position_ids count on through each document's padding, with no attention_mask. "
            "For the first, reorder the documents."
        )
    if row := by_row or by_document:
        if marks is not None and len(marks.shards):
            check_numbers(_in_order(marks.shards[0], row.ownership))
        return row
    how = (
        f"Give each of the {size} ranks shard(position_ids, ..., seq_dim=1, layout={layout!r}), "
        "cut as input_ids is."
        if size > 1
        else "If they are a shard, first call set_context_parallel_group(model, group)."
    )
    raise ValueError(
        f"position_ids={preview(positions)} (the whole row, with {PADDING} for padding) must rise "
        f"by 1, or start again for a new document, with no padding inside a document. {how}"
    )
