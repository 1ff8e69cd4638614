"""Gather the groups of tokens from which a model pools its keys, across the edges of the shards.

A document's groups count from its first token, and an unfinished one is none. A group belongs to
the rank that holds its last token, in whose row `select_keys` and `attend_selected` seek its key.

Let a document have the tokens 0:7, in groups of 2, and let this rank hold 3:7. It then has the
groups [2, 3] and [4, 5], which end in its rows 0 and 2, and it fetches token 2.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import arguments as check
from ...encoding import content_of
from ...layout import ownership_in
from ...mask import Contents, Mask
from ...partition import Partition
from ...plan.routes import Shift, shift_for
from ...plan.runs import Ints, expand_runs
from ...runtime.plans import PACKED_PLANS_KEPT
from ...runtime.route import shifted
from ...uploads import beside, taken

MOST_SPAN = 1024  # Each of a group's tokens costs a table of all rows.


@dataclass(frozen=True)
class _Plan:
    shift: Shift  # Its one line of sources has each group's tokens in turn.
    starts: Ints  # [groups]: the place of each one's first token in its document
    ended: Ints  # [rows]: the group that ends in each, or `groups` for none
    tokens: Ints  # [rows]: global positions
    counts: Ints  # [rows]: the document's tokens up to and with this one, or 0 in padding


@lru_cache(PACKED_PLANS_KEPT)
def _plan(mask: bytes, layout: bytes, rank: int, pool: int, span: int) -> _Plan:
    documents, ownership = Contents.of(mask).real_tokens, ownership_in(layout)
    lengths, tokens = documents.stop - documents.start, ownership.indices(rank)
    counts = np.zeros(ownership.tokens, np.int32)
    counts[expand_runs(documents.start, lengths)] = expand_runs(np.ones_like(lengths), lengths)
    counts = counts[tokens]
    (last,) = ((counts > 0) & (counts % pool == 0)).nonzero()
    # A rank without a group pools one that nothing reads, so that all ranks run the same backward.
    rows = last if len(last) else np.zeros(1, int)
    ended = np.full(len(tokens), len(rows))
    ended[last] = np.arange(len(last))
    route, sources = shift_for(documents, range(1 - span, 1), ownership, rank)
    shift = Shift(route, sources[:, rows].T.reshape(1, -1))
    return _Plan(shift, np.maximum(counts[rows] - pool, 0), ended, tokens.astype(np.int32), counts)


class Groups:
    """This rank's groups of `pool` tokens, each with the `overlap` groups before it.

    Tensors are `[batch, rows, ...]`, and all sequences of the batch share the mask.
    """

    def __init__(self, part: Mask | Partition, pool: int, overlap: int = 0) -> None:
        part = part if isinstance(part, Partition) else Partition(part)
        if part.mask.is_tree:
            raise ValueError("The mask of part is a tree, whose keys cannot be pooled.")
        self.pool = check.integer("pool", pool, 1, MOST_SPAN)
        self.span = pool * (1 + check.integer("overlap", overlap, 0, MOST_SPAN // pool - 1))
        self._group: Any = part.checked_group("group", None)
        contents = content_of(part.mask.encoded), content_of(part.layout.encoded)
        self._plan = _plan(*contents, part.cp_rank, pool, self.span)

    def gather(self, x: Tensor) -> Tensor:
        """`[batch, groups, span, ...]`, with zeros before a document. Every rank must call it."""
        if x.size(1) != len(self._plan.tokens):
            raise check.refusal("x", x, f"[batch, {len(self._plan.tokens)}, ...]")
        tokens = shifted(x.transpose(0, 1), self._plan.shift, 0, self._group)
        return tokens.transpose(0, 1).unflatten(1, (-1, self.span))

    def spread(self, pooled: Tensor) -> Tensor:
        """From `[batch, groups, width]` to each group's last row. The other rows get zeros."""
        return taken(torch.nn.functional.pad(pooled, (0, 0, 0, 1)), 1, self._plan.ended)

    def starts(self, like: Tensor) -> Tensor:
        """`[groups]`, beside `like`: where each begins in its document, without its overlap."""
        return beside(like, self._plan.starts)

    def counts(self, like: Tensor) -> Tensor:
        """`[rows]`, beside `like`: the document's tokens up to and with each, or 0 in padding."""
        return beside(like, self._plan.counts)

    def tokens_of(self, chosen: Tensor, with_unfinished: bool) -> Tensor:
        """All tokens of the groups that `select_keys` chose, and of the row's unfinished group."""
        back = torch.arange(self.pool, dtype=chosen.dtype, device=chosen.device)
        tokens = (chosen[..., None] - back).clamp_min_(-1).flatten(-2)
        if not with_unfinished:
            return tokens
        own, back = beside(chosen, self._plan.tokens)[:, None], back[:-1]
        rest = torch.where(back < self.counts(chosen)[:, None] % self.pool, own - back, -1)
        return torch.cat([tokens, rest.expand(len(tokens), -1, -1)], -1)
