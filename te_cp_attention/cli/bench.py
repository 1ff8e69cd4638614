"""Time context-parallel attention, beside TransformerEngine if it is installed.

Started alone, it replays one rank at a time on one GPU, over an emulated link. Under torchrun it
runs the same cases on the real GPUs, and first checks each against attention without CP.
"""

import argparse
import json
import os
import sys

import torch
import torch.distributed as dist

from ..choices import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", action="append", help="only cases whose name contains this")
    parser.add_argument("--other-shapes", action="store_true", help="the cases outside the table")
    parser.add_argument("--link-gb-per-s", type=float, help="a replay's default is 350")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--auto-only", action="store_true", help="skip our forced modes")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _fail(message: str) -> int:
    print(f"te-cp-attention bench: {message}", file=sys.stderr)
    return 2


def run(options: argparse.Namespace) -> int:
    # As Megatron sets it. It is read when CUDA starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    from ..bench import compare, report, workloads

    known = workloads.OTHER_SHAPES if options.other_shapes else workloads.TABLE
    chosen = [each for each in known if any(part in each.name for part in options.case or [""])]
    if not chosen:
        return _fail(f"--case {options.case} matches none of: {'; '.join(w.name for w in known)}.")
    if options.link_gb_per_s is not None and not options.link_gb_per_s > 0:
        return _fail(f"--link-gb-per-s {options.link_gb_per_s} must be above 0.")
    if not torch.cuda.is_available():
        return _fail("it needs a CUDA GPU, and torch sees none.")
    cluster = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")
        cluster = dist.group.WORLD
        chosen = [each.for_cp_size(dist.get_world_size()) for each in chosen]
    speaks = cluster is None or cluster.rank() == 0

    def progress(message: str) -> None:
        if speaks:
            print(message, file=sys.stderr, flush=True)

    how = options.link_gb_per_s, cluster, not options.auto_only, options.backend
    rows = [compare.measure(each, *how, progress) for each in chosen]
    method = report.method(options.link_gb_per_s, cluster)
    if speaks and options.json:
        print(json.dumps({"method": method, "cases": [report.as_json(row) for row in rows]}, indent=1))
    elif speaks:
        print(f"{method}\n\n{report.table(rows)}")
    if cluster is not None:
        dist.destroy_process_group()
    return 0
