"""Plan a batch before its layers run, so that the host does it while the GPU is still busy.

A model makes the same calls on every batch. So the latest calls are planned again for the new one,
into the caches that the layers read. Those are keyed by all that a plan depends on, and a wrong
guess therefore costs only time.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .encoding import content_of
from .mask import Mask
from .mixers import convolution
from .mixers.passes import recent_mixers
from .partition import Partition
from .plan.planner import Plan
from .runtime.plans import recent_calls


def plan_ahead(part: Partition, masks: Sequence[Mask] | None = None) -> None:
    """For attention under each of `masks`, or else under the partition's own, and for the mixers.

    It sends nothing and leaves the GPU alone. What cannot be planned, its own call will refuse.
    """
    place, rows = (part.cp_size, part.cp_rank), part.mask.tokens // part.cp_size
    layout = content_of(part.layout.encoded)
    for call in set(recent_calls):
        if (call.size, call.placement.rank) != place:
            continue
        for mask in [part.mask] if masks is None else masks:
            with suppress(ValueError):
                _tile(call.find_plan(content_of(mask.encoded), layout, (rows, rows)))
    for mixer in set(recent_mixers):
        if (mixer.size, mixer.rank) != place:
            continue
        with suppress(ValueError):
            given = layout if part.cp_size > 1 else None
            _route(mixer.find_plan(content_of(part.mask.encoded), given, rows))


def _tile(plan: Plan) -> list[Any]:
    """A plan finds its kernel calls only once they are asked for."""
    calls = [(x.tile.shape, x.tile.has_gaps, x.rows.view, x.keys.view) for x in plan.calls]
    return [plan.demands, *calls]


def _route(plan: Any) -> Any:
    """A convolution's plan finds its routes only once they are asked for."""
    return (plan.earlier, plan.later) if isinstance(plan, convolution.Plan) else None
