"""What a plan asks of one rank, counted from its kernel calls and exchanges."""

from dataclasses import dataclass

from ..backends.tile import Tile
from ..parallel.plan import Move, Plan, Wave
from ..problem import Problem


@dataclass(frozen=True)
class Load:
    """For one layer's forward and backward."""

    calls: int  # in the forward
    pairs: int  # of a query and a key that it sees, over all heads and the batch
    flops: int
    sent_bytes: int  # to other ranks
    saved_bytes: int  # from the forward to the backward
    buffer_bytes: int  # of the largest message, on top of that


def _visible_pairs(tile: Tile) -> int:
    first, stop, _ = (tile if tile.segments is None else tile.compacted[0]).row_ranges.host
    return int((stop - first).sum())


def _head_rows(move: Move) -> int:
    """The (token, head) rows of a relayout's message, with the part that this rank keeps."""
    return len(move.rows) * (move.slots.stop - move.slots.start) * move.split.ranks


def _relayout_bytes(problem: Problem, plan: Plan, wave: Wave) -> tuple[int, int]:
    """All that is sent, and the largest message."""
    if wave.queries is None or wave.keys is None:
        return 0, 0
    q_rows, kv_rows = (_head_rows(move) * problem.batch for move in (wave.queries, wave.keys))
    width = (problem.qk_dim + problem.v_dim) * problem.element_size
    # The operands go out and their gradients return. What was not saved moved goes out again.
    moved = q_rows * (2 * width if plan.saves_moved_queries else 3 * width + 8)
    moved += kv_rows * width * (2 if plan.saves_moved_keys else 3)
    largest = q_rows * problem.qk_dim * problem.element_size + kv_rows * width
    return moved // plan.strategy.head_ranks * (plan.strategy.head_ranks - 1), largest


def load_of(problem: Problem, plan: Plan, cp_size: int, rank: int) -> Load:
    calls = list(plan.calls())
    pairs = problem.batch * sum(
        _visible_pairs(call.tile)
        * (len(call.rows) // call.tile.rows)
        * (wave.heads.stop - wave.heads.start)
        for wave, call in calls
    )
    row_bytes = (problem.qk_dim + problem.v_dim) * problem.element_size * problem.batch
    sent = largest = halo = 0
    for wave in plan.waves:
        moved, message = _relayout_bytes(problem, plan, wave)
        sent, largest = sent + moved, max(largest, message)
        for fetch in (stage.fetch for stage in wave.schedule.stages if stage.fetch is not None):
            going, coming = sum(fetch.send_counts), sum(fetch.receive_counts)
            kept = fetch.send_counts[rank // plan.strategy.head_ranks]
            # Keys go out in both passes unless they are saved, and their gradients come home.
            sent += ((2 - fetch.saved) * (going - kept) + coming - kept) * wave.kv_heads * row_bytes
            halo += fetch.saved * coming * wave.kv_heads * row_bytes
            largest = max(largest, max(going, coming) * wave.kv_heads * row_bytes)
    tokens = problem.queries.tokens // cp_size
    lse = 4 * tokens * problem.heads * problem.batch
    saved = tokens * (problem.heads + problem.kv_heads) * row_bytes + lse + halo
    # Two matrix products in the forward, and five in the backward.
    flops = 2 * pairs * (4 * problem.qk_dim + 3 * problem.v_dim)
    return Load(len(calls), pairs, flops, sent, saved, largest)
