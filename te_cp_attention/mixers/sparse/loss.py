"""The forward and backward of `indexer_loss`.

The target is a constant, so the forward finds the gradients too, and attention's operands are not
needed again. Ranks may scale their losses differently. So the index keys' gradient is saved for all
keys at hand, and returns to their owners only once backward has scaled it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...plan.keys import Keys
from ...rowops import sum_dtype
from ...runtime.groups import ranks_named
from ...runtime.plans import PACKED_PLANS_KEPT
from ..batch import Batch
from ..form import Form, unsaved
from ..kernels.selection import loss_choice
from ..kernels.sparse_protocol import Indexer, LossKind, Selected
from . import fetching, indices

_PAIRS = 1 << 24  # of a row and a key, at a time, where the loss covers all visible keys


class Settings(NamedTuple):
    index_heads: int
    index_dim: int
    heads: int
    width: int
    deterministic: bool
    has_chosen: bool
    is_prefetched: bool  # Then the keys at hand stand in the place of `kv`.
    tp_group: str


class Plan(NamedTuple):
    settings: Settings
    keys: Keys


@lru_cache(PACKED_PLANS_KEPT)
def plan_for(batch: Batch, settings: Settings) -> Plan:
    return Plan(settings, fetching.keys_of(batch, 1))


def form_of(x: list[Tensor], settings: Settings) -> Form:
    return Form((len(x[0]),), sum_dtype(x[0].dtype), gradients=len(Indexer._fields))


def check_values(operands: list[Tensor], plan: Plan) -> None:
    if plan.settings.has_chosen:
        indices.refuse_strays(operands[-1], plan.keys)


def _slabs(chosen: Tensor | None, keys: Keys, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows, and the slots that their loss covers."""
    if chosen is not None:
        yield slice(None), indices.checked_slots(chosen, keys, like.device)
        return
    names, counts = indices.Names.of(keys.table, 1, like.device), keys.seen.keys.clip(min=1)
    height = max(_PAIRS // int(counts.max()), 1)
    for first in range(0, len(counts), height):
        rows = slice(first, first + height)
        yield rows, names.of_rows(rows).first(int(counts[rows].max()), indices.SLOT)


def forward(
    operands: list[Tensor], plan: Plan, scale: float, group: Any
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The output has each row's loss, but only their sum may be differentiated."""
    (index_q, index_k, weights, q, kv), (settings, keys) = operands[:5], plan
    chosen = operands[-1] if settings.has_chosen else None
    index_k = fetching.at_hand(fetching.post(index_k, keys, group), keys)
    if not settings.is_prefetched:
        kv = fetching.at_hand(fetching.post(kv, keys, group), keys)
    sizes = settings.index_heads, settings.index_dim, settings.heads, settings.width
    top_k = None if chosen is None else chosen.size(1)
    kernel = loss_choice(LossKind(*sizes, top_k, settings.deterministic, q.dtype, q.device)).kernel
    tp_group = ranks_named(settings.tp_group).groups.keys

    found, dk = [], torch.zeros_like(index_k, dtype=sum_dtype(q.dtype))
    for rows, slots in _slabs(chosen, keys, q):
        target = kernel.target(Selected(q[rows], kv, slots, None, scale, 0, False))
        if tp_group is not None:
            dist.all_reduce(target, group=tp_group)
            target /= tp_group.size()
        indexer = Indexer(index_q[rows], index_k, weights[rows])
        found.append(kernel.divergence(indexer, slots, target, dk, settings.deterministic))
    losses, dq, dweights = map(torch.cat, zip(*found, strict=True))
    return [losses], [dq, dk, dweights, *map(unsaved, operands[3:])]


def backward(saved: list[Any], dout: Tensor, plan: Plan, scale: float, group: Any) -> list[Tensor]:
    # A GPU would round a factor without axes to 16 bits, and a loss scale of 65,536 to inf.
    dq, dslots, dweights = (torch.mul(x, dout[:1], out=torch.empty_like(x)) for x in saved[:3])
    dk = fetching.own_gradient(fetching.post_gradient(dslots, plan.keys, group), plan.keys)
    return [dq, dk.to(dq.dtype), dweights]
