"""Attention in plain torch, a block at a time: every feature, on any device, in linear memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import rowops
from ..uploads import on_device
from .protocol import Call, Gradients, Needs, Partial, Request, hiding_bias

CPU_BLOCK_SCORES = 1 << 19
GPU_BLOCK_SCORES = 1 << 24


class _Block(NamedTuple):
    """Each tensor is `[batch, heads, rows, keys]`."""

    keys: slice
    scores: Tensor
    cap_slope: Tensor | None  # the derivative of the soft cap
    keep: Tensor | None  # dropout's factor
    outside: Tensor | None  # of the band or the sequence, `[rows, keys]`


def _by_head(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0, 3).to(rowops.sum_dtype(x.dtype))


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """Stack the query heads of each K/V head along the rows, so that K and V are not repeated."""
    return x.reshape(x.size(0), kv_heads, -1, x.size(3))


def _times(x: Tensor, kv: Tensor) -> Tensor:
    return (_grouped(x, kv.size(1)) @ kv).view(*x.shape[:3], kv.size(3))


def _summed_over_rows(weights: Tensor, x: Tensor, kv_heads: int) -> Tensor:
    return (_grouped(weights, kv_heads).mT @ _grouped(x, kv_heads)).permute(2, 0, 1, 3)


def _alibi(call: Call, rows: slice, keys: slice, slopes: Tensor) -> Tensor:
    tile, device = call.tile, slopes.device
    assert tile.positions is not None
    at_row, at_key = on_device(tile.positions.rows, device), on_device(tile.positions.keys, device)
    if tile.segments is not None and slopes.size(0) > 1:
        slopes = slopes[on_device(tile.row_ranges, device)[2, rows]].T[None, :, :, None]
    else:
        slopes = slopes[:, :, None, None]
    return slopes * (at_row[rows, None] - at_key[keys]).abs()


def _blocks_of_row(
    q: Tensor, k: Tensor, call: Call, rows: slice, side: int, generator: torch.Generator | None
) -> Iterator[_Block]:
    ranges = call.tile.row_ranges
    first, stop = ranges[0, rows], ranges[1, rows]
    for start in range(first.min(), stop.max(), side):
        keys = slice(start, min(start + side, stop.max()))
        scores, cap_slope, keep = _times(q, _by_head(k[keys]).mT), None, None
        bias = None if call.bias is None else hiding_bias(_by_head(call.bias[rows, ..., keys]))
        if bias is not None and call.traits.bias == "pre_scale_bias":
            scores += bias
        scores *= call.scale
        if call.softcap:
            squashed = torch.tanh(scores / call.softcap)
            scores, cap_slope = call.softcap * squashed, 1 - squashed.square()
        if bias is not None and call.traits.bias == "post_scale_bias":
            scores += bias
        if call.slopes is not None:
            scores -= _alibi(call, rows, keys, call.slopes.to(q.dtype))
        outside = None
        if first.max() > keys.start or stop.min() < keys.stop:
            bounds = on_device(ranges, q.device)[:2, rows, None]
            key = torch.arange(keys.start, keys.stop, device=q.device)
            outside = (key < bounds[0]) | (key >= bounds[1])
            scores.masked_fill_(outside, -torch.inf)
        if call.mask is not None:
            hidden = call.mask[rows, ..., keys].permute(1, 2, 0, 3)
            scores.masked_fill_(hidden, -torch.inf)
            if cap_slope is not None:  # A bias may hold NaN where it is hidden.
                cap_slope.masked_fill_(hidden, 0)
        if generator is not None:
            keep = torch.empty_like(scores).bernoulli_(1 - call.dropout, generator=generator)
            keep /= 1 - call.dropout
        yield _Block(keys, scores, cap_slope, keep, outside)


def _blocks(q: Tensor, k: Tensor, call: Call) -> Iterator[tuple[slice, Tensor, Iterator[_Block]]]:
    """Both passes visit the same blocks in the same order, so they draw the same dropout."""
    budget = GPU_BLOCK_SCORES if q.is_cuda else CPU_BLOCK_SCORES
    side = max(16, math.isqrt(budget // (q.size(1) * q.size(2))))
    if call.tile.segments is not None:  # Scores between different sequences are wasted.
        side = min(side, max(call.tile.shape.keys, side // 4))
    generator = torch.Generator(q.device).manual_seed(int(call.seed)) if call.dropout else None
    for start in range(0, q.size(0), side):
        rows = slice(start, start + side)
        queries = _by_head(q[rows]).contiguous()
        yield rows, queries, _blocks_of_row(queries, k, call, rows, side, generator)


def _zeroing_faults(x: Tensor) -> Tensor:
    """For the right side of a product with weights. Hidden ones are 0, but 0 times inf is NaN.

    The fault goes into the scores instead, where only the queries that see it will meet it.
    """
    return x.nan_to_num(0, 0, 0)


def _inside(x: Tensor, outside: Tensor | None) -> Tensor:
    return x if outside is None else x.masked_fill_(outside, 0)


def _finite(log: Tensor) -> Tensor:
    """What to subtract from scores: an empty row must give exp(-inf), not exp(-inf + inf)."""
    return log.masked_fill(log == -torch.inf, 0)


class Blockwise:
    name = "torch-blockwise"
    backend = "sdpa"
    version = f"torch {torch.__version__}"
    needs = Needs(no_gaps=True, band=False)

    def why_not(self, request: Request) -> list[str]:
        capturing = request.traits.seed_on_device
        return ["it does not support dropout under CUDA graph capture"] if capturing else []

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        wide = rowops.sum_dtype(q.dtype)
        out = rowops.empty_rows(q, (*q.shape[:3], v.size(3)))
        lse, peaks = q.new_empty((2, *q.shape[:3]), dtype=wide)
        with torch.autocast(q.device.type, enabled=False):
            k, v = k + (v * 0).sum(3, keepdim=True), _zeroing_faults(v)
            for rows, queries, blocks in _blocks(q, k, call):
                peak = queries.new_full((*queries.shape[:3], 1), -torch.inf)
                mass, total = (
                    torch.zeros_like(peak),
                    queries.new_zeros((*peak.shape[:3], v.size(3))),
                )
                for block in blocks:
                    earlier, peak = peak, torch.maximum(peak, block.scores.amax(3, keepdim=True))
                    shift = _finite(peak)
                    fade, weights = torch.exp(earlier - shift), block.scores.sub_(shift).exp_()
                    mass = mass * fade + weights.sum(3, keepdim=True)
                    if block.keep is not None:
                        weights *= block.keep
                    total = total * fade + _times(weights, _by_head(v[block.keys]))
                out[rows] = (total / mass.masked_fill(mass == 0, 1)).permute(2, 0, 1, 3)
                lse[rows] = (peak + mass.log())[..., 0].permute(2, 0, 1)
                peaks[rows] = peak[..., 0].permute(2, 0, 1)
        return Partial(
            out, lse.clone(), None, peaks.amax((0, 1)) if call.traits.max_logit else None
        )

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        wide, kv_heads = rowops.sum_dtype(q.dtype), k.size(2)
        dq = rowops.empty_rows(q, q.shape)
        dk, dv = (rowops.empty_rows(x, x.shape, wide).zero_() for x in (k, v))
        dbias, sound_keys = None, _zeroing_faults(k)
        if call.bias is not None and call.traits.bias_needs_grad:
            dbias = call.bias.new_zeros(call.bias.shape)

        def record_bias(kind: str, rows: slice, keys: slice, dscores: Tensor) -> None:
            if dbias is not None and call.traits.bias == kind:
                target = dbias[rows, ..., keys]
                target.copy_(dscores.permute(2, 0, 1, 3).sum_to_size(target.shape))

        with torch.autocast(q.device.type, enabled=False):
            for rows, queries, blocks in _blocks(q, k, call):
                grad = _by_head(dout[rows]).contiguous()
                expected = (grad * _by_head(out[rows])).sum(3, keepdim=True)
                shift = _finite(_by_head(lse[rows, ..., None])) + expected * 0
                total, sound_grad = torch.zeros_like(queries), _zeroing_faults(grad)
                sound_queries = _zeroing_faults(queries)
                for keys, scores, cap_slope, keep, outside in blocks:
                    weights = _inside(scores.sub_(shift).exp_(), outside)
                    dscores = _times(grad, _by_head(v[keys]).mT)
                    if keep is not None:
                        dscores *= keep
                    _inside(dscores.sub_(expected).mul_(weights), outside)
                    dv[keys] += _summed_over_rows(
                        weights if keep is None else weights * keep, sound_grad, kv_heads
                    )
                    record_bias("post_scale_bias", rows, keys, dscores)
                    dscores *= (
                        call.scale
                        if cap_slope is None
                        else _inside(call.scale * cap_slope, outside)
                    )
                    record_bias("pre_scale_bias", rows, keys, dscores)
                    total += _times(dscores, _by_head(sound_keys[keys]))
                    dk[keys] += _summed_over_rows(dscores, sound_queries, kv_heads)
                dq[rows] = total.permute(2, 0, 1, 3)
        return Gradients(dq, dk.to(k.dtype), dv.to(v.dtype), dbias)


BLOCKWISE = Blockwise()
