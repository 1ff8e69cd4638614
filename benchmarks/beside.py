"""Time and memory beside another checkout of this package: the table as a replay, and no CP.

python -m benchmarks.beside CHECKOUT
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch

from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO_IN_ZIGZAG
from te_cp_attention.tools.bench.steps import LAYERS, LIBRARIES, Contender, Library, Step
from te_cp_attention.tools.bench.tables import TABLE
from te_cp_attention.tools.workload import K, Workload

LINK_GB_PER_S = 350
WITHOUT_CP = [
    Workload(f"{kind} {n}k, no CP", n * K, median_document=median)
    for kind, median in (("causal", None), ("packed", 2000))
    for n in (1, 4, 16, 64)
]
OTHER = "other_attention"


@contextmanager
def library_in(checkout: Path) -> Iterator[Library]:
    """A renamed copy, since two packages cannot share their modules' and operators' names."""
    with tempfile.TemporaryDirectory() as folder:
        for source in "te_cp_attention", "te_cp_attention/adapters":  # The second is a link.
            for file in (checkout / source).rglob("*.py"):
                text = file.read_text().replace("te_cp_attention", OTHER)
                copy = Path(OTHER, file.relative_to(checkout / "te_cp_attention"))
                (folder / copy).parent.mkdir(parents=True, exist_ok=True)
                (folder / copy).write_text(text)
                if "def forget_plans(" in text:
                    planner = ".".join(copy.with_suffix("").parts)
        sys.path.append(folder)
        load = importlib.import_module
        yield Library(load(OTHER).DotProductAttention, load(planner).forget_plans)


def host_ms(step: Step) -> float:
    """For each layer of a known plan, until its last launch is queued."""
    run = step.prepared(0, LAYERS)
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start) / LAYERS


def compare(workload: Workload, other: Contender, rounds: int) -> str:
    size = workload.cp_size
    alone = workload in WITHOUT_CP
    with nullcontext() if alone else replayed_rank(size, size // 2, LINK_GB_PER_S) as group:
        steps = [
            replace(Step.of(workload, x, group, link_gb_per_s=LINK_GB_PER_S), reads_offsets=True)
            for x in (AUTO_IN_ZIGZAG, other)
        ]
        peaks = [[step.warm_up() for _ in range(2)][1] for step in steps]
        expected = steps[0].time(expected_ms=16)
        times: list[list[float]] = [[], []]
        hosts: list[list[float]] = [[], []]
        # The GPU's clock depends on what ran just before, so each goes first as often.
        for which in [0, 1, 1, 0] * (rounds if expected > 8 else 2 * rounds):
            times[which].append(steps[which].time(expected))
            hosts[which].append(host_ms(steps[which]) if expected < 4 else torch.nan)
    ours, theirs = map(statistics.median, times)
    return (
        f"{workload.name:28} {ours:7.2f} {theirs:7.2f} ms {ours / theirs - 1:+6.1%}   "
        "{:7.1f} {:7.1f} MiB   {:5.2f} {:5.2f} ms".format(*peaks, *map(statistics.median, hosts))
    )


def report(workloads: list[Workload], other: Contender, rounds: int = 3) -> None:
    print(f"{torch.cuda.get_device_name()}, bf16. Ours, then the other's: time, peak and host time")
    for workload in workloads:
        print(compare(workload, other, rounds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--case", action="append", help="only cases whose name contains this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts = options.case or [""]
    chosen = [each for each in (*TABLE, *WITHOUT_CP) if any(part in each.name for part in parts)]
    with library_in(options.checkout) as LIBRARIES[OTHER]:
        report(chosen, Contender(OTHER, "auto"), options.rounds)


if __name__ == "__main__":
    main()
