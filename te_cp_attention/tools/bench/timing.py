"""Time and memory of a step on the GPU."""

from collections.abc import Callable

import torch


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


def peak_mib(step: Callable[[], object]) -> float:
    """Beyond what was allocated before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / (1 << 20)
