"""The forward and backward of `attend_selected`. Queries stay, so nothing is merged.

Only the rank's own keys are saved, and backward fetches the others again. A window's keys are a
second source, whose slots come before those of the chosen keys, in one buffer and one softmax.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...plan.keys import Keys
from ...runtime.plans import PACKED_PLANS_KEPT
from ...runtime.route import Transfer
from ..batch import Batch
from ..form import Form, unsaved
from ..kernels.selection import attention_choice
from ..kernels.sparse_cudnn import is_huge
from ..kernels.sparse_protocol import Attention, AttentionKind, Selected
from . import fetching, indices


class Settings(NamedTuple):
    heads: int
    width: int
    v_dim: int
    pool: int
    window: int  # or 0
    deterministic: bool
    has_sinks: bool
    has_chosen: bool
    is_prefetched: bool


class Operands(NamedTuple):
    """Those that a call lacks are left out of its list."""

    q: Tensor
    kv: Tensor
    window_kv: Tensor | None
    sinks: Tensor | None
    chosen: Tensor | None
    at_hand: Tensor | None  # of `kv`

    @staticmethod
    def of(x: list[Tensor], settings: Settings) -> "Operands":
        given = iter(x)
        optional = settings.window, settings.has_sinks, settings.has_chosen, settings.is_prefetched
        return Operands._make(next(given) if is_there else None for is_there in (1, 1, *optional))


class Plan(NamedTuple):
    settings: Settings
    keys: Keys
    window: Keys | None


@lru_cache(PACKED_PLANS_KEPT)
def plan_for(batch: Batch, settings: Settings) -> Plan:
    window = fetching.keys_of(batch, 1, settings.window) if settings.window else None
    return Plan(settings, fetching.keys_of(batch, settings.pool), window)


def form_of(x: list[Tensor], settings: Settings) -> Form:
    gradients = 2 + bool(settings.window) + settings.has_sinks
    shape = len(x[0]), settings.heads, settings.v_dim
    return Form(shape, x[0].dtype, gradients, saves_output=True)


def check_values(operands: list[Tensor], plan: Plan) -> None:
    if (chosen := Operands.of(operands, plan.settings).chosen) is not None:
        indices.refuse_strays(chosen, plan.keys)


def _selected(x: Operands, plan: Plan, scale: float, group: Any, checks: bool) -> Selected:
    """The indices are renamed while the keys travel."""
    coming: Tensor | Transfer = (
        fetching.post(x.kv, plan.keys, group) if x.at_hand is None else x.at_hand
    )
    rename = indices.checked_slots if checks else indices.slots_of
    slots = rename(x.chosen, plan.keys, x.q.device)
    kv = coming if isinstance(coming, Tensor) else fetching.at_hand(coming, plan.keys)
    if plan.window is not None and x.window_kv is not None:
        recent = fetching.post(x.window_kv, plan.window, group)
        behind = torch.where(slots < 0, -1, slots + plan.window.slots.count)
        slots = torch.cat([indices.slots_of(None, plan.window, x.q.device), behind], 1)
        kv = torch.cat([fetching.at_hand(recent, plan.window), kv])
    return Selected(
        x.q, kv, slots, x.sinks, scale, plan.settings.v_dim, plan.settings.deterministic
    )


def _kernel(x: Selected) -> Attention:
    (_, heads, width), keys = x.q.shape, x.slots.size(1)
    kind = AttentionKind(heads, width, x.v_dim, keys, x.deterministic, x.q.dtype, x.q.device)
    return attention_choice(kind._replace(is_huge=is_huge(x))).kernel


def forward(
    operands: list[Tensor], plan: Plan, scale: float, group: Any
) -> tuple[list[Tensor], list[Tensor | None]]:
    x = Operands.of(operands, plan.settings)
    selected = _selected(x, plan, scale, group, checks=True)
    out, lse = _kernel(selected).forward(selected)
    return [out], [*(unsaved(each) if each is x.at_hand else each for each in operands), lse]


def backward(saved: list[Any], dout: Tensor, plan: Plan, scale: float, group: Any) -> list[Tensor]:
    *operands, lse, out = saved
    x = Operands.of(operands, plan.settings)._replace(at_hand=None)
    selected = _selected(x, plan, scale, group, checks=False)
    dq, dslots, dsinks = _kernel(selected).backward(selected, out, lse, dout)
    del selected

    first = 0 if plan.window is None else plan.window.slots.count
    sources = [(dslots[first:], plan.keys)]
    sources += [] if plan.window is None else [(dslots[:first], plan.window)]
    posted = [(fetching.post_gradient(each, keys, group), keys) for each, keys in sources]
    dkv = [fetching.own_gradient(*each) for each in posted]
    return [dq, *dkv, *([] if x.sinks is None else [dsinks])]
