"""Head size 512, forward and backward, on everything that can run it.

python -m benchmarks.wide_heads
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from te_cp_attention import Mask, attend
from te_cp_attention.backends import selection
from te_cp_attention.backends.hardware import hardware_of
from te_cp_attention.backends.protocol import Request, Traits
from te_cp_attention.plan.runs import exclusive_sum
from te_cp_attention.plan.tile import Shape
from te_cp_attention.tools.bench.timing import milliseconds, peak_mib
from te_cp_attention.tools.workload import K, Workload

HEADS, KV_HEADS, DIM, V_SLICE = 32, 4, 512, 128
CASES = {
    "dense causal 8k": [8 * K],
    "packed 16k, median 2k": Workload("", 16 * K, median_document=2000).documents(0),
    "packed 16k, median 500": Workload("", 16 * K, median_document=500).documents(0),
}
# Its default blocks need more shared memory than Hopper has.
FLEX_BLOCKS = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 8, "num_stages": 2} | {
    f"BLOCK_{name}": size for name, size in {"M1": 16, "N1": 32, "M2": 32, "N2": 16}.items()
}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def in_v_slices(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    return torch.cat([attend(q, k, part, mask, backend="sdpa") for part in v.split(V_SLICE, 2)], 2)


def flex_for(lengths: list[int]) -> Attention:
    document = torch.repeat_interleave(torch.tensor(lengths, device="cuda"))

    def sees(entry: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (row >= key) & (document[row] == document[key])

    blocks = create_block_mask(sees, None, None, len(document), len(document))
    compiled = torch.compile(flex_attention, dynamic=False)

    def run(*qkv: Tensor) -> Tensor:
        out, _ = compiled(
            *(x.transpose(0, 1)[None] for x in qkv),
            block_mask=blocks,
            enable_gqa=True,
            return_lse=True,
            kernel_options=FLEX_BLOCKS,
        )
        return out[0].transpose(0, 1)

    return run


def candidates(lengths: list[int]) -> Iterator[tuple[str, Attention]]:
    mask = Mask.documents(exclusive_sum(np.array(lengths)).tolist())
    yield "auto", partial(attend, mask=mask)
    yield "sdpa", partial(attend, mask=mask, backend="sdpa")
    yield f"sdpa, V in slices of {V_SLICE}", partial(in_v_slices, mask=mask)
    yield "FlexAttention with its LSE", flex_for(lengths)


def step(attention: Attention, dout: Tensor, *qkv: Tensor) -> None:
    torch.autograd.grad(attention(*qkv), qkv, dout)


def print_objections() -> None:
    """To a slice of V, as a kernel that takes none takes no whole V either."""
    traits = Traits(hardware_of(torch.device("cuda")), torch.bfloat16, DIM, V_SLICE)
    request = Request(traits, Shape(8 * K, 8 * K, causal=True), 1, HEADS, KV_HEADS)
    for kernel in selection.in_order(request):
        if reasons := selection.known_objections(kernel, request):
            print(f"  {kernel.name}: {'; '.join(reasons)}")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bf16, {HEADS}/{KV_HEADS} heads of {DIM}")
    print_objections()
    for case, lengths in CASES.items():
        dout, *qkv = (
            torch.randn(sum(lengths), heads, DIM, device="cuda").bfloat16().requires_grad_()
            for heads in (HEADS, HEADS, KV_HEADS, KV_HEADS)
        )
        # Two products in the forward and five in the backward, for each visible pair.
        flops = 7 * 2 * DIM * HEADS * sum(n * (n + 1) // 2 for n in lengths)
        for name, attention in candidates(lengths):
            run = partial(step, attention, dout, *qkv)
            ms = milliseconds(run, 2)
            speed = f"{ms:6.1f} ms {flops / ms / 1e9:4.0f} TFLOP/s"
            with selection.record_kernels() as kernels:
                memory = f"{peak_mib(run):5.0f} MiB"
            print(f"{case:23} {name:27} {speed} {memory}", *set(kernels), flush=True)


if __name__ == "__main__":
    main()
