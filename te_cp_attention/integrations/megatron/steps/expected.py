"""Tell the slicer and the layers what a script's offsets on the GPU hold, without reading them.

Those that `moves` has followed are known. But a collective may write over them without raising
their version, so the first ones are read back all the same, and the device compares the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from te_cp_attention.capture import is_capturing
from te_cp_attention.host_values import known_on_host, standing_in, unwatched
from te_cp_attention.integrations.megatron.steps.moves import Moves
from te_cp_attention.plan.runs import Ints

COMPARED_ON_HOST = 8  # microbatches
_FAULT = (
    "cu_seqlens was overwritten on the GPU without torch noticing (by a collective or through "
    ".data). Receive into a new tensor, or set cp_attention.plan_ahead to false."
)


class Arrival(NamedTuple):
    """How a model is given a pack's offsets."""

    size: int  # of its CP group
    rank: int
    has_padded: bool  # whether `cu_seqlens_q_padded` is set
    has_real: bool  # whether `cu_seqlens_q` is another tensor than that


@dataclass
class Record:
    """What one forward step function has given one chunk so far."""

    arrival: Arrival | None = None
    followed: int = 0  # microbatches
    was_overwritten: bool = False


@dataclass
class Microbatch:
    record: Record
    moves: Moves
    stand_ins: ExitStack
    stored: Ints | None = None  # the offsets that have reached the model


_current: list[Microbatch] = []


@contextmanager
def microbatch_of(model: Module, record: Record, may_follow: bool) -> Iterator[Microbatch]:
    """Moves are followed until a slicer or the model is called, if that has had offsets before."""
    with ExitStack() as scope:
        _current[:] = [microbatch := Microbatch(record, Moves(), scope)]
        scope.callback(_current.clear)
        if may_follow and record.arrival and not record.was_overwritten:
            scope.callback(microbatch.moves.__enter__().leave)
            scope.enter_context(model.register_forward_pre_hook(microbatch.moves.leave))
        yield microbatch


def _is_comparable(x: Any) -> bool:
    """An inference tensor has no version. What is no tensor of integers, the layers refuse."""
    is_integer = isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)
    return is_integer and not x.is_inference() and not is_capturing()


def _values_of(x: Tensor, record: Record, moves: Moves) -> Tensor:
    if (followed := moves.values_of(x)) is None:
        return x.cpu()
    if record.followed >= COMPARED_ON_HOST and not record.was_overwritten:
        return followed
    read = x.cpu()
    record.was_overwritten |= not read.equal(followed)
    return read


@torch._disable_dynamo
def recognize(x: Any) -> Tensor | None:
    """The values of these offsets, which `known_on_host` then has until the forward step ends."""
    if not _current or not _is_comparable(x):
        return None
    (now,) = _current
    now.moves.leave()  # The batch has arrived, and following slows every torch call.
    with unwatched():
        if not (values := known_on_host(x)).is_cpu:
            values = _values_of(x, now.record, now.moves)
            now.stand_ins.enter_context(standing_in(values, x, _FAULT))
    return values


@torch._disable_dynamo
def recognize_all(params: Any, place: tuple[int, int]) -> None:
    """For the `PackedSeqParams` that reach a model on this size and rank of CP."""
    if not _current or getattr(params, "qkv_format", None) != "thd":
        return
    (now,), real, padded = _current, params.cu_seqlens_q, params.cu_seqlens_q_padded
    given = {id(x): x for x in (real, padded, params.cu_seqlens_kv, params.cu_seqlens_kv_padded)}
    values = {key: recognize(x) for key, x in given.items()}
    stored = real if padded is None else padded
    if (on_host := values[id(stored)]) is not None:
        now.stored = on_host.numpy()
        now.record.followed += now.moves.values_of(stored) is not None
    now.record.arrival = Arrival(*place, padded is not None, real is not stored)
