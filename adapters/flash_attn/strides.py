"""Bring a tensor into a memory layout that a kernel can read, copying only if it must."""

from functools import lru_cache

import torch
from torch import Tensor


def readable(x: Tensor, head_size: int, contiguous: bool) -> Tensor:
    """`x` outside autograd, zero-padded to `head_size`, with rows on 16-byte boundaries."""
    if x.requires_grad:
        x = x.detach()
    shape = x.shape
    if shape[-1] != head_size:
        padded = x.new_zeros((*shape[:-1], head_size))
        padded[..., : shape[-1]] = x
        return padded
    if x.data_ptr() % 16:
        return x.clone(memory_format=torch.contiguous_format)
    if _strides_suit(shape, x.stride(), contiguous):
        return x
    # torch calls a tensor contiguous whatever the stride of an axis of size 1, but kernels compare
    # and align those strides too. The round trip through one axis resets them.
    return x.contiguous().view(-1).view(shape)


@lru_cache(maxsize=1024)
def _strides_suit(shape: tuple[int, ...], strides: tuple[int, ...], contiguous: bool) -> bool:
    if strides[-1] != 1:
        return False
    if contiguous:
        return all(strides[i - 1] == strides[i] * shape[i] for i in range(1, len(shape)))
    # A stride of 0 makes FA4 compile another kernel, and kernels of every generation have had
    # 32-bit products of an index and a stride.
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return span < 2**31 and all(stride and stride % 8 == 0 for stride in strides[:-1])
