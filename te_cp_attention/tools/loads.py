"""What a plan asks of one rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..plan.planner import KEY_SIDE, Plan
from ..plan.routes import Route
from ..plan.waves import Wave


@dataclass(frozen=True)
class Load:
    """For one layer's forward and backward."""

    calls: int  # in the forward
    pairs: int  # of a query and a key that it sees, over all heads and the batch
    flops: int
    sent_bytes: int  # to other ranks
    saved_bytes: int  # from the forward to the backward
    buffer_bytes: int  # of the largest message, on top of that


def _element_size(plan: Plan, name: str) -> int:
    return max(plan.tensors.element_size, 4 * name.startswith("lse"))


def _messages(plan: Plan, wave: Wave) -> Iterator[tuple[Route, list[str], bool]]:
    """Each is a route, the names of tensors like those in it, and whether it goes back."""
    for stage in wave.schedule.stages:
        ways = [False, True] if wave.schedule.saves_keys else [False, False, True]
        yield from ((stage.route, list(KEY_SIDE), back) for back in ways if stage.route)
    if wave.queries is not None:
        again = [name for name in ("q", *KEY_SIDE, "out") if name not in plan.saved_in_waves]
        route, inputs = wave.queries.route, ["q", *KEY_SIDE]
        yield from [(route, inputs, False), (route, ["out"], True)]
        yield from [(route, ["out", *again], False), (route, inputs, True)]
        if "lse" not in plan.saved_in_waves:
            yield from [(route, ["lse"], True), (route, ["lse"], False)]


def load_of(plan: Plan) -> Load:
    """Of self attention."""
    calls = pairs = sent = largest = 0
    for wave in plan.waves:
        sizes = plan.sizes_in(wave)
        for call in (call for stage in wave.schedule.stages for call in stage.calls):
            calls += 1
            pairs += (
                int(call.tile.slices.pairs.sum()) * call.rows.copies * math.prod(sizes["q"][1:3])
            )
        for route, names, back in _messages(plan, wave):
            row = sum(math.prod(sizes[name][1:]) * _element_size(plan, name) for name in names)
            sent += row * sum(route.received if back else route.sent)
            largest = max(largest, row * route.leaving, row * route.arriving)
    saved = sum(math.prod(sizes) * _element_size(plan, name) for name, sizes in plan.saved.items())
    return Load(calls, pairs, pairs * plan.tensors.flops_per_pair, sent, saved, largest)
