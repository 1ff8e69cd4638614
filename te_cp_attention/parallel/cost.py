"""Choose a strategy: the one that `cp_comm_type` names, or the cheapest by a small model.

The model estimates one forward and backward on the busiest rank. It reads only the global problem
and the link speed, so every rank makes the same choice.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..indexing import HeadSplit, Ints
from ..problem import Problem
from ..sharding import CONTIGUOUS, ZIGZAG
from .gradients import runs_in_halves
from .grouping import SECOND_WAVE_SHARE
from .plan import Placement, Strategy
from .relayout import cuts_by_heads, split_heads
from .schedule import splits_cleanly
from .teams import teams_of

# An H100 with cuDNN. Only their ratios to each other and to the link speed matter.
FLOPS = 620e12
MEMORY_BYTES_PER_S = 2.7e12
KERNEL_BLOCK = 128  # Kernels work on blocks of this many rows and keys.
FORWARD_SHARE = 0.28  # of the kernels' time
TAIL_SECONDS = 0.15e-3  # Each further stage or wave ends its kernels on a half-empty GPU.
BLOCK_SECONDS = 7e-6  # One block of pairs on one SM. A row of blocks cannot be shared out.
HOST_SECONDS_PER_STAGE = 0.9e-3  # or per wave; the call itself costs as much again
# On the host's time, for a pack that eight layers share. It is read and planned; and unless its
# outline is a known one, its passes are recorded too.
NEW_PACK_FACTOR, NEW_OUTLINE_FACTOR = 1.25, 2.0
# cuDNN's windowed backward skips no block when a sequence has more keys than queries.
SLOW_WINDOW_FACTOR = 2.0
STAGE_BYTES = 1 << 30  # of fetched keys, their gradients and the kernel's workspace
WAVES = (1, 2, 4)
LONGEST_IN_A_TEAM = 1.1  # One document's work over an even share, beyond which no deal is sought.


class Estimate(NamedTuple):
    strategy: Strategy
    compute: float  # seconds
    copies: float
    exposed_transfer: float
    host: float

    @property
    def seconds(self) -> float:
        """The slower of the device and the host, which never overlap perfectly."""
        device = self.compute + self.copies + self.exposed_transfer
        return max(device, self.host) + 0.1 * min(device, self.host)


def _row_bytes(problem: Problem, heads: float) -> float:
    """Of one token's Q and output, or its K and V."""
    return heads * (problem.qk_dim + problem.v_dim) * problem.batch * problem.element_size


def _kernel_seconds(problem: Problem, heads: int, rows: Ints, reach: Ints, keys: float) -> float:
    pairs = float((rows + -rows % KERNEL_BLOCK) @ (reach + KERNEL_BLOCK))
    flops = 7 * pairs * _row_bytes(problem, heads) / problem.element_size
    # Backward clears and converts an fp32 dQ, and writes dK and dV once per query head.
    traffic = (3 * float(rows.sum()) + 2 * keys) * _row_bytes(problem, heads)
    return flops / FLOPS + traffic / MEMORY_BYTES_PER_S


def _exposed_by_stages(
    fetch: float, stages: int, local: float, remote: float, halved: bool
) -> float:
    """The local call hides the first fetch, and each stage the next."""

    def uncovered(cover: float) -> float:
        return max(0, fetch - cover)

    back, stage = 1 - FORWARD_SHARE, remote / stages
    exposed = uncovered(FORWARD_SHARE * local) + (stages - 1) * uncovered(FORWARD_SHARE * stage)
    if halved:
        return (
            exposed
            + 2 * uncovered(back * local / 2)
            + 2 * (stages - 1) * uncovered(back * stage / 2)
        )
    # The last return is bare, and so is one transfer wherever two are posted together.
    return (
        exposed
        + max(1, stages - 1) * fetch
        + uncovered(back * local)
        + (stages - 1) * uncovered(back * stage)
    )


