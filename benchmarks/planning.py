"""Host time to plan one rank's share of a new pack, with its tables of runs. Needs no GPU.

python -m benchmarks.planning
"""

import argparse
import gc
import platform
import statistics
import time
import tracemalloc
from itertools import product

import numpy as np

from te_cp_attention import Mask
from te_cp_attention.mask import Contents
from te_cp_attention.plan.planner import Plan, plan
from te_cp_attention.plan.problem import Placement, Tensors
from te_cp_attention.plan.runs import exclusive_sum
from te_cp_attention.runtime.plans import problem_of

# Documents, tokens, the CP size, and the packs to time.
SIZES = (1000, 1 << 17, 8, 50), (1000, 1 << 20, 64, 15)


def pack(documents: int, tokens: int, size: int, seed: int, padded: bool) -> Contents:
    rng, unit = np.random.default_rng(seed), 2 * size
    weights = rng.lognormal(0, 1.2, documents)
    rooms = unit * (1 + rng.multinomial(tokens // unit - documents, weights / weights.sum()))
    lengths = rooms - padded * rng.integers(unit, size=documents)
    return Mask.documents(exclusive_sum(lengths), cu_seqlens_padded=exclusive_sum(rooms)).contents


def planned(
    mask: Contents, size: int, heads: tuple[int, int], comm_type: str, layout: str = "zigzag"
) -> Plan:
    problem = problem_of(mask, layout, size, Tensors(1, *heads, 128, 128))
    found = plan(problem, Placement(size // 2, comm_type, 2))
    assert all(call.rows.table.size and call.keys.table.size for call in found.calls)
    return found


def time_spans(tokens: int = 1 << 17, count: int = 1400, size: int = 8) -> None:
    print(f"{count} spans of 64 in {tokens} tokens, CP={size}, from the arguments to the calls")
    starts = tokens // count * np.arange(count)
    for layout, comm_type in product(["zigzag", "balanced"], ["auto", "all_gather", "p2p"]):
        times = []
        for seed in range(50):
            cuts = np.sort(np.random.default_rng(seed).choice(starts[16::16], 30, replace=False))
            start = time.perf_counter()
            mask = Mask.documents([0, *cuts, tokens], spans=np.stack([starts, starts + 64], 1))
            planned(mask.contents, size, (32, 8), comm_type, layout)
            times.append(time.perf_counter() - start)
        print(f"  {layout:8} {comm_type:10} median {1e3 * statistics.median(times):7.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--automatic-gc",
        action="store_true",
        help="let Python collect garbage in mid-plan, as Megatron does without --manual-gc",
    )
    if not parser.parse_args().automatic_gc:  # A full collection walks all of torch.
        gc.disable()
    for (documents, tokens, size, packs), padded in product(SIZES, [False, True]):
        kind = "padded" if padded else "unpadded"
        print(f"{platform.machine()}: {documents} {kind} documents in {tokens} tokens, CP={size}")
        types = ["auto", "a2a", "all_gather", "p2p", "a2a+p2p"]
        for heads, comm_type in [*product([(32, 8)], types), ((8, 1), "auto")]:
            gc.collect()
            planning = []
            for mask in (pack(documents, tokens, size, seed, padded) for seed in range(packs)):
                start = time.perf_counter()
                planned(mask, size, heads, comm_type)
                planning.append(time.perf_counter() - start)
            tracemalloc.start()
            planned(mask, size, heads, comm_type)
            peak = tracemalloc.get_traced_memory()[1] / (1 << 20)
            tracemalloc.stop()
            plan_ms = 1e3 * statistics.median(planning)
            print(
                f"  {heads!s:8} {comm_type:10} median {plan_ms:7.2f} ms, longest "
                f"{1e3 * max(planning):6.1f}, {peak:5.1f} MiB"
            )
    time_spans()


if __name__ == "__main__":
    main()
