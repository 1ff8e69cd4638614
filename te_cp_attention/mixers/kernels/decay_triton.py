"""Mamba2 and other recurrences with a decay by head and no delta rule: the work inside a chunk.

Within a chunk the recurrence is attention without a softmax, whose scores decay with distance. All
that came before reaches it through one state. Decays are kept in base 2.
"""

# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...plan.recurrence import CHUNK
from . import chain_triton, norm_triton
from .protocol import Chain, Operands, Recurrent
from .tiles_triton import blocks_of, load_tile, store_tile

_BLOCK = 64  # of the keys' and the values' channels
_HEADS_SUMMED = 16  # by one program, into the gradient of the key head that they share
_HEADS_CUMULATED = 32


@triton.jit
def _rows_of(chunks, chunk, CHUNK: tl.constexpr):
    row = tl.load(chunks + 2 * chunk).to(tl.int64) + tl.arange(0, CHUNK)
    stop = tl.load(chunks + 2 * chunk + 1).to(tl.int64)
    return row, row < stop, stop - 1


@triton.jit
def _decays(decay, row, live, last, head, HEADS: tl.constexpr):
    """Since the chunk's start, until its end, and from each row to each later one."""
    so_far = tl.load(decay + tl.minimum(row, last) * HEADS + head)
    until_end = tl.exp2(tl.load(decay + last * HEADS + head) - so_far)
    is_later = (row[:, None] >= row[None, :]) & live[:, None]
    between = tl.exp2(tl.where(is_later, so_far[:, None] - so_far[None, :], -float("inf")))
    return tl.exp2(so_far), until_end, between


