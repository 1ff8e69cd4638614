"""The convolution as Triton kernels. A program takes a tile of rows and channels.

Neighbouring rows read nearly the same rows, so the cache serves all taps but one.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...uploads import on_device
from .protocol import Convolution, Taps
from .tiles_triton import blocks_of, power_of_2

# The threads of a program lie side by side along the channels, so sums over rows stay in each.
_ROWS, _CHANNELS, _WARPS = 4, 1024, 4
_BACKWARD_ROWS, _BACKWARD_CHANNELS, _BACKWARD_WARPS = 2, 512, 2
_BAND = 32  # The rows for which one program sums the weight's gradient.


@triton.jit
def _tap(x, fetched, sources, rows, at_hand, stride, row, channel, tap, CHANNELS: tl.constexpr):
    source = tl.load(sources + tap * rows.to(tl.int64) + row, row < rows, at_hand)
    far = source.to(tl.int64)[:, None]
    start = tl.where(far < rows, x + far * stride, fetched + (far - rows) * CHANNELS)
    inside = (source < at_hand)[:, None] & (channel < CHANNELS)[None, :]
    return tl.load(start + channel[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _sum(
    x, fetched, sources, rows, at_hand, stride, weight, bias, row, channel,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Before the activation; and which rows are no padding."""
    total, column = tl.zeros([row.shape[0], channel.shape[0]], tl.float32), channel[None, :]
    for tap in tl.static_range(WIDTH):
        factor = tl.load(weight + tap * CHANNELS + column, column < CHANNELS, 0.0).to(tl.float32)
        read = _tap(x, fetched, sources, rows, at_hand, stride, row, channel, tap, CHANNELS)
        total += read * factor
    if bias is not None:
        total += tl.load(bias + column, column < CHANNELS, 0.0).to(tl.float32)
    own = tl.load(sources + (WIDTH - 1) * rows.to(tl.int64) + row, row < rows, at_hand)
    return total, (own < at_hand)[:, None]


@triton.jit
def _place(CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's band of rows, and its channels."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    band, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    return band.to(tl.int64), block * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["rows", "at_hand"])
def _forward(
    x, fetched, sources, rows, at_hand, stride, weight, bias, out,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    band, channel = _place(CHANNELS, BLOCK)
    row = band * ROWS + tl.arange(0, ROWS)
    total, is_real = _sum(
        x, fetched, sources, rows, at_hand, stride, weight, bias, row, channel, CHANNELS, WIDTH
    )
    if SILU:
        total *= tl.sigmoid(total)
    inside = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    target = out + row[:, None] * CHANNELS + channel[None, :]
    tl.store(target, tl.where(is_real, total, 0.0), inside)


@triton.jit(do_not_specialize=["rows", "at_hand"])
def _backward(
    x, fetched, sources, rows, at_hand, stride, weight, bias, dout, dout_stride, dtotal, sums,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """`sums` gets each band's part of the gradient of each tap, and then of the bias."""
    band, channel = _place(CHANNELS, BLOCK)
    term, summed = tl.arange(0, TERMS)[:, None], tl.zeros([TERMS, BLOCK], tl.float32)
    for first in range(0, BAND, ROWS):
        row = band * BAND + first + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
        total, is_real = _sum(
            x, fetched, sources, rows, at_hand, stride, weight, bias, row, channel, CHANNELS, WIDTH
        )
        found = tl.load(dout + row[:, None] * dout_stride + channel[None, :], inside & is_real, 0.0)
        found = found.to(tl.float32)
        if SILU:
            gate = tl.sigmoid(total)
            found *= gate * (1 + total * (1 - gate))
        for tap in tl.static_range(WIDTH):
            read = _tap(x, fetched, sources, rows, at_hand, stride, row, channel, tap, CHANNELS)
            summed = tl.where(term == tap, summed + tl.sum(read * found, 0)[None, :], summed)
        summed = tl.where(term == WIDTH, summed + tl.sum(found, 0)[None, :], summed)
        if SILU:
            tl.store(dtotal + row[:, None] * CHANNELS + channel[None, :], found, inside)
    own = sums + (band * (WIDTH + 1) + term) * CHANNELS + channel[None, :]
    tl.store(own, summed, (term <= WIDTH) & (channel < CHANNELS)[None, :])


def _shared(taps: Taps, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    x, fetched, sources = taps
    counts = len(x), len(x) + len(fetched), x.stride(0)
    weights = weight.T.contiguous(), None if bias is None else bias.contiguous()
    return x, fetched, on_device(sources, x.device), *counts, *weights


def forward(taps: Taps, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    (rows, channels), out = taps.x.shape, taps.x.new_empty(taps.x.shape)
    _forward[(blocks_of(rows, _ROWS) * blocks_of(channels, _CHANNELS),)](
        *_shared(taps, weight, bias), out, *weight.shape, silu, _ROWS, _CHANNELS, num_warps=_WARPS
    )
    return out


def backward(
    taps: Taps, weight: Tensor, bias: Tensor | None, silu: bool, dout: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (channels, width), bands = weight.shape, blocks_of(len(dout), _BAND)
    dtotal = dout.new_empty(dout.shape) if silu else dout
    sums = dout.new_empty(bands, width + 1, channels, dtype=torch.float32)
    _backward[(bands * blocks_of(channels, _BACKWARD_CHANNELS),)](
        *_shared(taps, weight, bias), dout, dout.stride(0), dtotal, sums, channels, width, silu,
        _BACKWARD_ROWS, _BACKWARD_CHANNELS, _BAND, power_of_2(width + 1),
        num_warps=_BACKWARD_WARPS,
    )  # fmt: skip
    total = sums.sum(0)
    return dtotal, total[:width].T.contiguous(), total[width]


KERNEL = Convolution("triton", forward, backward)
