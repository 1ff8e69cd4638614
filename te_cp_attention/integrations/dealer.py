"""Trade a step's whole batches between data-parallel replicas, as `deal_packs` says.

All of it runs on the CPU, over a gloo group, so that it never waits for a GPU.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from te_cp_attention.dealing import deal_packs, step_times
from te_cp_attention.plan.runs import Ints
from te_cp_attention.plan.schedule import Floats

KEY = "balance_microbatches"
LONGEST_SILENCE = 1000  # steps. Before that, reports come after 1, 10 and 100.


def traded(batches: Sequence[Any], order: Ints, group: dist.ProcessGroup | None) -> list[Any]:
    """This replica's column of `order`. Only a batch that changes replica is pickled and sent."""
    size, rank = order.shape[1], 0 if group is None else group.rank()
    turn, home = np.divmod(order, size)
    own = {at: batches[turn[at, rank]] for at in (home[:, rank] == rank).nonzero()[0]}
    if (home != np.arange(size)).any():
        leaving = (
            [batches[at] for at in turn[home[:, peer] == rank, peer]] for peer in range(size)
        )
        parcels = [
            pickle.dumps(_compact(going)) if going and peer != rank else b""
            for peer, going in enumerate(leaving)
        ]
        for peer, parcel in enumerate(_exchanged(parcels, group)):
            if len(parcel):
                own |= zip((home[:, rank] == peer).nonzero()[0], pickle.loads(parcel), strict=True)
    return [own[at] for at in range(len(order))]


def _compact(x: Any) -> Any:
    """A view would be pickled with all of its storage."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, x)


def _exchanged(parcels: list[bytes], group: Any) -> list[Any]:
    sent = torch.tensor([len(parcel) for parcel in parcels], device="cpu")
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    going = torch.from_numpy(np.frombuffer(bytearray().join(parcels), np.uint8))
    coming = going.new_empty(int(received.sum()))
    dist.all_to_all_single(coming, going, received.tolist(), sent.tolist(), group=group)
    return [part.numpy() for part in coming.split(received.tolist())]


@dataclass
class Dealer:
    """One for a run. Every replica calls `order_for` once in each step."""

    group: dist.ProcessGroup | None  # of gloo, with one rank of each replica; None if there is one
    pipeline_stages: int = 1
    say: Callable[[str], None] | None = None  # only on the rank that reports
    steps: int = 0
    has_had_one_turn: bool = False
    # Since the last report: the time that is work, and the steps' times as given and as dealt.
    times: Floats = field(default_factory=lambda: np.zeros((3, 2)))

    def order_for(self, work: Sequence[float]) -> Ints | None:
        """From the work of this replica's batches. None if the step should run as it came."""
        rows: list[Any] = [list(work)]
        if self.group is not None:
            rows = [None] * self.group.size()
            dist.all_gather_object(rows, list(work), group=self.group)
        if len({len(row) for row in rows}) > 1 or not len(work):  # The data is running out.
            return None
        if len(work) == 1:
            self._say_that_one_turn_is_too_few()
            return None
        costs = np.array(rows, np.float64).T
        order = deal_packs(costs, self.pipeline_stages)
        self._count(costs, order)
        return order

    def dealt(self, batches: Sequence[Any], work: Sequence[float]) -> list[Any]:
        order = self.order_for(work)
        return list(batches) if order is None else traded(batches, order, self.group)

    def _say_that_one_turn_is_too_few(self) -> None:
        """A last step may be short, so this is said only if no step has been dealt."""
        if self.say is not None and not self.has_had_one_turn and not self.steps:
            self.say(
                f"{KEY} cannot help, since each replica has one microbatch in a step. It needs a "
                "larger global batch, or gradient accumulation."
            )
        self.has_had_one_turn = True

    def _count(self, costs: Floats, order: Ints) -> None:
        self.steps += 1
        if self.say is None:
            return
        both = np.stack([costs, costs.ravel()[order]], 1)
        self.times[0] += costs.sum() / costs.shape[1] / self.pipeline_stages
        self.times[1:] += step_times(both, self.pipeline_stages)
        if self.steps in (1, 10, 100) or self.steps % LONGEST_SILENCE == 0:
            before, after = 1 - self.times[0] / np.maximum(self.times[1:], np.finfo(float).tiny)
            self.say(
                f"{KEY}, up to step {self.steps}: by the packs' work a GPU would wait for "
                f"{before[0]:.0%} of a step, and waits for {after[0]:.0%}; if replicas meet in "
                f"every layer, {before[1]:.0%} and {after[1]:.0%}"
            )
            self.times[:] = 0
