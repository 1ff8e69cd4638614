"""Measure one workload for every contender, interleaved, and keep each one's slowest rank."""

import math
import random
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from ...adapters import transformer_engine
from ...layout import ZIGZAG
from ..workload import Workload
from .link import replayed_rank
from .steps import FLEX, OURS, TE, Contender, Step

MODES = ("p2p", "all_gather", "a2a")
AUTO = Contender(OURS, "auto")
AUTO_IN_ZIGZAG = Contender(OURS, "auto", keeps_zigzag=True)
AUTO_WITH_PARTITION = Contender(OURS, "auto", has_partition=True)
TE_A2A = Contender(TE, "a2a")
ROUNDS = 3
# On the first rank every mode is timed. Only those this close to their library's best go on.
CLOSE_ENOUGH = 1.08
# Zigzag gives all ranks the same work, so the middle, first and last stand for the rest.
RANKS_OF_ZIGZAG = 3


@dataclass
class Row:
    workload: Workload
    ideal_ms: float = 0.0  # one GPU's time for the whole sequence, divided by the CP size
    ms: dict[Contender, float] = field(default_factory=dict)  # of the slowest rank timed
    peak_mib: dict[Contender, float] = field(default_factory=dict)
    refused: dict[Contender, str] = field(default_factory=dict)

    @property
    def peer(self) -> str:
        """TransformerEngine runs no other masks than bands under CP."""
        return FLEX if self.workload.pattern else TE

    def best_forced(self, library: str) -> Contender | None:
        forced = [each for each in self.ms if each.library == library and each.mode != AUTO.mode]
        return min(forced, key=self.ms.__getitem__, default=None)

    def is_close(self, contender: Contender) -> bool:
        best = self.best_forced(contender.library)
        # A balancer of FlexAttention may be the quickest on one rank and the slowest on the next.
        if contender.mode == AUTO.mode or contender.library == FLEX or best is None:
            return True
        return self.ms[contender] <= CLOSE_ENOUGH * self.ms[best]


def _slowest(value: float, group: dist.ProcessGroup, is_replay: bool) -> float:
    if is_replay:
        return value
    shared = torch.tensor(value, device="cuda")
    dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
    return shared.item()


def _ranks_to_replay(workload: Workload, one_rank: bool) -> Iterable[int]:
    size = workload.cp_size
    if one_rank:
        return [size // 2]
    return dict.fromkeys([size // 2, 0, size - 1, *(range(size) if workload.is_packed else ())])


def measure(
    workload: Workload,
    gb_per_s: float | None,
    cluster: dist.ProcessGroup | None = None,
    contenders: Sequence[Contender] = (AUTO,),
    backend: str = "auto",
    one_rank: bool = False,
    progress: Callable[[str], None] = lambda _: None,
    rounds: int = ROUNDS,
) -> Row:
    """On the real ranks of `cluster`, or else as a replay over a link of `gb_per_s`."""
    row = Row(workload)
    if TE_A2A in contenders and any(heads % workload.cp_size for heads in workload.heads):
        # Left with no K/V head on a rank, TE 2.21 can end the process with a division by zero.
        row.refused[TE_A2A] = f"{workload.heads} heads do not divide among {workload.cp_size} ranks"
        contenders = [each for each in contenders if each != TE_A2A]
    if row.peer == TE and transformer_engine.why_unavailable() is None:
        whole = Step.of(workload, Contender(TE, "p2p"), None, backend="fused")
    else:
        whole = Step.of(workload, AUTO, None, backend="auto" if workload.pattern else "fused")
    whole.warm_up()
    whole_ms = [whole.time(expected_ms=math.inf)]
    link = gb_per_s or (None if cluster else 350.0)  # Real ranks measure it.
    shuffler = random.Random(0)  # Real ranks must draw the same orders.
    places: list[tuple[int, AbstractContextManager[dist.ProcessGroup]]]
    if cluster is None:
        places = [
            (r, replayed_rank(workload.cp_size, r, link or 0))
            for r in _ranks_to_replay(workload, one_rank)
        ]
    else:
        places = [(cluster.rank(), nullcontext(cluster))]
    for done, (rank, place) in enumerate(places):
        progress(f"{workload.name}: rank {rank}")
        if done >= RANKS_OF_ZIGZAG and not workload.pattern:
            contenders = [
                each
                for each in contenders
                if each.sees(workload).layout != ZIGZAG and each != AUTO_WITH_PARTITION
            ]
        with place as group:
            expected, steps = _slowest(whole_ms[0], group, cluster is None) / workload.cp_size, {}
            for contender in contenders:
                step = Step.of(workload, contender, group, link_gb_per_s=link, backend=backend)
                try:
                    peak = _slowest(step.warm_up(), group, cluster is None)
                except (AssertionError, ValueError) as error:
                    if contender.library == OURS:
                        raise
                    row.refused[contender] = " ".join(str(error).split())[:200]
                    continue
                steps[contender], row.peak_mib[contender] = (
                    step,
                    max(peak, row.peak_mib.get(contender, 0)),
                )
            times: dict[Contender, list[float]] = {contender: [] for contender in steps}
            for _ in range(rounds):
                # The GPU's clock depends on what ran just before, so no order may be the rule.
                for contender in shuffler.sample(list(steps), len(steps)):
                    ms = steps[contender].time(expected)
                    times[contender].append(_slowest(ms, group, cluster is None))
                if len(whole_ms) <= rounds:
                    whole_ms.append(whole.time(whole_ms[0]))
            for contender, found in times.items():
                row.ms[contender] = max(statistics.median(found), row.ms.get(contender, 0))
        contenders = [contender for contender in steps if row.is_close(contender)]
    row.ideal_ms = statistics.median(whole_ms[1:]) / workload.cp_size
    return row
