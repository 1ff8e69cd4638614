"""The opt-in check that turns ranks that disagree into an error, where they would hang."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch.distributed as dist

from ..arguments import optional_flag
from ..parallel.function import Job
from ..parallel.plan import Placement
from ..problem import Documents
from ..sharding import preview
from .boundaries import Sides
from .jobs import Gradients
from .layouts import Arranged
from .ranks import Ranks
from .settings import switch_is_on

Facts = dict[str, str]

PATH = "the call runs on"


class RankMismatchError(RuntimeError):
    """The ranks of a context-parallel group were given different calls."""


def _documents(documents: Documents) -> str:
    digest = blake2b(documents.fingerprint, digest_size=4).hexdigest()
    return f"lengths {preview(documents.lengths)} at {preview(documents.starts)} (hash {digest})"


def checks_ranks(check_ranks: bool | None) -> bool:
    """None follows the environment."""
    given = optional_flag("check_ranks", check_ranks)
    return switch_is_on("TE_CP_CHECK_RANKS") if given is None else given


def facts_of(
    arranged: Arranged, sides: Sides, placement: Placement, job: Job, gradients: Gradients
) -> Facts:
    """The documents are the caller's: with a bias they reach the plan only as a mask's values."""
    facts: dict[str, object] = {
        f"shape of {name}": None if x is None else tuple(x.shape)
        for name, x in arranged.operands._asdict().items()
    }
    facts |= arranged.settings._asdict()
    facts |= {
        PATH: "te_cp_attention",
        "documents of the queries": _documents(sides.queries),
        "documents of the keys": _documents(sides.keys),
        "dtype": job.scoring.traits.dtype,
        "needs gradients": gradients.wanted,
        "bias needs gradients": gradients.of_bias,
        "dtype of the bias": job.scoring.traits.bias_dtype,
        "strategy": job.plan.strategy,
        "compiled": not placement.save_moved,
        "link_gb_per_s": placement.link_gb_per_s,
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
