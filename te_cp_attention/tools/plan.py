"""Show which strategy `auto` chooses and why, with each rank's work, bytes and memory.

It runs the real planner, and needs no GPU. Times are estimates for an H100. A pack in another
layout is also compared with the same documents in zigzag.
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from ..layout import ZIGZAG
from ..plan import planner
from ..plan.problem import Placement, Problem, Strategy, Tensors
from ..plan.strategy import candidates as candidates_of_auto
from ..plan.traffic import Traffic
from ..runtime import plans
from ..runtime.link import BETWEEN_HOSTS_GB_PER_S, IN_HOST_GB_PER_S, RANKS_PER_HOST
from .loads import load_of
from .mask_options import add_mask_arguments, with_mask
from .options import (
    A2A_SIZE,
    add_shape_arguments,
    comm_types_of,
    config_of,
    most_tokens,
    positive_number,
    workload_of,
)
from .picture import draw
from .workload import Workload

CP_SIZE, TOKENS_PER_RANK, HEADS = 8, 4096, 32
NO_EXCHANGE = "no exchange"
MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add_mask_arguments(parser)
    add = parser.add_argument
    add("--link-gb-per-s", type=positive_number, metavar="X", help="wins over the config's")
    add("--picture", type=Path, metavar="FILE", help="draw the mask by rank: .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON in place of the tables")


def problem_of(workload: Workload) -> Problem:
    tensors = Tensors(workload.batch, *workload.heads, *workload.dims, workload.dtype.itemsize)
    contents = workload.mask().contents._replace(packed=workload.is_packed)
    return plans.problem_of(contents, workload.layout, workload.cp_size, tensors)


def _in_words(strategy: Strategy, size: int) -> str:
    steps, ring = [], size // strategy.head_ranks
    if strategy.head_ranks > 1:
        waves = f", in {strategy.waves} waves" if strategy.waves > 1 else ""
        steps.append(f"Ulysses' all-to-all among {strategy.head_ranks} ranks{waves}")
    if ring > 1:
        peers = strategy.peers_per_stage
        pace = "at once" if peers >= ring - 1 else f"from {peers} of {ring - 1} peers at a time"
        steps.append(f"fetch the needed keys {pace}")
    return ", then ".join(steps)


def _candidates(problem: Problem, placement: Placement) -> list[dict[str, Any]]:
    traffic = Traffic.for_prices(problem)
    found = candidates_of_auto(traffic, placement.link_gb_per_s) if problem.size > 1 else []
    return [
        {
            "strategy": _in_words(strategy, problem.size) if traffic.fetched else NO_EXCHANGE,
            "ms": 1e3 * estimate.seconds,
            "parts_ms": {part: 1e3 * seconds for part, seconds in estimate._asdict().items()},
        }
        for strategy, estimate in found
    ]


def _plan(problem: Problem, placement: Placement) -> dict[str, Any]:
    loads = []
    for rank in range(problem.size):
        plan = planner.plan(problem, placement._replace(rank=rank))
        loads.append({"rank": rank, **asdict(load_of(plan))})
    strategy = _in_words(plan.strategy, problem.size)
    if not any(load["sent_bytes"] for load in loads):
        strategy = NO_EXCHANGE
    return {"cp_comm_type": placement.comm_type, "strategy": strategy, "ranks": loads}


def _cut_documents(problem: Problem, lengths: list[int]) -> int:
    """Those whose real tokens lie on several ranks."""
    (runs, owners), starts = problem.queries.layout.chunks, problem.queries.offsets[:-1]
    changes = runs.start[1:][np.diff(owners) != 0]
    inside = changes.searchsorted(starts + lengths) - changes.searchsorted(starts, "right")
    return int(np.count_nonzero(inside))


def _summary(workload: Workload, placement: Placement) -> dict[str, Any]:
    """Of a pack under `auto`."""
    problem, lengths = problem_of(workload), workload.documents()
    plan = _plan(problem, placement)
    flops = [load["flops"] for load in plan["ranks"]]
    return {
        "layout": workload.layout,
        "padding": workload.tokens - sum(lengths),
        "cut_documents": _cut_documents(problem, lengths),
        "most_work": max(flops) * len(flops) / sum(flops),
        "most_sent_bytes": max(load["sent_bytes"] for load in plan["ranks"]),
        "strategy": plan["strategy"],
        "ms": _candidates(problem, placement)[0]["ms"],
    }


def _beside_zigzag(workload: Workload, placement: Placement) -> dict[str, Any] | None:
    """None for all but a plain pack in another layout, which zigzag could hold when padded."""
    is_plain_pack = workload.lengths and not workload.pattern
    if workload.layout == ZIGZAG or workload.cp_size == 1 or not is_plain_pack:
        return None
    in_zigzag = replace(workload, layout=ZIGZAG).with_documents(workload.lengths)
    if in_zigzag.tokens > most_tokens(workload.cp_size):
        return None
    own, zigzag = _summary(workload, placement), _summary(in_zigzag, placement)
    return {"gain": zigzag["ms"] / own["ms"], "layouts": [own, zigzag]}


def _gain(beside: dict[str, Any]) -> str:
    rows = [
        [
            *(each["layout"], each["padding"], each["cut_documents"], 100 * each["most_work"]),
            *(each["most_sent_bytes"] / MIB, each["ms"], each["strategy"]),
        ]
        for each in beside["layouts"]
    ]
    headers = "layout", "padding", "cut documents", "most work, %", "most sent MiB", "ms", "auto"
    return (
        f"By the same estimates, {rows[0][0]} is {beside['gain']:.2f} times as fast as zigzag on "
        "these documents.\n" + tabulate(rows, headers, floatfmt=("", "", "", ".0f", ",.1f", ".2f"))
    )


def _why(candidates: list[dict[str, Any]], link: float) -> str:
    parts = [part.replace("_", " ") for part in candidates[0]["parts_ms"]]
    rows = [[each["strategy"], *each["parts_ms"].values(), each["ms"]] for each in candidates]
    return (
        f"auto takes the first: it has the least estimated time, in ms, for one forward and "
        f"backward\non an H100 with a {link:g} GB/s link.\n"
        + tabulate(rows, ["strategy", *parts, "total"], floatfmt=".2f")
    )


def _by_rank(plan: dict[str, Any]) -> str:
    total = sum(load["flops"] for load in plan["ranks"])
    rows = [
        [
            *(load["rank"], load["calls"], load["flops"] / 1e9, 100 * load["flops"] / total),
            *(load[name] / MIB for name in ("sent_bytes", "saved_bytes", "buffer_bytes")),
        ]
        for load in plan["ranks"]
    ]
    headers = "rank", "calls", "GFLOP", "% of work", "sent MiB", "saved MiB", "largest message MiB"
    table = tabulate(rows, headers, floatfmt=",.1f")
    return f"{plan['cp_comm_type']}: {plan['strategy']}\n{table}"


def run(options: argparse.Namespace) -> int:
    config, size = config_of(options), options.cp_size or CP_SIZE
    workload = workload_of(options, options.layout, size, TOKENS_PER_RANK * size, HEADS)
    workload = with_mask(options, workload)
    guess = IN_HOST_GB_PER_S if size <= RANKS_PER_HOST else BETWEEN_HOSTS_GB_PER_S
    link = options.link_gb_per_s or config.link_gb_per_s or guess
    problem = problem_of(workload)
    placement = Placement(link_gb_per_s=link)
    a2a_size = options.a2a_size or A2A_SIZE
    by_type = [
        _plan(problem, placement._replace(comm_type=comm_type, a2a_size=a2a_size))
        for comm_type in comm_types_of(options, config, size, ("auto",))
    ]
    candidates, beside = _candidates(problem, placement), _beside_zigzag(workload, placement)
    if options.picture is not None:
        draw(problem, workload, options.picture)
    if options.json:
        report = {
            "case": str(workload),
            "link_gb_per_s": link,
            "auto": candidates,
            "plans": by_type,
        }
        print(json.dumps({**report, "beside_zigzag": beside}, indent=1))
    else:
        why = [_why(candidates, link)] if candidates else []
        gain = [_gain(beside)] if beside else []
        print("\n\n".join([str(workload), *why, *map(_by_rank, by_type), *gain]))
    return 0
