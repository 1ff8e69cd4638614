"""Prove a kernel of sparse attention beside its torch twin, before it serves a new kind of call."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...backends.trial import Measure
from ...plan.keys import Numbering, keys_for
from ...plan.ownership import Ownership
from ...plan.slabs import slabs_for
from ...plan.slices import UNBOUNDED, Slices
from ..sparse.indices import Names
from . import sparse_torch
from .sparse_protocol import (
    Attention,
    AttentionKind,
    Indexer,
    IndexerKind,
    Loss,
    LossKind,
    Selected,
    Selection,
)
from .trial import measures_of, normal

_ROWS, _SPARE_KEYS = 150, 77


def measures_of_selection(kernel: Selection, kind: IndexerKind) -> list[Measure]:
    """Small integers give exact scores with many ties, so the very same keys must be chosen."""
    offsets = np.array([0, kind.top_k + 130, 2 * kind.top_k + 203])
    start, stop = offsets[:-1], offsets[1:]
    documents = Slices.of(start, stop, start, stop, -UNBOUNDED, 0, np.arange(2))
    layout = Ownership.over_all(offsets, 1, passes=1)
    keys = keys_for(documents, Numbering(offsets, 1), layout, 0, layout.tokens)
    (slab,) = slabs_for(keys, kind.top_k)

    generator = torch.Generator(kind.device).manual_seed(0)
    integers = partial(torch.randint, generator=generator, device=kind.device, dtype=kind.dtype)
    rows = len(slab.rows)
    q, k = integers(-1, 2, (rows, kind.heads, kind.dim)), integers(-1, 2, (layout.tokens, kind.dim))
    weights = integers(-2, 3, (rows, kind.heads)).float()
    given = Indexer(q, k, weights), slab, Names.of(slab.table, 1, kind.device), kind.top_k
    found, wanted = (x.select(*given).sort().values for x in (kernel, sparse_torch.SELECTION))
    return [("the number of rows with other keys", float((found != wanted).any(1).sum()), 0.5)]


def _at_hand(generator: torch.Generator, keys: int, width: int, dtype: torch.dtype) -> Tensor:
    x = normal(generator, keys + _SPARE_KEYS, width)
    return torch.cat([x, 0 * x[:1]]).to(dtype)


def _selected(kind: AttentionKind, generator: torch.Generator) -> Selected:
    """Rows have from none to all of their keys, with -1 between them."""
    slots = normal(generator, _ROWS, kind.keys + _SPARE_KEYS).argsort()[:, : kind.keys].int()
    lengths = torch.linspace(0, kind.keys, _ROWS, device=kind.device)[:, None]
    is_unused = torch.arange(kind.keys, device=kind.device) >= lengths
    slots.masked_fill_(is_unused | (normal(generator, _ROWS, kind.keys) > 1.5), -1)
    q = normal(generator, _ROWS, kind.heads, kind.width).to(kind.dtype)
    kv = _at_hand(generator, kind.keys, kind.width, kind.dtype)
    return Selected(q, kv, slots, None, 1.5 * kind.width**-0.5, kind.v_dim, kind.deterministic)


def measures_of_attention(kernel: Attention, kind: AttentionKind) -> list[Measure]:
    generator = torch.Generator(kind.device).manual_seed(0)
    sinks = 4 + normal(generator, kind.heads)
    sinks[0] = -torch.inf  # as in a call without sinks
    x = _selected(kind, generator)._replace(sinks=sinks)
    dout = normal(generator, _ROWS, kind.heads, kind.v_dim).to(kind.dtype)
    dout[0] = torch.nan  # The first row has no keys, like padding.

    def results(each: Attention) -> list[Tensor]:
        out, lse = each.forward(x)
        dq, dkv, dsinks = each.backward(x, out, lse, dout)
        return [out, dq, dkv[:-1], dsinks[None]]

    names = "the output", "dQ", "dKV", "the sinks' gradient"
    return measures_of(names, results(kernel), results(sparse_torch.ATTENTION))


def measures_of_loss(kernel: Loss, kind: LossKind) -> list[Measure]:
    assert kind.top_k is not None
    generator, where = torch.Generator(kind.device).manual_seed(0), (kind.dtype, kind.device)
    x = _selected(AttentionKind(kind.heads, kind.width, 0, kind.top_k, False, *where), generator)
    q = normal(generator, _ROWS, kind.index_heads, kind.index_dim).to(kind.dtype)
    weights = normal(generator, _ROWS, kind.index_heads) * q[0].numel() ** -0.5
    indexer = Indexer(q, _at_hand(generator, kind.top_k, kind.index_dim, kind.dtype), weights)

    def results(each: Loss) -> list[Tensor]:
        target, dk = each.target(x), torch.zeros_like(indexer.k, dtype=torch.float32)
        losses, dq, dweights = each.divergence(indexer, x.slots, target.clone(), dk, False)
        return [target, losses[:, None], dq, dk[:-1], dweights]

    names = "the target", "the loss", "dQ", "dK", "the weights' gradient"
    return measures_of(names, results(kernel), results(sparse_torch.LOSS))
