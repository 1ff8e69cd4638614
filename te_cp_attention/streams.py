"""Keep cached tables valid on every CUDA stream that attention runs on.

A table is written on the stream of its first call, and later calls find it in a cache. A call on
another stream must not read it before it is written, nor may its memory be reused under that call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .capture import is_capturing


@dataclass
class _Device:
    streams: dict[int, torch.cuda.Stream] = field(default_factory=dict)  # by their handles
    # For each stream, the latest write of each other one that it has not yet waited for.
    unseen: dict[int, dict[int, torch.cuda.Event]] = field(default_factory=dict)
    tables: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


@cache
def _device(index: int) -> _Device:
    return _Device()


def _current_handle(device: torch.device) -> int:
    """A stream that is new waits once for all that the others have queued."""
    known, handle = _device(device.index), torch._C._cuda_getCurrentRawStream(device.index)
    if handle not in known.streams:
        stream = torch.cuda.current_stream(device)
        known.unseen[handle] = {at: x.record_event() for at, x in list(known.streams.items())}
        known.streams[handle] = stream
        for table in list(known.tables.values()):
            table.record_stream(stream)
    return handle


def share_tables(tables: Sequence[Tensor], device: torch.device) -> None:
    """Call it once their writes are queued on the current stream, and keep these very tensors."""
    if device.type != "cuda":
        return
    known, handle = _device(device.index), _current_handle(device)
    known.tables.update({id(table): table for table in tables})
    for other, stream in list(known.streams.items()):
        if other != handle:
            known.unseen[other][handle] = known.streams[handle].record_event()
            for table in tables:
                table.record_stream(stream)


def wait_for_tables(device: torch.device) -> None:
    """The current stream waits, not the host. With one stream there is nothing to wait for."""
    # A capture cannot wait for outside work. It starts on an idle device, and keeps its tables.
    if device.type != "cuda" or is_capturing():
        return
    known, handle = _device(device.index), _current_handle(device)
    while known.unseen[handle]:
        known.streams[handle].wait_event(known.unseen[handle].popitem()[1])
