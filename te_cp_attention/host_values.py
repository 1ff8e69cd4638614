"""Read small device tensors on the host once per microbatch, not once per layer."""

import reprlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from .arguments import MOST_FACTOR
from .capture import is_capturing

Value = TypeVar("Value")

_SMALL = 1 << 20  # elements
_BAD_FACTOR = f"holds NaN or inf, or is too large. Pass values of magnitude up to {MOST_FACTOR:g}."


@dataclass
class _Entry:
    versions: list[int]
    snapshots: list[Tensor]
    value: Any
    readers: set[int | None] = field(default_factory=set)
    watches: list[weakref.ref[Tensor]] = field(default_factory=list)


_entries: dict[tuple[Hashable, ...], _Entry] = {}


def unwatched() -> AbstractContextManager[Any]:
    """Hide a cached read from selective checkpointing, which expects a rerun to repeat it."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def _check_unchanged(tensors: Sequence[Tensor], snapshots: Sequence[Tensor]) -> None:
    """Collectives and `.data` write to a tensor without raising its version.

    Reading it again would make the host wait, so the device checks, and stops the run.
    """
    for x, snapshot in zip(tensors, snapshots, strict=True):
        torch._assert_async(
            (x == snapshot).all(),
            "cu_seqlens or a padding mask was overwritten without torch noticing (by a collective "
            "or through .data). Pass a new tensor for each microbatch, or fill it with copy_().",
        )


def uploaded(values: Tensor, device: torch.device | str) -> Tensor:
    """CPU `values` on `device`, such that `known_on_host` gets them back without waiting for it."""
    if torch.device(device).type == "cpu":
        return values
    with torch.inference_mode(False):  # Inference tensors have no version.
        x = values.pin_memory().to(device, non_blocking=True)
        vars(x)["uploaded_from"] = x._version, values.clone(), x.clone()
    return x


@contextmanager
def standing_in(values: Tensor, x: Tensor, fault: str) -> Iterator[None]:
    """Take `x` for an upload of `values` meanwhile. If it is none, the device stops the run."""
    copy = uploaded(values, x.device)
    torch._assert_async((x == copy).all(), fault)
    vars(x)["uploaded_from"] = x._version, values, copy
    try:
        yield
    finally:  # A collective may fill the same tensor with the next batch.
        vars(x).pop("uploaded_from", None)


def known_on_host(x: Tensor) -> Tensor:
    """The CPU values of an `uploaded` tensor that is unchanged. Any other is returned as it is."""
    version, values, snapshot = vars(x).get("uploaded_from", (None, x, x))
    if version is None or version != x._version:
        return x
    _check_unchanged([x], [snapshot])
    return values


def read_once(
    tensors: Sequence[Tensor], context: Hashable, read: Callable[[], Value], reader: int | None
) -> Value:
    """`read()`, remembered while these same device tensors live unchanged.

    `reader` identifies the layer. When a layer returns, the microbatch may be a new one. With None,
    a write that torch does not see goes unnoticed.
    """
    if is_capturing():
        raise RuntimeError(
            "Attention with cu_seqlens or a padding mask cannot be captured in a CUDA graph: every "
            "replay would use the document boundaries of the capture. Capture only dense, unpadded "
            "attention, or leave attention out of the graph."
        )
    if not all(map(_is_remembered, tensors)):
        return read()
    key, versions = (context, *map(id, tensors)), [x._version for x in tensors]
    distinct = list({id(x): x for x in tensors}.values())
    entry = _entries.get(key)
    if entry is None or entry.versions != versions:
        # The GPU idles once `read` has drained it, so copies come first, unless it may refuse
        # them for their size.
        early = [x.clone() if x.numel() <= _SMALL else None for x in distinct]
        value = read()
        copies = [
            x.clone() if copy is None else copy for x, copy in zip(distinct, early, strict=True)
        ]
        entry = _entries[key] = _Entry(versions, copies, value)
        # An id is reused once its tensor is freed.
        entry.watches = [weakref.ref(x, lambda _: _entries.pop(key, None)) for x in distinct]
    elif reader is not None and reader in entry.readers:
        _check_unchanged(distinct, entry.snapshots)
        entry.readers.clear()
    entry.readers.add(reader)
    return entry.value


@lru_cache(maxsize=256)
def _readers_of(*key: Hashable) -> set[int]:
    """The layers that relied on a passed test since the device last ran it. Empty until then."""
    return set()


def _identity(x: Tensor) -> Hashable:
    """It outlasts the `detach` with which a recompute gets its inputs, and keeps no memory."""
    place = x.storage_offset(), x.shape, x.stride(), x.dtype
    return StorageWeakRef(x.untyped_storage()), place, x._version


def _is_remembered(x: Tensor) -> bool:
    """A CPU tensor is read without a wait, and an inference tensor has no version."""
    return not x.is_cpu and not x.is_inference()


def holds(
    tensors: Sequence[Tensor],
    context: Hashable,
    test: Callable[[], Tensor],
    reader: int,
    fault: str,
) -> bool:
    """`test()`, a bool tensor. The host waits for it once for the same unchanged tensors.

    No copy is kept, so they may be large. Where a write may have gone unnoticed, the device runs
    the test again and stops the run with `fault`: in a CUDA graph, and when a layer returns.
    """
    if any(isinstance(x, FakeTensor) for x in tensors):  # as when a tool estimates memory
        return True
    readers: set[int] = set()
    if all(map(_is_remembered, tensors)):
        readers = _readers_of(context, *map(_identity, tensors))
    if is_capturing():
        torch._assert_async(test(), fault)
        return True
    if not readers and not test():
        return False
    if reader in readers:
        torch._assert_async(test(), fault)
        readers.clear()
    readers.add(reader)
    return True


def check_factors(name: str, x: Tensor) -> None:
    """A compiled graph leaves it to the device. A capture cannot read, but its warm-up did."""

    def is_within() -> Tensor:
        return (x.float().abs() <= MOST_FACTOR).all()

    if torch.compiler.is_compiling():
        torch._assert_async(is_within(), f"{name} {_BAD_FACTOR}")
        return
    with unwatched():
        if not is_capturing() and not read_once([x], name, lambda: bool(is_within()), None):
            raise ValueError(f"{name}={reprlib.repr(x.tolist())} {_BAD_FACTOR}")
