"""Copy an index to a device once, without making the host wait."""

import weakref

import torch
from torch import Tensor

from .capture import is_capturing, keep_for_replay, require_warm_up
from .host_values import unwatched
from .plan.runs import Ints
from .streams import share_tables, wait_for_tables

# CUDA copies this much from ordinary memory without waiting, and quicker than it is pinned.
_MOST_UNPINNED_BYTES = 64 << 10

_copies: dict[tuple[int, torch.device], tuple[Tensor, object]] = {}


def on_device(array: Ints, device: torch.device) -> Tensor:
    """The copy is kept for as long as `array` lives, which must not change."""
    key = id(array), device
    if key not in _copies:
        copy = torch.from_numpy(array.copy())
        if device.type == "cuda":
            require_warm_up()
            copy = copy.pin_memory() if array.nbytes > _MOST_UNPINNED_BYTES else copy
        copy = copy.to(device, non_blocking=True)
        share_tables([copy], device)
        _copies[key] = copy, weakref.ref(array, lambda _, forget=_copies.pop: forget(key, None))  # type: ignore[misc]
    return _copies[key][0]


def beside(x: Tensor, array: Ints) -> Tensor:
    """`on_device`, for torch's own operators: under any mode, on any stream, and in a capture."""
    with torch.inference_mode(False), unwatched():  # Training may save this copy later.
        copy = on_device(array, x.device)
    wait_for_tables(x.device)
    if is_capturing():
        keep_for_replay(array)
    return copy


def taken(x: Tensor, axis: int, index: Ints) -> Tensor:
    return x.index_select(axis, beside(x, index))
