"""Host time to plan one rank's share of a pack of 1,000 documents. Needs no GPU.

python -m benchmarks.planning
"""

import platform
import statistics
import time
from itertools import product

import numpy as np

from te_cp_attention.parallel.plan import Placement
from te_cp_attention.parallel.planner import build_plan
from te_cp_attention.tools.plan import problem_of
from te_cp_attention.tools.workload import Workload

DOCUMENTS, TOKENS, CP_SIZE = 1000, 131_072, 8


def lengths_of(seed: int) -> list[int]:
    rng, unit = np.random.default_rng(seed), 2 * CP_SIZE
    weights = rng.lognormal(0, 1.2, DOCUMENTS)
    shares = rng.multinomial(TOKENS // unit - DOCUMENTS, weights / weights.sum())
    return (unit * (1 + shares)).tolist()


def main() -> None:
    print(f"{platform.machine()}: {DOCUMENTS} documents in {TOKENS} tokens, CP={CP_SIZE}")
    for heads, comm_type in product([(32, 8), (8, 1)], ["auto", "a2a", "all_gather", "p2p"]):
        times = []
        for seed in range(50):
            problem = problem_of(Workload("", TOKENS, heads).with_documents(lengths_of(seed)))
            start = time.perf_counter()
            build_plan(problem, Placement(CP_SIZE, CP_SIZE // 2, comm_type=comm_type))
            times.append(time.perf_counter() - start)
        print(f"  {heads} heads, {comm_type:10} median {1e3 * statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()
