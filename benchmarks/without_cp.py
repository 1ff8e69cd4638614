"""Without CP, from 1k to 64k tokens: our time beside TransformerEngine's.

python -m benchmarks.without_cp
"""

import statistics

import torch

from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import TE, Contender, Step
from te_cp_attention.tools.workload import K, Workload

ROUNDS = 8


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bf16, 32/8 heads of 128; ms per layer, ours and TE's")
    for median in None, 2000:
        for tokens in K, 4 * K, 16 * K, 64 * K:
            workload = Workload("packed" if median else "causal", tokens, median_document=median)
            steps = [Step.of(workload, contender, None) for contender in (AUTO, Contender(TE, ""))]
            for step in steps:
                step.warm_up()
            expected = steps[0].time(expected_ms=1 if tokens < 16 * K else 64)
            times: list[list[float]] = [[], []]
            # The GPU's clock depends on what ran just before, so each goes first as often.
            for which in [0, 1, 1, 0] * (ROUNDS // 2):
                times[which].append(steps[which].time(expected))
            ours, theirs = map(statistics.median, times)
            change = ours / theirs - 1
            print(f"{workload.name} {tokens // K:2}k: {ours:7.2f} {theirs:7.2f} {change:+.1%}")


if __name__ == "__main__":
    main()
