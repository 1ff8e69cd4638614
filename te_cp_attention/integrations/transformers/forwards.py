"""What a model's layers cannot be relied on to hand down: its group, and its call's arguments."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...config import Config
from ...runtime.agreement import (
    PATH,
    Facts,
    RankMismatchError,
    agreement,
    checks_ranks,
    sharing_errors,
)
from ...runtime.groups import ranks_of
from .batches import Batch

NAME = "te_cp"
MARK = "_te_cp_group"  # on each module of a model that has CP on


@dataclass(frozen=True)
class Mark:
    group: dist.ProcessGroup
    layout: str

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self  # A process group cannot be copied, and a model's copy runs on the same ranks.


def group_of(module: Any) -> dist.ProcessGroup | None:
    mark = vars(module).get(MARK)
    return None if mark is None else mark.group


@dataclass(eq=False)
class Forward:
    """One running call of a model. A head's call encloses its decoder's."""

    given: dict[str, Any]  # the arguments by name
    outer: "Forward | None"
    batch: Batch | None = None  # under CP, from the decoder's gather
    attention_calls: int = 0
    loss: tuple[Tensor, int] | None = None  # from the head's `loss_function`, and its version

    def outwards(self) -> list["Forward"]:
        return [self, *(self.outer.outwards() if self.outer else ())]


CURRENT: ContextVar[Forward | None] = ContextVar("te_cp_forward", default=None)


def running() -> list[Forward]:
    forward = CURRENT.get()
    return forward.outwards() if forward else []


@contextmanager
def entering(given: dict[str, Any], group: dist.ProcessGroup | None) -> Iterator[Forward]:
    """With `check_ranks`, an error anywhere in the call reaches the other ranks."""
    outer = CURRENT.get()
    forward = Forward(given, outer, outer.batch if outer and group is not None else None)
    CURRENT.set(forward)
    try:
        yield forward
    except RankMismatchError:
        raise  # They know already.
    except Exception:
        with sharing_errors(ranks_of(group), _checks_ranks(group)):
            raise
    finally:
        CURRENT.set(outer)
    with comparing(group, "the end of the forward"):  # Where they learn of a late error.
        pass


def registered() -> Config:
    """The settings of the latest `register`."""
    from transformers import AttentionInterface

    return AttentionInterface()[NAME].args[0]


def _checks_ranks(group: dist.ProcessGroup | None) -> bool:
    return group is not None and checks_ranks(registered().check_ranks)


@contextmanager
def comparing(group: dist.ProcessGroup | None, step: str) -> Iterator[Facts]:
    """Goes before each collective. Without `check_ranks` it sends nothing."""
    check: AbstractContextManager[Facts] = (
        agreement(ranks_of(group)) if _checks_ranks(group) else nullcontext({})
    )
    with check as facts:
        facts[PATH] = f"transformers, at {step}"
        yield facts
