"""How long an optimizer step takes, from the time of each microbatch.

Two replicas whose microbatches take [2, 1] and [1, 2] need 3 if they meet only at the step's end.
If they meet in every layer, as under FSDP or expert parallelism, each turn lasts 2, and the step 4.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

FORWARD_SHARE = 1 / 3  # of a microbatch; its backward has two products for each of the forward's


class StepTime(NamedTuple):
    apart: Floats  # Replicas meet once in a step.
    in_lockstep: Floats


def pipeline_time(costs: Floats, stages: int) -> Floats:
    """For each column of `[turns, columns]`, under one forward and one backward in turn (1F1B).

    Each stage takes an equal share of a cost. In round `t`, stage `s` runs the forward of turn
    `t - s`, and then the backward of turn `t - (stages - 1)`, where there are such turns.
    """
    if stages == 1:
        return costs.sum(0)
    turns, idle = len(costs), np.zeros((stages - 1, costs.shape[1]))
    padded = np.concatenate([idle, costs / stages, idle])
    forward, backward = FORWARD_SHARE * padded, (1 - FORWARD_SHARE) * padded
    clock, sent = np.zeros((2, stages, costs.shape[1]))
    hops = [1 << power for power in range((stages - 1).bit_length())]
    for now in range(turns + stages - 1):
        first = max(1, now - turns + 1)  # Earlier stages have no forward left to wait for.
        np.maximum(clock[first:], sent[first - 1 : -1], out=clock[first:])
        np.add(clock, forward[now : now + stages][::-1], out=sent)
        # A backward passes from the last stage to the first, and waits wherever one is still busy.
        # Hops that double in length reach every stage in few steps.
        np.add(sent, backward[now], out=clock)
        for hop in hops if now >= stages - 1 else ():
            np.maximum(clock[:-hop], clock[hop:] + hop * backward[now], out=clock[:-hop])
    return clock[0]


def step_time(costs: Floats, stages: int) -> StepTime:
    """Of `[turns, ..., replicas]`. The axes in between are steps of their own."""
    with_slowest = np.concatenate([costs, costs.max(-1, keepdims=True)], -1)
    times = pipeline_time(with_slowest.reshape(len(costs), -1), stages)
    times = times.reshape(with_slowest.shape[1:])
    return StepTime(times[..., :-1].max(-1), times[..., -1])
