"""What comparing fingerprints adds to a layer's forward and backward, as a replay of one rank.

python -m benchmarks.fingerprints
"""

import os
import statistics
import time

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch

from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import LAYERS, Step
from te_cp_attention.tools.bench.tables import REAL_PACKS
from te_cp_attention.tools.workload import K, Workload

WORKLOADS = (
    Workload("causal 32k", 32 * K),
    Workload("window 4096 of 128k, 8/1", 128 * K, (8, 1), window=4096),
    *REAL_PACKS[:2],
)
ROUNDS = 25
HEAD_START_CYCLES = 10**8  # about 50 ms, so the host is ahead as it is in a model


def microseconds_per_layer(run) -> tuple[float, float]:
    """Of the GPU and of the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    began = time.perf_counter()
    run()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / LAYERS, 1e6 * host / LAYERS


def main() -> None:
    connections = os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    print(f"{torch.cuda.get_device_name()}, CUDA_DEVICE_MAX_CONNECTIONS={connections}")
    for workload in WORKLOADS:
        with replayed_rank(workload.cp_size, 2, 350) as group:
            steps = [Step.of(workload, AUTO, group, check_ranks=x) for x in (False, None)]
            runs = [step.prepared(0, LAYERS) for step in steps]
            _, *rounds = [list(map(microseconds_per_layer, runs)) for _ in range(1 + ROUNDS)]
        words = []
        for at, name in enumerate(("GPU", "host")):
            without = statistics.median(off[at] for off, _ in rounds)
            added = statistics.median(on[at] - off[at] for off, on in rounds)
            words.append(f"{name} {without:5.0f} us {added:+4.0f}")
        print(f"{workload.name:26}", ", ".join(words), flush=True)


if __name__ == "__main__":
    main()
