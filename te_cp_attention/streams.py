"""Keep cached tables valid on every CUDA stream that attention runs on.

A table is written on the stream of its first call, and later calls find it in a cache. A call on
another stream must not read it before it is written, nor may its memory be reused under that call.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .capture import is_capturing


@dataclass
class _Reader:
    stream: torch.cuda.Stream
    # For each other stream, its latest write that this one has not yet waited for.
    unseen: dict[int, torch.cuda.Event]


@dataclass
class _Device:
    readers: dict[int, _Reader] = field(default_factory=dict)  # by the stream's handle
    latest_writes: dict[int, torch.cuda.Event] = field(default_factory=dict)
    tables: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


@cache
def _device(index: int) -> _Device:
    return _Device()


def share_tables(tables: Iterable[Tensor], device: torch.device) -> None:
    """Call it once their writes are queued on the current stream, and keep these very tensors."""
    if device.type != "cuda":
        return
    known, stream = _device(device.index), torch.cuda.current_stream(device)
    written = known.latest_writes[stream.cuda_stream] = stream.record_event()
    others = [x for handle, x in list(known.readers.items()) if handle != stream.cuda_stream]
    for reader in others:
        reader.unseen[stream.cuda_stream] = written
    for table in tables:
        known.tables[id(table)] = table
        for reader in others:
            table.record_stream(reader.stream)


def wait_for_tables(device: torch.device) -> None:
    """The current stream waits, not the host. With one stream there is nothing to wait for."""
    if device.type != "cuda":
        return
    known, handle = _device(device.index), torch._C._cuda_getCurrentRawStream(device.index)
    reader = known.readers.get(handle)
    # A capture cannot wait for outside work. It starts on an idle device, and keeps its tables.
    if (reader is not None and not reader.unseen) or is_capturing():
        return
    if reader is None:
        stream = torch.cuda.current_stream(device)
        reader = known.readers[handle] = _Reader(stream, dict(known.latest_writes))
        for table in list(known.tables.values()):
            table.record_stream(stream)
    while reader.unseen:
        reader.stream.wait_event(reader.unseen.popitem()[1])
