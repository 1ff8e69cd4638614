"""Catch a tensor that `shard` cut in one layout on its way into attention that assumes another.

Values do not show how they were cut. So `shard` leaves a mark on its result, which views share and
any computation loses.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .encoding import content_of
from .layout import ownership_for
from .mask import Contents
from .plan.ownership import Ownership
from .runtime.agreement import ShardError
from .runtime.groups import Ranks

_MARK = "te_cp_shard"


class _Mark(NamedTuple):
    """A tensor holds it as a plain tuple, which `torch.load` opens."""

    version: int
    tokens: int
    size: int
    edges: list[int]


def _edges(ownership: Ownership, rank: int) -> list[int]:
    """Where the rank's tokens begin and end: [0, 3, 9, 12] for 0, 1, 2, 9, 10 and 11."""
    runs = ownership.runs(rank)
    return np.setxor1d(runs.start, runs.stop).tolist()


def leave_mark(x: Tensor, ownership: Ownership, rank: int) -> None:
    """An inference tensor gets none, as nothing would show that it was filled again."""
    if not x.is_inference():
        vars(x)[_MARK] = x._version, ownership.tokens, ownership.size, _edges(ownership, rank)


def _mark_on(x: Tensor) -> _Mark | None:
    found = vars(x if x._base is None else x._base).get(_MARK)
    return _Mark(*found) if found and not x.is_inference() and found[0] == x._version else None


def check_marks(named: dict[str, Tensor], mask: Tensor, layout: Tensor | str, ranks: Ranks) -> None:
    """A compiled graph would be traced again for each mark, so it looks at none."""
    if ranks.size == 1 or torch.compiler.is_compiling():
        return
    for name, x in named.items():
        if (mark := _mark_on(x)) is None:
            continue
        contents = Contents.of(content_of(mask))
        offsets = contents.query_offsets if name == "queries" else contents.key_offsets
        if (mark.tokens, mark.size) != (offsets[-1], ranks.size):
            continue  # It was cut along another axis, or its size is refused with the reason.
        assumed = layout if isinstance(layout, str) else content_of(layout)
        ownership = ownership_for(assumed, contents, offsets, ranks.size)
        if mark.edges != (edges := _edges(ownership, ranks.rank)):
            raise ShardError(
                f"shard() gave the {name} the tokens {_in_words(mark.edges)}, but in this call's "
                f"layout CP rank {ranks.rank} holds {_in_words(edges)}. Give shard() this rank, "
                "and the call's layout: a Layout of its mask, or its name and cu_seqlens_padded.",
                x.device,
            )


def _in_words(edges: list[int]) -> str:
    runs = [f"{start}:{stop}" for start, stop in zip(edges[:8:2], edges[1:8:2], strict=True)]
    return ", ".join(runs + ["..."] * (len(edges) > 8))
