"""Turn one forward's positions and padding into the masks and the layout of all its layers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ...encoding import of_any_length
from ...layout import CONTIGUOUS, ZIGZAG, Layout
from ...mask import Documents, Mask, banded
from ...offsets import preview
from ...plan.runs import Ints, exclusive_sum
from ...plan.stripes import Stripes
from ...sharding import gather
from .rows import Row, read_row
from .shards import WHOLE, Shards, check_digests, check_seams, message_of


@dataclass(eq=False)
class Batch:
    queries: Documents
    keys: Documents
    packed: bool  # The rows run end to end as one pack. Otherwise each is one whole document.
    layout: Layout | str = ZIGZAG
    _masks: dict[int | None, Mask] = field(default_factory=dict)

    @torch.compiler.disable
    def mask(self, window: int | None) -> Mask:
        """`window` counts the query's own key."""
        if window not in self._masks:
            sides = -1 if window is None else window - 1, 0
            contents = banded(self.queries, self.keys, sides, True, self.packed)
            self._masks[window] = Mask(of_any_length(contents.encoded()))
        return self._masks[window]


@torch.compiler.disable
def batch_after_history(real: Tensor | None, tokens: int, keys: int) -> Batch:
    """`real` is a `[batch, keys]` padding mask, whose last `tokens` are the queries."""
    if real is None or (host := real.cpu().numpy()).all():
        return Batch(Documents.one(tokens), Documents.one(keys), packed=False)

    def documents(x: NDArray[np.bool_]) -> Documents:
        offsets, first, lengths = np.arange(len(x) + 1) * x.shape[1], x.argmax(1), x.sum(1)
        if (x.shape[1] - x[:, ::-1].argmax(1) - first != lengths)[lengths > 0].any():
            raise ValueError(
                "attention_mask hides tokens in the middle of a row. Pad only its two ends."
            )
        return Documents(offsets, offsets[:-1] + first, lengths)

    return Batch(documents(host[:, -tokens:]), documents(host), packed=True)


@torch.compiler.disable  # Tracing this NumPy work only breaks the graph many more times.
def whole_batch(shards: Shards) -> Batch:
    """Without CP. One wait for the device."""
    rows = [read_row(row[None]) for row in shards.positions.cpu().numpy()]
    return _batch_of(rows, _offsets(shards))


@torch.compiler.disable
def gather_batch(shards: Shards, group: dist.ProcessGroup) -> Batch:
    """One gather. Every rank then holds the same facts, and so raises the same errors."""
    size, mask = group.size(), shards.whole_mask
    messages = gather(message_of(shards)[None], group, layout=CONTIGUOUS).cpu().numpy()
    check_digests(messages[:, : len(WHOLE)])
    planes = messages[:, len(WHOLE) :].reshape(size, 3, *shards.positions.shape)
    positions, ids, targets = planes.transpose(1, 2, 0, 3)  # each [batch, ranks, tokens]
    masks: Any = [None] * len(positions) if mask is None else mask.bool().cpu().numpy()
    offsets, tokens = _offsets(shards), positions[0].size
    rows = [
        read_row(row, real, shards.layout, _in_row(offsets, number, tokens))
        for number, (row, real) in enumerate(zip(positions, masks, strict=True))
    ]
    check_seams(rows, ids, targets)
    return _batch_of(rows, offsets)


def _offsets(shards: Shards) -> Ints | None:
    return None if shards.cu_seq_lens is None else shards.cu_seq_lens.cpu().numpy()


def _in_row(offsets: Ints | None, number: int, tokens: int) -> Ints | None:
    if offsets is None:
        return None
    inside = offsets[(offsets > number * tokens) & (offsets < (number + 1) * tokens)]
    return np.concatenate([[0], inside - number * tokens, [tokens]])


def _batch_of(rows: list[Row], offsets: Ints | None) -> Batch:
    tokens = rows[0].stripes.tokens
    pack = _end_to_end(rows, tokens)
    if offsets is not None:
        _check_boundaries(offsets, pack)
    if len(pack.starts) == len(rows) and (pack.lengths == tokens).all():
        one = Documents.one(tokens)
        return Batch(one, one, packed=False, layout=Layout.of(rows[0].stripes))
    # An empty document holds the padding before the first real one.
    starts, lengths = np.append(0, pack.starts), np.append(0, pack.lengths)
    documents = Documents(np.append(starts, pack.stripes.tokens), starts, lengths)
    return Batch(documents, documents, packed=True, layout=Layout.of(pack.stripes))


def _end_to_end(rows: list[Row], tokens: int) -> Row:
    dealt = [row.stripes for row in rows]
    columns = zip(*((np.diff(x.bounds), x.first, x.ranks, x.passes) for x in dealt), strict=True)
    lengths, *others = map(np.concatenate, columns)
    return Row(
        Stripes(dealt[0].size, exclusive_sum(lengths), *others),
        np.concatenate([row.starts + number * tokens for number, row in enumerate(rows)]),
        np.concatenate([row.lengths for row in rows]),
    )


def _check_boundaries(given: Ints, pack: Row) -> None:
    """An offset may lie anywhere in padding. A document's may lie before its left padding."""
    ends = pack.starts + pack.lengths
    splits = given.searchsorted(ends, "left") > given.searchsorted(pack.starts, "right")
    earliest = np.append(0, ends[:-1])
    marked = given.searchsorted(pack.starts, "right") > given.searchsorted(earliest, "left")
    is_ordered = (np.diff(given) >= 0).all() and given.max(initial=0) <= pack.stripes.tokens
    if not is_ordered or splits.any() or not marked[pack.lengths > 1].all():
        raise ValueError(
            f"cu_seq_lens_q={preview(given)}, but position_ids start documents at "
            f"{preview(pack.starts)} of the whole batch. Restart position_ids at 0 with each "
            "document; cu_seq_lens_q can then be left out."
        )
