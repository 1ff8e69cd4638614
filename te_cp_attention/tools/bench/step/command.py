"""What `bench --step` runs and prints."""

import argparse
import json
import sys
from functools import partial
from importlib import import_module

from ....adapters import transformer_engine
from ....adapters.megatron_scheduler import why_no_dynamic_cp
from .. import report
from . import contenders
from .packs import Case

METHOD = (
    "A replay plus a schedule, for Llama 3 8B: times of a few real layers are fitted to each "
    "pack's work, and played through replicas and a 1F1B pipeline. In brackets, replicas meet in "
    "every layer."
)


def why_not(options: argparse.Namespace, world: int) -> str | None:
    if world > 1:
        return f"--step is a replay on one GPU, but this run has {world} ranks."
    if options.link_gb_per_s:
        return "--step keeps each CP group inside a host. Leave --link-gb-per-s out."
    missing = transformer_engine.why_unavailable() or why_no_dynamic_cp()
    return missing and f"--step needs TransformerEngine and megatron-core 0.21, but {missing}."


def run(cases: list[Case], options: argparse.Namespace) -> int:
    progress = partial(print, file=sys.stderr, flush=True)
    replay = import_module(".replay", __package__)
    lines, results = replay.fitted_lines(options.rounds, options.one_rank, progress), {}
    for case in cases:
        progress(f"Playing {case.name}")
        results[case.name] = contenders.played(case, lines)
    method = f"{METHOD} {report.method(None, None)}"
    found = {"method": method, "lines": [line._asdict() for line in lines], "seconds": results}
    print(
        json.dumps(found, indent=1) if options.json else f"{method}\n\n{contenders.table(results)}"
    )
    return 0
