"""Which kernel serves a mixer."""

import torch

from . import convolution_torch, recurrent_torch
from .protocol import Convolution, Kind, Recurrent


def recurrent_kernel(kind: Kind) -> Recurrent:
    return recurrent_torch.KERNEL


def convolution_kernel(
    width: int, silu: bool, dtype: torch.dtype, device: torch.device
) -> Convolution:
    return convolution_torch.KERNEL
