"""The opt-in check that turns ranks that disagree into an error, where they would hang."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..arguments import optional_flag, switch
from ..mask import Contents
from ..offsets import preview
from .groups import Ranks, name_of, ranks_named
from .jobs import Job, Order

Result = TypeVar("Result")
Facts = dict[str, str]

PATH = "the call runs on"


class RankMismatchError(RuntimeError):
    """The ranks of a context-parallel group were given different calls."""


def checks_ranks(check_ranks: bool | None) -> bool:
    """None follows the environment."""
    given = optional_flag("check_ranks", check_ranks)
    return switch("TE_CP_CHECK_RANKS") if given is None else given


def _digest(content: bytes) -> str:
    return f"hash {blake2b(content, digest_size=4).hexdigest()}"


def _mask_in_words(content: bytes) -> str:
    x = Contents.of(content).slices
    window = (x.k1 - x.q1 - x.lo).max(initial=0), (x.hi - x.k1 + x.q1).max(initial=0)
    lengths = f"lengths {preview(x.q1 - x.q0)} at {preview(x.q0)}"
    return (
        f"{lengths}, seeing up to {window[0]} keys back and {window[1]} ahead ({_digest(content)})"
    )


def facts_of(order: Order, job: Job, inputs: Any) -> Facts:
    """All that shapes a plan, and all else that ranks must agree on for the result to be right."""
    facts: dict[str, object] = {
        f"shape of {name}": None if x is None else tuple(x.shape)
        for name, x in zip(inputs._fields[:7], inputs, strict=False)
    }
    local = "groups", "tracker", "is_traced", "switches"
    facts |= {name: x for name, x in order.options._asdict().items() if name not in local}
    facts |= {
        PATH: "te_cp_attention",
        "mask": _mask_in_words(order.mask),
        "hash of the padding": int(inputs.mask[0]),
        "layout": order.layout if isinstance(order.layout, str) else _digest(order.layout),
        "dtype": order.dtype,
        "dtype of the bias": order.bias_dtype,
        "strategy": job.program.strategy,
        "link_gb_per_s": order.placement.link_gb_per_s,
    }
    return {name: str(value) for name, value in facts.items()}


def _from_all_ranks(own: Facts, ranks: Ranks) -> list[Facts]:
    gathered = [own]
    for group in dict.fromkeys(ranks.groups):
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


def _shared_names(gathered: list[Facts]) -> list[str]:
    """Ranks on different paths record different facts, and then the path is all that matters."""
    names = [name for name in gathered[0] if all(name in facts for facts in gathered)]
    return names if all(len(facts) == len(names) for facts in gathered) else [PATH]


@contextmanager
def agreement(ranks: Ranks) -> Iterator[Facts]:
    """Compare the facts that the block records, or the error that it raises, between ranks."""
    facts: Facts = {}
    failure = None
    try:
        yield facts
    except Exception as error:
        failure, facts = error, {"error": f"{type(error).__name__}: {error}"}
    gathered = _from_all_ranks(facts, ranks)
    names = ["error"] if any("error" in each for each in gathered) else _shared_names(gathered)
    differences = [line for name in names if (line := _difference(name, gathered))]
    if differences:
        raise RankMismatchError(
            "The context-parallel ranks disagree about this attention call:\n"
            + "\n".join(differences)
            + "\nEvery rank needs the same settings, shapes and global cu_seqlens."
        ) from failure
    if failure is not None:
        raise failure


@contextmanager
def sharing_errors(ranks: Ranks, check_ranks: bool) -> Iterator[None]:
    """For checks that come before an `agreement`. It sends nothing unless the block raises.

    The error then takes the place of this rank's facts, so the others learn of it there.
    """
    try:
        yield
    except Exception:
        if not check_ranks or ranks.size == 1:
            raise
        with agreement(ranks):
            raise


def _share_while_tracing(groups: str) -> None:
    """The other ranks are waiting to compare, and this one will have no graph to run."""
    with agreement(ranks_named(groups)):
        raise ValueError("its arguments were refused. Run it without torch.compile to see why.")


# `torch.compiler.assume_constant_result`, without importing the compiler along with this package.
vars(_share_while_tracing)["_dynamo_marked_constant"] = True


def sharing_refusals(checks: Callable[[], Result], ranks: Ranks, check_ranks: bool) -> Result:
    """`sharing_errors` around `checks()`, in a form that the compiler can trace."""
    try:
        return checks()
    except Exception:
        if check_ranks and ranks.size > 1 and torch.compiler.is_compiling():
            _share_while_tracing(name_of(ranks))
        elif check_ranks and ranks.size > 1:
            with agreement(ranks):
                raise
        raise
