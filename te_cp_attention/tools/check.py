"""Check that dense or sparse attention, or a hybrid's mixer, gives the same with CP as without.

Started alone, it starts its own ranks, which share the GPUs or use the CPU. Under torchrun it uses
the launched ranks. It exits with 1 on a mismatch or a failed rank, and with 2 on bad options.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate

from ..attention import DotProductAttention
from ..backends.selection import record_kernels
from ..choices import BACKENDS, CP_COMM_TYPES
from ..comparison import ERROR_MULTIPLE, Comparison, Inputs, baseline_of, compare
from ..config import Config
from ..layout import BALANCED
from . import mixer_check, sparse_check
from .layers import layer_for, pack_arguments, random_inputs
from .mixers import MIXERS
from .options import (
    A2A_SIZE,
    UsageError,
    add_shape_arguments,
    comm_types_of,
    config_of,
    positive,
    positive_number,
    workload_of,
)
from .ranks import RankFailedError, launched_world, run_on_ranks
from .workload import Workload

TOKENS_PER_RANK = {"cpu": 128, "cuda": 2048}
HEADS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)
    add = parser.add_argument
    add("--softcap", type=positive_number, default=0.0, metavar="X", help="cap the scores")
    add("--sinks", action="store_true", help="learnable attention sinks")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--mixer", choices=MIXERS, help="a convolution and this recurrence, and no attention")
    instead("--sparse", type=positive, metavar="K", help="an indexer, and attention to K keys")
    add("--backend", choices=BACKENDS, help="wins over the config's")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    add("--timeout", type=positive_number, default=300.0, metavar="S", help="to wait for a rank")
    add("--json", action="store_true", help="print JSON in place of the table")


@dataclass(frozen=True)
class Task:
    cases: tuple[Workload, ...]
    comm_types: tuple[str, ...]
    config: Config
    a2a_size: int
    device: str
    timeout: float
    mixer: str | None = None
    top_k: int | None = None  # of sparse attention

    @property
    def way(self) -> str:
        """What tells its outcomes apart."""
        return "strategy" if self.mixer else "layout" if self.top_k else "cp_comm_type"


@dataclass(frozen=True)
class Outcome:
    case: Workload
    comm_type: str  # or whatever else is the task's `way`
    first_rank: int  # of its CP group
    kernels: list[str]
    comparison: Comparison


def _module(
    task: Task, case: Workload, comm_type: str, pair: Any, group: dist.ProcessGroup | None
) -> DotProductAttention:
    return layer_for(
        case,
        pair if group is not None and comm_type == "a2a+p2p" else group,
        comm_type,
        backend=task.config.backend,
        follow_nvte=task.config.backend is None,
        deterministic=task.config.deterministic,
        check_ranks=task.config.check_ranks,
        link_gb_per_s=task.config.link_gb_per_s,
    )


def _own_group(members: np.ndarray, timeout: float) -> Any:
    """`members` has one group along its last axis."""
    lists = members.reshape(-1, members.shape[-1]).tolist()
    return dist.new_subgroups_by_enumeration(lists, timedelta(seconds=timeout))[0]


def _of_attention(
    task: Task, case: Workload, group: dist.ProcessGroup, pair: Any
) -> Iterator[tuple[str, list[str], Comparison]]:
    generator = torch.Generator().manual_seed(0)  # on the CPU, so that unlike GPUs draw alike
    drawn = random_inputs(replace(case, dtype=torch.float32), 1, "cpu", generator)
    inputs = Inputs(*(x.to(task.device, case.dtype) for x in drawn))
    pack = pack_arguments(case, 0, task.device)
    lengths = pack.get("cu_seqlens_q"), pack.get("cu_seqlens_q_padded")
    baseline = baseline_of(partial(_module, task, case, "auto", None), inputs, *lengths)
    for comm_type in task.comm_types:
        make = partial(_module, task, case, comm_type, pair)
        with record_kernels() as used:
            found = compare(group, make, inputs, *lengths, layout=case.layout, baseline=baseline)
        yield comm_type, sorted(set(used)), found


def check_on_rank(task: Task) -> list[Outcome]:
    """The outcomes of every CP group. Neighbouring ranks form a group."""
    size, a2a_size = task.cases[0].cp_size, task.a2a_size
    world = np.arange(dist.get_world_size())
    group, pair = _own_group(world.reshape(-1, size), task.timeout), None
    if "a2a+p2p" in task.comm_types:
        grid = world.reshape(-1, size // a2a_size, a2a_size)
        pair = [_own_group(each, task.timeout) for each in (grid, grid.swapaxes(1, 2))]
    outcomes = []
    for case in task.cases:
        if task.mixer:
            given = case, group, task.device, task.config.check_ranks
            found = mixer_check.compared(MIXERS[task.mixer], *given)
        elif task.top_k:
            found = sparse_check.compared(task.top_k, case, group, task.device, task.config)
        else:
            found = _of_attention(task, case, group, pair)
        outcomes += [
            Outcome(case, way, dist.get_rank(), used, errors) for way, used, errors in found
        ]
    gathered: list[Any] = [None] * len(world)
    dist.all_gather_object(gathered, outcomes if group.rank() == 0 else [])
    return [outcome for part in gathered for outcome in part]


def _as_pack(dense: Workload) -> Workload:
    """About as many tokens, in documents that need padding and leave some ranks without a token."""
    total = dense.tokens * dense.batch
    lengths = total // 2 + 1, 1, total // 3 - 1, 3, total // 8
    return dense.with_documents([length for length in lengths if length > 0])


def _as_balanced_pack(dense: Workload) -> Workload:
    """As many tokens, with no padding: a long document to cut, and short ones to leave whole."""
    total = dense.tokens * dense.batch
    lengths, share = [total // 3 + 1], total // dense.cp_size
    short = cycle([1, share // 3 + 1, 3, share // 8 + 2])
    while left := total - sum(lengths):
        lengths.append(min(left, next(short)))
    return replace(dense, layout=BALANCED).with_documents(lengths)


def _cases(case: Workload, is_layout_named: bool) -> tuple[Workload, ...]:
    """Where no layout is named, a pack runs in zigzag and balanced."""
    if case.is_packed:
        balanced = replace(case, layout=BALANCED).with_documents(case.lengths)
        return (case,) if is_layout_named else (case, balanced)
    if not is_layout_named:
        return case, _as_pack(case), _as_balanced_pack(case)
    return case, _as_balanced_pack(case) if case.layout == BALANCED else _as_pack(case)


def _refuse_options_of_attention(options: argparse.Namespace) -> None:
    names = ["window", "softcap", "sinks", "backend", "cp_comm_type", "a2a_size"]
    names += ["kv_heads"] if options.sparse else []
    other = "--sparse" if options.sparse else f"--mixer {options.mixer}"
    given = [f"--{name.replace('_', '-')}" for name in names if getattr(options, name)]
    if given := given + ["--mask no_mask"] * (options.mask != "causal"):
        raise UsageError(f"{given[0]} is for dense attention. Leave it out with {other}.")


def task_of(options: argparse.Namespace, world: int | None) -> Task:
    config = config_of(options)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU, and torch sees none. Use --device cpu.")
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    size = options.cp_size or world or max(2, gpus)
    if size < 2:
        raise UsageError(f"A CP size of {size} leaves nothing to compare. Use at least 2 ranks.")
    if world is not None and world % size:
        raise UsageError(f"--cp-size {size} must divide the {world} ranks that were launched.")
    layout = options.layout
    if options.mixer or options.sparse:
        _refuse_options_of_attention(options)
    case = workload_of(options, layout, size, TOKENS_PER_RANK[device] * size, HEADS)
    case = replace(case, softcap=options.softcap, sinks=options.sinks)
    if options.sparse:
        if case.dims[1] > case.dims[0]:
            raise UsageError(f"With --sparse, --v-head-size must be at most {case.dims[0]}.")
        case = replace(case, heads=(case.heads[0], 1))
    has_two_levels = options.a2a_size is not None or (size > 2 and size % 2 == 0)
    every_type = tuple(each for each in CP_COMM_TYPES if each != "a2a+p2p" or has_two_levels)
    return Task(
        cases=_cases(case, layout is not None),
        comm_types=()
        if options.mixer or options.sparse
        else comm_types_of(options, config, size, every_type),
        config=replace(config, backend=options.backend or config.backend),
        a2a_size=options.a2a_size or A2A_SIZE,
        device=device,
        timeout=options.timeout,
        mixer=options.mixer,
        top_k=options.sparse,
    )


def _table(task: Task, outcomes: list[Outcome]) -> str:
    names = [error.tensor for error in outcomes[0].comparison.errors if error.measure == "overall"]
    overall = [[e for e in each.comparison.errors if e.measure == "overall"] for each in outcomes]
    rows = [["without CP", "", "", *(f"{error.without_cp:.1e}" for error in overall[0]), ""]]
    misses = []
    for each, errors in zip(outcomes, overall, strict=True):
        ranks = f"{each.first_rank}-{each.first_rank + each.case.cp_size - 1}"
        verdict = "ok" if each.comparison.passed else "MISMATCH"
        cells = (f"{error.with_cp:.1e}" for error in errors)
        rows.append([each.comm_type, ranks, ", ".join(each.kernels), *cells, verdict])
        failed = (error for error in each.comparison.errors if not error.passed)
        misses += [f"{each.comm_type} on ranks {ranks}: {error}" for error in failed]
    table = tabulate(rows, [task.way, "ranks", "kernels", *names, ""], disable_numparse=True)
    return "\n".join([str(outcomes[0].case), table, *misses])


def _as_json(task: Task, outcome: Outcome) -> dict[str, Any]:
    def finite(value: Any) -> Any:  # JSON has no infinity.
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {
        "case": str(outcome.case),
        "layout": outcome.case.layout,
        task.way: outcome.comm_type,
        "first_rank": outcome.first_rank,
        "kernels": outcome.kernels,
        "passed": outcome.comparison.passed,
        "errors": [
            {**{key: finite(x) for key, x in asdict(error).items()}, "passed": error.passed}
            for error in outcome.comparison.errors
        ],
    }


def _report(task: Task, outcomes: list[Outcome], as_json: bool) -> str:
    failed = sum(not outcome.comparison.passed for outcome in outcomes)
    if as_json:
        report = {"passed": not failed, "device": task.device, "config": asdict(task.config)}
        return json.dumps({**report, "cases": [_as_json(task, x) for x in outcomes]}, indent=1)
    method = (
        f"Relative errors on {task.device}, against a run without CP in a wider dtype. Overall and "
        f"in its worst\ntoken, CP may be off by {ERROR_MULTIPLE:g} times as much as no CP is."
    )
    tables = (_table(task, [each for each in outcomes if each.case == case]) for case in task.cases)
    count = len(outcomes)
    verdict = f"FAILED: {failed} of {count} differ." if failed else f"Passed: all {count} match."
    return "\n\n".join([method, *tables, verdict])


def _check_and_report(task: Task, as_json: bool) -> bool:
    outcomes = check_on_rank(task)
    if dist.get_rank() == 0:
        print(_report(task, outcomes, as_json), flush=True)
    # A launcher stops every rank when one exits with an error, so none may leave before this.
    dist.all_gather_object([None] * dist.get_world_size(), None)
    return all(outcome.comparison.passed for outcome in outcomes)


def run(options: argparse.Namespace) -> int:
    task = task_of(options, launched_world())
    work = partial(_check_and_report, task, options.json)
    try:
        passed = run_on_ranks(work, task.cases[0].cp_size, task.device, task.timeout)
    except RankFailedError as error:
        print(f"te-cp-attention check: {error}", file=sys.stderr)
        return 1
    return 0 if passed else 1
