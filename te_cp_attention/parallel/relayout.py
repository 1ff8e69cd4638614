"""Plan the trade of tokens for heads, after which a rank holds longer sequences of fewer heads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..indexing import DeviceArray, HeadSplit, Ints, Rows, expand_runs
from ..problem import Documents, Problem
from ..sharding import CONTIGUOUS, ZIGZAG
from .grouping import document_groups
from .plan import Move, Placement, Strategy, Wave
from .schedule import schedule_for, shape_of_any_part
from .teams import teams_of


@lru_cache(maxsize=64)
def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[HeadSplit, HeadSplit]:
    """Deal query and K/V heads to any number of ranks, so that all get the same shapes.

    The unit is one K/V head with some of its query heads: as many as leave the busiest rank the
    least work. A K/V head is repeated for each of its units, and zeros fill the last ranks.
    """
    group = heads // kv_heads

    def units_per_rank(unit: int) -> int:
        return -(-heads // unit // ranks)

    units = (unit for unit in range(group, 0, -1) if group % unit == 0)
    unit = min(units, key=lambda unit: units_per_rank(unit) * unit)
    count = units_per_rank(unit)
    return HeadSplit(heads, 1, ranks, count * unit), HeadSplit(
        kv_heads, group // unit, ranks, count
    )


def _order(part: Documents, size: int, ranks: int, layout: str) -> Rows:
    """From `ranks` neighbouring shards end to end to one shard of `size / ranks`."""
    shard = part.tokens // size
    if layout == CONTIGUOUS:
        return Rows(0, ranks * shard)
    source, run = np.arange(ranks), np.zeros(ranks, np.int64)
    if layout == ZIGZAG:  # Front chunks ascend with the rank, and back chunks descend.
        source, run = np.concatenate([source, source[::-1]]), np.concatenate([run, run + 1])
    length = part.rooms[:, None] // (size * len(run) // ranks)
    start = source * shard + part.offsets[:-1, None] // size + run * length
    return Rows.of(expand_runs(start, np.broadcast_to(length, start.shape)))


class _Side(NamedTuple):
    """The queries or the keys of some documents."""

    part: Documents
    rows: Rows
    order: Rows


def _local_rows(whole: Documents, chosen: Ints, size: int) -> Rows:
    return Rows.of(expand_runs(whole.offsets[chosen] // size, whole.rooms[chosen] // size))


def _side(whole: Documents, chosen: Ints | None, size: int, ranks: int, layout: str) -> _Side:
    part, rows = whole, Rows(0, whole.tokens // size)
    if chosen is not None:
        part = whole.part(chosen)
        rows = _local_rows(whole, chosen, size)
    return _Side(part, rows, _order(part, size, ranks, layout))


def cuts_by_heads(problem: Problem, kv_split: HeadSplit, waves: int) -> bool:
    """Whether each wave can take its own heads. If not, waves can only cut between documents."""
    return kv_split.slots % waves == 0 and kv_split.is_exact and not problem.pairwise


def head_waves(problem: Problem, placement: Placement, strategy: Strategy) -> list[Wave]:
    size, ranks, layout = placement.size, strategy.head_ranks, placement.layout
    q_split, kv_split = split_heads(problem.heads, problem.kv_heads, ranks)
    by_heads = strategy.waves if cuts_by_heads(problem, kv_split, strategy.waves) else 1
    groups: Sequence[Ints | None] = [None]
    if layout != CONTIGUOUS and problem.queries.count > 1:
        groups = document_groups(problem.queries, strategy.waves // by_heads)
    unit, first_head = q_split.slots // kv_split.slots, placement.rank % ranks * q_split.slots
    waves = []
    for chosen in groups:
        queries = keys = _side(problem.queries, chosen, size, ranks, layout)
        if problem.keys != problem.queries:
            keys = _side(problem.keys, chosen, size, ranks, layout)
        part = problem._replace(queries=queries.part, keys=keys.part)
        ring = size // ranks, placement.rank // ranks
        schedule = schedule_for(part, *ring, layout, strategy.peers_per_stage)
        for low, high in pairwise(range(0, kv_split.slots + 1, kv_split.slots // by_heads)):
            wave = Wave(
                schedule,
                heads=slice(first_head + low * unit, first_head + high * unit),
                kv_heads=high - low,
                documents=None if chosen is None else DeviceArray(chosen),
                queries=Move(q_split, queries.rows, slice(low * unit, high * unit), queries.order),
                keys=Move(kv_split, keys.rows, slice(low, high), keys.order),
            )
            waves.append(wave)
    return waves


def team_wave(problem: Problem, placement: Placement, strategy: Strategy) -> list[Wave]:
    """Neighbouring ranks are in different teams. So a message that holds every team's rows for each
    member in turn falls into equal parts, one for each rank.
    """
    size, teams = placement.size, teams_of(problem, strategy.teams)
    assert teams is not None
    q_split, kv_split = split_heads(problem.heads, problem.kv_heads, size // len(teams))
    member, team = divmod(placement.rank, len(teams))
    part = problem.queries.part(teams[team])
    rows = _local_rows(problem.queries, np.concatenate(teams), size)
    order = _order(part, size, size, placement.layout)
    schedule = schedule_for(problem._replace(queries=part, keys=part), 1, 0, placement.layout, 1)
    wave = Wave(
        replace(schedule, shapes=[shape_of_any_part(problem)]),
        heads=slice(member * q_split.slots, (member + 1) * q_split.slots),
        kv_heads=kv_split.slots,
        documents=DeviceArray(teams[team]),
        queries=Move(q_split, rows, slice(0, q_split.slots), order),
        keys=Move(kv_split, rows, slice(0, kv_split.slots), order),
    )
    return [wave]
