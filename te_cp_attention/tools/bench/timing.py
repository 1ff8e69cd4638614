"""Time and memory of a step on the GPU."""

from collections.abc import Callable
from functools import cache

import torch

HOLD_MS = 16  # about the matrix products of a layer of 8B-class sizes, on 8k tokens


def milliseconds(step: Callable[[], object], repeats: int = 1, lead_in: bool = True) -> float:
    """Mean time of steps that run back to back, as layers do, so a slow host shows as idle time."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if lead_in:
        step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


@cache
def cycles_per_second() -> float:
    cycles = 10**7
    return 1e3 * cycles / milliseconds(lambda: torch.cuda._sleep(cycles), 3)


class Holds:
    """A stand-in for the rest of a model: it keeps the GPU busy, so the host can run ahead.

    It begins with one hold, which stands for the step before.
    """

    def __init__(self, hold_ms: float = HOLD_MS) -> None:
        self.ends: list[torch.cuda.Event] = []
        self.starts: list[torch.cuda.Event] = []
        self.cycles = int(cycles_per_second() * hold_ms / 1e3)
        self.hold()

    def _mark(self, events: list[torch.cuda.Event]) -> None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    def hold(self) -> None:
        self._mark(self.starts)
        torch.cuda._sleep(self.cycles)
        self._mark(self.ends)

    def milliseconds_between(self) -> float:
        """All that the GPU worked or idled outside the holds, until its queue is empty."""
        self._mark(self.starts)
        self.starts[-1].synchronize()
        return sum(map(torch.cuda.Event.elapsed_time, self.ends, self.starts[1:]))


def peak_mib(step: Callable[[], object]) -> float:
    """Beyond what was allocated before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / (1 << 20)
