"""Choose between the ring and Ulysses, by the GPU's time for one forward and backward.

The host's time has no price, since it passes while the GPU runs a model's other layers.

At 32k causal tokens on 8 ranks, with 32/8 heads of 128 over 350 GB/s, Ulysses computes for 6.5 ms,
copies for 0.25 and waits 0.4 for its all-to-alls. The ring computes for 7.1 ms, in two stages,
copies for 0.65, and waits 0.4 for its last gradients. So Ulysses wins.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .problem import Placement, Strategy, Tensors
from .stages import can_run_in_halves, most_saved_keys
from .tile import KERNEL_BLOCK
from .traffic import Load, Traffic
from .waves import SECOND_WAVE_SHARE, cuts_by_heads, split_heads

# An H100 with cuDNN. Only their ratios to each other and to the link's speed matter.
FLOPS = 620e12
MEMORY_BYTES_PER_S = 2.7e12
TAIL_SECONDS = 0.15e-3  # A call's forward and backward each end on a half-empty GPU.
BLOCK_SECONDS = 7e-6  # One block of pairs on one SM. A row of blocks cannot be shared out.
# cuDNN's windowed backward skips no block when a sequence has more keys than queries.
SLOW_WINDOW_FACTOR = 2.0
FORWARD_SHARE = 2 / 7  # of the matrix products
STAGE_BYTES = 1 << 30  # of fetched keys, their gradients and the kernel's workspace
WAVES = (1, 2)


class Estimate(NamedTuple):
    compute: float  # seconds
    copies: float
    exposed_transfer: float

    @property
    def seconds(self) -> float:
        return self.compute + self.copies + self.exposed_transfer


class Candidate(NamedTuple):
    strategy: Strategy
    estimate: Estimate


def _head_bytes(tensors: Tensors) -> int:
    """Of one token's K and V for one head, and so of its Q and output too."""
    return (tensors.qk_dim + tensors.v_dim) * tensors.batch * tensors.element_size


def _kernel_seconds(tensors: Tensors, heads: int, work: float, rows: float, keys: float) -> float:
    """The backward also clears and converts an fp32 dQ, and has dK and dV for each query head."""
    flops = tensors.flops_per_pair * tensors.batch * work
    scratch = (3 * rows + 2 * keys) * _head_bytes(tensors)
    return heads * (flops / FLOPS + scratch / MEMORY_BYTES_PER_S)