@triton.jit
def _state(states, chunk, head, value, key, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    line = (chunk.to(tl.int64) * HEADS + head) * V + value
    return load_tile(states, line, value < V, 0, key, 1, K)


@triton.jit
def _cumulate(
    log_decay, decay, chunks, factor, HEADS: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr
):
    row, live, _ = _rows_of(chunks, tl.program_id(0), CHUNK)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.cumsum(load_tile(log_decay, row, live, 0, head, 1, HEADS), 0)
    store_tile(decay, total * factor, row, live, 0, head, 1, HEADS)


@triton.jit
def _output(
    q, k, v, decay, states, out, chunks, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row, live, last = _rows_of(chunks, chunk, CHUNK)
    key_head, value = head // (HEADS // KEY_HEADS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores, earlier = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, BLOCK], tl.float32)
    for at in range(0, K, BLOCK):
        key = at + tl.arange(0, BLOCK)
        queries = load_tile(q, row, live, key_head, key, KEY_HEADS, K)
        keys = load_tile(k, row, live, key_head, key, KEY_HEADS, K)
        scores = tl.dot(queries, tl.trans(keys), scores)
        state = _state(states, chunk, head, value, key, HEADS, K, V)
        earlier = tl.dot(queries, tl.trans(state), earlier)
    since_start, _, between = _decays(decay, row, live, last, head, HEADS)
    values = load_tile(v, row, live, head, value, HEADS, V)
    total = tl.dot((scores * between).to(values.dtype), values, earlier * since_start[:, None])
    store_tile(out, scale * total, row, live, head, value, HEADS, V)


@triton.jit
def _values_backward(
    q, k, v, decay, states, dstates, dout, dv, dlog_decay, chunks, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A row's decay scales whatever is written before it and read at it or later.

    So its gradient is the sum of those terms: from the state to a row, from a row to the next
    state, from state to state, and from row to row.
    """
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row, live, last = _rows_of(chunks, chunk, CHUNK)
    key_head, scores = head // (HEADS // KEY_HEADS), tl.zeros([CHUNK, CHUNK], tl.float32)
    for at in range(0, K, BLOCK):
        key = at + tl.arange(0, BLOCK)
        queries = load_tile(q, row, live, key_head, key, KEY_HEADS, K)
        scores = tl.dot(
            queries, tl.trans(load_tile(k, row, live, key_head, key, KEY_HEADS, K)), scores
        )
    since_start, until_end, between = _decays(decay, row, live, last, head, HEADS)
    scores *= scale * between

    dscores, through = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([BLOCK], tl.float32)
    read, written = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for first in tl.static_range(0, V, BLOCK):
        value = first + tl.arange(0, BLOCK)
        earlier, later = tl.zeros([CHUNK, BLOCK], tl.float32), tl.zeros([CHUNK, BLOCK], tl.float32)
        for at in range(0, K, BLOCK):
            key = at + tl.arange(0, BLOCK)
            state = _state(states, chunk, head, value, key, HEADS, K, V)
            dstate = _state(dstates, chunk, head, value, key, HEADS, K, V)
            queries = load_tile(q, row, live, key_head, key, KEY_HEADS, K)
            keys = load_tile(k, row, live, key_head, key, KEY_HEADS, K)
            earlier = tl.dot(queries, tl.trans(state), earlier)
            later = tl.dot(keys, tl.trans(dstate), later)
            through += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        values = load_tile(v, row, live, head, value, HEADS, V)
        douts = load_tile(dout, row, live, head, value, HEADS, V)
        later *= until_end[:, None]
        read, written = read + tl.sum(earlier * douts, 1), written + tl.sum(later * values, 1)
        dscores = tl.dot(douts, tl.trans(values), dscores)
        dvalues = tl.dot(tl.trans(scores.to(douts.dtype)), douts, later)
        store_tile(dv, dvalues, row, live, head, value, HEADS, V)

    pairs = tl.where(row[:, None] > row[None, :], scores * dscores, 0.0)
    ending = scale * since_start * read + tl.sum(pairs, 1) - tl.sum(pairs, 0)
    total = tl.cumsum(ending, 0, reverse=True) + (tl.cumsum(written, 0) - written)
    total += tl.sum(through, 0) * tl.exp2(tl.load(decay + last * HEADS + head))
    tl.store(dlog_decay + row * HEADS + head, total, live)


@triton.jit
def _keys_backward(
    q, k, v, decay, states, dstates, dout, dq, dk, chunks, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, CHUNK: tl.constexpr, SUMMED: tl.constexpr,
):  # fmt: skip
    """`dq` and `dk` get the sum over each `SUMMED` heads, which share a key head."""
    PARTS: tl.constexpr = HEADS // SUMMED
    KEY_BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    chunk, part = program // (KEY_BLOCKS * PARTS), program // KEY_BLOCKS % PARTS
    row, live, last = _rows_of(chunks, chunk, CHUNK)
    key = program % KEY_BLOCKS * BLOCK + tl.arange(0, BLOCK)
    dqueries, dkeys = tl.zeros([CHUNK, BLOCK], tl.float32), tl.zeros([CHUNK, BLOCK], tl.float32)
    dscores = tl.zeros([CHUNK, CHUNK], tl.float32)
    for head in range(part * SUMMED, part * SUMMED + SUMMED):
        since_start, until_end, between = _decays(decay, row, live, last, head, HEADS)
        for first in tl.static_range(0, V, BLOCK):
            value = first + tl.arange(0, BLOCK)
            values = load_tile(v, row, live, head, value, HEADS, V)
            douts = load_tile(dout, row, live, head, value, HEADS, V)
            dscores += tl.dot(douts, tl.trans(values)) * between
            state = _state(states, chunk, head, value, key, HEADS, K, V)
            dqueries += tl.dot(douts, state) * since_start[:, None]
            dstate = _state(dstates, chunk, head, value, key, HEADS, K, V)
            dkeys += tl.dot(values, dstate) * until_end[:, None]
    key_head, rounded = (
        part * SUMMED // (HEADS // KEY_HEADS),
        (scale * dscores).to(q.dtype.element_ty),
    )
    keys = load_tile(k, row, live, key_head, key, KEY_HEADS, K)
    store_tile(dq, tl.dot(rounded, keys, scale * dqueries), row, live, part, key, PARTS, K)
    queries = load_tile(q, row, live, key_head, key, KEY_HEADS, K)
    store_tile(dk, tl.dot(tl.trans(rounded), queries, dkeys), row, live, part, key, PARTS, K)


def _sizes(x: Operands) -> tuple[int, ...]:
    return x.v.size(1), x.k.size(1), x.k.size(2), x.v.size(2), _BLOCK, CHUNK


def forward(x: Operands, chain: Chain) -> tuple[Tensor, list[Tensor]]:
    chunks, (_, heads, value_dim) = chain.table(chain.pieces.chunks), x.v.shape
    decay = torch.empty_like(x.log_decay)
    _cumulate[(len(chunks), blocks_of(heads, _HEADS_CUMULATED))](
        x.log_decay, decay, chunks, math.log2(math.e), heads, _HEADS_CUMULATED, CHUNK
    )
    states, out = chain.forward(x.k, None, x.v, decay), torch.empty_like(x.v)
    _output[(len(chunks) * heads, blocks_of(value_dim, _BLOCK))](
        x.q, x.k, x.v, decay, states, out, chunks, chain.scale, *_sizes(x), num_stages=2
    )
    return out, [decay]


def backward(x: Operands, kept: list[Tensor], dout: Tensor, chain: Chain) -> list[Tensor]:
    chunks, decay = chain.table(chain.pieces.chunks), x.log_decay
    (rows, key_heads, key_dim), heads = x.k.shape, x.v.size(1)
    states = chain.forward(x.k, None, x.v, decay)
    given = x.q, x.k, x.v, decay, states, chain.backward(x.q, x.k, None, None, decay, dout), dout

    dv, dlog_decay = torch.empty_like(x.v), torch.empty_like(decay)
    _values_backward[(len(chunks) * heads,)](
        *given, dv, dlog_decay, chunks, chain.scale, *_sizes(x), num_stages=2
    )
    group = heads // key_heads
    summed = max(count for count in range(1, _HEADS_SUMMED + 1) if group % count == 0)
    dtype = x.k.dtype if summed == group else torch.float32
    both = [x.k.new_empty(rows, heads // summed, key_dim, dtype=dtype) for _ in "qk"]
    _keys_backward[(len(chunks) * heads // summed * blocks_of(key_dim, _BLOCK),)](
        *given, *both, chunks, chain.scale, *_sizes(x), summed, num_stages=2
    )
    if summed < group:
        both = [each.unflatten(1, (key_heads, -1)).sum(2).to(x.k.dtype) for each in both]
    return [*both, dv, dlog_decay]


KERNEL = Recurrent("triton", chain_triton, norm_triton, forward, backward)
