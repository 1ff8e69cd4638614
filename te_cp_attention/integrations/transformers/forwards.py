"""What a model's layers cannot be relied on to hand down: its group, and its call's arguments."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...config import Config
from ...mask import Mask
from ...partition import Partition
from ...runtime.agreement import (
    PATH,
    checks_ranks,
    compare_now,
    sharing_errors,
)
from ...runtime.groups import ranks_of
from .batches import Batch
from .graphs import Edge
from .markers import Documents

NAME = "te_cp"
MARK = "_te_cp_group"  # on the decoder's modules and the models around it, while CP is on
SEAM = (
    "_te_cp_seam"  # on a model that a trainer's step shards from the inside: what takes its calls
)
MIXER = "_te_cp_recurs"  # on a class of mixers that we run: whether it has a recurrence


class Role(Enum):
    DECODER = 0
    EMBEDDER = 1  # the model around it that puts pictures among the tokens
    TEXT_HEAD = 2  # a model around it, where none is an embedder
    OTHER = 3


@dataclass(frozen=True)
class Mark:
    group: dist.ProcessGroup
    layout: str
    role: Role
    number: Tensor  # the module's place in the model, by which ranks tell their layers apart
    own_loss: str  # why the head cannot make its loss from shards

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self  # A process group cannot be copied, and a model's copy runs on the same ranks.


def mark_of(module: Any) -> Mark | None:
    return getattr(module, MARK, None)


def group_of(module: Any) -> dist.ProcessGroup | None:
    mark = mark_of(module)
    return None if mark is None else mark.group


def is_mixer(module: Any) -> bool:
    """By its class, since a wrapper may hand on the attributes of the module inside it."""
    return hasattr(type(module), MIXER)


def _from_any_layer(change: Callable[..., None], *arguments: Any) -> None:
    """The compiler otherwise lets a checkpointed layer change nothing outside itself."""
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            change, *arguments
        )
    else:
        change(*arguments)


class Tally:
    """The calls of attention and of mixers in one forward."""

    def __init__(self) -> None:
        self.calls, self.is_traced = 0, False

    def add(self) -> None:
        """Compiled layers do not count: each would be compiled again for its own number."""
        if torch.compiler.is_compiling():
            _from_any_layer(self._stop)
        else:
            self.calls += 1

    def _stop(self) -> None:
        self.is_traced = True


@dataclass(eq=False)
class Forward:
    """One running call of a model. A head's call encloses its decoder's."""

    given: dict[str, Any]  # the arguments by name
    outer: "Forward | None"
    tally: Tally
    has_gradients: bool  # when it began. A reentrant checkpoint turns them off inside.
    batch: Batch | None = None  # under CP, from the gather of a model around the decoder
    is_whole: bool = False  # That model runs on whole rows.
    source: Batch | Documents | None = None  # of the masks, once the decoder has been called
    mask: Tensor | None = None  # without CP: the 2-D one that it got, which may number documents
    has_known_keys: bool = False  # Its arguments, or an outer call's, have been checked.

    def outwards(self) -> list["Forward"]:
        return [self, *(self.outer.outwards() if self.outer else ())]


@dataclass(eq=False)
class Mixing:
    """One running call of a mixer, whose convolution and recurrence get no mask from it."""

    name: str
    part: Mask | Partition
    is_flat: bool  # The rows differ, so they run end to end as one pack.
    keywords: tuple[str, ...]  # of its call. It hands them on to those functions.
    convolutions: int = 0  # that have run
    recurrences: int = 0


class Noted(NamedTuple):
    """A loss whose values on the ranks sum to the whole, as it was when that was known."""

    loss: Tensor
    state: object  # what shows a change in place, or None where only `value` can
    value: Tensor
    edge: Edge | None  # None in a compiled graph


class _Thread(threading.local):
    """The compiler cannot trace a ContextVar."""

    def __init__(self) -> None:
        # Not defaults of the class: the compiler would see the first assignment as a change.
        self.forward: Forward | None = None
        self.defers_routers = False
        self.losses: list[Noted] | None = None
        self.pack: tuple[int, int] | None = None
        self.batch: Batch | None = None
        # In a list, since torch 2.13 loses an assignment to this object that outlasts a graph.
        self.mixing: list[Mixing | None] = [None]


_thread = _Thread()


def current() -> Forward | None:
    return _thread.forward


def defers_routers() -> bool:
    return _thread.defers_routers


@contextmanager
def deferring_routers() -> Iterator[None]:
    """For a caller that has made the head's router loss zero, and adds the whole one itself."""
    _thread.defers_routers = True
    try:
        yield
    finally:
        _thread.defers_routers = False


