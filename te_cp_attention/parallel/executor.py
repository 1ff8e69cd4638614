"""Run any plan: around each wave's schedule, the relayout that trades tokens for heads."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import rowops
from .exchange import Arriving, Group, Returning, one_ahead, to_heads, to_tokens
from .plan import HeadSplit, Move, Plan, Wave
from .stages import Operands, Pass, Scoring, attend, attend_backward


class Groups(NamedTuple):
    """Both are the CP group, except under "a2a+p2p"."""

    heads: Group = None
    keys: Group = None


class Saved(NamedTuple):
    """What backward reads, in the caller's layout or in a wave's. None: it is in the other."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    out: Tensor | None
    lse: Tensor | None


class Result(NamedTuple):
    out: Tensor
    max_logit: Tensor | None
    saved: list[Saved]  # the caller's layout, then each moved wave
    states: list[Any]


def _pairwise_move(move: Move, pairwise: Tensor) -> Move:
    """A bias or mask travels with the queries; one that all heads share goes to every rank."""
    if pairwise.size(2) == move.split.heads:
        return move
    ranks = move.split.ranks
    return replace(move, split=HeadSplit(1, ranks, ranks, 1), slots=slice(0, 1))


def _moves(wave: Wave) -> tuple[Move, Move]:
    assert wave.queries is not None and wave.keys is not None
    return wave.queries, wave.keys


def _post(wave: Wave, group: Group, x: Operands, local: Saved) -> dict[str, Arriving]:
    """Start moving whatever is still in the caller's layout."""
    queries, keys = _moves(wave)
    posted = {}
    if local.k is not None and local.v is not None:
        posted["k v"] = to_heads(group, keys, local.k, local.v)
    if local.q is not None:
        posted["q"] = to_heads(group, queries, local.q)
    if local.out is not None and local.lse is not None:
        posted["out"] = to_heads(group, queries, local.out)
        posted["lse"] = to_heads(group, queries, local.lse.unsqueeze(3))
    for name, pairwise in ("bias", x.bias), ("mask", x.mask):
        if pairwise is not None:
            posted[name] = to_heads(group, _pairwise_move(queries, pairwise), pairwise)
    return posted


def _wait(posted: dict[str, Arriving]) -> dict[str, Any]:
    return {
        name: x
        for names, arriving in posted.items()
        for name, x in zip(names.split(), arriving.wait(), strict=True)
    }


def _with_padding_heads(per_head: Tensor, split: HeadSplit, value: float = 0) -> Tensor:
    return F.pad(per_head, (0, split.ranks * split.slots - split.heads), value=value)


def _operands_of(wave: Wave, x: Operands, moved: dict[str, Any]) -> Operands:
    split, sinks, slopes = _moves(wave)[0].split, x.sinks, x.slopes
    if sinks is not None:
        sinks = _with_padding_heads(sinks, split)[wave.heads]
    if slopes is not None:
        per_document = slopes.size(0) > 1 and x.q.size(1) == 1
        slopes = slopes[wave.documents] if per_document else slopes
        slopes = _with_padding_heads(slopes, split)[:, wave.heads].contiguous()
    q, k, v = moved["q"], moved["k"], moved["v"]
    return Operands(q, k, v, moved.get("bias"), sinks, moved.get("mask"), slopes)


def _forward_moved(plan: Plan, group: Group, run: Pass, x: Operands) -> Result:
    keeps_q, keeps_k = plan.saves_moved_queries, plan.saves_moved_keys
    out = rowops.empty_rows(x.q, (*x.q.shape[:3], x.v.size(3)))
    wide = rowops.sum_dtype(x.q.dtype)
    lse = None if keeps_q else x.q.new_empty(x.q.shape[:3], dtype=wide)
    local = Saved(
        None if keeps_q else x.q,
        None if keeps_k else x.k,
        None if keeps_k else x.v,
        None if keeps_q else out,
        lse,
    )
    split, max_logit = _moves(plan.waves[0])[0].split, None
    if run.scoring.traits.max_logit:
        max_logit = x.q.new_full((split.ranks * split.slots,), -torch.inf, dtype=wide)
    saved, inputs = [local], Saved(x.q, x.k, x.v, None, None)
    returning: list[Returning] = []
    for wave, posted in one_ahead(plan.waves, lambda wave: _post(wave, group, x, inputs)):
        y, queries = _operands_of(wave, x, _wait(posted)), _moves(wave)[0]
        moved_out, moved_lse, greatest = attend(wave.schedule, run, y)
        earlier, returning = returning, [to_tokens(group, queries, [moved_out], [out])]
        if lse is not None:
            returning.append(to_tokens(group, queries, [moved_lse[..., None]], [lse[..., None]]))
        for transfer in earlier:
            transfer.wait()
        if max_logit is not None and greatest is not None:
            max_logit[wave.heads] = torch.maximum(max_logit[wave.heads], greatest)
        moved = y.q, y.k, y.v, moved_out, moved_lse
        saved.append(
            Saved(*(m if own is None else None for m, own in zip(moved, local, strict=True)))
        )
    for transfer in returning:
        transfer.wait()
    return Result(out, None if max_logit is None else max_logit[: split.heads], saved, run.states)


