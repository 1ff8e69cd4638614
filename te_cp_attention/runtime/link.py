"""The speed between a group's ranks, from one measurement that all of them share."""

import logging
import math
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..capture import require_warm_up
from ..host_values import unwatched
from .context import Options
from .groups import Ranks

logger = logging.getLogger("te_cp_attention")

RANKS_PER_HOST = 8
IN_HOST_GB_PER_S = 350.0
BETWEEN_HOSTS_GB_PER_S = 45.0
_MEASURED_BYTES = 64 << 20  # about one message of a layer
_ROUNDS = 5  # The first connects the ranks, and other transfers may slow some.

measured: WeakKeyDictionary[dist.ProcessGroup, float] = WeakKeyDictionary()


def _is_measurable(ranks: Ranks, options: Options, device: torch.device) -> bool:
    """A measurement may change the plan from run to run, and with it the last bits of a result."""
    is_used = options.comm_type in ("auto", "a2a") and options.link_gb_per_s is None
    return is_used and ranks.size > 1 and device.type == "cuda" and not options.deterministic


def is_due(ranks: Ranks, options: Options, device: torch.device) -> bool:
    return _is_measurable(ranks, options, device) and ranks.groups.keys not in measured


def speed_for(ranks: Ranks, options: Options, device: torch.device) -> float:
    """In GB/s: as it is given, or measured, or else guessed from the numbers of the ranks."""
    heads, group = ranks.groups
    if options.link_gb_per_s is not None:
        return options.link_gb_per_s
    if group is None or group is not heads:
        return IN_HOST_GB_PER_S  # A rank sees only its own pair; a2a is meant to fit a host.
    if _is_measurable(ranks, options, device) and group in measured:
        return measured[group]
    hosts = {rank // RANKS_PER_HOST for rank in dist.get_process_group_ranks(group)}
    return IN_HOST_GB_PER_S if len(hosts) == 1 else BETWEEN_HOSTS_GB_PER_S


def _seconds_of_all_to_all(group: dist.ProcessGroup, rows: int, device: torch.device) -> float:
    counts = [rows * (peer != group.rank()) for peer in range(group.size())]
    message, arrived = torch.zeros(2, sum(counts), dtype=torch.uint8, device=device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS)]
    for event in events:
        dist.all_to_all_single(arrived, message, counts, counts, group=group)
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def measure(group: dist.ProcessGroup, device: torch.device) -> None:
    """The slowest rank counts, in steps of a factor of 1.4, so that noise seldom changes a plan."""
    require_warm_up()
    peers = group.size() - 1
    rows = _MEASURED_BYTES // peers // 256 * 256
    with unwatched():
        own = _seconds_of_all_to_all(group, rows, device)
        message, seconds = torch.full((2, group.size()), own, dtype=torch.float32, device=device)
        dist.all_to_all_single(seconds, message, group=group)
        gb_per_s = rows * peers / max(*seconds.tolist(), 1e-6) / 1e9
    measured[group] = float(f"{2 ** (round(2 * math.log2(gb_per_s)) / 2):.2g}")
    level = logging.WARNING if dist.is_initialized() and dist.get_rank() == 0 else logging.INFO
    words = (
        "te-cp-attention measured %.3g GB/s between %d CP ranks, and plans for link_gb_per_s=%g."
    )
    logger.log(level, words, gb_per_s, group.size(), measured[group])
