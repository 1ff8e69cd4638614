"""A Megatron GPT's forward and backward on web packs: replayed ranks of CP=8, ours and TE's.

python -m benchmarks.megatron_step       (needs megatron-core and TransformerEngine)
python -m benchmarks.megatron_step --model qwen3.5 --link 350 45    (and 0.21, and fla-core)

Beside TE's attention, recurrent layers are Megatron's own, which trade heads.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig

from te_cp_attention.adapters.megatron import find_moved_kernels
from te_cp_attention.integrations.megatron import disable, enable, shard_packed_batch
from te_cp_attention.layout import BALANCED, ZIGZAG
from te_cp_attention.runtime.plans import forget_plans
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.steps import PACKS
from te_cp_attention.tools.bench.timing import peak_mib
from te_cp_attention.tools.workload import K, Workload

WORKLOAD = Workload("web 64k", 64 * K, web=True)
OURS = BALANCED, ZIGZAG


def hybrid_spec(config: TransformerConfig) -> Any:
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    find_moved_kernels()
    return specs.get_transformer_block_with_experimental_attention_variant_spec(config)


@dataclass(frozen=True)
class Model:
    fields: dict[str, Any]  # of its TransformerConfig
    spec: Callable[[TransformerConfig], Any]
    vocabulary: int
    rotary_percent: float
    modes: tuple[str, ...]  # our layouts, and TE's values of cp_comm_type


MODELS = {
    # Llama 3 8B's layers. On packs TE's default, p2p, is far behind its other modes.
    "llama": Model(
        {
            "hidden_size": 4096,
            "ffn_hidden_size": 14336,
            "num_attention_heads": 32,
            "num_query_groups": 8,
        },
        lambda _: get_gpt_layer_with_transformer_engine_spec(),
        vocabulary=32_000,
        rotary_percent=1.0,
        modes=(*OURS, "a2a", "all_gather"),
    ),
    # A tenth of Qwen3.5-35B: three gated-delta layers and one of attention. TE's a2a cannot share
    # two K/V heads among eight ranks.
    "qwen3.5": Model(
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
        vocabulary=24_832,  # a tenth too, so that the output layer keeps its share of the time
        rotary_percent=0.25,
        modes=(BALANCED, "all_gather", "p2p"),
    ),
}


class Result(NamedTuple):
    ms: np.ndarray  # for each pack
    mib: float  # beyond the weights


@contextmanager
def switch_for(mode: str, gb_per_s: float) -> Iterator[None]:
    if mode in OURS:
        enable({"layout": mode, "cp_comm_type": "auto", "link_gb_per_s": gb_per_s})
    try:
        yield
    finally:
        disable()


def built(model: Model, mode: str, layers: int) -> GPTModel:
    config = TransformerConfig(
        num_layers=layers,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        apply_rope_fusion=True,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        calculate_per_token_loss=True,
        context_parallel_size=WORKLOAD.cp_size,
        cp_comm_type="p2p" if mode in OURS else mode,
        **model.fields,
    )
    rope = {"position_embedding_type": "rope", "rotary_percent": model.rotary_percent}
    return GPTModel(config, model.spec(config), model.vocabulary, WORKLOAD.tokens, **rope).cuda()


def offsets_of(seed: int, turn: int) -> list[int]:
    """Each turn has a pack's documents in another order. That is new to every cache of offsets."""
    return [0, *accumulate(np.roll(WORKLOAD.documents(seed), turn).tolist())]


def timed(gpt: GPTModel, mode: str, rank: int, packs: list[list[int]]) -> Result:
    """Our planning counts, and so does a balanced cut. A cut in zigzag is made beforehand."""
    whole = {"tokens": torch.randint(gpt.vocab_size, (1, WORKLOAD.tokens), device="cuda")}

    def cut(offsets: list[int], layout: str) -> tuple[dict[str, Any], Any]:
        return shard_packed_batch(whole, offsets, WORKLOAD.cp_size, rank, layout=layout)

    in_zigzag = [cut(offsets, ZIGZAG) for offsets in packs if mode != BALANCED]
    marks = [torch.cuda.Event(enable_timing=True) for _ in packs]

    def steps() -> None:
        for index, mark in enumerate(marks):
            batch, params = cut(packs[index], BALANCED) if mode == BALANCED else in_zigzag[index]
            tokens = batch["tokens"]
            losses = gpt(tokens, None, None, labels=tokens, packed_seq_params=params)
            (losses * batch["loss_mask"]).sum().backward()
            gpt.zero_grad()
            mark.record()

    mib = peak_mib(steps)
    marks[-1].synchronize()
    return Result(np.array([start.elapsed_time(end) for start, end in pairwise(marks)]), mib)


def results_on(rank: int, modes: list[str], gb_per_s: float, options: Any) -> dict[str, Result]:
    """The modes alternate, and each pack gets the median of its rounds."""

    def round_of(gpt: GPTModel, mode: str, turn: int) -> Result:
        # The first pack stands for the step before, and is not timed.
        seeds = [options.packs, *range(options.packs)]
        return timed(gpt, mode, rank, [offsets_of(seed, turn) for seed in seeds])

    models, rounds = {}, defaultdict(list)
    for mode in modes:
        with switch_for(mode, gb_per_s):
            try:
                gpt = built(MODELS[options.model], mode, options.layers)
                round_of(gpt, mode, 0)  # which builds its kernels
            except (AssertionError, RuntimeError, ValueError) as error:
                if mode in OURS:
                    raise
                print(f"  TE {mode} refuses: {' '.join(str(error).split())[:200]}", flush=True)
            else:
                models[mode] = gpt
    forget_plans()  # The rank before has dealt the same packs.
    first = 1 + options.link.index(gb_per_s) * options.rounds
    for turn in range(first, first + options.rounds):
        for mode, gpt in models.items():
            with switch_for(mode, gb_per_s):
                rounds[mode].append(round_of(gpt, mode, turn))
    return {
        mode: Result(np.median([x.ms for x in each], axis=0), max(x.mib for x in each))
        for mode, each in rounds.items()
    }


@contextmanager
def megatron_rank(rank: int, gb_per_s: float) -> Iterator[None]:
    with replayed_rank(WORKLOAD.cp_size, rank, gb_per_s):
        parallel_state.initialize_model_parallel(
            context_parallel_size=WORKLOAD.cp_size, create_gloo_process_groups=False
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        yield
        parallel_state.destroy_model_parallel()


def compare(gb_per_s: float, options: Any) -> None:
    """Zigzag gives all ranks the same work, so only the balanced layout is timed on several."""
    print(f"{gb_per_s:g} GB/s", flush=True)
    modes = list(options.modes or MODELS[options.model].modes)
    slowest: dict[str, Result] = {}
    for rank in options.ranks:
        with megatron_rank(rank, gb_per_s):
            found = results_on(rank, [BALANCED] if slowest else modes, gb_per_s, options)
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
    parser.add_argument("--layers", type=int, default=4)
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
