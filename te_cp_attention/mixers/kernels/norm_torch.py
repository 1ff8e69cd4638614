"""The L2 normalization of Q and K in plain torch."""

import torch
from torch import Tensor

from ...rowops import sum_dtype

EPSILON = 1e-6  # under the root, as in flash-linear-attention


def forward(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = [each.to(sum_dtype(each.dtype)) for each in (q, k)]
    factors = (torch.stack([each.square().sum(2) for each in wide], 2) + EPSILON).rsqrt()
    unit_q, unit_k = (
        (each * factor).to(q.dtype).contiguous()
        for each, factor in zip(wide, factors.split(1, 2), strict=True)
    )
    return unit_q, unit_k, factors


def backward(q: Tensor, k: Tensor, factors: Tensor, dq: Tensor, dk: Tensor) -> None:
    for unit, factor, gradient in zip((q, k), factors.split(1, 2), (dq, dk), strict=True):
        wide, dwide = unit.to(factor.dtype), gradient.to(factor.dtype)
        gradient.copy_((dwide - wide * (wide * dwide).sum(2, keepdim=True)) * factor)
