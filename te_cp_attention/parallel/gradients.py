"""One schedule's backward: fetch each stage's keys again, and send their gradients to the owners.

With `CUDA_DEVICE_MAX_CONNECTIONS=1`, a transfer that is posted right after another holds up the
next kernel until the first is done. A stage has two, the next fetch and the last return, so large
stages run in two halves of their heads, with one transfer posted before each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import rowops
from ..backends import launch
from .exchange import Transfer, columns
from .merge import RowSum, sink_gradient
from .plan import Fetch, PlannedCall, Schedule, Stage
from .stages import Operands, Pass, with_keys

# Queries times heads. Half as many still fill an H100 four times over.
HALVED_FROM = 1 << 17


def runs_in_halves(fetches: int, query_rows: int, kv_heads: int, packed: bool) -> bool:
    """A pack's stages are bound by the host already."""
    return fetches > 1 and query_rows >= HALVED_FROM and kv_heads % 2 == 0 and not packed


@dataclass(frozen=True)
class _Heads:
    """All of the heads or half of them, with the running sums of their gradients."""

    parts: int
    part: int
    x: Operands
    merged: tuple[Tensor, Tensor, Tensor]  # the output's gradient, the output and the LSE
    dq: RowSum
    own: list[RowSum]  # dK and dV

    def of(self, x: Tensor) -> Tensor:
        return x if self.parts == 1 else x.chunk(self.parts, 2)[self.part]


class _Return(NamedTuple):
    fetch: Fetch
    message: Tensor


def _heads(
    schedule: Schedule, x: Operands, merged: tuple[Tensor, Tensor, Tensor], halved: list[Tensor]
) -> list[_Heads]:
    """`halved` is dQ, dK and dV for two halves to fill, or empty."""
    overlaps = schedule.row_overlap, schedule.key_overlap, schedule.key_overlap
    if not halved:
        dq, *own = map(RowSum, x[:3], overlaps)
        return [_Heads(1, 0, x, merged, dq, own)]
    halves = []
    for part in range(2):
        q, k, v, dout, out, lse, *into = (t.chunk(2, 2)[part] for t in (*x[:3], *merged, *halved))
        dq, *own = map(RowSum, (q, k, v), overlaps, into)
        halves.append(_Heads(2, part, Operands(q, k, v), (dout, out, lse), dq, own))
    return halves


def _add_pairs(total: Tensor, planned: PlannedCall, part: Tensor) -> None:
    """Tiles may share hidden pairs, where the gradient is zero, so this rounds nothing."""
    assert planned.tile.positions is not None
    row, key = (
        slice(side.start, side.stop) if side.index is None else side.index.on(total.device)
        for side in (planned.rows, planned.tile.positions.key_columns)
    )
    if isinstance(row, Tensor) and isinstance(key, Tensor):
        total[row[:, None], :, :, key] += part.permute(0, 3, 1, 2)
    else:
        total[row, :, :, key] += part


def _should_halve(schedule: Schedule, run: Pass, x: Operands) -> bool:
    """Dropout must repeat the forward's calls, and a bias or a mask may be shared by all heads."""
    is_plain = not run.scoring.dropout and x.bias is None and x.mask is None and x.slopes is None
    fetches = sum(stage.fetch is not None for stage in schedule.stages)
    is_packed = any(shape.varlen for shape in schedule.shapes)
    return is_plain and runs_in_halves(fetches, x.q.shape[:3].numel(), x.k.size(2), is_packed)


def attend_backward(
    schedule: Schedule, run: Pass, x: Operands, dout: Tensor, out: Tensor, lse: Tensor
) -> Operands:
    """The gradients of the operands. Halving does not change the order of the transfers."""
    dsinks = None if x.sinks is None else sink_gradient(x.sinks, dout, out, lse)
    dbias, widths = None, (x.k.size(3), x.v.size(3))
    if x.bias is not None and run.scoring.traits.bias_needs_grad:
        dbias = torch.zeros_like(x.bias)
    is_halved = _should_halve(schedule, run, x)
    halved = [rowops.empty_rows(t, t.shape) for t in x[:3]] if is_halved else []
    *early, late = parts = _heads(schedule, x, (dout, out, lse), halved)

    def run_call(
        heads: _Heads, planned: PlannedCall, keys: Sequence[Tensor], sums: list[RowSum]
    ) -> None:
        state = run.states[run.calls_made] if run.states else launch.STATE_NOT_KEPT
        kernel, call = run.prepare(planned, heads.x)
        k, v = (rowops.take(heads.of(each), planned.keys) for each in keys)
        q, grad, *merged = [rowops.take(each, planned.rows) for each in (heads.x.q, *heads.merged)]
        grads = launch.backward(kernel, grad, q, k, v, merged[0], merged[1], call, state)
        heads.dq.add(planned.rows, grads.dq)
        sums[0].add(planned.keys, grads.dk)
        sums[1].add(planned.keys, grads.dv)
        if dbias is not None and grads.dbias is not None:
            _add_pairs(dbias, planned, grads.dbias)

    def run_own(heads: _Heads, stage: Stage) -> None:
        for planned in stage.calls:
            run_call(heads, planned, (x.k, x.v), heads.own)

    def run_fetched(heads: _Heads, stage: Stage, keys: Sequence[Tensor], going: _Return) -> None:
        targets = map(heads.of, columns(going.message, widths))
        sums = [RowSum(target, going.fetch.overlap, into=target) for target in targets]
        for planned in stage.calls:
            run_call(heads, planned, keys, sums)
        for total in sums:
            total.result()

    def post(ready: list[_Return]) -> list[tuple[Fetch, Transfer]]:
        return [(f, Transfer(run.group, m, f.receive_counts, f.send_counts)) for f, m in ready]

    def settle(returning: list[tuple[Fetch, Transfer]]) -> None:
        for fetch, transfer in returning:
            arrived = columns(transfer.wait(), widths)
            for heads in parts:
                for total, part in zip(heads.own, arrived, strict=True):
                    total.add(fetch.send, heads.of(part))

    ready: list[_Return] = []
    for stage, keys in with_keys(schedule, run, x.k, x.v):
        if stage.fetch is None:
            run_own(parts[0], stage)
            continue
        going = _Return(stage.fetch, x.k.new_empty((*keys[0].shape[:3], sum(widths))))
        for heads in early:
            run_fetched(heads, stage, keys, going)
        returning, ready = post(ready), [going]
        run_fetched(late, stage, keys, going)
        del keys
        settle(returning)
    returning = post(ready)
    if halved:  # The second half of the rank's own keys was left to hide the last return.
        run_own(late, schedule.stages[0])
    dqs = [heads.dq.result() for heads in parts]  # Converted while the last gradients travel.
    settle(returning)
    own = [total.result() for heads in parts for total in heads.own]
    dq, dk, dv = halved or (*dqs, *own)
    return Operands(dq, dk, dv, dbias, dsinks)
