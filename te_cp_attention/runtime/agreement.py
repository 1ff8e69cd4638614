"""Turn ranks that disagree into an error, where they would hang or mix up their data.

Each forward and backward first compares a fingerprint of its *facts*. `check_ranks` says how:

    None   A GPU compares in the background, so the error may come late. A CPU waits.
    True   Every rank waits, so the error is immediate and names the facts that differ. A refusal
           on one rank reaches the others too.
    False  Nothing is compared.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import optional_flag, switch
from . import fingerprints
from .fingerprints import Facts, RankMismatchError
from .groups import Ranks, name_of, ranks_named
from .history import history_of, noting_failure, require_in_step

Result = TypeVar("Result")

PATH = "the call runs on"
DIRECTION = "direction"
# Two facts are not hashed. Each rank words this one for its own shard.
_SHARD_ERROR = "error in its shard"
# A compiled rank knows only the number of the recompute, so this one goes into the tag.
_FIRST_RUN = "the number of the forward's first run"


class ShardError(ValueError):
    """Bad values in a rank's own shard, which the other ranks cannot see. It is sent to them.

    `device` is that of the call's queries.
    """

    def __init__(self, message: str, device: torch.device | None = None) -> None:
        super().__init__(message)
        self.device = device


def checks_ranks(check_ranks: bool | None) -> bool | None:
    """None follows the environment, and stays None if that says nothing."""
    given = optional_flag("check_ranks", check_ranks)
    is_set = given is None and os.environ.get("TE_CP_CHECK_RANKS", "").strip()
    return switch("TE_CP_CHECK_RANKS") if is_set else given


def backward_of(number: int, first_run: int | None = None) -> Facts:
    """The ranks agreed on all facts of that forward, so its number stands for them."""
    facts = {DIRECTION: "backward", "the forward's number": str(number)}
    return facts if first_run is None else facts | {_FIRST_RUN: str(first_run)}


def _fingerprint_of(facts: Facts) -> int:
    words = [repr(value) for name, value in facts.items() if name not in (_SHARD_ERROR, _FIRST_RUN)]
    first_run = int(facts[_FIRST_RUN]) if _FIRST_RUN in facts else None
    return fingerprints.fingerprint_of(words, first_run)


def _from_all_ranks(own: Facts, ranks: Ranks) -> list[Facts]:
    gathered = [{name: str(value) for name, value in own.items()}]
    for group in ranks.distinct_groups:
        parts: list[list[Facts]] = [[] for _ in range(dist.get_world_size(group))]
        dist.all_gather_object(parts, gathered, group=group)
        gathered = [facts for part in parts for facts in part]
    return gathered


def _difference(name: str, gathered: list[Facts]) -> str | None:
    holders: dict[str, list[int]] = {}
    for rank, facts in enumerate(gathered):
        holders.setdefault(facts.get(name, "none"), []).append(rank)
    values = "; ".join(f"{value} on CP ranks {ranks}" for value, ranks in holders.items())
    return f"  {name}: {values}" if len(holders) > 1 else None


def _mismatch(gathered: list[Facts]) -> RankMismatchError:
    # After an error, in another direction or on another path, the other facts say nothing more.
    first = "error", _SHARD_ERROR, DIRECTION, PATH
    decisive = [name for name in first if _difference(name, gathered)]
    names = decisive[:1] or dict.fromkeys(name for facts in gathered for name in facts)
    lines = [_difference(name, gathered) for name in names]
    return RankMismatchError(
        "The context-parallel ranks disagree about this call:\n"
        + "\n".join(filter(None, lines))
        + "\nEvery rank needs the same settings, shapes and global cu_seqlens, and must run the "
        "same forwards and backwards in the same order."
    )


def _device_for_waiting(ranks: Ranks) -> torch.device:
    """The group alone decides, since a rank that refused its arguments has no tensors."""
    types = [device.type for device in ranks.distinct_groups[0]._device_types]
    return torch.device("cuda" if types == ["cuda"] else "cpu")


@contextmanager
def _comparing(
    ranks: Ranks, facts: Facts, device: torch.device | None, checksum: Tensor | None = None
) -> Iterator[int]:
    """Only with a GPU for `device` does the block start before the comparison is over."""
    history = history_of(ranks)
    require_in_step(history, ranks)
    if history.has_failed:
        facts = facts | {"the call before": "raised an error"}
    history.calls, history.has_failed = history.calls + 1, False
    fingerprint = _fingerprint_of(facts)
    comparison: AbstractContextManager[None] = nullcontext()
    if device is not None and device.type == "cuda":
        comparison = fingerprints.compared_in_background(fingerprint, ranks, device, checksum)
    elif not fingerprints.compared_now(fingerprint, ranks, device or _device_for_waiting(ranks)):
        raise _mismatch(_from_all_ranks(facts, ranks))
    with comparison:
        yield history.calls


def compare_now(ranks: Ranks, facts: Facts) -> None:
    with _comparing(ranks, facts, None):
        pass


@contextmanager
def agreement(
    ranks: Ranks,
    check_ranks: bool | None,
    facts: Facts,
    device: torch.device,
    checksum: Tensor | None = None,
) -> Iterator[int]:
    """Goes around all that one forward or backward sends, and gives that call's number.

    `checksum` is an int64 on a GPU, and stands for facts that the host would have to wait for.
    """
    with (
        _comparing(ranks, facts, None if check_ranks else device, checksum) as number,
        noting_failure(ranks),
    ):
        yield number


def is_checked(ranks: Ranks, check_ranks: bool | None) -> bool:
    return ranks.size > 1 and check_ranks is not False


def compared(
    ranks: Ranks, check_ranks: bool | None, facts: Facts, device: torch.device
) -> AbstractContextManager[int | None]:
    """`agreement`, if this call has one."""
    if not is_checked(ranks, check_ranks):
        return nullcontext()
    return agreement(ranks, check_ranks, facts, device)


def _share(error: Exception, ranks: Ranks, check_ranks: bool | None) -> None:
    """If it is sent, the error takes the place of this rank's facts, where the others look."""
    if isinstance(error, RankMismatchError) or not is_checked(ranks, check_ranks):
        return
    if isinstance(error, ShardError):
        with _comparing(ranks, {_SHARD_ERROR: str(error)}, None if check_ranks else error.device):
            pass
    elif check_ranks:
        compare_now(ranks, {"error": f"{type(error).__name__}: {error}"})
    else:
        # All ranks normally refuse together, so nothing is sent. One that did so alone, and goes
        # on to its next batch, is found out by that call.
        history_of(ranks).has_failed = True


@contextmanager
def sharing_errors(ranks: Ranks, check_ranks: bool | None) -> Iterator[None]:
    """For checks that come before an `agreement`. It sends nothing unless the block raises."""
    try:
        yield
    except Exception as error:
        _share(error, ranks, check_ranks)
        raise


def _share_while_tracing(groups: str, check_ranks: bool | None) -> None:
    """The other ranks may be waiting to compare, and this one will have no graph to run."""
    error = ValueError("its arguments were refused. Run it without torch.compile to see why.")
    _share(error, ranks_named(groups), check_ranks)


# `torch.compiler.assume_constant_result`, without importing the compiler along with this package.
vars(_share_while_tracing)["_dynamo_marked_constant"] = True


def sharing_refusals(
    checks: Callable[[], Result], ranks: Ranks, check_ranks: bool | None
) -> Result:
    """`sharing_errors` around `checks()`, in a form that the compiler can trace."""
    try:
        return checks()
    except Exception as error:
        if torch.compiler.is_compiling():
            _share_while_tracing(name_of(ranks), check_ranks)
        else:
            _share(error, ranks, check_ranks)
        raise