def _ring(traffic: Traffic, load: Load, peers: int, bytes_per_s: float) -> Estimate:
    problem, fetched = traffic.problem, traffic.fetched
    tensors, rows, keys = problem.tensors, problem.queries.share, problem.keys.share
    stages = bool(fetched) if fetched <= peers * keys else -(-(problem.size - 1) // peers)
    merged_rows, further_work = stages * load.fetching_rows, load.work - load.own_work
    if problem.packed and problem.keys.layout.is_zigzag and problem.slices.has_window:
        further_work *= SLOW_WINDOW_FACTOR
    own = _kernel_seconds(tensors, tensors.heads, load.own_work, rows, keys)
    further = _kernel_seconds(tensors, tensors.heads, further_work, merged_rows, fetched)
    # Rows are merged in both passes. Keys are packed and unpacked in both, as are their gradients.
    copied = (5 * merged_rows * tensors.heads + 12 * fetched * tensors.kv_heads) * _head_bytes(
        tensors
    )

    trip = fetched * tensors.kv_heads * _head_bytes(tensors) / bytes_per_s
    hiding = own + further * (1 - 1 / max(stages, 1))  # all but the last stage
    exposed = max(0, trip - hiding * FORWARD_SHARE)
    if stages == 1 and fetched <= most_saved_keys(problem):
        exposed += max(0, trip - hiding * (1 - FORWARD_SHARE))
    elif stages > 1 and can_run_in_halves(problem):
        exposed += max(0, 2 * trip - (own + further) * (1 - FORWARD_SHARE))
    else:
        exposed += max(0, trip - hiding * (1 - FORWARD_SHARE)) + trip
    compute = own + further + (1 + stages) * TAIL_SECONDS
    return Estimate(compute, copied / MEMORY_BYTES_PER_S, exposed)


def _rings(traffic: Traffic, bytes_per_s: float) -> Iterator[Candidate]:
    problem, tensors = traffic.problem, traffic.problem.tensors
    kv_copies = 6 if problem.is_ragged else 3  # A pack's calls copy their keys, some of them twice.
    held = (
        problem.keys.share * (kv_copies * tensors.kv_heads + tensors.heads) * _head_bytes(tensors)
    )
    most = max(1, min(problem.size - 1, STAGE_BYTES // max(1, held)))
    is_one_stage = traffic.fetched <= most * problem.keys.share
    busiest = max(traffic.loads)
    load = busiest._replace(fetching_rows=max(each.fetching_rows for each in traffic.loads))
    for peers in [problem.size - 1] if is_one_stage else sorted({1, min(2, most), most}):
        yield Candidate(Strategy(1, peers), _ring(traffic, load, peers, bytes_per_s))


def _second_waves_tail(traffic: Traffic) -> float:
    """Its longest document may leave one SM a long row of blocks. The first has the longer ones."""
    x = traffic.problem.slices
    rows = x.q1 - x.q0
    rows.sort()
    totals = rows.cumsum()
    longest = int(rows[totals.searchsorted(totals[-1] * SECOND_WAVE_SHARE)]) if x.size else 0
    return longest / KERNEL_BLOCK * BLOCK_SECONDS


def ulysses_candidates(traffic: Traffic, ranks: int, link_gb_per_s: float) -> Iterator[Candidate]:
    problem = traffic.problem
    tensors, layout = problem.tensors, problem.queries.layout
    q_split, kv_split = split_heads(tensors.heads, tensors.kv_heads, ranks)
    rows, keys = ranks * problem.queries.share, ranks * problem.keys.share
    work = traffic.whole_work * ranks / problem.size
    compute = _kernel_seconds(tensors, q_split.slots, work, rows, keys)
    # Q, K, V, the output and their gradients travel. Repeated K and V are not saved, and go again.
    kv_trips = 2 if kv_split.is_exact else 3
    moved = (2 * rows * q_split.slots + kv_trips * keys * kv_split.slots) * _head_bytes(tensors)
    transfer = moved * (1 - 1 / ranks) / (link_gb_per_s * 1e9)
    for waves in WAVES:
        tails = waves * TAIL_SECONDS
        if waves > 1 and not cuts_by_heads(tensors, kv_split, waves):
            # Only zigzag gives every rank the same share of each wave of documents.
            if not layout.is_zigzag or ranks < problem.size or len(layout.first) < waves:
                continue
            # Inside a model they gained 15% where the link outlasts the kernels, and else nothing.
            if transfer < compute:
                continue
            tails += _second_waves_tail(traffic)
        # The first wave's way in and the last one's way out are never hidden.
        exposed = max(transfer / waves, transfer - compute * (1 - 1 / waves))
        estimate = Estimate(compute + tails, 4 * moved / MEMORY_BYTES_PER_S, exposed)
        yield Candidate(Strategy(ranks, 1, waves), estimate)


def candidates(traffic: Traffic, link_gb_per_s: float) -> list[Candidate]:
    """Those of `auto`, cheapest first. If every rank has all that it needs, nothing travels."""
    found = list(_rings(traffic, link_gb_per_s * 1e9))
    if traffic.fetched:
        found += ulysses_candidates(traffic, traffic.problem.size, link_gb_per_s)
    return sorted(found, key=lambda candidate: candidate.estimate.seconds)


def choose(traffic: Traffic, placement: Placement) -> Strategy:
    """It reads only the global problem and the link's speed, so every rank chooses alike."""
    size, comm_type = traffic.problem.size, placement.comm_type
    ranks = placement.a2a_size if comm_type == "a2a+p2p" else size
    if ranks == 1 or comm_type == "p2p":
        return Strategy(1, 1)
    if comm_type == "all_gather":
        return Strategy(1, size - 1)
    if comm_type == "auto":
        return candidates(traffic, placement.link_gb_per_s)[0].strategy
    found = ulysses_candidates(traffic, ranks, placement.link_gb_per_s)
    return min(found, key=lambda candidate: candidate.estimate.seconds).strategy
