"""The chain as Triton kernels, for 16-bit operands and decays in base 2.

A program keeps some rows of one head's state in registers, in fp32, through a whole piece. Values
come first in a state, so it is the left factor of each product and never leaves those registers.

With a decay by head, `q` and `k` are given plain, and may have fewer heads. With a decay by channel
they are given decayed.
"""

# mypy: disable-error-code="no-untyped-def"

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ...plan.recurrence import CHUNK
from ...plan.runs import Ints
from ...uploads import on_device
from . import chain_torch
from .protocol import Scan, Walk
from .tiles_triton import blocks_of, load_tile, power_of_2, store_tile

_STATE_ROWS, _WARPS, _MOST_STAGES = 64, 4, 3
_SCANNED_ROWS = 16
_WIDEST_SCANNED_MAP = 128  # A wider one does not fit into shared memory in fp32.


@triton.jit(do_not_specialize=["slots"])
def _chain(
    q, k, w, values, dout, decay, jobs, first, target, slots, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    PADDED_K: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr, HEIGHT: tl.constexpr,
    CHUNK: tl.constexpr, STAGES: tl.constexpr, BY_CHANNEL: tl.constexpr, SUMMARY: tl.constexpr,
):  # fmt: skip
    """`target` takes a summary of `HEIGHT` rows for each piece, or else each chunk's state."""
    program = tl.program_id(0)
    block, head, job = program % BLOCKS, program // BLOCKS % HEADS, program // (BLOCKS * HEADS)
    start, length = tl.load(jobs + 5 * job).to(tl.int64), tl.load(jobs + 5 * job + 1)
    first_chunk = tl.load(jobs + 5 * job + 2).to(tl.int64)
    slot_in = tl.load(jobs + 5 * job + (3 if dout is None else 4))
    slot_out = tl.load(jobs + 5 * job + (4 if dout is None else 3))
    key_head = head // (HEADS // KEY_HEADS)
    dtype: tl.constexpr = k.dtype.element_ty

    # The blocks after those of the state carry an identity, which becomes the piece's map.
    value, key = block * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_K)
    of_map = value - (V + ROWS - 1) // ROWS * ROWS
    is_map = block * ROWS >= V
    cells, inside = value[:, None] * K + key[None, :], (value < V)[:, None] & (key < K)[None, :]
    state = tl.where(of_map[:, None] == key[None, :], 1.0, 0.0)
    if first is not None:
        taken = first + (head * slots + slot_in).to(tl.int64) * (V * K)
        state = tl.load(taken + cells, inside & (slot_in >= 0), 0.0)

    count, whole_decay = tl.where(is_map & (slot_in < 0), 0, tl.cdiv(length, CHUNK)), 0.0
    for step in tl.range(count, num_stages=STAGES):
        chunk = step if dout is None else count - 1 - step
        number = chunk * CHUNK + tl.arange(0, CHUNK)
        row, live = start + number, number < length
        last = (start + tl.minimum(chunk * CHUNK + CHUNK, length) - 1) * HEADS + head
        rounded = state.to(dtype)
        if not SUMMARY:
            tl.store(
                target + ((first_chunk + chunk) * HEADS + head) * (V * K) + cells, rounded, inside
            )
        if BY_CHANNEL:
            state *= tl.exp2(tl.load(decay + last * K + key, key < K, 0.0))[None, :]
        else:
            at_end = tl.load(decay + last)
            so_far = tl.load(decay + tl.minimum(row * HEADS + head, last))
            until_end = tl.exp2(at_end - so_far)[None, :]
            state, whole_decay = state * tl.exp2(at_end), whole_decay + at_end
        if w is not None:
            weights = load_tile(w, row, live, head, key, HEADS, K)
        if w is not None or dout is None:
            keys = load_tile(k, row, live, key_head, key, KEY_HEADS, K)
            own = tl.trans(load_tile(values, row, live, head, value, HEADS, V)).to(tl.float32)

        if dout is None:
            if w is not None:
                own -= tl.dot(rounded, tl.trans(weights))
            state = tl.dot((own if BY_CHANNEL else own * until_end).to(dtype), keys, state)
        else:
            read = tl.trans(load_tile(dout, row, live, head, value, HEADS, V)).to(tl.float32)
            read *= scale if BY_CHANNEL else scale * tl.exp2(so_far)[None, :]
            queries = load_tile(q, row, live, key_head, key, KEY_HEADS, K)
            state = tl.dot(read.to(dtype), queries, state)
            if w is not None:
                carried = tl.dot(rounded, tl.trans(keys))
                own += carried if BY_CHANNEL else carried * until_end
                state = tl.dot((-own).to(dtype), weights, state)
        if w is not None and not SUMMARY:
            store_tile(values, tl.trans(own.to(dtype)), row, live, head, value, HEADS, V)

    if SUMMARY:
        summary = target + (head * slots + slot_out).to(tl.int64) * (HEIGHT * K)
        line = tl.where(is_map, V + of_map, value)
        is_written = (line < tl.where(is_map, HEIGHT, V))[:, None] & (key < K)[None, :]
        tl.store(summary + line[:, None] * K + key[None, :], state, is_written)
        if HEIGHT == V + 1:
            diagonal = tl.zeros([PADDED_K], tl.float32) + tl.exp2(whole_decay)
            tl.store(summary + V * K + key, diagonal, (key < K) & (block == 0))


