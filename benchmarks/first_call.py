"""What the trial adds to the first forward and backward of a kind, each side in a new process.

python -m benchmarks.first_call
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from te_cp_attention.backends import trial
from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import Step
from te_cp_attention.tools.workload import K, Workload

KINDS = (
    Workload("causal", 4 * K),
    Workload("packed", 4 * K, median_document=500),
    Workload("window", 4 * K, window=128),
    Workload("packed, 128 heads of 192/128", 4 * K, (128, 128), None, 500, dims=(192, 128)),
)


def seconds(with_trial: bool) -> list[float]:
    if not with_trial:
        trial.objections = lambda kernel, request: []
    found = []
    for workload in KINDS:
        step = Step.of(workload, AUTO, None).prepared(0, layers=1)
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        found.append(time.perf_counter() - start)
    return found


def main() -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for workload, without, tried in zip(KINDS, *pool.map(seconds, [False, True]), strict=True):
            print(f"{workload.name}: {without:.2f} s without the trial, {tried:.2f} s with it")


if __name__ == "__main__":
    main()
