"""Bring a rank every key that its rows can see, and return the keys' gradients to their owners.

A rank's queries choose nearly all of those keys between them. Fetching by the mask therefore costs
little more than by the choices, and needs nothing from the GPU.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from ... import rowops
from ...mask import Contents
from ...plan.keys import Keys, Numbering, keys_for
from ...plan.runs import Rows
from ...plan.slices import Slices
from ...runtime.plans import PACKED_PLANS_KEPT
from ...runtime.route import Transfer
from ...uploads import on_device
from ..batch import Batch, layout_of


@lru_cache(PACKED_PLANS_KEPT)
def keys_of(batch: Batch, pool: int, window: int | None = None) -> Keys:
    """With a `window`, only those among so many tokens up to the query."""
    mask = Contents.of(batch.mask)
    if mask.paths is not None and (pool > 1 or window):
        raise ValueError(
            "The mask of part is a tree, whose paths pool and window cannot follow. Pass each path "
            "as a document of its own."
        )
    layout, x, tokens = layout_of(batch, mask), mask.slices, batch.rows * batch.size
    if window:
        x = x._replace(lo=np.maximum(x.lo, 1 - window), hi=np.minimum(x.hi, 0)).trimmed()
    firsts = range(0, layout.tokens, tokens)
    slices = Slices.union([x.shifted(first, first) for first in firsts])
    offsets = np.unique([mask.query_offsets + first for first in firsts])
    return keys_for(slices, Numbering(offsets, pool), layout, batch.rank, tokens)


def _transfer(keys: Keys, like: Tensor, group: Any, back: bool) -> Transfer:
    group = None if keys.is_local else group
    return Transfer(keys.route, group, like[:, None], [(1, like.size(1))], back)


def _copy(target: Tensor, source: Tensor, rows: Rows) -> None:
    if len(source) and len(target):
        rowops.copy(target, source, rows)
    else:
        target.zero_()


def post(x: Tensor, keys: Keys, group: Any) -> Transfer:
    """Start to send this rank's `[rows, width]`."""
    own = x if keys.own is None else x.index_select(0, on_device(keys.own, x.device))
    transfer = _transfer(keys, x, group, back=False)
    _copy(transfer.message[0], own[:, None, None], keys.route.rows)
    return transfer.post()


def at_hand(transfer: Transfer, keys: Keys) -> Tensor:
    """`[slots, width]`."""
    arrived = transfer.wait()
    slots = arrived.new_empty(keys.slots.count, *arrived.shape[1:])
    _copy(slots, arrived, keys.slots)
    return slots[:, 0, 0]


def post_gradient(dslots: Tensor, keys: Keys, group: Any) -> Transfer:
    transfer = _transfer(keys, dslots, group, back=True)
    _copy(transfer.message[0], dslots[:, None, None], keys.arriving)
    return transfer.post()


def own_gradient(transfer: Transfer, keys: Keys) -> Tensor:
    """`[rows, width]`: the sum over all ranks that used each key."""
    arrived, rows = transfer.wait(), keys.table.shape[2]
    own = arrived.new_zeros(rows if keys.own is None else len(keys.own), *arrived.shape[1:])
    if len(arrived):
        rowops.put(own, keys.route.rows, arrived)
    if keys.own is None:
        return own[:, 0, 0]
    whole = own.new_zeros(rows, own.size(3))
    return whole.index_copy_(0, on_device(keys.own, own.device), own[:, 0, 0])
