"""Row indices, built on the host and copied to a device at most once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from .capture import require_warm_up

Ints = NDArray[np.signedinteger]

_DTYPES = {4: torch.int32, 8: torch.int64}
# Kept, because fresh pages take longer than the arithmetic of planning a pack.
_RAMP = np.arange(1 << 18, dtype=np.int32)


def exclusive_sum(lengths: Ints) -> Ints:
    """`[0, l0, l0 + l1, ...]`, one entry longer than `lengths`."""
    totals = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=totals[1:], dtype=np.int64)
    return totals


def expand_runs(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `arange(start, start + length)` over all runs, in C order."""
    starts, lengths = starts.ravel(), lengths.ravel()
    totals = exclusive_sum(lengths)
    index = np.repeat((starts - totals[:-1]).astype(np.int32), lengths)
    count = len(index)
    index += _RAMP[:count] if count <= len(_RAMP) else np.arange(count, dtype=np.int32)
    return index


class DeviceArray:
    """A host array and its copies on devices. The copy does not make the host wait."""

    def __init__(self, host: Ints) -> None:
        self.host = host
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        copy = self._copies.get(device)
        if copy is None:
            is_gpu, dtype = device.type == "cuda", _DTYPES[self.host.itemsize]
            if is_gpu:
                require_warm_up()
            with no_dispatch():  # A tape would repeat the allocation, and not what NumPy writes.
                copy = torch.empty(self.host.shape, dtype=dtype, device="cpu", pin_memory=is_gpu)
                copy.numpy()[...] = self.host
                copy = self._copies[device] = copy.to(device, non_blocking=True)
        return copy


@dataclass(frozen=True, eq=False)
class Rows:
    """A selection along the token axis, in `copies` equal parts that are taken as a batch.

    The rows are those of `index` if it is given, and else ranges like `start:stop`, `step` apart.
    """

    start: int
    stop: int
    index: DeviceArray | None = None
    copies: int = 1
    step: int = 0

    @staticmethod
    def of(index: Ints) -> "Rows":
        """A range where possible, because a range is a view and an index is a copy."""
        if len(index) == 0:
            return Rows(0, 0)
        first, count = int(index[0]), len(index)
        if index[-1] == first + count - 1 and (np.diff(index) == 1).all():
            return Rows(first, first + count)
        return Rows(0, count, DeviceArray(index.astype(np.int32, copy=False)))

    def as_batch(self, copies: int) -> "Rows":
        """The same rows in equal parts: as ranges, if they ascend and are equally spaced."""
        index, length = self.host, len(self) // copies
        first, step = int(index[0]), int(index[length] - index[0])
        ranges = Rows(first, first + length, None, copies, step)
        if step >= length and np.array_equal(ranges.host, index):
            return ranges
        return Rows(0, length, self.index, copies)

    def __len__(self) -> int:
        return (self.stop - self.start) * self.copies

    def is_all_of(self, count: int) -> bool:
        """Of a tensor with `count` rows, in order."""
        return self.index is None and self.stop * self.copies == count and self.start == 0

    @property
    def host(self) -> Ints:
        if self.index is not None:
            return self.index.host
        return (
            self.step * np.arange(self.copies)[:, None] + np.arange(self.start, self.stop)
        ).ravel()

    @cached_property
    def transposed(self) -> tuple[DeviceArray, DeviceArray | None]:
        """The distinct rows, and for each the places where it is selected, padded with -1.

        Summing through this table needs no atomics, so the order of the sum is fixed. An ascending
        index needs no table.
        """
        index = self.host
        if self.index is not None and (index[1:] > index[:-1]).all():
            return self.index, None
        places = np.argsort(index, kind="stable")
        counts = np.bincount(index)
        distinct = np.flatnonzero(counts)
        counts = counts[distinct]
        width = int(counts.max())
        table = np.full(len(distinct) * width, -1, np.int32)
        table[expand_runs(np.arange(len(distinct)) * width, counts)] = places
        return DeviceArray(distinct.astype(np.int32)), DeviceArray(table.reshape(-1, width))


class HeadSplit(NamedTuple):
    """Each head, `repeat` times, then zeros, dealt to `ranks` ranks in blocks of `slots`."""

    heads: int
    repeat: int
    ranks: int
    slots: int

    @property
    def is_exact(self) -> bool:
        return self.heads == self.ranks * self.slots
