"""Run any plan: around each wave's schedule, the relayout that trades tokens for heads."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import rowops, tape
from ..indexing import HeadSplit
from .exchange import (
    Group,
    Load,
    Trade,
    one_ahead,
    post_to_heads,
    post_to_tokens,
    wait_for_heads,
    wait_for_tokens,
)
from .gradients import attend_backward
from .outline import outline_of
from .plan import Move, Plan, Wave
from .stages import Operands, Pass, Scoring, attend

Value = TypeVar("Value")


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
    halo: Tensor | None = None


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


def _loads(wave: Wave, **tensors: Tensor | None) -> dict[str, Load]:
    """The tensors that are given, each with the move of its side."""
    queries, keys, loads = wave.queries, wave.keys, {}
    assert queries is not None and keys is not None
    for name, x in tensors.items():
        if x is not None and name in ("bias", "mask"):
            loads[name] = _pairwise_move(queries, x), x
        elif x is not None:
            loads[name] = (
                keys if name in ("k", "v") else queries,
                x.unsqueeze(3) if name == "lse" else x,
            )
    return loads


def _query_split(wave: Wave) -> HeadSplit:
    assert wave.queries is not None
    return wave.queries.split


def _with_padding_heads(per_head: Tensor, split: HeadSplit) -> Tensor:
    return F.pad(per_head, (0, split.ranks * split.slots - split.heads))


def _operands_of(wave: Wave, x: Operands, moved: dict[str, Any]) -> Operands:
    split, sinks, slopes = _query_split(wave), x.sinks, x.slopes
    if sinks is not None:
        sinks = _with_padding_heads(sinks, split)[wave.heads]
    if slopes is not None:
        if slopes.size(0) > 1 and wave.documents is not None:
            # The padding at the end of a pack is one more document, which has no slopes.
            slopes = F.pad(slopes, (0, 0, 0, 1))[wave.documents.on(slopes.device)]
        slopes = _with_padding_heads(slopes, split)[:, wave.heads].contiguous()
    q, k, v = moved["q"], moved["k"], moved["v"]
    return Operands(q, k, v, moved.get("bias"), sinks, moved.get("mask"), slopes)


def _forward_moved(plan: Plan, group: Group, run: Pass, x: Operands) -> Result:
    def post(wave: Wave) -> Trade:
        return post_to_heads(group, _loads(wave, q=x.q, k=x.k, v=x.v, bias=x.bias, mask=x.mask))

    out, wide = rowops.empty_rows(x.q, (*x.q.shape[:3], x.v.size(3))), rowops.sum_dtype(x.q.dtype)
    local = Saved(None, None, None, None, None)
    if not plan.saves_moved_queries:
        local = Saved(x.q, None, None, out, x.q.new_empty(x.q.shape[:3], dtype=wide))
    if not plan.saves_moved_keys:
        local = local._replace(k=x.k, v=x.v)
    split, max_logit, saved = _query_split(plan.waves[0]), None, [local]
    if run.scoring.traits.max_logit:
        max_logit = x.q.new_full((split.ranks * split.slots,), -torch.inf, dtype=wide)

    def forward_wave(wave: Wave, y: Operands) -> Trade:
        moved_out, moved_lse, greatest = attend(wave.schedule, run, y)
        if max_logit is not None and greatest is not None:
            max_logit[wave.heads] = torch.maximum(max_logit[wave.heads], greatest)
        pairs = zip((y.q, y.k, y.v, moved_out, moved_lse), local, strict=False)
        saved.append(Saved(*[moved if own is None else None for moved, own in pairs]))
        results = {"out": moved_out} | ({} if local.lse is None else {"lse": moved_lse[..., None]})
        return post_to_tokens(group, results, _loads(wave, out=out, lse=local.lse))

    returning: Trade = []
    for wave, arriving in one_ahead(plan.waves, post):
        earlier, returning = (
            returning,
            forward_wave(wave, _operands_of(wave, x, wait_for_heads(arriving))),
        )
        wait_for_tokens(earlier)
    wait_for_tokens(returning)
    return Result(out, None if max_logit is None else max_logit[: split.heads], saved, run.states)


def _backward_moved(
    plan: Plan, group: Group, run: Pass, x: Operands, saved: list[Saved], dout: Tensor
) -> Operands:
    def post(item: tuple[Wave, Saved]) -> Trade:
        loads = _loads(item[0], dout=dout, **saved[0]._asdict(), bias=x.bias, mask=x.mask)
        return post_to_heads(group, loads)

    split, local = _query_split(plan.waves[0]), dict[str, Tensor]()
    dsinks = None if x.sinks is None else _with_padding_heads(torch.zeros_like(x.sinks), split)

    def gradients_of(wave: Wave, moved: dict[str, Any]) -> dict[str, Tensor]:
        lse = moved["lse"] if plan.saves_moved_queries else moved["lse"].squeeze(3)
        y = _operands_of(wave, x, moved)
        grads = attend_backward(wave.schedule, run, y, moved["dout"], moved["out"], lse)._asdict()
        if dsinks is not None:
            dsinks[wave.heads] += grads.pop("sinks")
        return {name: grad for name, grad in grads.items() if grad is not None}

    returning: Trade = []
    for (wave, kept), arriving in one_ahead(zip(plan.waves, saved[1:], strict=True), post):
        grads = gradients_of(wave, kept._asdict() | wait_for_heads(arriving))
        if not local:  # Allocated late, once the kernel's workspace is free again.
            for name, grad in grads.items():
                local[name] = rowops.empty_rows(dout, getattr(x, name).shape, grad.dtype)
        earlier, returning = returning, post_to_tokens(group, grads, _loads(wave, **local))
        wait_for_tokens(earlier)
    wait_for_tokens(returning)
    return Operands(**local, sinks=None if dsinks is None else dsinks[: split.heads])


def _forward(plan: Plan, groups: Groups, scoring: Scoring, x: Operands) -> Result:
    run = Pass(scoring, groups.keys)
    if plan.strategy.head_ranks > 1:
        return _forward_moved(plan, groups.heads, run, x)
    out, lse, max_logit = attend(plan.waves[0].schedule, run, x)
    return Result(out, max_logit, [Saved(x.q, x.k, x.v, out, lse, run.halo)], run.states)


def _backward(
    plan: Plan, group: Group, run: Pass, x: Operands, saved: list[Saved], dout: Tensor
) -> Operands:
    if plan.strategy.head_ranks > 1:
        return _backward_moved(plan, group, run, x, saved, dout)
    out, lse = saved[0].out, saved[0].lse
    assert out is not None and lse is not None
    return attend_backward(plan.waves[0].schedule, run, x, dout, out, lse)


def _taped(
    plan: Plan, scoring: Scoring, device: torch.device, inputs: list[Any], work: partial[Value]
) -> Value:
    if scoring.dropout:  # A seed is no input of a tape.
        return work()
    outline = outline_of(plan, scoring.traits, scoring.allowed)
    kind = work.func, scoring, device, torch.is_autocast_enabled(device.type)
    if outline is None:
        return tape.run(plan, kind, inputs, work)
    inputs = [*inputs, *outline.tiles, *[table.on(device) for table in outline.tables]]
    return tape.run(None, (kind, outline.form), inputs, work)


def forward(plan: Plan, groups: Groups, scoring: Scoring, x: Operands) -> Result:
    work = partial(_forward, plan, groups, scoring, x)
    result = _taped(plan, scoring, x.q.device, [*groups, *x], work)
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
    work = partial(
        _backward,
        plan,
        groups.heads,
        Pass(scoring, groups.keys, states, saved[0].halo),
        x,
        saved,
        dout,
    )
    return _taped(plan, scoring, dout.device, [*groups, dout, *x[3:], *chain(*saved)], work)
