"""Plan the trade of tokens for heads, after which a rank holds longer sequences of fewer heads."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from ..indexing import HeadSplit, Rows, expand_runs
from ..problem import Documents, Problem
from ..sharding import CONTIGUOUS, ZIGZAG
from .plan import Move, Placement, Strategy, Wave
from .schedule import schedule_for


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


def _order(documents: Documents, size: int, ranks: int, layout: str) -> Rows:
    """From `ranks` neighbouring shards end to end to one shard of `size / ranks`."""
    shard = documents.tokens // size
    if layout == CONTIGUOUS:
        return Rows(0, ranks * shard)
    source, run = np.arange(ranks), np.zeros(ranks, np.int64)
    if layout == ZIGZAG:  # Front chunks ascend with the rank, and back chunks descend.
        source, run = np.concatenate([source, source[::-1]]), np.concatenate([run, run + 1])
    length = np.diff(documents.offsets)[:, None] // (size * len(run) // ranks)
    start = source * shard + documents.offsets[:-1, None] // size + run * length
    return Rows.of(expand_runs(start, np.broadcast_to(length, start.shape)))


def cuts_by_heads(problem: Problem, kv_split: HeadSplit, waves: int) -> bool:
    """Whether each wave can take its own heads. If not, waves can only cut between documents."""
    return kv_split.slots % waves == 0 and kv_split.is_exact and not problem.pairwise


def _document_cuts(problem: Problem, waves: int) -> list[int]:
    """Cut a pack between documents into parts with about equal numbers of tokens."""
    offsets = problem.queries.offsets
    targets = offsets[-1] * np.arange(1, waves) / waves
    nearest = np.abs(offsets[:, None] - targets).argmin(0)
    return sorted({0, *nearest.tolist(), problem.queries.count})


def head_waves(problem: Problem, placement: Placement, strategy: Strategy) -> list[Wave]:
    size, ranks, layout = placement.size, strategy.head_ranks, placement.layout
    q_split, kv_split = split_heads(problem.heads, problem.kv_heads, ranks)
    document_cuts, unit_cuts = [0, problem.queries.count], [0, kv_split.slots]
    if cuts_by_heads(problem, kv_split, strategy.waves):
        unit_cuts = list(range(0, kv_split.slots + 1, kv_split.slots // strategy.waves))
    elif layout != CONTIGUOUS:
        document_cuts = _document_cuts(problem, strategy.waves)
    unit, first_head = q_split.slots // kv_split.slots, placement.rank % ranks * q_split.slots
    waves = []
    for first, stop in pairwise(document_cuts):
        sides = problem.queries, problem.keys
        queries, keys = (side.part(first, stop) for side in sides)
        part = problem._replace(queries=queries, keys=keys)
        ring = size // ranks, placement.rank // ranks
        schedule = schedule_for(part, *ring, layout, strategy.peers_per_stage)
        q_rows, k_rows = (slice(*(side.offsets[[first, stop]] // size).tolist()) for side in sides)
        q_order = _order(queries, size, ranks, layout)
        k_order = q_order if keys == queries else _order(keys, size, ranks, layout)
        for low, high in pairwise(unit_cuts):
            wave = Wave(
                schedule,
                heads=slice(first_head + low * unit, first_head + high * unit),
                kv_heads=high - low,
                documents=slice(first, stop),
                queries=Move(q_split, q_rows, slice(low * unit, high * unit), q_order),
                keys=Move(kv_split, k_rows, slice(low, high), k_order),
            )
            waves.append(wave)
    return waves
