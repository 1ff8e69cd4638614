"""Compare a call's fingerprint, of 64 bits, between all ranks.

Its exchange has one size whatever the call, so ranks that disagree still meet in it. The low 16
bits are a *tag*, for a number that only some ranks know. The others send 0, which matches any tag.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..host_values import unwatched
from ..rowops import runs_triton
from .groups import Ranks

Facts = dict[str, Any]  # Ranks compare the `repr` of each, and an error shows its `str`.
TAG_BITS = 16

# A device-side assertion shows at most 255 characters.
LATE_ERROR = (
    "The context-parallel ranks disagree about a call: its mask, layout, sizes or "
    "options, or which forward or backward it is. To see what differs, run again with "
    "TE_CP_CHECK_RANKS=1."
)


class RankMismatchError(RuntimeError):
    """The ranks of a context-parallel group were given different calls."""


def checksum_of(tensors: list[Tensor]) -> Tensor | None:
    """Of integers on a device, without reading them. It changes with their values and order."""
    if not tensors:
        return None
    values = torch.cat([x.flatten() for x in tensors]).long()
    places = torch.arange(len(values), device=values.device)
    return (values * (values * (2**31 - 1) + places)).sum()


def fingerprint_of(words: Iterable[str], number: int | None) -> int:
    digest = blake2b("\n".join(words).encode(), digest_size=8 - TAG_BITS // 8).digest()
    tag = 0 if number is None else 1 + number % (2**TAG_BITS - 1)
    return int.from_bytes(digest, "little", signed=True) << TAG_BITS | tag


def _all_match(found: Tensor) -> Tensor:
    hashes, tags = found >> TAG_BITS, found & (2**TAG_BITS - 1)
    return ((hashes == hashes[0]) & ((tags == 0) | (tags == tags.max()))).all()


def _post(
    fingerprint: int, ranks: Ranks, device: torch.device, checksum: Tensor | None
) -> tuple[Tensor, Any]:
    """Every rank's fingerprint, and the transfer that brings them.

    They arrive in a copy of the message, so torch's fake group, which moves nothing, agrees.
    """
    first, *others = ranks.distinct_groups
    both = torch.full((2, first.size()), fingerprint, dtype=torch.int64, device=device)
    message, arrived = (both if checksum is None else both + (checksum << TAG_BITS)).unbind()
    transfer = dist.all_to_all_single(arrived, message, group=first, async_op=True)
    # Under "a2a+p2p" each rank passes on all that it got. Its first kernel would have to wait for
    # the first group anyway.
    for group in others:
        transfer.wait()
        message, arrived = arrived.repeat(2, group.size())
        transfer = dist.all_to_all_single(arrived, message, group=group, async_op=True)
    return arrived, transfer


def compared_now(fingerprint: int, ranks: Ranks, device: torch.device) -> bool:
    """Whether all match. It waits for the other ranks."""
    with unwatched():
        found, transfer = _post(fingerprint, ranks, device, None)
        transfer.wait()
        return bool(_all_match(found))


class _Watch:
    """One GPU's stream for verdicts. All is made once, as a small step is bound by the host."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.judged = torch.cuda.Event()
        alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.alarm = alarm.numpy()  # The GPU sets it when fingerprints differ.
        self.all_match: Callable[[Tensor], Tensor] = _all_match
        if runs_triton(device) and not torch.version.hip:  # Otherwise there is only the assertion.
            from .verdict import verdict

            self.all_match = partial(verdict, alarm, TAG_BITS)

    def judge(self, found: Tensor, transfer: Any, compute: torch.cuda.Stream) -> None:
        torch.cuda.set_stream(self.stream)
        try:
            transfer.wait()
            torch._assert_async(self.all_match(found), LATE_ERROR)
            self.judged.record(self.stream)
        finally:
            torch.cuda.set_stream(compute)

    def raise_if_alarmed(self) -> None:
        if self.alarm[0]:
            raise RankMismatchError(LATE_ERROR)


_watch_of = cache(_Watch)


@contextmanager
def compared_in_background(
    fingerprint: int, ranks: Ranks, device: torch.device, checksum: Tensor | None
) -> Iterator[None]:
    """Neither the host nor the block's kernels wait for the other ranks. What follows does.

    The verdict has a stream of its own, as the block's transfers may never end if ranks disagree.
    Its assertion then stops the GPU, so no optimizer that is already queued can step.
    """
    with unwatched():
        watch, compute = _watch_of(device), torch.cuda.current_stream(device.index)
        watch.raise_if_alarmed()
        found, transfer = _post(fingerprint, ranks, device, checksum)
        watch.judge(found, transfer, compute)
    try:
        yield
    finally:
        try:
            watch.judged.wait(compute)  # Only now may the memory of `found` be reused.
        finally:  # If CUDA's calls are failing already, this says why.
            watch.raise_if_alarmed()
