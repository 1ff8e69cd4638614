"""Copy an index to a device once, without making the host wait."""

import weakref

import torch
from torch import Tensor

from .capture import require_warm_up
from .plan.runs import Ints

_DTYPES = {4: torch.int32, 8: torch.int64}
_copies: dict[tuple[int, torch.device], tuple[Tensor, object]] = {}


def on_device(array: Ints, device: torch.device) -> Tensor:
    """The copy is kept for as long as `array` lives, which must not change."""
    key = id(array), device
    if key not in _copies:
        is_gpu, dtype = device.type == "cuda", _DTYPES[array.itemsize]
        if is_gpu:
            require_warm_up()
        staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=is_gpu)
        staged.numpy()[...] = array
        watch = weakref.ref(array, lambda _, forget=_copies.pop: forget(key, None))  # type: ignore[misc]
        _copies[key] = staged.to(device, non_blocking=True), watch
    return _copies[key][0]
