"""Let the offsets that a batch had on the CPU stand in for those that the script put on the GPU.

Only their order says that the two belong together, and a script may change offsets on the way. So
the first ones are read back and compared. If all of those matched, the device compares the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.capture import is_capturing
from te_cp_attention.host_values import known_on_host, standing_in, unwatched
from te_cp_attention.integrations.megatron.steps.packs import Pack

COMPARED_ON_HOST = 8  # microbatches
_FAULT = (
    "The model's cu_seqlens are not those that the data iterator gave, though in the first "
    "microbatches they were. Change offsets in the data set, or set cp_attention.plan_ahead to "
    "false."
)


class Arrival(NamedTuple):
    """How a model is given a pack's offsets."""

    size: int  # of its CP group
    rank: int
    has_padded: bool  # whether `cu_seqlens_q_padded` is set
    has_real: bool  # whether `cu_seqlens_q` is another tensor than that


@dataclass
class Record:
    """What one forward step function has done with offsets so far."""

    matches: int = 0
    has_differed: bool = False
    arrival: Arrival | None = None


class _Expectation(NamedTuple):
    pack: Pack
    record: Record
    stand_ins: ExitStack
    may_trust: bool
    given: list[tuple[Tensor, int]]  # the batch's offsets on the CPU, with their versions then

    def is_trusted(self, x: Tensor) -> bool:
        """A tensor that was written in place may be one that the script changes only at times."""
        is_unchanged = not x._version and all(each._version == then for each, then in self.given)
        return self.may_trust and self.record.matches >= COMPARED_ON_HOST and is_unchanged


_latest: list[_Expectation] = []


@contextmanager
def expecting(pack: Pack | None, record: Record, may_trust: bool) -> Iterator[None]:
    with ExitStack() as stand_ins:
        _latest[:] = [] if pack is None else [_Expectation(pack, record, stand_ins, may_trust, [])]
        try:
            yield
        finally:
            _latest.clear()


def watch(offsets: list[Tensor]) -> None:
    """As their batch leaves the iterator."""
    if _latest:
        _latest[0].given.extend((x, x._version) for x in offsets if not x.is_inference())


def _is_comparable(x: Any) -> bool:
    """An inference tensor has no version. What is no tensor of integers, the layers refuse."""
    is_integer = isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)
    return is_integer and not x.is_inference() and not is_capturing()


@torch._disable_dynamo
def recognize(x: Any, is_real: bool = False) -> None:
    """`x` should hold the stored offsets of the expected pack, or else the real ones."""
    if not _latest or not _is_comparable(x):
        return
    pack, record, stand_ins, *_ = _latest[0]
    offsets = pack.real if is_real else pack.stored
    if record.has_differed or x.numel() != len(offsets):
        record.has_differed = True
        return
    with unwatched():
        values = known_on_host(x)
        if not values.is_cpu:
            is_trusted = _latest[0].is_trusted(x)
            values = torch.tensor(offsets, device="cpu").view(x.shape) if is_trusted else x.cpu()
            stand_ins.enter_context(standing_in(values.to(x.dtype), x, _FAULT))
        record.has_differed = not np.array_equal(values.numpy().ravel(), offsets)


@torch._disable_dynamo
def recognize_all(params: Any, place: tuple[int, int]) -> None:
    """For the `PackedSeqParams` that reach a model on this size and rank of CP."""
    if not _latest or getattr(params, "qkv_format", None) != "thd":
        return
    queries, keys = (
        (getattr(params, name), getattr(params, f"{name}_padded"))
        for name in ("cu_seqlens_q", "cu_seqlens_kv")
    )
    roles: dict[int, tuple[Any, bool]] = {}
    for real, padded in queries, keys:
        roles |= {id(real): (real, padded is not None), id(padded): (padded, False)}
    for x, is_real in roles.values():
        recognize(x, is_real)
    (real, padded), record = queries, _latest[0].record
    record.matches += _is_comparable(real)
    record.arrival = Arrival(*place, padded is not None, roles[id(real)][1])
