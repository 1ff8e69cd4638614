"""Against bare cuDNN: one replayed rank of causal 128k at CP=8, and the module without CP at 16k.

python -m benchmarks.replay
"""

import os
import statistics
from collections.abc import Callable

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import OURS, Contender, Step, tensors_for
from te_cp_attention.tools.bench.timing import milliseconds
from te_cp_attention.tools.workload import K, Workload

LINK_GB_PER_S = 350


def bare_cudnn(workload: Workload) -> Callable[[], object]:
    q, k, v, dout = tensors_for(workload, 1)
    q, k, v = (x.permute(1, 2, 0, 3).detach().requires_grad_() for x in (q, k, v))
    dout = dout.view(workload.tokens, 1, workload.heads[0], -1).permute(1, 2, 0, 3)

    def step() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
        torch.autograd.grad(out, (q, k, v), dout)

    step()
    return step


def overhead_without_cp() -> None:
    workload = Workload("causal 16k", 16 * K)
    steps = bare_cudnn(workload), Step.of(workload, AUTO, None, backend="fused").prepared(0, 1)
    rounds = [[milliseconds(step, 8) for step in steps] for _ in range(7)]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"{workload.name}, no CP: cuDNN {bare:.2f} ms, ours {ours:.2f}, {ours / bare - 1:+.1%}")


def efficiency_at_128k() -> None:
    workload = Workload("causal 128k", 128 * K)
    whole, ideal, slowest = bare_cudnn(workload), [], dict[str, float]()
    for rank in 0, 4, 7:
        ideal.append(milliseconds(whole, lead_in=False) / workload.cp_size)
        with replayed_rank(workload.cp_size, rank, LINK_GB_PER_S) as group:
            times = dict[str, list[float]]()
            # The clock depends on what came before.
            for mode in ["auto", "p2p", "p2p", "auto"] * 2:
                step = Step.of(workload, Contender(OURS, mode), group, link_gb_per_s=LINK_GB_PER_S)
                times.setdefault(mode, []).append(milliseconds(step.prepared(0, 1)))
            for mode, found in times.items():
                slowest[mode] = max(slowest.get(mode, 0), statistics.median(found))
    print(f"{workload.name}: one-GPU cuDNN / 8 is {statistics.median(ideal):.1f} ms")
    for mode, time in slowest.items():
        print(f"  {mode}, slowest replay: {time:.1f} ms, {statistics.median(ideal) / time:.1%}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, 32/8 heads of 128")
    overhead_without_cp()
    efficiency_at_128k()


if __name__ == "__main__":
    main()
