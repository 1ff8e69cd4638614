"""The matrix products of `wide`. Each program takes one patch of `wide_rounds` and one head.

Lengths are run-time values and offsets are 64-bit, so a new pack compiles nothing.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from . import wide_rounds

BLOCK = tl.constexpr(wide_rounds.BLOCK)
FIELDS = tl.constexpr(wide_rounds.FIELDS)
DEPTH = tl.constexpr(64)  # of one step of a product
LOG2_E = tl.constexpr(1.4426950408889634)

_SIZES = ["first", "heads", "group", "rows"]


@triton.jit
def _patch(patches, index):
    at = patches + index * FIELDS
    sides = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    return sides, (tl.load(at + 4), tl.load(at + 5)), (tl.load(at + 6), tl.load(at + 7))


@triton.jit
def _head(x, strides, entry, head):
    return x + entry.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def _products(a, a_stride, b, b_stride, row, row_stop, key, key_stop, DIM: tl.constexpr):
    """A block of `a @ b.T`. What lies past the stops is another sequence's, and is never read."""
    rows, keys, depth = row + tl.arange(0, BLOCK), key + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    a += rows.to(tl.int64)[:, None] * a_stride + depth[None, :]
    b += keys.to(tl.int64)[None, :] * b_stride + depth[:, None]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, DIM, DEPTH):
        left = tl.load(a + start, (rows < row_stop)[:, None], 0.0)
        total = tl.dot(left, tl.load(b + start, (keys < key_stop)[None, :], 0.0), total)
    return total


@triton.jit
def _visible(row, row_stop, key, key_stop, band):
    rows, keys = row + tl.arange(0, BLOCK)[:, None], key + tl.arange(0, BLOCK)[None, :]
    last = tl.where(rows < row_stop, tl.minimum(rows + band[1], key_stop - 1), -1)
    return (keys >= rows + band[0]) & (keys <= last)


