"""The L2 normalization of Q and K in one launch, which also gathers them from strided views."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .norm_torch import EPSILON
from .tiles_triton import blocks_of, power_of_2

_ELEMENTS_PER_PROGRAM = 2048


@triton.jit
def _vectors(count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr):
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, PADDED_DIM)[None, :]
    return vector, column, (vector < count) & (column < DIM)


@triton.jit(do_not_specialize=["count"])
def _forward(
    q, q_row, q_head, k, k_row, k_head, unit_q, unit_k, factors, epsilon, count,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    vector, column, inside = _vectors(count, DIM, PADDED_DIM, BLOCK)
    row, head = vector // HEADS, vector % HEADS
    for side in tl.static_range(2):
        start = q + row * q_row + head * q_head if side == 0 else k + row * k_row + head * k_head
        x = tl.load(start + column, inside, 0.0).to(tl.float32)
        factor = 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) + epsilon)
        tl.store((unit_q if side == 0 else unit_k) + vector * DIM + column, x * factor, inside)
        tl.store(factors + 2 * vector + side, factor, vector < count)


@triton.jit(do_not_specialize=["count"])
def _backward(
    q, k, factors, dq, dk, count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr
):
    vector, column, inside = _vectors(count, DIM, PADDED_DIM, BLOCK)
    for side in tl.static_range(2):
        unit = tl.load((q if side == 0 else k) + vector * DIM + column, inside, 0.0).to(tl.float32)
        gradient = (dq if side == 0 else dk) + vector * DIM + column
        dunit = tl.load(gradient, inside, 0.0).to(tl.float32)
        across = dunit - unit * tl.sum(unit * dunit, 1, keep_dims=True)
        tl.store(gradient, across * tl.load(factors + 2 * vector + side, vector < count), inside)


def _blocks(x: Tensor) -> tuple[tuple[int], int, tuple[int, int, int]]:
    """The grid, the number of vectors, and the kernel's sizes."""
    count, padded = x.size(0) * x.size(1), power_of_2(x.size(2))
    block = _ELEMENTS_PER_PROGRAM // padded
    return (blocks_of(count, block),), count, (x.size(2), padded, block)


def forward(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k = (each if each.stride(2) == 1 else each.contiguous() for each in (q, k))
    (grid, count, sizes), (rows, heads, _) = _blocks(q), q.shape
    made = (
        q.new_empty(q.shape),
        q.new_empty(q.shape),
        q.new_empty(rows, heads, 2, dtype=torch.float32),
    )
    _forward[grid](q, *q.stride()[:2], k, *k.stride()[:2], *made, EPSILON, count, heads, *sizes)
    return made


def backward(q: Tensor, k: Tensor, factors: Tensor, dq: Tensor, dk: Tensor) -> None:
    grid, count, sizes = _blocks(q)
    _backward[grid](q, k, factors, dq, dk, count, *sizes)
