"""Choose a strategy: the one that `cp_comm_type` names, or the cheapest by a small model.

The model estimates one forward and backward on the busiest rank. It reads only the global problem
and the link speed, so every rank makes the same choice.
"""

from typing import NamedTuple

import numpy as np

from ..indexing import Ints
from ..problem import Problem
from ..sharding import CONTIGUOUS, ZIGZAG
from .plan import Placement, Strategy
from .relayout import split_heads
from .schedule import splits_cleanly

# An H100 with cuDNN. Only their ratios to each other and to the link speed matter.
FLOPS = 560e12
MEMORY_BYTES_PER_S = 2.6e12
KERNEL_BLOCK = 128  # Kernels work on blocks of this many rows and keys.
HOST_SECONDS_PER_STAGE = 0.5e-3
# cuDNN's windowed backward skips no block when a sequence has more keys than queries.
SLOW_WINDOW_BACKWARD = 2.5
STAGE_BYTES = 512 << 20  # of fetched keys, their gradients and the kernel's workspace
WAVE_BYTES = 24 << 20  # A smaller relayout takes less time than launching another wave.


class Estimate(NamedTuple):
    strategy: Strategy
    compute: float  # seconds
    copies: float
    exposed_transfer: float
    host: float

    @property
    def seconds(self) -> float:
        return max(self.compute + self.copies + self.exposed_transfer, self.host)


def _reach(problem: Problem) -> Ints:
    """Per document, the keys that an average query sees."""
    keys, (left, right, _) = problem.keys.lengths, problem.band
    sides = (keys // 2 if side is None else np.minimum(side, keys // 2) for side in (left, right))
    return sum(sides, np.ones_like(keys))


def _kernel_seconds(problem: Problem, heads: int, rows: Ints, reach: Ints, keys: float) -> float:
    blocks = -(-rows // KERNEL_BLOCK)
    pairs = float((blocks * KERNEL_BLOCK) @ (reach + KERNEL_BLOCK))
    width = (problem.qk_dim + problem.v_dim) * problem.batch * heads
    # Backward clears and converts an fp32 dQ, and writes dK and dV once per query head.
    traffic = (4 * float(rows.sum()) + 2 * keys) * width * problem.element_size
    return 7 * pairs * width / FLOPS + traffic / MEMORY_BYTES_PER_S


def _row_bytes(problem: Problem, heads: float) -> float:
    return heads * (problem.qk_dim + problem.v_dim) * problem.batch * problem.element_size


def _moving_keys(problem: Problem, placement: Placement) -> Estimate:
    size, link = placement.size, placement.link_gb_per_s * 1e9
    rows, keys, reach = problem.queries.lengths, problem.keys.lengths, _reach(problem)
    runs = 2 if placement.layout == ZIGZAG else 1
    fetched = float(np.minimum(keys * (size - 1) // size, runs * reach).sum())
    if placement.layout == CONTIGUOUS:  # The last rank bears the longest document's last rows.
        longest = int(keys.argmax())
        rows = np.minimum(rows[longest, None], problem.queries.tokens // size)
        reach = np.minimum(2 * reach[longest, None], keys[longest])
        fetched = float(reach[0])
    else:
        rows, reach = np.tile(-(-rows // (runs * size)), runs), np.tile(reach, runs)
    shard = problem.keys.tokens / size
    held = _row_bytes(problem, 3 * problem.kv_heads + problem.heads)
    peers = max(1, min(size - 1, int(STAGE_BYTES / max(1, held * shard))))
    stages = 1 if fetched <= peers * shard else -(-(size - 1) // peers)
    clean = splits_cleanly(problem)
    has_local_call = clean or not problem.packed
    revisits = stages + 1 if clean else 1
    compute = _kernel_seconds(problem, problem.heads, rows, reach, shard + fetched)
    if problem.packed and problem.band.left is not None:
        compute *= SLOW_WINDOW_BACKWARD
    compute += (revisits - 1) * _kernel_seconds(problem, problem.heads, rows, 0 * reach, 0)
    moved = fetched * _row_bytes(problem, problem.kv_heads)
    merges = 3 * (revisits - 1) * float(rows.sum()) * _row_bytes(problem, problem.heads)
    copies = ((14 if problem.packed else 8) * moved + merges) / MEMORY_BYTES_PER_S
    transfer = 3 * moved / link
    last_return = transfer / (3 * stages)
    hidden_by = compute * (1 - 1 / size if stages > 1 else 1 / size if clean else 0.5)
    exposed = max(last_return, transfer - hidden_by * has_local_call)
    host = (stages + 1.5) * HOST_SECONDS_PER_STAGE
    return Estimate(Strategy(1, peers if stages > 1 else size - 1), compute, copies, exposed, host)


def _moving_heads(problem: Problem, placement: Placement, ranks: int) -> Estimate:
    link = placement.link_gb_per_s * 1e9
    q_split, kv_split = split_heads(problem.heads, problem.kv_heads, ranks)
    share = ranks / placement.size
    q_bytes = problem.queries.tokens * share * _row_bytes(problem, q_split.slots)
    kv_bytes = problem.keys.tokens * share * _row_bytes(problem, kv_split.slots)
    moved = q_bytes * (2 if q_split.is_exact else 3) + kv_bytes * (2 if kv_split.is_exact else 3)
    if problem.pairwise:
        pairs = problem.queries.tokens * share * problem.keys.tokens * problem.batch
        moved += 3 * pairs * q_split.slots * problem.element_size
    divisible = problem.queries.count > 1 or (kv_split.slots % 2 == 0 and kv_split.is_exact)
    waves = 2 if divisible and q_bytes + kv_bytes >= 2 * WAVE_BYTES else 1
    rows, keys = problem.queries.lengths, float(problem.keys.tokens)
    compute = _kernel_seconds(problem, q_split.slots, rows, _reach(problem), keys) * share
    transfer = moved * (ranks - 1) / ranks / link
    exposed = max(transfer / waves, transfer - compute * (1 - 1 / waves))
    host = 2 * waves * HOST_SECONDS_PER_STAGE
    return Estimate(
        Strategy(ranks, 1, waves), compute, 4 * moved / MEMORY_BYTES_PER_S, exposed, host
    )


def estimates(problem: Problem, placement: Placement) -> list[Estimate]:
    """The candidates of `auto`."""
    return [_moving_keys(problem, placement), _moving_heads(problem, placement, placement.size)]


def choose_strategy(problem: Problem, placement: Placement) -> Strategy:
    size, comm_type = placement.size, placement.comm_type
    if size == 1 or comm_type == "p2p":
        return Strategy(1, 1)
    if comm_type == "all_gather":
        return Strategy(1, size - 1)
    if comm_type == "auto":
        return min(estimates(problem, placement), key=lambda estimate: estimate.seconds).strategy
    ranks = size if comm_type == "a2a" else placement.a2a_size
    return _moving_heads(problem, placement, ranks).strategy if ranks > 1 else Strategy(1, 1)
