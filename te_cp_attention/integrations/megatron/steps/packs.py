"""Find the documents of a batch as a data loader gives it, whatever else it holds.

Two rows with the offsets [0, 3, 8, 8] and [0, 8, -1, -1] are one pack of [0, 3, 8, 16], as Megatron
joins them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from te_cp_attention.offsets import MOST_TOKENS
from te_cp_attention.plan.runs import Ints, exclusive_sum

# The names of the real offsets and of the stored ones, in Bridge, NeMo and Megatron-LM.
_PAIRS = (
    ("cu_seqlens_q", "cu_seqlens_q_padded"),
    ("cu_seqlens_unpadded", "cu_seqlens"),
    ("cu_seqlens", "cu_seqlens_padded"),
)
_TOKENS = "tokens", "input_ids", "text"


@dataclass(frozen=True, eq=False)
class Pack:
    real: Ints  # running totals of real tokens
    stored: Ints  # where the documents lie, with their padding

    def lies_at(self, offsets: Ints) -> bool:
        """Empty documents do not count."""
        return np.array_equal(np.unique(self.stored), np.unique(offsets))


def _holders(batch: Any) -> Iterator[Mapping[Any, Any]]:
    """The batch's entries by name, and then those of a `PackedSeqParams` or a dict among them."""
    parts = batch if isinstance(batch, tuple | list) else ()
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    for each in batch, *parts:
        if isinstance(each, Mapping):
            yield each
        elif getattr(each, "qkv_format", None) == "thd":
            yield vars(each)


def _rows_of(x: Any) -> Ints | None:
    if not (isinstance(x, Tensor) and x.is_cpu and x.dim() in (1, 2) and x.numel()):
        return None
    is_integer = not (x.is_floating_point() or x.is_complex())
    return np.atleast_2d(x.numpy()) if is_integer else None


def _joined(real: Ints, stored: Ints) -> Pack | None:
    """Unused entries follow a row's greatest offset, since they repeat it or are -1."""
    if real.shape != stored.shape or real[:, 0].any() or stored[:, 0].any():
        return None
    counts = stored.argmax(1) + 1
    lengths, rooms = (
        np.concatenate(
            [np.diff(row[:n].astype(np.int64)) for row, n in zip(x, counts, strict=True)]
        )
        for x in (real, stored)
    )
    if (lengths < 0).any() or (lengths > rooms).any() or not 0 < rooms.sum() <= MOST_TOKENS:
        return None
    return Pack(exclusive_sum(lengths), exclusive_sum(rooms))


def pack_in(batch: Any) -> Pack | None:
    """None unless it has sound offsets on the CPU. Unsound ones are the layers' to refuse."""
    for entries in _holders(batch):
        for real_name, stored_name in _PAIRS:
            if (real := _rows_of(entries.get(real_name))) is not None:
                stored = _rows_of(entries.get(stored_name))
                return _joined(real, real if stored is None else stored)
    return None


def rows_in(batch: Any) -> Pack | None:
    """For a batch without offsets: each row of its tokens as one document."""
    named = (entries.get(name) for entries in _holders(batch) for name in _TOKENS)
    for x in *named, *(batch if isinstance(batch, tuple | list) else [batch]):
        if isinstance(x, Tensor) and x.dim() == 2:
            offsets = np.arange(len(x) + 1) * x.size(1)
            return Pack(offsets, offsets)
    return None
