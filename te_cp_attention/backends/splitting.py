"""Halve a call that is too large for a fast kernel, or that is a batch of packs."""

from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from ..plan.tile import Positions, Segments, Shape, Tile
from ..randomness import seed_of_call
from .protocol import Call, Needs, Request, Traits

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
            at_row, at_key = at.rows[rows], at.keys[keys]
            at = Positions(at_row, at_key, at.natural)
        sizes = rows.stop - rows.start, keys.stop - keys.start
        halves.append((which, rows, keys, Tile(*sizes, tile.left, tile.right, segments, at)))
    return halves


def _narrowed(call: Call, axis: int, part: slice, of_sequences: bool = False) -> Call:
    """`call` for some batch entries or sequences, or for some heads."""

    def narrow(x: Tensor | None, dim: int) -> Tensor | None:
        return x if x is None or x.size(dim) == 1 else x[(*[slice(None)] * dim, part)]

    is_shared = axis == BATCH and call.tile.segments is not None and not of_sequences
    slopes = call.slopes if is_shared else narrow(call.slopes, axis - 1)
    return call._replace(
        bias=narrow(call.bias, axis),
        mask=narrow(call.mask, axis),
        slopes=None if slopes is None else slopes.contiguous(),
        seed=seed_of_call(call.seed, hash((axis, part.start, part.stop))),
    )


def _in_two(count: int, cut: int) -> tuple[slice, slice]:
    return slice(0, cut), slice(cut, count)


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


def stored_scores(shape: Shape) -> int:
    """Per head and batch entry. A pack's graph is built for sizes rounded up to powers of two."""
    if not shape.varlen:
        return shape.rows * shape.keys
    return (
        power_of_two(shape.sequences)
        * power_of_two(shape.rows, BLOCK)
        * power_of_two(shape.keys, BLOCK)
    )


def _extent(tokens: int, shape: Shape, traits: Traits, needs: Needs) -> int:
    """Elements per head and batch entry. Kernels round a head size up by as much as 63."""
    dim = max(traits.qk_dim, traits.v_dim)
    vectors = (tokens + BLOCK * shape.sequences) * (dim + -dim % 64)
    has_pairs = traits.mask or traits.bias_dtype is not None
    if has_pairs or (needs.stores_scores and traits.deterministic_in_cudnn and traits.needs_grad):
        return max(vectors, stored_scores(shape))
    return vectors


def cannot_be_split(request: Request, needs: Needs) -> list[str]:
    shape = request.shape._replace(sequences=1)
    if _extent(max(shape.rows, shape.keys), shape, request.traits, needs) < REACH:
        return []
    return [f"one head of {shape.rows} queries and {shape.keys} keys needs a buffer past 32 bits"]


def _runs_whole(
    tokens: int, batch: int, heads: int, shape: Shape, traits: Traits, needs: Needs
) -> bool:
    extent = _extent(tokens, shape, traits, needs) * batch * heads
    fits = extent < REACH and batch <= MOST_BATCH_ENTRIES and shape.sequences <= MOST_SEQUENCES
    return (fits or not needs.aligned) and not (shape.varlen and batch > 1)


def halves(q: Tensor, v: Tensor, call: Call, needs: Needs) -> list[Half]:
    """Two halves, or none if the call can run whole. Heads of one K/V head share all its keys."""
    (rows, batch, heads, _), (keys, _, kv_heads, _), shape = q.shape, v.shape, call.tile.shape
    if _runs_whole(max(rows, keys), batch, heads, shape, call.traits, needs):
        return []
    if batch > 1:
        parts = _in_two(batch, batch // 2)
        return [Half(BATCH, part, part, _narrowed(call, BATCH, part)) for part in parts]
    sequences = shape.sequences
    if sequences > MOST_SEQUENCES or (sequences > 1 and heads == 1):
        return [
            Half(
                TOKENS, row_part, key_part, _narrowed(call, BATCH, which, True)._replace(tile=tile)
            )
            for which, row_part, key_part, tile in _tile_halves(call.tile)
        ]
    if kv_heads == 1:
        parts, key_parts = _in_two(heads, heads // 2), (slice(0, 1), slice(0, 1))
    else:
        parts = _in_two(heads, kv_heads // 2 * heads // kv_heads)
        key_parts = _in_two(kv_heads, kv_heads // 2)
    return [
        Half(HEADS, part, key_part, _narrowed(call, HEADS, part))
        for part, key_part in zip(parts, key_parts, strict=True)
    ]
