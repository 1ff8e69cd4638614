"""The convolution in plain torch: the CPU's kernel, and a GPU's last resort."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...rowops import sum_dtype
from ...uploads import on_device
from .protocol import Convolution, Taps


def _tapped(taps: Taps) -> Iterator[Tensor]:
    x = taps.x
    at_hand = torch.cat([x, taps.fetched, x.new_zeros(1, x.size(1))])
    for sources in on_device(taps.sources, x.device):
        yield at_hand.index_select(0, sources).to(sum_dtype(x.dtype))


def _without_padding(x: Tensor, taps: Taps) -> Tensor:
    is_real = on_device(taps.sources, x.device)[-1] < len(x)
    return torch.where(is_real[:, None], x, 0)


def _sum(taps: Taps, weight: Tensor, bias: Tensor | None) -> Tensor:
    total = taps.x.new_zeros(taps.x.shape, dtype=sum_dtype(taps.x.dtype))
    for rows, factors in zip(_tapped(taps), weight.T, strict=True):
        total.addcmul_(rows, factors.to(total.dtype))
    return total if bias is None else total.add_(bias)


def forward(taps: Taps, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    total = _sum(taps, weight, bias)
    return _without_padding(F.silu(total) if silu else total, taps).to(taps.x.dtype)


def backward(
    taps: Taps, weight: Tensor, bias: Tensor | None, silu: bool, dout: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dtotal = _without_padding(dout, taps).to(sum_dtype(dout.dtype))
    if silu:
        total = _sum(taps, weight, bias)
        gate = total.sigmoid()
        dtotal = dtotal * gate * (1 + total * (1 - gate))
    dweight = torch.stack([(rows * dtotal).sum(0) for rows in _tapped(taps)], 1)
    return dtotal.to(dout.dtype), dweight, dtotal.sum(0)


KERNEL = Convolution("torch", forward, backward)
