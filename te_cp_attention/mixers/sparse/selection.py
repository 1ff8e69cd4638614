"""The forward of `select_keys`, which has no backward."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...plan.keys import Keys
from ...plan.slabs import Slab, slabs_for
from ...runtime.plans import PACKED_PLANS_KEPT
from ...uploads import on_device
from ..batch import Batch
from ..form import Form
from ..kernels.selection import indexer_choice
from ..kernels.sparse_protocol import Indexer, IndexerKind, Select
from . import fetching
from .indices import POSITION, SLOT, Names


class Settings(NamedTuple):
    heads: int
    dim: int
    top_k: int
    pool: int
    prefetched_width: int  # or 0, if there is no fourth operand
    prefetched_pool: int


class Plan(NamedTuple):
    settings: Settings
    keys: Keys
    slabs: list[Slab]
    prefetched: Keys


@lru_cache(PACKED_PLANS_KEPT)
def plan_for(batch: Batch, settings: Settings) -> Plan:
    keys = fetching.keys_of(batch, settings.pool)
    prefetched = fetching.keys_of(batch, settings.prefetched_pool)
    return Plan(settings, keys, slabs_for(keys, settings.top_k), prefetched)


def form_of(x: list[Tensor], settings: Settings) -> Form:
    return Form((len(x[0]), settings.top_k), torch.int32, gradients=0)


def chosen_by(select: Select, x: Indexer, plan: Plan) -> Tensor:
    """`x.k` are the keys at hand."""
    top_k, pool, device = plan.settings.top_k, plan.settings.pool, x.q.device
    chosen = Names.of(plan.keys.table, pool, device).first(top_k, POSITION)
    for slab in plan.slabs:
        rows, names = on_device(slab.rows, device), Names.of(slab.table, pool, device)
        scored = Indexer(x.q.index_select(0, rows), x.k, x.weights.index_select(0, rows))
        columns = select(scored, slab, names, top_k)
        chosen.index_copy_(0, rows, names.renamed(columns, SLOT, POSITION))
    return chosen


def forward(
    operands: list[Tensor], plan: Plan, scale: float, group: Any
) -> tuple[list[Tensor], list[Tensor | None]]:
    (q, k, weights, *latents), keys, (heads, dim, top_k, *_) = operands, plan.keys, plan.settings
    select = indexer_choice(IndexerKind(heads, dim, top_k, q.dtype, q.device)).kernel.select
    # Transfers run in the order of their posting, so the indexer waits only for its own keys.
    first = fetching.post(k, keys, group)
    later = [fetching.post(each, plan.prefetched, group) for each in latents]
    chosen = chosen_by(select, Indexer(q, fetching.at_hand(first, keys), weights), plan)
    return [chosen, *(fetching.at_hand(each, plan.prefetched) for each in later)], []
