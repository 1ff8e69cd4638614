"""What a new pack costs, and its stalls: one layer's step on many, as a replay of one rank.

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
from te_cp_attention.tools.bench.steps import MOST_PACKS, Step, forget_packs
from te_cp_attention.tools.bench.tables import REAL_PACKS
from te_cp_attention.tools.bench.timing import Holds

STALL_MS, HELD_PACKS = 20, 15


def first_and_second_ms(step: Step, seed: int) -> list[float]:
    """With nothing to hide behind, so that a stall in either pass shows whole."""
    run, found = step.prepared(seed, layers=1), []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        found.append(1e3 * (time.perf_counter() - start))
    return found


def idle_ms(step: Step, seed: int) -> float:
    """How much longer the GPU waits inside a model, for a new pack than for a known one."""
    run, found = step.prepared(seed, layers=1), []
    forget_packs()
    for _ in range(2):
        holds = Holds()
        run(holds.hold)
        found.append(holds.milliseconds_between())
    return found[0] - found[1]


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
            idle = statistics.median(idle_ms(step, seed) for seed in range(HELD_PACKS))
        first_step, *later = [first - second for first, second in times]
        print(
            f"{workload.name:16} first step {first_step / 1e3:4.1f} s; a new pack idles the GPU "
            f"{idle:3.1f} ms; stalls of over {STALL_MS} ms: "
            f"{[round(abs(ms)) for ms in later if abs(ms) > STALL_MS]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
