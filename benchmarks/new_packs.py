"""Stalls: one layer's step on each of many new packs, as a replay of one rank.

python -m benchmarks.new_packs
"""

import argparse
import gc
import os
import statistics
import time

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch

from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO, AUTO_IN_ZIGZAG
from te_cp_attention.tools.bench.steps import MOST_PACKS, Step
from te_cp_attention.tools.bench.tables import REAL_PACKS

STALL_MS = 20


def first_and_second_ms(step: Step, seed: int) -> list[float]:
    """What the first run takes beyond the second is the price of the pack's being new."""
    run, found = step.prepared(seed, layers=1), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        found.append(1e3 * (time.perf_counter() - start))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link-gb-per-s", type=float, default=350)
    parser.add_argument("--zigzag", action="store_true")
    parser.add_argument(
        "--automatic-gc",
        action="store_true",
        help="let Python collect garbage in mid-step, as Megatron does without --manual-gc",
    )
    options = parser.parse_args()
    if not options.automatic_gc:  # A full collection walks all of torch, whoever set it off.
        gc.disable()
    link, contender = options.link_gb_per_s, AUTO_IN_ZIGZAG if options.zigzag else AUTO
    print(f"{torch.cuda.get_device_name()}, a replay of one rank at {link:g} GB/s")
    for workload in REAL_PACKS:
        with replayed_rank(workload.cp_size, 2, link) as group:
            step = Step.of(workload, contender, group, link_gb_per_s=link)
            times = [first_and_second_ms(step, seed) for seed in range(MOST_PACKS)]
        first_step, *later = [first - second for first, second in times]
        print(
            f"{workload.name:16} first step {first_step / 1e3:4.1f} s, later packs "
            f"{statistics.median(later):4.1f} ms; over {STALL_MS} ms: "
            f"{[round(ms) for ms in later if ms > STALL_MS]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
