"""The kernels for packs, on the tiles that ranks of CP=8 get under the balanced layout.

python -m benchmarks.pack_kernels [--seconds 80] [--kernels cudnn cudnn-intervals flash-attn-4]

Each kernel and head count has a process, so they compile side by side and fail alone. They are
then timed one after another. Queries stay on their rank, as with `cp_comm_type="all_gather"`.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from multiprocessing.connection import Connection

import torch
from tabulate import tabulate
from torch import Tensor

from te_cp_attention import Mask
from te_cp_attention.backends import intervals, launch, trial
from te_cp_attention.backends.flash import FLASH_4
from te_cp_attention.backends.fused import CUDNN
from te_cp_attention.backends.hardware import hardware_of
from te_cp_attention.backends.protocol import Call, Kernel, Request, Traits
from te_cp_attention.backends.torch_ops import TORCH_FLASH
from te_cp_attention.plan.planner import plan
from te_cp_attention.plan.problem import Placement, Tensors
from te_cp_attention.plan.tile import Tile
from te_cp_attention.runtime.plans import problem_of
from te_cp_attention.tools.bench.tables import REAL_PACKS
from te_cp_attention.tools.workload import Workload

KERNELS = {kernel.name: kernel for kernel in (CUDNN, intervals.CUDNN_INTERVALS, FLASH_4)}
TIMED_PACKS, BUSY_PACKS, NEW_PACKS, REPEATS = 8, 3, 50, 4
SECONDS_FOR_NEW_PACKS, SECONDS_FOR_TIMING = 0.7, 22
HEAD_START_CYCLES = 12_000_000  # about 6 ms, in which the host queues all the repeats

HEADERS = [
    *("packs", "kernel", "main\nfwd", "main\nbwd", "rest\nfwd", "rest\nbwd", "GPU\ntotal"),
    *("host\nmain fwd", "host\nmain bwd", "host\nrest", "new\nmedian", "new\nworst", "new\npacks"),
    *("new, GPU\nbusy", "error"),
]
LEGEND = """\
Milliseconds for one rank's share of a pack. `main` is its largest tile, and `rest` all the others.
`new` is the host's time for the first forward and backward of all the tiles of a pack never seen.
`error` is the greatest relative L2 distance of the output, LSE, dQ, dK or dV from torch-flash's."""


def tiles_of(case: Workload, seed: int) -> list[Tile]:
    """Of one rank, which changes with the seed. The largest comes first."""
    mask, tensors = Mask.documents(case.offsets(seed)), Tensors(1, *case.heads, *case.dims)
    problem = problem_of(mask.contents, case.layout, case.cp_size, tensors)
    tiles = [x.tile for x in plan(problem, Placement(seed % case.cp_size, "all_gather")).calls]
    return sorted(tiles, key=lambda tile: -tile.slices.pairs.sum())


