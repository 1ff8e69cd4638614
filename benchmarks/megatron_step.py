"""A Megatron GPT's forward and backward on web packs: replayed ranks of CP=8, ours and TE's.

python -m benchmarks.megatron_step       (needs megatron-core and TransformerEngine)
python -m benchmarks.megatron_step --model qwen3.5 --link 350 45    (and 0.21, and fla-core)

Beside TE's attention, recurrent layers are Megatron's own, which trade heads.
"""

import argparse
import os
from collections import defaultdict
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import numpy as np
import torch

from te_cp_attention.adapters.megatron import find_moved_kernels
from te_cp_attention.layout import BALANCED
from te_cp_attention.tools.bench.step.replay import (
    LAYERS,
    LLAMA,
    OURS,
    PACKS,
    Model,
    Result,
    built,
    megatron_rank,
    switch_for,
    timed,
)
from te_cp_attention.tools.workload import K, Workload

WORKLOAD = Workload("web 64k", 64 * K, web=True)


def hybrid_spec(config: Any) -> Any:
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    find_moved_kernels()
    return specs.get_transformer_block_with_experimental_attention_variant_spec(config)


# Qwen3.5-35B has three gated-delta layers for each one of attention.
QWEN = Model(
    {
        "hidden_size": 2048,
        "ffn_hidden_size": 9 * 512,  # a dense MLP for a token's 8 routed experts and 1 shared
        "num_attention_heads": 16,
        "num_query_groups": 2,
        "kv_channels": 256,
        "qk_layernorm": True,
        "attention_output_gate": True,
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    hybrid_spec,
    layers=40,
    vocabulary=248_320,
    rotary_percent=0.25,
)
MODELS = {"llama": LLAMA, "qwen3.5": QWEN}
# On packs TE's default, p2p, is far behind its a2a, which cannot share two K/V heads among 8 ranks.
MODES = {"llama": (*OURS, "a2a", "all_gather"), "qwen3.5": (BALANCED, "all_gather", "p2p")}


def results_on(modes: list[str], gb_per_s: float, options: Any) -> dict[str, Result]:
    """The modes alternate, and each pack gets the median of its rounds."""
    packs = [WORKLOAD.documents(seed) for seed in range(options.packs)]
    models, rounds = {}, defaultdict(list)
    for mode in modes:
        with switch_for(mode, gb_per_s):
            models[mode] = built(MODELS[options.model], mode, options.layers)
            timed(models[mode], mode, packs, 0)  # which builds its kernels
    first = 1 + options.link.index(gb_per_s) * options.rounds
    for turn in range(first, first + options.rounds):
        for mode, gpt in models.items():
            with switch_for(mode, gb_per_s):
                rounds[mode].append(timed(gpt, mode, packs, turn))
    return {
        mode: Result(np.median([x.ms for x in each], axis=0), max(x.mib for x in each))
        for mode, each in rounds.items()
    }


def compare(gb_per_s: float, options: Any) -> None:
    """Zigzag gives all ranks the same work, so only the balanced layout is timed on several."""
    print(f"{gb_per_s:g} GB/s", flush=True)
    modes = list(options.modes or MODES[options.model])
    slowest: dict[str, Result] = {}
    for rank in options.ranks:
        with megatron_rank(WORKLOAD.cp_size, rank, gb_per_s):
            found = results_on([BALANCED] if slowest else modes, gb_per_s, options)
        for mode, (ms, mib) in found.items():
            name = f"{'ours' if mode in OURS else 'TE'} {mode}"
            print(f"  rank {rank}  {name:14} {ms.mean():6.1f} ms  {mib:6.0f} MiB", flush=True)
            so_far = slowest.get(mode, found[mode])
            slowest[mode] = Result(np.maximum(ms, so_far.ms), max(mib, so_far.mib))
    ours = slowest[BALANCED]
    print(f"  Balanced, each pack's slowest rank: {ours.ms.mean():.1f} ms, {ours.mib:.0f} MiB")
    if peers := slowest.keys() - OURS:
        best = min(peers, key=lambda mode: slowest[mode].ms.mean())
        speed, memory = slowest[best].ms.mean() / ours.ms.mean(), ours.mib / slowest[best].mib
        print(f"  That is {speed:.2f}x the speed of TE's {best}, in {memory:.2f}x its memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="llama")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--link", type=float, nargs="+", default=[350], metavar="GB_PER_S")
    ranks = range(WORKLOAD.cp_size)
    parser.add_argument("--ranks", type=int, nargs="+", choices=ranks, default=[4, 0, 7])
    parser.add_argument("--modes", nargs="+", choices=[*OURS, "a2a", "all_gather", "p2p"])
    parser.add_argument("--packs", type=int, default=PACKS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.modes and BALANCED not in options.modes:
        parser.error(f"--modes {' '.join(options.modes)}: add {BALANCED}")
    # A function that Megatron fuses and torch cannot compile then runs unfused, with a warning.
    torch._dynamo.config.suppress_errors = True
    layers = f"{options.layers} layers of {options.model}"
    print(f"{torch.cuda.get_device_name()}: {layers} on {WORKLOAD.name}")
    for gb_per_s in options.link:
        compare(gb_per_s, options)


if __name__ == "__main__":
    main()
