"""The candidates of `auto`, each priced by the steps of a *sketch*.

To plan every candidate in full would take longer than a layer runs. A sketch has the same waves and
stages, but one plain call in each, with rounded sizes. So it is written once for many packs.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from . import cost
from .cost import Estimate
from .heads import SECOND_WAVE_SHARE, Trade, Wave, cuts_by_heads, deal_heads
from .keys import Schedule, Stage, most_saved_keys
from .passes import write_program
from .problem import Placement, Problem, Strategy, Tensors
from .routes import Route
from .runs import Rows
from .slices import Slices
from .survey import KERNEL_BLOCK, Survey, work_of
from .tile import Shape, Tile
from .tiling import Call

STAGE_BYTES = 1 << 30  # of fetched keys, their gradients and the kernel's workspace
WAVES = (1, 2)
BLOCK_SECONDS = 7e-6  # One block of pairs on one SM. A row of blocks cannot be shared out.
# cuDNN's windowed backward skips no block when a sequence has more keys than queries.
SLOW_WINDOW_FACTOR = 2.0
# It is slower, too, on causal sequences with more keys than queries than on their two parts.
TOGETHER_FACTOR = 1.2
# On the host's time, for a pack that eight layers share. Keys of zigzag need the most indices.
NEW_PACK_FACTOR, RING_FACTOR = 2.5, 4.0
_SKETCHED_STAGES = 8


class Candidate(NamedTuple):
    strategy: Strategy
    estimate: Estimate


class _Sizes(NamedTuple):
    tensors: Tensors
    rows: int  # of one rank
    keys: int
    size: int
    packed: bool
    link_gb_per_s: float


def _rounded(value: float, steps: int = 2) -> float:
    """To `steps` values in each doubling."""
    return 2 ** (round(steps * math.log2(value)) / steps) if value > 0 else 0


def _call(rows: int, keys: int, pairs: float) -> Call:
    """A band whose blocks hold about `pairs`."""
    rows, reach = (
        max(rows, 1),
        max(1, round(pairs / (rows + -rows % KERNEL_BLOCK or 1)) - KERNEL_BLOCK),
    )
    return Call(Rows(rows), Rows(keys), Tile(rows, rows + reach - 1, reach - 1, 0))


def _priced(of: _Sizes, strategy: Strategy, waves: list[Wave], factor: float) -> Estimate:
    program = write_program(strategy, of.tensors, waves, of.rows, of.keys, of.size)
    found = cost.estimate(program, of.link_gb_per_s)
    return found._replace(host=found.host * (factor if of.packed else 1))


class _Fetch(NamedTuple):
    stages: int  # 0: together with the rank's own keys
    keys: int
    work: float
    own: float  # the share of the work that needs no fetch
    saved: bool
    listed: bool


@lru_cache(maxsize=1024)
def _fetching(of: _Sizes, fetch: _Fetch) -> Estimate:
    stages, fetched, work, own, saved, listed = fetch
    own_rows, own, stages = (0, own, stages) if stages else (of.keys, 0, 1)
    each, drawn = -(-fetched // stages), min(stages, _SKETCHED_STAGES)
    counts = [own_rows, each]
    route = Route(Rows(sum(counts), distinct=each <= of.keys), counts, counts)
    rows = of.rows if own_rows else min(of.rows, fetched)
    call = _call(rows, sum(counts), work * (1 - own) / stages)
    if listed:  # They are put in order first.
        call = call._replace(keys=call.keys.indexed())
    plan = [] if own_rows else [Stage(None, [_call(of.rows, of.keys, work * own * drawn / stages)])]
    plan += [Stage(route, [call], True, saved and stages == 1)] * drawn
    wave = Wave(Schedule(plan, [Shape(of.rows, of.keys, varlen=of.packed)]))
    found = _priced(of, Strategy(1, 1), [wave], NEW_PACK_FACTOR if listed else RING_FACTOR)
    return Estimate(*(part * stages / drawn for part in found))


@lru_cache(maxsize=1024)
def _trading(of: _Sizes, strategy: Strategy, work: float) -> Estimate:
    ranks, count = strategy.head_ranks, strategy.waves
    deals = deal_heads(of.tensors.heads, of.tensors.kv_heads, ranks)
    by_heads = count if cuts_by_heads(of.tensors, deals[1], count) else 1
    routes = {}
    for tokens in of.rows, of.keys:
        each = max(1, tokens * by_heads // count)
        routes[tokens] = Route(Rows(each), [each] * ranks, [each] * ranks, Rows(each * ranks))
    queries, keys = routes[of.rows], routes[of.keys]
    call = _call(sum(queries.sent), sum(keys.sent), work * by_heads / count)
    trades = [
        Trade(r, d, range(d.slots // by_heads)) for r, d in zip((queries, keys), deals, strict=True)
    ]
    wave = Wave(Schedule([Stage(None, [call])], [call.tile.shape]), 0, (trades[0], trades[1]))
    return _priced(of, strategy, [wave] * count, NEW_PACK_FACTOR)


def _exactly(
    found: Estimate, tensors: Tensors, heads: int, work: float, more: float = 0
) -> Estimate:
    """A sketch's estimate, with the work that rounding took away."""
    flops = 2 * (4 * tensors.qk_dim + 3 * tensors.v_dim) * heads * tensors.batch
    return Estimate(found.compute + (work - _rounded(work)) * flops / cost.FLOPS + more, *found[1:])


