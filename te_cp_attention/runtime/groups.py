"""This process's place in its context-parallel group."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..arguments import choose, collection, integer, refusal
from ..choices import CP_COMM_TYPES


class Groups(NamedTuple):
    """Both are the CP group, except under "a2a+p2p"."""

    heads: dist.ProcessGroup | None = None
    keys: dist.ProcessGroup | None = None


class Ranks(NamedTuple):
    groups: Groups = Groups()
    size: int = 1
    rank: int = 0
    a2a_size: int = 1

    @property
    def distinct_groups(self) -> list[dist.ProcessGroup]:
        """A collective over each of them in turn reaches every rank."""
        return [group for group in dict.fromkeys(self.groups) if group is not None]


def group_of(name: str, group: Any) -> Any:
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise refusal(name, group, "one dimension of the mesh, such as mesh['cp']")
    return group.get_group()


def comm_type_for(cp_group: Any, cp_comm_type: Any, name: str = "cp_group") -> str:
    comm_type = choose("cp_comm_type", cp_comm_type, CP_COMM_TYPES)
    if isinstance(cp_group, (list, tuple)):
        if comm_type not in ("auto", "a2a+p2p"):
            raise ValueError(
                f"{name} is a list of {len(cp_group)} with cp_comm_type={comm_type!r}. Pass one "
                "process group, or [a2a_group, p2p_group] with cp_comm_type='a2a+p2p'."
            )
        return "a2a+p2p"
    if comm_type == "a2a+p2p" and cp_group is not None and cp_group.size() > 1:
        raise ValueError(
            f"cp_comm_type='a2a+p2p' needs {name}=[a2a_group, p2p_group], but got one group. In "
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


def check_group(name: str, cp_group: Any, cp_global_ranks: Any = None) -> None:
    """Shards follow the order of ranks in the group, so a list that says otherwise is an error."""
    groups = groups_in(cp_group)
    is_pair = len(groups) == 2 or not isinstance(cp_group, (list, tuple))
    if not is_pair or not all(isinstance(group, dist.ProcessGroup) for group in groups):
        wanted = "a process group that this rank is part of, or [a2a_group, p2p_group]"
        raise refusal(name, cp_group, wanted)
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


_by_identity: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()


def name_of(ranks: Ranks) -> str:
    """An operator takes no groups. Only a compiled call needs them to be registered with torch."""
    heads, keys = ranks.groups
    groups = [group for group in ([heads] if heads is keys else [heads, keys]) if group is not None]
    if torch.compiler.is_compiling():
        return " ".join([group.group_name for group in groups])
    names = [f"#{id(group)}" for group in groups]
    for name, group in zip(names, groups, strict=True):
        if name not in _by_identity:
            _by_identity[name] = group
    return " ".join(names)


def ranks_named(names: Any) -> Ranks:
    resolve = dist.distributed_c10d._resolve_process_group
    groups = [_by_identity[name] if name[0] == "#" else resolve(name) for name in names.split()]
    return ranks_of(groups if len(groups) == 2 else next(iter(groups), None))


Address = tuple[str, list[int]]  # torch's name for a group, and its global ranks


def address_of(group: dist.ProcessGroup | None) -> Address | None:
    """What a pickle can hold of it."""
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    return (names[group], dist.get_process_group_ranks(group)) if group in names else None


def group_at(address: Address | None) -> dist.ProcessGroup | None:
    """None in a process that has no such group."""
    groups = dist.distributed_c10d._world.pg_names
    return next((group for group in groups if address_of(group) == address), None)
