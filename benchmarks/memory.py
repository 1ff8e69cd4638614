"""GPU memory: linear in length, flat over steps, and flat in the CP size.

python -m benchmarks.memory
"""

import gc
import warnings

import torch

from te_cp_attention.adapters import cudnn
from te_cp_attention.backends.selection import record_kernels
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import OURS, Contender, Step
from te_cp_attention.tools.workload import K, Workload

WARM_UP_STEPS, STEPS = 40, 200


def plain_torch() -> None:
    for tokens in 4_000, 40_000:
        workload = Workload("plain torch", tokens, heads=(8, 2), softcap=50.0)
        step = Step.of(workload, AUTO, None, backend="sdpa")
        with record_kernels() as kernels, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peak = step.warm_up()
        print(f"{', '.join(set(kernels))}, {tokens} tokens, 8/2 heads: peak {peak:.0f} MiB")


def changing_packs() -> None:
    workload = Workload("packed 64k, median 500", 64 * K, median_document=500)
    with replayed_rank(8, 4, 350) as group:
        step, held = Step.of(workload, AUTO, group), []
        gc.disable()
        for seed in range(WARM_UP_STEPS + STEPS):
            if seed == WARM_UP_STEPS:
                graphs = cudnn.graph_for.cache_info().misses
            step.prepared(seed, layers=2)()
            held.append(torch.cuda.memory_allocated() / (1 << 20))
        gc.enable()
    held = held[WARM_UP_STEPS:]
    print(
        f"{workload.name}, a replay of {STEPS} new packs with the garbage collector off: "
        f"{held[0]:.1f} MiB held after the first, {held[-1]:.1f} after the last, "
        f"{max(held):.1f} at most; {cudnn.graph_for.cache_info().misses - graphs} new cuDNN "
        "graphs"
    )


def ring_sizes() -> None:
    peaks = {}
    for size in 8, 64:
        workload = Workload("ring", 8 * K * size, cp_size=size)
        for rank in 0, size // 2, size - 1:
            with replayed_rank(size, rank, 350) as group:
                peak = Step.of(workload, Contender(OURS, "p2p"), group).warm_up()
            peaks[size] = max(peak, peaks.get(size, 0))
    print(
        f"p2p, a replay at 8,192 tokens per rank: peak {peaks[8]:.0f} MiB at CP=8, "
        f"{peaks[64]:.0f} MiB at CP=64, {peaks[64] / peaks[8]:.2f}x"
    )


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, head size 128")
    plain_torch()
    changing_packs()
    ring_sizes()


if __name__ == "__main__":
    main()
