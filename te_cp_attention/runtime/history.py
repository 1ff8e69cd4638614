"""What a rank remembers of its calls on a group: how many there were, and how the last ended."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.utils.checkpoint import _StopRecomputationError

from .fingerprints import RankMismatchError
from .groups import Ranks

# Ranks that run out of memory on the same step do so within moments of each other.
SAME_FAILURE_WITHIN = timedelta(seconds=10)


@dataclass
class History:
    calls: int = 0  # Each is one exchange of fingerprints, so all ranks count alike.
    has_failed: bool = False  # The last call raised before it sent anything.
    stopped_at: list[int] | None = None  # It raised later: each group's collectives until then.


_histories: WeakKeyDictionary[object, WeakKeyDictionary[object, History]] = WeakKeyDictionary()


def history_of(ranks: Ranks) -> History:
    """A group of "a2a+p2p" may also serve alone, for some ranks only. So the pair is the key."""
    heads, keys = ranks.groups
    if heads not in _histories:
        _histories[heads] = WeakKeyDictionary()
    if keys not in _histories[heads]:
        _histories[heads][keys] = History()
    return _histories[heads][keys]


def _stop_key(collectives: int, rank: int) -> str:
    return f"te_cp_attention/stopped after {collectives}/{rank}"


def _collectives_of(group: Any) -> int:
    return group._get_sequence_number_for_group()


def _store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


@contextmanager
def noting_failure(ranks: Ranks) -> Iterator[None]:
    """Around a call's exchanges. A rank that stops among them may leave the others in the next.

    No collective can then reach them, so it says in each group's store how far it got.
    """
    try:
        yield
    except _StopRecomputationError:  # A checkpoint leaves TransformerEngine's call this way.
        raise
    except BaseException:
        history, groups = history_of(ranks), ranks.distinct_groups
        history.stopped_at = []
        with suppress(Exception):  # The store may have died with a rank. The first error counts.
            history.stopped_at = [_collectives_of(group) for group in groups]
            for group, collectives in zip(groups, history.stopped_at, strict=True):
                _store_of(group).set(_stop_key(collectives, group.rank()), "")
        raise


def require_in_step(history: History, ranks: Ranks) -> None:
    """After a call that stopped halfway, go on only if all ranks stopped at the same exchange."""
    if history.stopped_at is None:
        return
    try:
        for group, collectives in zip(ranks.distinct_groups, history.stopped_at, strict=True):
            keys = [_stop_key(collectives, rank) for rank in range(group.size())]
            _store_of(group).wait(keys, SAME_FAILURE_WITHIN)
    except (RuntimeError, ValueError) as error:
        raise RankMismatchError(
            "The context-parallel ranks disagree about this call: the one before raised "
            f"halfway on CP rank {ranks.rank}, as when memory runs out, but not at that point on "
            "all ranks. The others are still waiting for it, so restart the job."
        ) from error
    history.stopped_at = None
