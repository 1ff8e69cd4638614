"""This process's place in its context-parallel group."""

from typing import Any, NamedTuple

import torch.distributed as dist

from ..arguments import choose, collection, integer, refusal
from ..choices import CP_COMM_TYPES
from ..parallel.executor import Groups

# Asking the machine could give each rank its own answer, and all ranks must plan alike.
RANKS_PER_HOST = 8
IN_HOST_GB_PER_S = 350.0
BETWEEN_HOSTS_GB_PER_S = 45.0


class Ranks(NamedTuple):
    groups: Groups = Groups()
    size: int = 1
    rank: int = 0
    a2a_size: int = 1


def comm_type_for(cp_group: Any, cp_comm_type: Any) -> str:
    comm_type = choose("cp_comm_type", cp_comm_type, CP_COMM_TYPES)
    if isinstance(cp_group, (list, tuple)):
        if comm_type not in ("auto", "a2a+p2p"):
            raise ValueError(
                f"cp_group is a list of {len(cp_group)} with cp_comm_type={comm_type!r}. Pass one "
                "process group, or [a2a_group, p2p_group] with cp_comm_type='a2a+p2p'."
            )
        return "a2a+p2p"
    if comm_type == "a2a+p2p" and cp_group is not None and cp_group.size() > 1:
        raise ValueError(
            "cp_comm_type='a2a+p2p' needs cp_group=[a2a_group, p2p_group], but got one group. In "
            "Megatron, set hierarchical_context_parallel_sizes."
        )
    return comm_type


def ranks_of(cp_group: Any) -> Ranks:
    if cp_group is None:
        return Ranks()
    if not isinstance(cp_group, (list, tuple)):
        size = cp_group.size()
        return Ranks(Groups(cp_group, cp_group), size, cp_group.rank()) if size > 1 else Ranks()
    inner, outer = cp_group
    a2a_size = inner.size()
    rank = outer.rank() * a2a_size + inner.rank()
    return Ranks(Groups(inner, outer), a2a_size * outer.size(), rank, a2a_size)


def groups_in(cp_group: Any) -> list[Any]:
    if isinstance(cp_group, (list, tuple)):
        return list(cp_group)
    return [] if cp_group is None else [cp_group]


def check_group(cp_group: Any, cp_global_ranks: Any) -> None:
    """Shards follow the order of ranks in the group, so a list that says otherwise is an error."""
    groups = groups_in(cp_group)
    is_pair = len(groups) == 2 or not isinstance(cp_group, (list, tuple))
    if not is_pair or not all(isinstance(group, dist.ProcessGroup) for group in groups):
        wanted = "a process group that this rank is part of, or [a2a_group, p2p_group]"
        raise refusal("cp_group", cp_group, wanted)
    if cp_global_ranks is None:
        return
    wanted = "a list of the group's global ranks, or None"
    collection("cp_global_ranks", cp_global_ranks, wanted)
    listed = [integer("cp_global_ranks", rank, 0, wanted=wanted) for rank in cp_global_ranks]
    if cp_group is None:
        return
    place = ranks_of(cp_group)
    members = dist.get_process_group_ranks(groups[0])
    first = place.rank - place.rank % len(members)
    if len(listed) != place.size or listed[first : first + len(members)] != members:
        raise ValueError(
            f"cp_global_ranks={listed} does not match cp_group, whose first group has the ranks "
            f"{members} of {place.size} in all. List the global ranks in group order; with two "
            "groups, the a2a group comes first and its ranks are neighbours in the list."
        )


def guess_link_gb_per_s(groups: Groups) -> float:
    if groups.heads is None or groups.heads is not groups.keys:
        return IN_HOST_GB_PER_S  # A rank sees only its own pair; a2a is meant to fit a host.
    hosts = {rank // RANKS_PER_HOST for rank in dist.get_process_group_ranks(groups.heads)}
    return IN_HOST_GB_PER_S if len(hosts) == 1 else BETWEEN_HOSTS_GB_PER_S
