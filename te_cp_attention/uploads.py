"""Copy an index to a device once, without making the host wait."""

import math
import weakref
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from .capture import is_capturing, keep_for_replay, require_warm_up
from .host_values import unwatched
from .plan.runs import Ints
from .streams import share_tables, wait_for_tables

_DTYPES = {4: torch.int32, 8: torch.int64}
_copies: dict[tuple[int, torch.device], tuple[Tensor, Tensor, object]] = {}


def upload(arrays: Iterable[Ints], device: torch.device) -> None:
    """The new ones, which have one dtype, in one transfer. Each transfer is dear to the host."""
    new = list({id(x): x for x in arrays if (id(x), device) not in _copies}.values())
    if not new:
        return
    if is_gpu := device.type == "cuda":
        require_warm_up()
    starts = [0, *accumulate(x.size + -x.size % 4 for x in new)]  # Each is aligned to 16 bytes.
    (dtype,) = {_DTYPES[x.itemsize] for x in new}
    staged = torch.empty(starts[-1], dtype=dtype, device="cpu", pin_memory=is_gpu)
    values = staged.numpy()
    for x, start in zip(new, starts, strict=False):
        values[start : start + x.size] = x.ravel()
    whole = staged.to(device, non_blocking=True)
    share_tables([whole], device)
    for x, start in zip(new, starts, strict=False):
        key, strides = (id(x), device), [math.prod(x.shape[at + 1 :]) for at in range(x.ndim)]
        watch = weakref.ref(x, lambda _, key=key, forget=_copies.pop: forget(key, None))  # type: ignore[misc]
        _copies[key] = whole.as_strided(x.shape, strides, start), whole, watch


def on_device(array: Ints, device: torch.device) -> Tensor:
    """The copy is kept for as long as `array` lives, which must not change."""
    if (id(array), device) not in _copies:
        upload([array], device)
    return _copies[id(array), device][0]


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
