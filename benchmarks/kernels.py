"""Forward and backward time of each fast kernel, on the kinds of call that decide their order.

python -m benchmarks.kernels
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from te_cp_attention.backends import launch, selection
from te_cp_attention.backends.hardware import hardware_of
from te_cp_attention.backends.protocol import Call, Kernel, Request, Traits
from te_cp_attention.plan.runs import exclusive_sum
from te_cp_attention.plan.tile import Segments, Tile
from te_cp_attention.tools.bench.timing import milliseconds
from te_cp_attention.tools.workload import K, Workload

HEADS, KV_HEADS, DIM = 32, 8, 128
LENGTHS = np.array(Workload("", 32 * K, median_document=2000).documents(0))
STARTS = exclusive_sum(LENGTHS)[:-1]
TILES = {
    "dense causal 16k": Tile(16 * K, 16 * K, None, 0),
    "packed 32k, median 2k": Tile(32 * K, 32 * K, None, 0, Segments(*[STARTS, LENGTHS] * 2)),
    "window 4096, 8k x 12k": Tile(8 * K, 12 * K, 4095, 0),
}


def _step(kernel: Kernel, call: Call) -> Callable[[], object]:
    rows, keys = (call.tile.rows, HEADS), (call.tile.keys, KV_HEADS)
    q, k, v, dout = (
        torch.randn(tokens, 1, heads, DIM, device="cuda", dtype=torch.bfloat16)
        for tokens, heads in (rows, keys, keys, rows)
    )

    def step() -> None:
        out, lse, *_ = launch.forward(kernel, q, k, v, call)
        launch.backward(kernel, dout, q, k, v, out, lse, call)

    return step


def steps() -> Iterator[tuple[str, str, Callable[[], object]]]:
    traits = Traits(hardware_of(torch.device("cuda")), torch.bfloat16, DIM, DIM)
    for name, tile in TILES.items():
        request = Request(traits, tile.shape, 1, HEADS, KV_HEADS)
        for kernel in selection.in_order(request):
            is_slow = kernel.name in ("torch-efficient", "torch-blockwise")
            if not is_slow and not selection.objections(kernel, request):
                yield name, kernel.name, _step(kernel, Call(tile, traits, DIM**-0.5))


def warm_up() -> None:
    for *_, step in steps():
        step()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, bf16, {HEADS}/{KV_HEADS} heads of {DIM}, in our order")
    warm_up()
    for name, kernel, step in steps():
        print(f"{name:22} {kernel:13} {milliseconds(step, 5):6.2f} ms")


if __name__ == "__main__":
    main()
