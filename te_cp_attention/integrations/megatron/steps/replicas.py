"""The gloo groups over which a step is dealt, and the work of the whole model.

A replica is all the tensor-, context- and pipeline-parallel ranks that train on the same batches.
Its first rank is its leader, which always has those batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn import Module

from te_cp_attention.dealing import ModelWork
from te_cp_attention.integrations.dealer import Dealer
from te_cp_attention.integrations.megatron.inventory import announce
from te_cp_attention.integrations.megatron.steps.objections import cannot_deal
from te_cp_attention.integrations.megatron.steps.work import total_of, work_of

Members = tuple[int, ...]  # global ranks


class _Place(NamedTuple):
    """One rank's groups, and its stage's work."""

    tp: Members
    cp: Members
    pp: Members
    dp: Members
    work: ModelWork


@dataclass
class Replica:
    group: dist.ProcessGroup | None  # None if it is one rank
    leader: int
    waiting: frozenset[int]  # Its other ranks wait while the leader reads a step.
    is_first_of_stage: bool  # Its stage's other ranks may get their batches from it.
    dealer: Dealer  # over the ranks that have this rank's place in the other replicas
    work: ModelWork
    has_seen_rows: bool = False  # that is, a batch without offsets

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, self.leader, group=self.group)
        return box[0]


def _own_place(chunks: Sequence[Module], collection: Any) -> _Place:
    from megatron.core import parallel_state as state

    getters = {
        "tp": state.get_tensor_model_parallel_group,
        "cp": state.get_context_parallel_group,
        "pp": state.get_pipeline_model_parallel_group,
        "dp": state.get_data_parallel_group,
    }
    groups = (getattr(collection, name, None) or get() for name, get in getters.items())
    tp, cp, pp, dp = (tuple(dist.get_process_group_ranks(group)) for group in groups)
    return _Place(tp, cp, pp, tuple(sorted(dp)), total_of(map(work_of, chunks)))


def _own_group(candidates: Sequence[Members]) -> dist.ProcessGroup | None:
    """Every rank must take part in forming every group."""
    own = None
    for members in sorted(set(candidates)):
        if len(members) > 1:
            group = dist.new_group(list(members), backend="gloo")
            own = group if dist.get_rank() in members else own
    return own


def replica_of(chunks: Sequence[Module], collection: Any) -> Replica:
    """All ranks call this together, once for a model."""
    own, rank = _own_place(chunks, collection), dist.get_rank()
    places: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(places, own)
    leaders = [places[places[place.tp[0]].cp[0]].pp[0] for place in places]
    members: dict[int, list[int]] = {}
    for each, leader in enumerate(leaders):
        # Otherwise two stages would read one deal differently, and tokens would lose their labels.
        if tuple(leaders[peer] for peer in places[each].dp) != places[leader].dp:
            what = f"ranks {each} and {leader} share a model, and number the replicas differently"
            raise cannot_deal(what, "Form the process groups as one grid")
        members.setdefault(leader, []).append(each)
    group = _own_group([tuple(ranks) for ranks in members.values()])
    peers = _own_group([place.dp for place in places])
    dealer = Dealer(peers, len(own.pp), announce if rank == 0 else None)
    work = total_of(places[stage].work for stage in own.pp)
    waiting = frozenset(members[leaders[rank]]) - {leaders[rank]}
    return Replica(group, leaders[rank], waiting, rank == own.tp[0] == own.cp[0], dealer, work)
