"""Without CP, from 1k to 64k tokens, inside a model: our time beside TransformerEngine's.

python -m benchmarks.without_cp
"""

import statistics

import torch

from te_cp_attention.tools.bench.measure import AUTO, ROUNDS
from te_cp_attention.tools.bench.steps import TE, Contender, Step
from te_cp_attention.tools.workload import K, Workload

WORKLOADS = [
    Workload(f"{kind} {n}k", n * K, median_document=median)
    for kind, median in (("causal", None), ("packed", 2000))
    for n in (1, 4, 16, 64)
]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bf16. Ours, then TransformerEngine's: time and peak")
    for workload in WORKLOADS:
        steps = [Step.of(workload, each, None) for each in (AUTO, Contender(TE, "p2p"))]
        peaks, expected = [step.warm_up() for step in steps], steps[0].time(expected_ms=64)
        rounds = [[step.time(expected) for step in steps] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        times = f"{ours:7.2f} {theirs:7.2f} ms {ours / theirs - 1:+6.1%}"
        print(f"{workload.name:12} {times}   {peaks[0]:7.1f} {peaks[1]:7.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
