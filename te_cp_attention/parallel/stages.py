"""One schedule's forward: fetch each stage's keys, call the kernels, and merge what they return."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import rowops, tape
from ..backends import launch
from ..backends.protocol import Call, Kernel, Request, Traits
from ..backends.selection import Allowed, note_use, select
from ..randomness import seed_of_call
from .exchange import Group, Transfer, columns, fetch_keys, one_ahead
from .merge import Merge
from .plan import Fetch, PlannedCall, Schedule, Stage


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # [local rows, batch or 1, heads or 1, all keys]
    sinks: Tensor | None = None  # [heads]
    mask: Tensor | None = None  # laid out like `bias`
    slopes: Tensor | None = None  # [sequences or 1, heads]


class Scoring(NamedTuple):
    traits: Traits
    allowed: Allowed
    scale: float
    softcap: float = 0.0
    dropout: float = 0.0
    seed: int | Tensor = 0


@dataclass
class Pass:
    """One forward or backward over a plan. Both visit the calls in the same order."""

    scoring: Scoring
    group: Group  # across which keys travel
    states: list[Any] = field(default_factory=list)  # of each call's dropout, from the forward
    halo: Tensor | None = None  # the keys of a `Fetch` that is saved, from the forward
    calls_made: int = 0

    def prepare(self, planned: PlannedCall, x: Operands) -> tuple[Kernel, Call]:
        scoring, tile = self.scoring, planned.tile
        batch = x.q.size(1) * planned.rows.copies
        request = Request(scoring.traits, tile.shape, batch, x.q.size(2), x.k.size(2))
        seed = seed_of_call(scoring.seed, self.calls_made) if scoring.dropout else 0
        self.calls_made += 1
        slopes = x.slopes
        if slopes is not None and slopes.size(0) > 1 and planned.documents is not None:
            slopes = slopes[planned.documents.on(slopes.device)]
        bias, mask = _pairs_of(x.bias, planned), _pairs_of(x.mask, planned)
        options = scoring.scale, scoring.softcap, scoring.dropout, seed
        call = Call(tile, scoring.traits, *options, bias, mask, slopes)
        kernel = select(request, scoring.allowed)
        tape.call(note_use, kernel.name)
        return kernel, call


def _pairs_of(pairwise: Tensor | None, planned: PlannedCall) -> Tensor | None:
    if pairwise is None:
        return None
    assert planned.tile.positions is not None
    rows, keys = rowops.take(pairwise, planned.rows), planned.tile.positions.key_columns
    if keys.index is None:
        return rows[..., keys.start : keys.stop]
    return rows.index_select(3, keys.index.on(rows.device))


def with_keys(
    schedule: Schedule, run: Pass, k: Tensor, v: Tensor
) -> Iterator[tuple[Stage, Sequence[Tensor]]]:
    def post(stage: Stage) -> Transfer | None:
        if stage.fetch is None or (stage.fetch.saved and run.halo is not None):
            return None
        return fetch_keys(run.group, stage.fetch, k, v)

    def keys_of(fetch: Fetch | None, transfer: Transfer | None) -> Sequence[Tensor]:
        if fetch is None:
            return k, v
        arrived = run.halo if transfer is None else transfer.wait()
        assert arrived is not None
        if fetch.saved:
            run.halo = arrived
        return columns(arrived, (k.size(3), v.size(3)))

    for stage, transfer in one_ahead(schedule.stages, post):
        yield stage, keys_of(stage.fetch, transfer)


def attend(schedule: Schedule, run: Pass, x: Operands) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the LSE and, if asked for, each head's greatest score."""
    merge, max_logit = Merge(x.q, x.v.size(3), schedule.row_overlap), None
    if run.scoring.traits.max_logit:
        max_logit = x.q.new_full(x.q.shape[2:3], -torch.inf, dtype=rowops.sum_dtype(x.q.dtype))

    def forward_call(planned: PlannedCall, keys: Sequence[Tensor]) -> None:
        kernel, call = run.prepare(planned, x)
        k, v = rowops.take(keys[0], planned.keys), rowops.take(keys[1], planned.keys)
        part = launch.forward(kernel, rowops.take(x.q, planned.rows), k, v, call)
        merge.add(planned.rows, part.out, part.lse)
        if run.scoring.dropout:
            run.states.append(part.state)
        if max_logit is not None and part.max_logit is not None:
            torch.maximum(max_logit, part.max_logit, out=max_logit)

    for stage, keys in with_keys(schedule, run, x.k, x.v):
        for planned in stage.calls:
            forward_call(planned, keys)
        del keys  # Free them before the next fetch is posted.
    return *merge.result(x.sinks), max_logit
