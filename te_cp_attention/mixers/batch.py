"""The documents that a mixer runs on, and who holds them. The rows of a batch become one pack."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..layout import CONTIGUOUS, check_fit, ownership_in, ownership_named
from ..mask import Contents
from ..plan.ownership import Ownership
from ..plan.runs import Runs
from ..runtime.plans import PACKED_PLANS_KEPT


class Batch(NamedTuple):
    """All that a mixer's plan knows of its batch. Plans are kept by it."""

    mask: bytes
    layout: bytes | None  # None without context parallelism
    sequences: int  # along the batch dimension
    rows: int  # of each sequence on this rank
    size: int
    rank: int


def _other_kind(mask: Contents) -> str | None:
    """What the mask has beyond causal documents."""
    x = mask.slices
    if mask.paths is not None:
        return "is a tree"
    if not np.array_equal(mask.query_offsets, mask.key_offsets):
        return "has other keys than queries"
    if (x.hi > 0).any():
        return "lets tokens see later ones (causal=False, or spans)"
    if (np.diff(x.document) == 0).any():
        return "has chunks, sink tokens or intervals"
    if ((x.q0 != x.k0) | (x.q1 != x.k1) | (x.lo != x.k0 + 1 - x.q1)).any():
        return "has a window"
    return None


@lru_cache(PACKED_PLANS_KEPT)
def documents_of(batch: Batch) -> tuple[Runs, Ownership]:
    """The real tokens of each document that has any, and the layout of all tokens."""
    mask = Contents.of(batch.mask)
    if kind := _other_kind(mask):
        raise ValueError(
            f"The mask of part {kind}, which means nothing to a convolution or a recurrence. Pass "
            "causal documents: Mask.documents(cu_seqlens), or part.with_mask() of it."
        )
    layout = layout_of(batch, mask)
    first = batch.rows * batch.size * np.arange(batch.sequences)[:, None]
    return Runs((first + mask.slices.q0).ravel(), (first + mask.slices.q1).ravel()), layout


def layout_of(batch: Batch, mask: Contents) -> Ownership:
    """Of all its sequences, end to end."""
    tokens = int(mask.query_offsets[-1])
    if tokens != batch.rows * batch.size:
        ranks = f" on each of {batch.size} ranks" * (batch.size > 1)
        raise ValueError(
            f"The mask of part covers {tokens} tokens, but the tensors have {batch.rows}{ranks}. "
            "Cut them with part.shard, and count padding in cu_seqlens_padded."
        )
    if batch.layout is None:
        layout = ownership_named(CONTIGUOUS, "part", mask.query_offsets, 1)
    else:
        layout = check_fit(ownership_in(batch.layout), batch.size, tokens)
    return Ownership.end_to_end([layout] * batch.sequences)
