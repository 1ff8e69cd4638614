"""A new pack against a known one, in a script that moves its batches to the GPU by itself.

python -m benchmarks.new_packs_in_megatron     (needs megatron-core 0.21 and TransformerEngine)

Llama 3 8B's layers run through Megatron's schedule on one replayed rank of CP=8. Each step runs
twice, so that its packs are first new and then known. Planning is hidden only if the GPU is still
busy when it ends, which a slow host may miss with few layers. So that is reported too.
"""

import argparse
import gc
import os
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
# Compiling Megatron's small fused functions would take longer than all the rest.
os.environ.update(TORCHDYNAMO_DISABLE="1", NVTE_TORCH_COMPILE="0")

import numpy as np
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunDataIterator

from examples import packed_step
from te_cp_attention.layout import BALANCED
from te_cp_attention.tools.bench.step.replay import LLAMA, built, megatron_rank, switch_for
from te_cp_attention.tools.workload import K, Workload

WORKLOAD = Workload("web 64k", 64 * K, web=True)
MICROBATCHES = 10  # Every cache of ours holds as many packs.
# Where the data iterator leaves a batch. One that is on the GPU already cannot be planned ahead.
ROUTES = {"cpu": "planned ahead", "cuda": "read from the GPU"}


def loaded(seed: int, vocabulary: int, device: str) -> dict[str, torch.Tensor]:
    lengths, tokens = WORKLOAD.documents(seed), torch.randint(vocabulary, (1, WORKLOAD.tokens))
    batch = {"tokens": tokens, "labels": tokens, "loss_mask": torch.ones(tokens.shape)}
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    batch |= packed_step.offsets_as_loaded(lengths)
    return {key: x.pin_memory().to(device) for key, x in batch.items()}


def step(gpt: Any, batches: list[dict[str, torch.Tensor]]) -> np.ndarray:
    """Three rows: the GPU's ms, the host's ms in the iterator, and whether the GPU outlasted those.

    A column for each microbatch but the first, which has no other to hide behind.
    """
    marks, loading = [], []

    def mark() -> None:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()

    def forward_step(data: Iterator[Any], model: Any) -> Any:
        mark()
        start, batch = time.perf_counter(), next(data)
        loading.append((1e3 * (time.perf_counter() - start), not marks[-1].query()))
        return packed_step.forward_step(iter([batch]), model, shape=(1, WORKLOAD.tokens))

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=RerunDataIterator(iter(batches)),  # as Megatron-LM wraps its loader
        model=gpt,
        num_microbatches=len(batches),
        seq_length=WORKLOAD.tokens,
        micro_batch_size=1,
    )
    mark()
    marks[-1].synchronize()
    ms = [start.elapsed_time(end) for start, end in pairwise(marks[1:])]
    return np.array([ms, *zip(*loading[1:], strict=True)])


def batches_of(gpt: Any, number: int, device: str) -> list[dict[str, torch.Tensor]]:
    seeds = range(number * MICROBATCHES, (number + 1) * MICROBATCHES)
    return [loaded(seed, gpt.vocab_size, device) for seed in seeds]


def report(route: str, runs: list[np.ndarray]) -> str:
    """`runs` are steps on new packs and on the same ones again, in turn."""
    (new, planning, is_hidden), (known, _, _) = (np.hstack(runs[at::2]) for at in (0, 1))
    low, median, high = np.percentile(new - known, [25, 50, 75])
    return (
        f"{route:18} a known pack takes {np.median(known):5.1f} ms, and a new one "
        f"{median:+.2f} ms (quartiles {low:+.2f} and {high:+.2f}, of {len(new)} packs). Loading it "
        f"takes the host {np.median(planning):.1f} ms, which the GPU outlasts for "
        f"{is_hidden.mean():.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, choices=range(1, 9), default=2)
    parser.add_argument("--steps", type=int, choices=range(1, 33), default=2, metavar="1..32")
    parser.add_argument("--link-gb-per-s", type=float, default=350)
    options = parser.parse_args()
    gc.disable()  # A full collection walks all of torch, whoever set it off.
    link, found = options.link_gb_per_s, {device: [] for device in ROUTES}
    print(f"{torch.cuda.get_device_name()}: {options.layers} layers, a replay at {link:g} GB/s")
    with megatron_rank(WORKLOAD.cp_size, 2, link), switch_for(BALANCED, link):
        gpt = built(LLAMA, BALANCED, options.layers)
        step(gpt, batches_of(gpt, 0, "cpu"))  # which builds the kernels
        for number, device in enumerate([*ROUTES] * options.steps, 1):
            batches = batches_of(gpt, number, device)
            found[device] += [step(gpt, batches), step(gpt, batches)]
    for device, route in ROUTES.items():
        print(report(route, found[device]))


if __name__ == "__main__":
    main()