def _backward_moved(
    plan: Plan, group: Group, run: Pass, x: Operands, saved: list[Saved], dout: Tensor
) -> Operands:
    def post(item: tuple[Wave, Saved]) -> dict[str, Arriving]:
        wave = item[0]
        return {"dout": to_heads(group, _moves(wave)[0], dout), **_post(wave, group, x, saved[0])}

    split = _moves(plan.waves[0])[0].split
    dsinks = None if x.sinks is None else _with_padding_heads(torch.zeros_like(x.sinks), split)
    local: list[Tensor] = []
    dbias = None
    if x.bias is not None and run.scoring.traits.bias_needs_grad:
        dbias = x.bias.new_empty(x.bias.shape)

    def backward_wave(wave: Wave, moved: dict[str, Any]) -> list[Returning]:
        y, (queries, keys) = _operands_of(wave, x, moved), _moves(wave)
        lse = moved["lse"].view(y.q.shape[:3]) if moved["lse"].dim() == 4 else moved["lse"]
        grads = attend_backward(wave.schedule, run, y, moved.pop("dout"), moved["out"], lse)
        if not local:  # Allocated late, once the kernel's workspace is free again.
            local.extend(rowops.empty_rows(dout, each.shape) for each in x[:3])
        returning = [
            to_tokens(group, queries, grads[:1], local[:1]),
            to_tokens(group, keys, grads[1:3], local[1:]),
        ]
        if dbias is not None and grads.bias is not None:
            returning.append(
                to_tokens(group, _pairwise_move(queries, dbias), [grads.bias], [dbias])
            )
        if dsinks is not None and grads.sinks is not None:
            dsinks[wave.heads] += grads.sinks
        return returning

    returning: list[Returning] = []
    for (wave, kept), posted in one_ahead(zip(plan.waves, saved[1:], strict=True), post):
        earlier, returning = returning, backward_wave(wave, kept._asdict() | _wait(posted))
        for transfer in earlier:
            transfer.wait()
    for transfer in returning:
        transfer.wait()
    dq, dk, dv = local
    return Operands(dq, dk, dv, dbias, None if dsinks is None else dsinks[: split.heads])


def forward(plan: Plan, groups: Groups, scoring: Scoring, x: Operands) -> Result:
    run = Pass(scoring, groups.keys)
    if plan.strategy.head_ranks > 1:
        result = _forward_moved(plan, groups.heads, run, x)
    else:
        out, lse, max_logit = attend(plan.waves[0].schedule, run, x)
        result = Result(out, max_logit, [Saved(x.q, x.k, x.v, out, lse)], run.states)
    if result.max_logit is not None:
        for group in dict.fromkeys(groups):
            if group is not None:
                dist.all_reduce(result.max_logit, dist.ReduceOp.MAX, group=group)
    return result


def backward(
    plan: Plan,
    groups: Groups,
    scoring: Scoring,
    x: Operands,
    saved: list[Saved],
    states: list[Any],
    dout: Tensor,
) -> Operands:
    """Of `x.q`, `x.k` and `x.v`, only the shapes are read unless `saved[0]` holds them too."""
    run = Pass(scoring, groups.keys, states)
    if plan.strategy.head_ranks > 1:
        return _backward_moved(plan, groups.heads, run, x, saved, dout)
    out, lse = saved[0].out, saved[0].lse
    assert out is not None and lse is not None
    return attend_backward(plan.waves[0].schedule, run, x, dout, out, lse)