@cache
def _stages(device: int, bytes_per_stage: int) -> int:
    room = triton.runtime.driver.active.utils.get_device_properties(device)["max_shared_mem"]
    # One stage's worth is left for turning tiles around.
    return max(1, min(_MOST_STAGES, room // bytes_per_stage - 1))


def _launch(walk: Walk, jobs: Ints, first: Tensor | None, target: Tensor, is_summary: bool) -> None:
    if not len(jobs):
        return
    rows = walk.values if walk.dout is None else walk.dout
    assert rows is not None
    (_, key_heads, key_dim), (_, heads, value_dim) = walk.k.shape, rows.shape
    has_map = is_summary and walk.w is not None and walk.dout is None
    blocks = blocks_of(value_dim, _STATE_ROWS) + has_map * blocks_of(key_dim, _STATE_ROWS)
    padded, by_slot = power_of_2(key_dim), target if first is None else first
    wide_tiles = 1 if walk.w is None else 2 + (walk.dout is not None)
    stages = _stages(rows.get_device(), 2 * CHUNK * (wide_tiles * padded + 2 * _STATE_ROWS))
    _chain[(len(jobs) * heads * blocks,)](
        walk.q, walk.k, walk.w, walk.values, walk.dout, walk.decay, on_device(jobs, rows.device),
        first, target, by_slot.size(1), walk.scale, heads, key_heads, key_dim, value_dim,
        padded, _STATE_ROWS, blocks, target.size(2), CHUNK, stages, walk.decay.dim() == 3,
        is_summary, num_warps=_WARPS,
    )  # fmt: skip


def summarize(walk: Walk, jobs: Ints, summaries: Tensor) -> None:
    _launch(walk, jobs, None, summaries, is_summary=True)


def run(walk: Walk, jobs: Ints, first: Tensor | None, states: Tensor) -> None:
    _launch(walk, jobs, first if first is not None and first.numel() else None, states, False)


@triton.jit
def _of_link(rows, places, link, head, SIZE: tl.constexpr):
    place = tl.load(places + 2 * link) + head * tl.load(places + 2 * link + 1)
    return rows + place.to(tl.int64) * SIZE


@triton.jit(do_not_specialize=["heads"])
def _scan(
    target, target_places, source, source_places, maps, map_places, documents, heads,
    K: tl.constexpr, V: tl.constexpr, PADDED_K: tl.constexpr, ROWS: tl.constexpr,
    HEIGHT: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    head, document = tl.program_id(0) % heads, tl.program_id(0) // heads
    start, stop = tl.load(documents + document), tl.load(documents + document + 1)
    value, key = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_K)
    cells, inside = value[:, None] * K + key[None, :], (value < V)[:, None] & (key < K)[None, :]
    state = tl.zeros([ROWS, PADDED_K], tl.float32)
    for step in tl.range(stop - start, num_stages=2):
        link = stop - 1 - step if BACK else start + step
        added = _of_link(source, source_places, link, head, (V if BACK else HEIGHT) * K)
        added = tl.load(added + cells, inside, 0.0)
        # The piece between two links gives at the later one. The first step has no such piece.
        later = tl.minimum(link + 1, stop - 1) if BACK else link
        through = _of_link(maps, map_places, later, head, HEIGHT * K) + V * K
        is_read = (key < K) & (step > 0)
        if HEIGHT == V + 1:
            state = added + state * tl.load(through + key, is_read, 0.0)[None, :]
        else:
            square = through + key[:, None] * K + key[None, :]
            square = tl.load(square, is_read[:, None] & is_read[None, :], 0.0)
            square = tl.trans(square) if BACK else square
            state = tl.dot(state, square, added, input_precision="tf32x3")
        tl.store(_of_link(target, target_places, link, head, V * K) + cells, state, inside)


def scan(
    target: Scan, source: Scan, summaries: Scan, documents: Ints, heads: int, back: bool
) -> None:
    (_, value_dim, key_dim), height = target.rows.shape, summaries.rows.size(1)
    if height > value_dim + 1 and key_dim > _WIDEST_SCANNED_MAP:
        return chain_torch.scan(target, source, summaries, documents, heads, back)
    device, scans = target.rows.device, (target, source, summaries)
    _scan[((len(documents) - 1) * heads, blocks_of(value_dim, _SCANNED_ROWS))](
        *[each for x in scans for each in (x.rows, on_device(x.places, device))],
        on_device(documents, device), heads, key_dim, value_dim, power_of_2(key_dim),
        _SCANNED_ROWS, height, back,
    )  # fmt: skip
