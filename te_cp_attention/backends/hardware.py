"""The facts about a device that decide which kernels can run on it."""

from functools import cache
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    """A plain value, so that selection for any GPU can be asked about on any machine."""

    kind: str  # "cuda", "rocm", "cpu", or another torch device type
    capability: tuple[int, int] = (0, 0)
    torch_release: tuple[int, ...] = tuple(map(int, torch.__version__.split(".")[:2]))
    device: torch.device | None = None  # where trials run; None for another machine

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "rocm")

    def __str__(self) -> str:
        return "sm{}{}".format(*self.capability) if self.kind == "cuda" else self.kind


@cache
def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, device=device)
    kind = "rocm" if torch.version.hip else "cuda"
    return Hardware(kind, torch.cuda.get_device_capability(device), device=device)