def _moving_keys(problem: Problem, of: _Sizes, survey: Survey) -> Iterator[Candidate]:
    tensors, (work, own, needed), x = of.tensors, survey.share, problem.slices
    if problem.packed and x.has_window:
        work *= SLOW_WINDOW_FACTOR
    row_bytes = (tensors.qk_dim + tensors.v_dim) * tensors.batch * tensors.element_size
    held = of.keys * (3 * tensors.kv_heads + tensors.heads) * row_bytes
    most = max(1, min(of.size - 1, STAGE_BYTES // max(1, held)))
    fetched = round(_rounded(max(needed, 1), 4))
    rounded = _rounded(work), min(_rounded(own / max(work, 1)), 1)
    saved = needed <= most_saved_keys(tensors, of.rows, of.keys, survey.keeps_documents_whole)
    for peers in sorted({1, min(2, most), most}):
        is_one = survey.is_exact and needed <= peers * of.keys
        ways = {False: 1 if is_one else -(-(of.size - 1) // peers)}
        ways |= {True: 0} if is_one and survey.is_listed else {}
        for together, stages in ways.items():
            found = _fetching(of, _Fetch(stages, fetched, *rounded, saved, survey.is_listed))
            found = found._replace(compute=found.compute * (TOGETHER_FACTOR if together else 1))
            strategy = Strategy(1, of.size - 1 if is_one else peers, together=together)
            yield Candidate(strategy, _exactly(found, tensors, tensors.heads, work))
        if is_one:  # More peers would change nothing.
            return


def _longest_of_second_wave(x: Slices) -> int:
    """The first wave of documents takes the long ones."""
    rows = np.sort(x.q1 - x.q0)
    totals = rows.cumsum()
    return int(rows[totals.searchsorted(totals[-1] * SECOND_WAVE_SHARE)]) if x.size else 0


def moving_heads(problem: Problem, placement: Placement, ranks: int) -> Iterator[Candidate]:
    of, tensors, x = _sizes(problem, placement), problem.tensors, problem.slices
    q_deal, kv_deal = deal_heads(tensors.heads, tensors.kv_heads, ranks)
    work = float(work_of(x).sum()) * ranks / of.size
    for waves in WAVES:
        tails = 0.0
        if not cuts_by_heads(tensors, kv_deal, waves) and waves > 1:
            # Only zigzag gives every rank the same share of each wave of documents.
            layout = problem.queries.layout
            if not layout.is_zigzag or ranks < of.size or len(layout.first) < waves:
                continue
            tails = _longest_of_second_wave(x) / KERNEL_BLOCK * BLOCK_SECONDS
        strategy = Strategy(ranks, 1, waves)
        found = _trading(of, strategy, _rounded(work))
        yield Candidate(strategy, _exactly(found, tensors, q_deal.slots, work, tails))


def _sizes(problem: Problem, placement: Placement) -> _Sizes:
    shares = problem.queries.share, problem.keys.share
    if problem.packed:
        shares = round(_rounded(shares[0], 8)), round(_rounded(shares[1], 8))
    return _Sizes(problem.tensors, *shares, problem.size, problem.packed, placement.link_gb_per_s)


def candidates(problem: Problem, placement: Placement, survey: Survey) -> list[Candidate]:
    """Cheapest first."""
    of = _sizes(problem, placement)
    found = [*_moving_keys(problem, of, survey), *moving_heads(problem, placement, problem.size)]
    return sorted(found, key=lambda candidate: candidate.estimate.seconds)
