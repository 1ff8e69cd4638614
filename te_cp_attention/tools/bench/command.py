"""Time dense or sparse attention, or a hybrid's mixer, beside the peers that are installed.

Started alone, it replays one rank at a time on one GPU, over an emulated link. Under torchrun it
runs the same cases on the real GPUs, and first checks attention against that without CP.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ...adapters import transformer_engine
from ...choices import BACKENDS
from ...layout import ZIGZAG
from ..mixers import MIXERS
from ..options import positive, positive_number
from ..ranks import RankFailedError, launched_world, run_on_ranks
from ..workload import Workload
from . import flex, mixers, report, sparse, tables
from .measure import AUTO, AUTO_IN_ZIGZAG, AUTO_WITH_PARTITION, MODES, ROUNDS, measure
from .step import command as step
from .step import packs as step_packs
from .steps import FLEX, OURS, TE, Contender
from .verify import compare_at_full_size

TIMEOUT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", action="append", help="only cases whose name contains this")
    cases = parser.add_mutually_exclusive_group()
    for flag, table, what in (
        ("--real-packs", tables.REAL_PACKS, "packs of any lengths, short and from the web"),
        ("--masks", tables.MASKS, "spans, chunks, trees and video, beside FlexAttention"),
        ("--other-shapes", tables.OTHER_SHAPES, "the cases outside the tables"),
    ):
        cases.add_argument(flag, action="store_const", const=table, dest="table", help=what)
    cases.add_argument("--mixer", choices=MIXERS, help="a hybrid's convolution and recurrence")
    cases.add_argument("--sparse", action="store_true", help="an indexer and sparse attention")
    cases.add_argument("--step", action="store_true", help="whole steps: a replay plus a schedule")
    parser.add_argument("--link-gb-per-s", type=positive_number, help="a replay's default is 350")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--auto-only", action="store_true", help="skip our forced modes")
    parser.add_argument("--one-rank", action="store_true", help="replay only the middle rank")
    parser.add_argument("--rounds", type=positive, default=ROUNDS, help="their median counts")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _fail(message: str) -> int:
    print(f"te-cp-attention bench: {message}", file=sys.stderr)
    return 2


def run(options: argparse.Namespace) -> int:
    # As Megatron sets it. It is read when CUDA starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    known: Sequence[Any] = options.table or tables.TABLE
    if options.mixer or options.sparse or options.step:
        known = (
            mixers.CASES if options.mixer else sparse.CASES if options.sparse else step_packs.CASES
        )
        if options.backend != "auto" or options.auto_only:
            return _fail("--backend and --auto-only go with none of --mixer, --sparse and --step.")
    chosen = [each for each in known if any(part in each.name for part in options.case or [""])]
    if not chosen:
        return _fail(f"--case {options.case} matches none of: {'; '.join(w.name for w in known)}.")
    if not torch.cuda.is_available():
        return _fail("it needs a CUDA GPU, and torch sees none.")
    world, measured = (
        launched_world() or 1,
        _measure_mixer if options.mixer or options.sparse else _measure,
    )
    if options.step:
        return _fail(why) if (why := step.why_not(options, world)) else step.run(chosen, options)
    if world == 1:
        return measured(chosen, options, False)
    if options.one_rank:
        return _fail(f"--one-rank is for a replay, but this run has {world} real ranks.")
    chosen = [each.for_cp_size(world) for each in chosen]
    try:
        return run_on_ranks(
            partial(measured, chosen, options, True), world, "cuda", TIMEOUT_SECONDS
        )
    except RankFailedError as error:
        return _fail(str(error))


def _measure_mixer(chosen: list[Workload], options: argparse.Namespace, on_cluster: bool) -> int:
    cluster = dist.group.WORLD if on_cluster else None
    if cluster and options.link_gb_per_s:
        return _fail("--link-gb-per-s is for a replay. No mixer's plan depends on the link.")
    how = options.link_gb_per_s or 350.0, cluster, options.one_rank, options.rounds
    method = report.method(options.link_gb_per_s, cluster)
    results: list[Any]
    if options.sparse:
        results = [each for case in chosen for each in sparse.measure(case, *how)]
        method, table = f"{method} The sizes are GLM-5's.", sparse.table(results)
    else:
        mixer = MIXERS[options.mixer]
        results = [
            mixers.measure(who, mixer, case, *how)
            for case in chosen
            for who in mixers.contenders_for(mixer, case.cp_size)
        ]
        method, table = f"{method} The sizes are {mixer.model}'s.", mixers.table(results)
        for peer, why in mixers.missing_peers(mixer, chosen[0].cp_size).items():
            method += f"\n{peer} is left out: {why}."
    if cluster is None or cluster.rank() == 0:
        as_json = json.dumps({"method": method, "cases": [x._asdict() for x in results]}, indent=1)
        print(as_json if options.json else f"{method}\n\n{table}")
    return 0


def _measure(chosen: list[Workload], options: argparse.Namespace, on_cluster: bool) -> int:
    cluster = dist.group.WORLD if on_cluster else None
    speaks, link, rows = cluster is None or cluster.rank() == 0, options.link_gb_per_s, []

    def progress(message: str) -> None:
        if speaks:
            print(message, file=sys.stderr, flush=True)

    ours = [AUTO, *(Contender(OURS, mode) for mode in MODES if not options.auto_only)]
    theirs = [Contender(TE, mode) for mode in MODES if not transformer_engine.why_unavailable()]
    for workload in chosen:
        for contender in ours if cluster else ():
            assert cluster is not None
            settings = {"link_gb_per_s": link, "backend": options.backend}
            found = compare_at_full_size(workload, contender.mode, cluster, "cuda", **settings)
            if wrong := [error for error in found.errors if not error.passed]:
                progress(f"{workload.name}, {contender}: {wrong[0]}")
                return 1
        others = [AUTO_WITH_PARTITION, AUTO_IN_ZIGZAG] * (workload.layout != ZIGZAG) + theirs
        if workload.pattern:
            others = [Contender(FLEX, balancer) for balancer in flex.BALANCERS]
        how = link, cluster, ours + others, options.backend, options.one_rank
        rows.append(measure(workload, *how, progress, options.rounds))
    method = report.method(link, cluster)
    if speaks and options.json:
        print(
            json.dumps({"method": method, "cases": [report.as_json(row) for row in rows]}, indent=1)
        )
    elif speaks:
        print(f"{method}\n\n{report.table(rows)}")
    return 0