def _moving_keys(problem: Problem, placement: Placement, reach: Ints) -> Iterator[Estimate]:
    size, rows, keys = placement.size, problem.queries.lengths, problem.keys.lengths
    shard, runs = problem.keys.tokens / size, 2 if placement.layout == ZIGZAG else 1
    if placement.layout == CONTIGUOUS and (keys > shard).any():
        longest = [int(keys.argmax())]  # One rank bears the last rows of this document.
        rows = np.minimum(rows[longest], problem.queries.tokens // size)
        reach = np.minimum(2 * reach[longest], keys[longest])
        fetched = float(reach[0])
    elif placement.layout == CONTIGUOUS:
        rows, reach, fetched = rows[::size], reach[::size], float(2 * reach.max())
    else:
        fetched = float(np.minimum(keys * (size - 1) // size, runs * reach).sum())
        rows, reach = np.tile(-(-rows // (runs * size)), runs), np.tile(reach, runs)
    kernels = _kernel_seconds(problem, problem.heads, rows, reach, shard + fetched)
    clean = splits_cleanly(problem)
    if problem.packed and problem.band.left is not None:
        kernels *= SLOW_WINDOW_FACTOR
    local = kernels * (1 / size if clean else 0 if problem.packed else 0.5)
    moved = fetched * _row_bytes(problem, problem.kv_heads)
    # A row that meets keys again is merged, and its dQ is cleared, converted and added.
    revisit = 6 * problem.queries.tokens / size * _row_bytes(problem, problem.heads)
    held = shard * _row_bytes(problem, 3 * problem.kv_heads + problem.heads)
    most = max(1, min(size - 1, int(STAGE_BYTES / max(1, held))))
    query_rows = problem.queries.tokens // size * problem.batch * problem.heads
    for peers in sorted({1, min(2, most), most}):
        stages = -(-(size - 1) // peers) if clean or fetched > peers * shard else 1
        revisits = stages + 1 if clean or stages > 1 else 0.25
        fetch = moved / stages / (placement.link_gb_per_s * 1e9)
        halved = runs_in_halves(stages, query_rows, problem.kv_heads, problem.packed)
        yield Estimate(
            Strategy(1, peers),
            kernels + stages * TAIL_SECONDS * (1 + halved),
            ((14 if problem.packed else 8) * moved + revisits * revisit) / MEMORY_BYTES_PER_S,
            _exposed_by_stages(fetch, stages, local, kernels - local, halved),
            (1 + stages) * HOST_SECONDS_PER_STAGE * (NEW_OUTLINE_FACTOR if problem.packed else 1),
        )


def _longest_row_of_a_later_wave(rows: Ints, reach: Ints) -> float:
    """In blocks. The first wave takes the long documents."""
    ascending = rows.argsort()
    totals = rows[ascending].cumsum()
    last = ascending[totals.searchsorted(totals[-1] * SECOND_WAVE_SHARE)]
    return 2 * float(reach[last]) / KERNEL_BLOCK


def _relayout_bytes(problem: Problem, q_split: HeadSplit, kv_split: HeadSplit) -> float:
    """Of all tokens, for one rank's heads."""
    rows, keys = problem.queries.tokens, problem.keys.tokens
    # Each side goes out and comes back, and goes out again for backward unless it was saved.
    moved = rows * _row_bytes(problem, q_split.slots) * (3 - q_split.is_exact)
    moved += keys * _row_bytes(problem, kv_split.slots) * (3 - kv_split.is_exact)
    pairs = rows * keys * problem.batch * q_split.slots * problem.element_size
    return moved + 3 * pairs * problem.pairwise


def _moving_heads(
    problem: Problem, placement: Placement, ranks: int, reach: Ints
) -> Iterator[Estimate]:
    q_split, kv_split = split_heads(problem.heads, problem.kv_heads, ranks)
    share, rows, keys = ranks / placement.size, problem.queries.lengths, problem.keys.tokens
    moved = _relayout_bytes(problem, q_split, kv_split)
    kernels = share * _kernel_seconds(problem, q_split.slots, rows, reach, keys)
    transfer = share * moved * (ranks - 1) / ranks / (placement.link_gb_per_s * 1e9)
    longest_row = _longest_row_of_a_later_wave(rows, reach)
    for waves in WAVES:
        tail, host_factor = TAIL_SECONDS, NEW_PACK_FACTOR if problem.packed else 1
        if waves > 1 and not cuts_by_heads(problem, kv_split, waves):
            if len(rows) < waves or placement.layout == CONTIGUOUS:
                continue
            tail += longest_row * BLOCK_SECONDS
            host_factor = NEW_PACK_FACTOR if waves == 2 else NEW_OUTLINE_FACTOR
        yield Estimate(
            Strategy(ranks, 1, waves),
            kernels + (waves - 1) * tail,
            4 * share * moved / MEMORY_BYTES_PER_S,
            max(transfer / waves, transfer - kernels * (1 - 1 / waves)),
            (1 + waves) * HOST_SECONDS_PER_STAGE * host_factor,
        )


def _moving_documents(problem: Problem, placement: Placement, reach: Ints) -> Iterator[Estimate]:
    """Halve the teams while heads must be repeated or padded, and no document is too long."""
    size, rows, count = placement.size, problem.queries.lengths, 1
    if not problem.packed or placement.layout == CONTIGUOUS or problem.queries != problem.keys:
        return
    work, splits = rows * reach, split_heads(problem.heads, problem.kv_heads, size)
    while not all(split.is_exact for split in splits):
        count *= 2
        is_hopeless = size % count or not 0 < work.max() * count <= LONGEST_IN_A_TEAM * work.sum()
        teams = None if is_hopeless else teams_of(problem, count)
        if teams is None:
            return
        splits = split_heads(problem.heads, problem.kv_heads, size // count)
        busiest = max(teams, key=lambda team: work[team].sum())
        keys, moved = problem.keys.tokens / count, _relayout_bytes(problem, *splits) / count
        yield Estimate(
            Strategy(size, 1, teams=count),
            _kernel_seconds(problem, splits[0].slots, rows[busiest], reach[busiest], keys),
            4 * moved / MEMORY_BYTES_PER_S,
            moved * (size - 1) / size / (placement.link_gb_per_s * 1e9),
            2 * HOST_SECONDS_PER_STAGE * NEW_PACK_FACTOR,
        )


def estimates(problem: Problem, placement: Placement) -> list[Estimate]:
    """The candidates of `auto`."""
    reach = problem.reach
    by_heads = _moving_heads(problem, placement, placement.size, reach)
    by_documents = _moving_documents(problem, placement, reach)
    return [*_moving_keys(problem, placement, reach), *by_heads, *by_documents]


def choose_strategy(problem: Problem, placement: Placement) -> Strategy:
    size, comm_type = placement.size, placement.comm_type
    ranks = placement.a2a_size if comm_type == "a2a+p2p" else size
    if ranks == 1 or comm_type == "p2p":
        return Strategy(1, 1)
    if comm_type == "all_gather":
        return Strategy(1, size - 1)
    if comm_type == "auto":
        candidates = estimates(problem, placement)
    else:
        candidates = list(_moving_heads(problem, placement, ranks, problem.reach))
    return min(candidates, key=lambda estimate: estimate.seconds).strategy
