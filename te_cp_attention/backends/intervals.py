"""cuDNN's experimental interval-mask kernel. A mask is data to it, so a new pack compiles nothing.

A whole tile runs as one sequence, so each document is copied into blocks of its own, which keeps an
inf or NaN inside it. On plain packs it gains little even without the copies. So unless it is asked
to take them too, it takes the tiles for which others need several calls, or skip no block.
"""

import os
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..adapters import cudnn_intervals
from ..capture import is_capturing, keep_for_replay, require_warm_up
from ..plan.runs import Ints
from ..plan.tile import Tile
from ..streams import share_tables
from .objections import beyond_head_size, lacking, unless_16_bit
from .protocol import Call, Gradients, Needs, Partial, Request

SWITCH = "TE_CP_ATTENTION_INTERVALS"
_MOST_SEQUENCES = 1024

_plans: WeakKeyDictionary[Tile, dict[object, cudnn_intervals.Plan]] = WeakKeyDictionary()


def is_fastest(request: Request) -> bool:
    """Only where that was measured.

    It reads no length: the first pack to cross a threshold would compile in the middle of a run.
    """
    traits = request.traits
    is_measured = traits.hardware.capability == (9, 0) and traits.qk_dim == traits.v_dim == 128
    return is_measured and request.shape.varlen and traits.needs_grad and not traits.deterministic


def interval_ends(tile: Tile, batch: int) -> Ints:
    """int32 `[3, batch * rows]`: 0, and each row's first key and stop.

    The kernel's first interval always starts at key 0, so it is left empty.
    """
    ends = np.zeros((3, batch, tile.rows), np.int32)
    ends[1:] = tile.row_ranges[:2, None].clip(max=tile.keys)
    return ends.reshape(3, -1)


def _plan_for(q: Tensor, k: Tensor, v: Tensor, call: Call) -> cudnn_intervals.Plan:
    """It lives as long as the tile, which all layers and both passes share. Batch comes first."""
    known, key = _plans.setdefault(call.tile, {}), (call.traits, q.shape, k.size(2))
    plan = known.get(key)
    if plan is None:
        require_warm_up()
        ends = torch.from_numpy(interval_ends(call.tile, q.size(0)))
        plan = known[key] = cudnn_intervals.Plan(ends, q, k, v, call.traits.needs_grad)
        share_tables(plan.tables, q.device)
    if is_capturing():
        keep_for_replay(plan)
    return plan


class Intervals:
    name = "cudnn-intervals"
    backend = "fused"
    # Only at a head size of 128 do all its blocks divide 128 rows.
    needs = Needs(128, own_blocks=True, aligned=True, mask_is_data=True, band=False)

    @property
    def version(self) -> str:
        return cudnn_intervals.version()

    def why_not(self, request: Request) -> list[str]:
        traits, hardware = request.traits, request.traits.hardware
        if hardware.kind != "cuda" or hardware.capability != (9, 0):
            return [f"it needs an NVIDIA GPU of sm90, not {hardware}"]
        reasons = unless_16_bit(traits) + beyond_head_size(traits, 128)
        reasons += lacking(request, "varlen", "windowed", "offset")
        if os.environ.get(SWITCH) == "0":
            reasons.append(f"it is switched off by {SWITCH}=0")
        elif os.environ.get(SWITCH) != "1" and not request.shape.irregular:
            reasons.append(f"it takes plain bands only with {SWITCH}=1")
        if request.shape.sequences > _MOST_SEQUENCES:
            reasons.append(f"it would give each of over {_MOST_SEQUENCES} documents a block")
        if reasons:
            return reasons
        missing = cudnn_intervals.why_unavailable()
        return [] if missing is None else [missing]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        out, lse = _plan_for(q, k, v, call).forward(q, k, v, call.scale)
        return Partial(out.transpose(0, 1), lse.permute(2, 0, 1))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        dout, q, k, v, out = (x.transpose(0, 1) for x in (dout, q, k, v, out))
        lse = lse.permute(1, 2, 0)
        if lse.stride(2) != 1:
            lse = lse.new_empty(lse.shape).copy_(lse)
        dq, dk, dv = _plan_for(q, k, v, call).backward(
            dout, q, k, v, out, lse, call.scale, call.traits.deterministic
        )
        return Gradients(dq.transpose(0, 1), dk.transpose(0, 1), dv.transpose(0, 1))


CUDNN_INTERVALS = Intervals()
