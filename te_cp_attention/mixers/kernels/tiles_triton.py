"""What the mixers' Triton kernels share: tiles of one head's rows, and the sizes of launches."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


def blocks_of(count: int, size: int) -> int:
    """Triton's own two helpers take the host several times as long."""
    return -(-count // size)


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def _tile(x, row, live, head, column, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Pointers into `[rows, HEADS, DIM]`, and which of them are inside."""
    at = x + (row[:, None] * HEADS + head) * DIM + column[None, :]
    return at, live[:, None] & (column < DIM)[None, :]


@triton.jit
def load_tile(x, row, live, head, column, HEADS: tl.constexpr, DIM: tl.constexpr):
    at, inside = _tile(x, row, live, head, column, HEADS, DIM)
    return tl.load(at, inside, 0.0)


@triton.jit
def store_tile(x, tile, row, live, head, column, HEADS: tl.constexpr, DIM: tl.constexpr):
    at, inside = _tile(x, row, live, head, column, HEADS, DIM)
    tl.store(at, tile.to(x.dtype.element_ty), inside)