def gpu_and_host_ms(step: Callable[[], object]) -> tuple[float, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    step()
    start.record()
    host = sum(host_ms(step) for _ in range(REPEATS))
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPEATS, host / REPEATS


def host_ms(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


class Runner:
    """One kernel, on tiles of one pack size."""

    def __init__(self, kernel: Kernel, case: Workload) -> None:
        device, (heads, kv_heads) = torch.device("cuda", 0), case.heads
        self.kernel, self.traits = kernel, Traits(hardware_of(device), case.dtype, *case.dims)
        self.q, self.k, self.v, self.dout = (
            torch.randn(case.tokens, 1, count, case.dims[0], device=device, dtype=case.dtype)
            for count in (heads, kv_heads, kv_heads, heads)
        )

    def request(self, tile: Tile) -> Request:
        return Request(self.traits, tile.shape, 1, self.q.size(2), self.k.size(2))

    def passes(self, kernel: Kernel, tile: Tile) -> tuple[partial, partial, tuple[Tensor, ...]]:
        """The forward, the backward, and the results of one run of both."""
        call = Call(tile, self.traits, self.traits.qk_dim**-0.5)
        qkv = self.q[: tile.rows], self.k[: tile.keys], self.v[: tile.keys]
        forward = partial(launch.forward, kernel, *qkv, call)
        out, lse = forward()[:2]
        backward = partial(launch.backward, kernel, self.dout[: tile.rows], *qkv, out, lse, call)
        return forward, backward, (out, lse, *backward()[:3])

    def run(self, tiles: list[Tile]) -> None:
        for tile in tiles:
            self.passes(self.kernel, tile)

    def error(self, tile: Tile) -> Tensor:
        found, wanted = (self.passes(kernel, tile)[2] for kernel in (self.kernel, TORCH_FLASH))
        errors = []
        for x, y in zip(found, wanted, strict=True):
            # A row in a gap has an LSE of -inf.
            x, y = (each.float().nan_to_num(torch.nan, torch.inf, 0) for each in (x, y))
            errors.append((x - y).norm() / y.norm().clamp(min=1))
        return torch.stack(errors).max()

    def steady_ms(self, tiles: list[Tile]) -> list[float]:
        """The columns from `main fwd` to `host rest`."""
        passes = (self.passes(self.kernel, tile)[:2] for tile in tiles)
        times = torch.tensor([[gpu_and_host_ms(step) for step in both] for both in passes])
        gpu, host = times.unbind(2)
        columns = *gpu[0], *gpu[1:].sum(0), gpu.sum(), *host[0], host[1:].sum()
        return [float(each) for each in columns]

    def new_ms(self, tiles: list[Tile], queued: list[Tile]) -> float:
        torch.cuda.synchronize()
        self.run(queued)
        return host_ms(partial(self.run, tiles))

    def timings(self, packs: list[list[Tile]]) -> list[float]:
        timed, fresh = packs[:TIMED_PACKS], packs[TIMED_PACKS:]
        steady = torch.tensor([self.steady_ms(tiles) for tiles in timed]).mean(0).tolist()
        busy = [self.new_ms(tiles, timed[0][:1] * 20) for tiles in fresh[:BUSY_PACKS]]
        new, stop = [], time.monotonic() + SECONDS_FOR_NEW_PACKS
        for tiles in fresh[BUSY_PACKS:]:
            new.append(self.new_ms(tiles, []))
            if time.monotonic() > stop:
                break
        return [*steady, statistics.median(new), max(new), len(new), statistics.median(busy)]


def work(name: str, cases: list[Workload], parent: Connection) -> None:
    """Compile, say so, wait for a turn, and send a table's rows. An error prints and ends it."""
    torch.set_num_threads(2)
    start, label = time.monotonic(), multiprocessing.current_process().name
    runner, seeds = Runner(KERNELS[name], cases[0]), range(TIMED_PACKS + BUSY_PACKS + NEW_PACKS)
    packs = {case.name: [tiles_of(case, seed) for seed in seeds] for case in cases}
    request = runner.request(packs[cases[0].name][0][0])
    if reasons := runner.kernel.why_not(request):
        print(f"{label}: left out: {'; '.join(reasons)}", flush=True)
        return
    # As in training, the trial's small call is the one that compiles.
    verdict = trial.verdict_on(runner.kernel, request)
    print(f"{label}: after {time.monotonic() - start:.0f} s, {verdict}", flush=True)
    errors = {}
    for kind, each in packs.items():
        found = [runner.error(tile) for tiles in each[:TIMED_PACKS] for tile in tiles]
        errors[kind] = f"{float(torch.stack(found).max()):.1e}"
    print(f"{label}: after {time.monotonic() - start:.0f} s, errors {errors}", flush=True)
    parent.send("ready")
    parent.recv()
    parent.send([[x, name, *runner.timings(packs[x]), errors[x]] for x in packs])


def timed_rows(worker: Connection, deadline: float) -> list[list[object]]:
    def answer() -> list[list[object]]:
        if not worker.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError
        return worker.recv()

    answer()
    worker.send("your turn")
    return answer()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=80, help="stop by then (default 80)")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    options = parser.parse_args()
    deadline, context = time.monotonic() + options.seconds, multiprocessing.get_context("spawn")
    os.environ[intervals.SWITCH] = "1"
    workers, rows = [], []
    for name, heads in product(options.kernels, sorted({case.heads for case in REAL_PACKS})):
        cases = [case for case in REAL_PACKS if case.heads == heads]
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(name, cases, theirs), name=f"{name} {heads}")
        process.start()
        theirs.close()  # So that the pipe ends when the worker does.
        workers.append((process, ours))
    for _, pipe in workers:
        pipe.poll(max(0, deadline - SECONDS_FOR_TIMING - time.monotonic()))
    for process, pipe in sorted(workers, key=lambda worker: not worker[1].poll()):
        try:
            rows += timed_rows(pipe, deadline)
        except TimeoutError:
            print(f"{process.name}: out of time. Raise --seconds.", flush=True)
        except (EOFError, ConnectionError):
            process.join(2)  # It may still be printing its traceback.
            print(f"{process.name}: ended early, with exit code {process.exitcode}", flush=True)
        process.kill()
    print(f"\n{torch.cuda.get_device_name()}, bf16, head size 128.\n{LEGEND}")
    table = sorted(rows, key=lambda row: row[0])
    print(tabulate(table, HEADERS, floatfmt=[*[".3f"] * (len(HEADERS) - 1), ".1e"]))


if __name__ == "__main__":
    main()