@contextmanager
def noting_losses() -> Iterator[list[Noted]]:
    """Each result of a head's `loss_function` meanwhile, and each loss that has been checked."""
    outer = _thread.losses
    _thread.losses = losses = [] if outer is None else outer
    try:
        yield losses
    finally:
        _thread.losses = outer


def note_loss(noted: Noted) -> None:
    if _thread.losses is not None:
        _thread.losses.append(noted)


def expected_pack() -> tuple[int, int] | None:
    return _thread.pack


@contextmanager
def expecting_pack(shape: tuple[int, int] | None) -> Iterator[None]:
    """For a trainer whose batch of that shape packs documents."""
    outer, _thread.pack = _thread.pack, shape
    try:
        yield
    finally:
        _thread.pack = outer


def known_batch() -> Batch | None:
    return _thread.batch


@contextmanager
def knowing(batch: Batch) -> Iterator[None]:
    """For a trainer's call on shards that it has just cut, so that no rank needs to read them."""
    outer, _thread.batch = _thread.batch, batch
    try:
        yield
    finally:
        _thread.batch = outer


def running_mixer() -> Mixing | None:
    return _thread.mixing[0]


def _set_mixing(call: Mixing | None) -> None:
    _thread.mixing[0] = call


@contextmanager
def mixing(call: Mixing) -> Iterator[None]:
    _from_any_layer(_set_mixing, call)
    try:
        yield
    finally:
        _from_any_layer(_set_mixing, None)


@contextmanager
def apart() -> Iterator[None]:
    """For a call on shards inside one on whole rows, whose arguments do not describe it."""
    outer, _thread.forward = current(), None
    try:
        yield
    finally:
        _thread.forward = outer


def running() -> list[Forward]:
    forward = current()
    return forward.outwards() if forward else []


@contextmanager
def entering(given: dict[str, Any], group: dist.ProcessGroup | None) -> Iterator[Forward]:
    """With `check_ranks=True`, an error anywhere in the call reaches the other ranks."""
    outer = current()
    forward = Forward(given, outer, outer.tally if outer else Tally(), torch.is_grad_enabled())
    if outer and group is not None:
        forward.batch, forward.is_whole, forward.source = outer.batch, outer.is_whole, outer.source
    _thread.forward = forward
    try:
        yield forward
    except Exception:
        with sharing_errors(ranks_of(group), _checks_ranks(group)):
            raise
    finally:
        _thread.forward = outer
    with comparing(group, "the end of the forward"):  # Where they learn of a late error.
        pass


def registered() -> Config:
    """The settings of the latest `register`."""
    from transformers import AttentionInterface

    return AttentionInterface()[NAME].args[0]


def _checks_ranks(group: dist.ProcessGroup | None) -> bool | None:
    return group is not None and checks_ranks(registered().check_ranks)


@contextmanager
def comparing(group: dist.ProcessGroup | None, step: str) -> Iterator[dict[str, Any]]:
    """Goes before each collective. Without `check_ranks=True` it sends nothing."""
    facts: dict[str, Any] = {PATH: f"transformers, at {step}"}
    if not _checks_ranks(group):
        yield facts
        return
    with sharing_errors(ranks_of(group), True):
        yield facts
    compare_now(ranks_of(group), {name: str(x) for name, x in facts.items()})
