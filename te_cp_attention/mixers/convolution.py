"""The forward and backward of `convolve`. Each tap is a shift, and all taps share one route.

The gradient of `x` is the same convolution with each tap looking ahead. So backward fetches the
rows after a piece as forward fetched those before it, and no rank adds to another's rows.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.ownership import Ownership
from ..plan.routes import Shift, shift_for
from ..plan.runs import Runs
from ..runtime.plans import PACKED_PLANS_KEPT
from ..runtime.route import Transfer
from ..uploads import on_device
from .batch import Batch, documents_of
from .form import Form
from .kernels.protocol import Convolution, ConvolutionKind, Taps
from .kernels.selection import convolution_choice


class Settings(NamedTuple):
    channels: int
    width: int
    dilation: int
    has_bias: bool
    silu: bool


@dataclass(frozen=True)
class Plan:
    settings: Settings
    documents: Runs
    layout: Ownership
    rank: int

    def _shift(self, step: int) -> Shift:
        distances = [step * count for count in reversed(range(self.settings.width))]
        return shift_for(self.documents, distances, self.layout, self.rank)

    @cached_property
    def earlier(self) -> Shift:
        return self._shift(-self.settings.dilation)

    @cached_property
    def later(self) -> Shift:
        return self._shift(self.settings.dilation)


@lru_cache(PACKED_PLANS_KEPT)
def plan_for(batch: Batch, settings: Settings) -> Plan:
    return Plan(settings, *documents_of(batch), batch.rank)


def form_of(x: list[Tensor], settings: Settings) -> Form:
    return Form(x[0].shape, x[0].dtype, len(x))


def _kernel(settings: Settings, x: Tensor) -> Convolution:
    channels, width, _, has_bias, silu = settings
    kind = ConvolutionKind(channels, width, has_bias, silu, x.dtype, x.device)
    return convolution_choice(kind).kernel


def _by_channel(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _taps(x: Tensor, shift: Shift, group: Any) -> Taps:
    if shift.route is None:
        return Taps(x, x.new_empty(0, x.size(1)), shift.sources)
    transfer = Transfer(shift.route, group, x[:, None], [(1, x.size(1))], back=False)
    going = on_device(shift.route.rows.index, x.device)
    torch.index_select(x, 0, going, out=transfer.message[0][:, 0, 0])
    return Taps(x, transfer.post().wait()[:, 0, 0], shift.sources)


def forward(
    operands: list[Tensor], plan: Plan, scale: float, group: Any
) -> tuple[list[Tensor], list[Tensor | None]]:
    (x, weight), bias = operands[:2], operands[2] if plan.settings.has_bias else None
    kernel = _kernel(plan.settings, x)
    taps = _taps(_by_channel(x), plan.earlier, group)
    return [kernel.forward(taps, weight, bias, plan.settings.silu)], [x, weight, bias, taps.fetched]


def backward(saved: list[Any], dout: Tensor, plan: Plan, scale: float, group: Any) -> list[Tensor]:
    (x, weight, bias, fetched), silu = saved, plan.settings.silu
    kernel = _kernel(plan.settings, x)
    taps = Taps(_by_channel(x), fetched, plan.earlier.sources)
    dtotal, dweight, dbias = kernel.backward(taps, weight, bias, silu, _by_channel(dout))
    dx = kernel.forward(_taps(dtotal, plan.later, group), weight, None, False)
    return [dx, dweight.to(weight.dtype), *([] if bias is None else [dbias.to(bias.dtype)])]
