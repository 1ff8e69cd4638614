"""Play microbatches through replicas and a pipeline, an operation at a time.

It leaves out the optimizer, the gradients' reduction and the transfers between stages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....plan.runs import Ints, exclusive_sum
from ....plan.schedule import FORWARD_SHARE, Floats


class Turn(NamedTuple):
    """One microbatch for each context-parallel group. A group's ranks are neighbours."""

    sizes: Ints
    ms: Floats  # through the whole model

    @property
    def in_lockstep(self) -> "Turn":
        """All ranks meet in every layer, as under FSDP or expert parallelism."""
        return Turn(self.sizes.sum(keepdims=True), self.ms.max(keepdims=True))


def step_ms(turns: Sequence[Turn], stages: int) -> float:
    """Under 1F1B, where a stage runs one forward ahead for each stage after it.

    Groups may change from turn to turn, and each starts when the last of its ranks is ready.
    """
    clocks = np.zeros((stages, int(turns[0].sizes.sum())))
    ends: dict[tuple[int, int, bool], Floats] = {}

    def run(stage: int, number: int, is_forward: bool) -> None:
        (sizes, ms), source = turns[number], stage - 1 if is_forward else stage + 1
        ready = np.maximum(clocks[stage], ends.get((source, number, is_forward), 0))
        start = np.maximum.reduceat(ready, exclusive_sum(sizes)[:-1])
        share = (FORWARD_SHARE if is_forward else 1 - FORWARD_SHARE) / stages
        clocks[stage] = ends[stage, number, is_forward] = (start + share * ms).repeat(sizes)

    for back in range(1 - stages, len(turns)):
        for stage in range(stages):
            if 0 <= (number := back + stages - 1 - stage) < len(turns):
                run(stage, number, is_forward=True)
        for stage in reversed(range(stages if back >= 0 else 0)):
            run(stage, back, is_forward=False)
    return float(clocks.max())
