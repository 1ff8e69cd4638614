"""Walk a plan without tensors, and make all that its first forward and backward would make.

A plan finds its kernel calls, and uploads its tables, only once they are asked for. That is best
when its layer is already running, since the GPU then starts on the first stage sooner.
"""

import torch

from .. import rowops
from ..backends import launch
from ..backends.protocol import Request, Traits
from ..backends.selection import Allowed, select
from ..plan.planner import Plan
from ..plan.waves import Wave
from .plans import feasible


def _prepare_rows(wave: Wave, device: torch.device) -> None:
    schedule = wave.schedule
    _ = schedule.rows_overlap_deeply, schedule.keys_overlap_deeply
    for way in filter(None, (wave.queries, wave.keys)):
        rowops.prepare(way.route.rows, device)
        rowops.prepare(way.order, device)
    for stage in schedule.stages:
        _ = stage.keys_overlap_deeply
        if stage.route is not None:
            rowops.prepare(stage.route.rows, device)
        for call in stage.calls:
            rowops.prepare(call.rows, device)
            rowops.prepare(call.keys, device)


def prepare(plan: Plan, traits: Traits, allowed: Allowed) -> None:
    """It sends nothing, and waits for the device only if a new kind of kernel has its trial."""
    device = traits.hardware.device
    assert device is not None
    _ = feasible(plan, [traits], allowed), plan.saved
    for wave in plan.waves:
        _prepare_rows(wave, device)
        sizes = plan.sizes_in(wave)
        (_, batch, heads, _), (_, _, kv_heads, _) = sizes["q"], sizes["k"]
        for call in (call for stage in wave.schedule.stages for call in stage.calls):
            request = Request(traits, call.tile.shape, batch * call.rows.copies, heads, kv_heads)
            launch.prepare(select(request, allowed), call.tile, traits, device)