@triton.jit(do_not_specialize=_SIZES)
def log_sums(
    patches, first, heads, group, rows, scale, lse, q, q_strides, k, k_strides, DIM: tl.constexpr
):  # fmt: skip
    sides, _, band = _patch(patches, first + tl.program_id(0))
    row, row_stop, first_key, key_stop = sides
    lane = tl.program_id(1)
    q = _head(q, q_strides, lane // heads, lane % heads)
    k = _head(k, k_strides, lane // heads, lane % heads // group)
    peak, mass = tl.full((BLOCK,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for key in range(first_key, key_stop, BLOCK):
        scores = _products(q, q_strides[0], k, k_strides[0], row, row_stop, key, key_stop, DIM)
        seen = _visible(row, row_stop, key, key_stop, band)
        scores = tl.where(seen, scores * (scale * LOG2_E), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(scores - higher[:, None]), 1)
        peak = higher
    at = row + tl.arange(0, BLOCK)
    tl.store(lse + lane.to(tl.int64) * rows + at, (peak + tl.log2(mass)) / LOG2_E, at < row_stop)


@triton.jit(do_not_specialize=_SIZES)
def row_dots(
    patches, first, heads, group, rows, dots, a, a_strides, b, b_strides, DIM: tl.constexpr
):  # fmt: skip
    sides, _, _ = _patch(patches, first + tl.program_id(0))
    lane, at = tl.program_id(1), sides[0] + tl.arange(0, BLOCK).to(tl.int64)
    a = _head(a, a_strides, lane // heads, lane % heads) + at[:, None] * a_strides[0]
    b = _head(b, b_strides, lane // heads, lane % heads) + at[:, None] * b_strides[0]
    live, total = at < sides[1], tl.zeros((BLOCK, DEPTH), tl.float32)
    for start in range(0, DIM, DEPTH):
        depth = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(a + depth, live[:, None], 0.0).to(tl.float32)
        total += left * tl.load(b + depth, live[:, None], 0.0).to(tl.float32)
    tl.store(dots + lane.to(tl.int64) * rows + at, tl.sum(total, 1), live)


@triton.jit(do_not_specialize=_SIZES)
def weigh(
    patches, first, heads, group, rows, scale, boost, lse, weights, w_strides,
    q, q_strides, k, k_strides, dots, dscores, dout, dout_strides, v, v_strides,
    QK_DIM: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    """Store `boost` times the softmax weights and, if `dscores` is given, the scores' gradient."""
    sides, corner, band = _patch(patches, first + tl.program_id(0))
    row, row_stop, key, key_stop = sides
    lane, side = tl.program_id(1), tl.arange(0, BLOCK)
    entry, head = lane // heads, lane % heads
    q, k = _head(q, q_strides, entry, head), _head(k, k_strides, entry, head // group)
    of_rows, live = lane.to(tl.int64) * rows + row + side, row + side < row_stop
    shift = tl.load(lse + of_rows, live, 0.0) * LOG2_E
    scores = _products(q, q_strides[0], k, k_strides[0], row, row_stop, key, key_stop, QK_DIM)
    seen = _visible(row, row_stop, key, key_stop, band)
    found = tl.where(seen, tl.exp2(scores * (scale * LOG2_E) - shift[:, None]), 0.0)
    start = lane.to(tl.int64) * w_strides[0] + corner[0] * BLOCK * w_strides[1] + corner[1] * BLOCK
    cell = side[:, None] * w_strides[1] + side[None, :]
    tl.store(weights + start + cell, (found * boost).to(weights.dtype.element_ty))
    if dscores is not None:
        dout, v = _head(dout, dout_strides, entry, head), _head(v, v_strides, entry, head // group)
        pull = _products(
            dout, dout_strides[0], v, v_strides[0], row, row_stop, key, key_stop, V_DIM
        )
        slope = found * (pull - tl.load(dots + of_rows, live, 0.0)[:, None])
        tl.store(dscores + start + cell, slope.to(dscores.dtype.element_ty))


@triton.jit(do_not_specialize=_SIZES)
def add_products(
    patches, first, heads, group, rows, factor, weights, w_strides, x, x_strides, sums, s_strides,
    TO_KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`sums += factor * weights @ x`, or with the weights transposed and a group's heads summed.

    The grid is the slices of the head's width, the patches, and the heads of `sums`.
    """
    sides, corner, _ = _patch(patches, first + tl.program_id(1))
    side, depth, lane = tl.arange(0, BLOCK), tl.arange(0, DEPTH), tl.program_id(2)
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    weights += corner[0] * BLOCK * w_strides[1] + corner[1] * BLOCK
    if TO_KEYS:
        source, source_stop, target, target_stop = sides
        lane, members, step = lane * group, group, w_strides[1]
        entry, head = lane // heads, lane % heads
        x, sums = _head(x, x_strides, entry, head), _head(sums, s_strides, entry, head // group)
        weights += side[:, None] + depth[None, :] * w_strides[1]
    else:
        target, target_stop, source, source_stop = sides
        members, step = 1, 1
        entry, head = lane // heads, lane % heads
        x, sums = _head(x, x_strides, entry, head // group), _head(sums, s_strides, entry, head)
        weights += side[:, None] * w_strides[1] + depth[None, :]
    weights += lane.to(tl.int64) * w_strides[0]
    x += (source + depth).to(tl.int64)[:, None] * x_strides[0] + column
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    # One loop over both, as only the innermost loop fetches ahead.
    for turn in range(tl.cdiv(source_stop - source, DEPTH) * members):
        ahead, member = (
            tl.cast(turn // members, tl.int64) * DEPTH,
            tl.cast(turn % members, tl.int64),
        )
        left = tl.load(weights + (member * w_strides[0] + ahead * step))
        inside = (depth < source_stop - source - ahead)[:, None]
        right = tl.load(x + (member * x_strides[2] + ahead * x_strides[0]), inside, 0.0)
        total = tl.dot(left, right, total)
    sums += (target + side).to(tl.int64)[:, None] * s_strides[0] + column
    # No other program has these cells, so the sum is deterministic. Unlike a load, this needs no
    # second set of registers.
    tl.atomic_add(sums, total * factor, (target + side < target_stop)[:, None], sem="relaxed")
