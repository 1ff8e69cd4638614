"""Halve a call that is too large for a fast kernel."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from ..indexing import DeviceArray
from ..randomness import seed_of_call
from .protocol import Call, Request
from .tile import Positions, Segments, Tile

# Kernels compute some offsets in 32 bits: into their inputs, and into scratch buffers that hold a
# vector per query head for every query or key, and for one more block per sequence.
REACH = 1 << 31
BLOCK = 128
# The batch is a grid axis, which ends at 65,535. Packs are cut sooner to keep the scratch small.
MOST_BATCH_ENTRIES = 1 << 15
MOST_SEQUENCES = 1 << 11

TOKENS, BATCH, HEADS = 0, 1, 2


class Half(NamedTuple):
    axis: int
    queries: slice
    keys: slice
    call: Call

    def of_queries(self, x: Tensor) -> Tensor:
        return x[(*[slice(None)] * self.axis, self.queries)]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[(*[slice(None)] * self.axis, self.keys)]


@lru_cache(maxsize=64)
def _tile_halves(tile: Tile) -> list[tuple[slice, slice, slice, Tile]]:
    parts = tile.segments
    assert parts is not None
    count = len(parts.q_len)
    row, key = int(parts.q_start[count // 2]), int(parts.k_start[count // 2])
    halves = []
    for which, rows, keys in (
        (slice(0, count // 2), slice(0, row), slice(0, key)),
        (slice(count // 2, count), slice(row, tile.rows), slice(key, tile.keys)),
    ):
        q_start, k_start = parts.q_start[which] - rows.start, parts.k_start[which] - keys.start
        segments = Segments(q_start, parts.q_len[which], k_start, parts.k_len[which])
        at = tile.positions
        if at is not None:
            at_row, at_key = DeviceArray(at.rows.host[rows]), DeviceArray(at.keys.host[keys])
            at = Positions(at_row, at_key, at.natural)
        sizes = rows.stop - rows.start, keys.stop - keys.start
        halves.append((which, rows, keys, Tile(*sizes, tile.left, tile.right, segments, at)))
    return halves


def _narrowed(call: Call, axis: int, part: slice) -> Call:
    """`call` for some batch entries or sequences, or for some heads."""

    def narrow(x: Tensor | None, dim: int) -> Tensor | None:
        return x if x is None or x.size(dim) == 1 else x[(*[slice(None)] * dim, part)]

    slopes = narrow(call.slopes, axis - 1)
    return call._replace(
        bias=narrow(call.bias, axis),
        mask=narrow(call.mask, axis),
        slopes=None if slopes is None else slopes.contiguous(),
        seed=seed_of_call(call.seed, hash((axis, part.start, part.stop))),
    )


def _in_two(count: int, cut: int) -> tuple[slice, slice]:
    return slice(0, cut), slice(cut, count)


def _extent(rows: int, keys: int, sequences: int, dim: int, pairwise: bool) -> int:
    """Elements per head and batch entry. Kernels round a head size up by as much as 63."""
    return max((max(rows, keys) + BLOCK * sequences) * (dim + -dim % 64), rows * keys * pairwise)


def cannot_be_split(request: Request) -> list[str]:
    traits, shape = request.traits, request.shape
    pairwise = traits.mask or traits.bias in ("pre_scale_bias", "post_scale_bias")
    if _extent(shape.rows, shape.keys, 1, max(traits.qk_dim, traits.v_dim), pairwise) < REACH:
        return []
    return [f"one head of {shape.rows} queries and {shape.keys} keys is beyond its 32-bit offsets"]


def halves(q: Tensor, k: Tensor, v: Tensor, call: Call) -> list[Half]:
    """Two halves, or none if the call can run whole. Heads of one K/V head share all its keys."""
    (rows, batch, heads, qk_dim), (keys, _, kv_heads, v_dim) = q.shape, v.shape
    sequences = call.tile.shape.sequences
    pairwise = call.bias is not None or call.mask is not None
    extent = _extent(rows, keys, sequences, max(qk_dim, v_dim), pairwise) * batch * heads
    if extent < REACH and batch <= MOST_BATCH_ENTRIES and sequences <= MOST_SEQUENCES:
        return []
    if sequences > MOST_SEQUENCES or (sequences > 1 and heads == 1):
        return [
            Half(TOKENS, row_part, key_part, _narrowed(call, BATCH, which)._replace(tile=tile))
            for which, row_part, key_part, tile in _tile_halves(call.tile)
        ]
    if batch > 1:
        parts = _in_two(batch, batch // 2)
        return [Half(BATCH, part, part, _narrowed(call, BATCH, part)) for part in parts]
    if kv_heads == 1:
        parts, key_parts = _in_two(heads, heads // 2), (slice(0, 1), slice(0, 1))
    else:
        parts = _in_two(heads, kv_heads // 2 * heads // kv_heads)
        key_parts = _in_two(kv_heads, kv_heads // 2)
    return [
        Half(HEADS, part, key_part, _narrowed(call, HEADS, part))
        for part, key_part in zip(parts, key_parts, strict=True)
    ]
