"""A Megatron GPT's forward and backward on web packs: replayed ranks of CP=8, ours and TE's.

python -m benchmarks.megatron_step       (needs megatron-core and TransformerEngine)
"""

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig

from te_cp_attention.integrations.megatron import disable, enable, shard_packed_batch
from te_cp_attention.layout import BALANCED, ZIGZAG
from te_cp_attention.runtime.plans import forget_plans
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.steps import PACKS
from te_cp_attention.tools.bench.timing import milliseconds
from te_cp_attention.tools.workload import K, Workload

WORKLOAD = Workload("web 64k", 64 * K, web=True)
LAYERS, VOCABULARY, LINK_GB_PER_S, ROUNDS = 4, 32_000, 350, 3
OURS = BALANCED, ZIGZAG
TE_MODES = "a2a", "all_gather"  # On packs its default, p2p, is far behind these.
# Zigzag gives all ranks the same work. The balanced layout does not, so its ends are timed too.
MODES_OF_RANK = {4: (*OURS, *TE_MODES), 0: (BALANCED,), 7: (BALANCED,)}


@contextmanager
def switch_for(mode: str) -> Iterator[None]:
    if mode in OURS:
        enable({"layout": mode, "cp_comm_type": "auto", "link_gb_per_s": LINK_GB_PER_S})
    try:
        yield
    finally:
        disable()


def model_for(mode: str) -> GPTModel:
    """Layers of Llama 3 8B's sizes."""
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=4096,
        ffn_hidden_size=14336,
        num_attention_heads=32,
        num_query_groups=8,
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
    )
    spec = get_gpt_layer_with_transformer_engine_spec()
    with switch_for(mode):
        model = GPTModel(config, spec, VOCABULARY, WORKLOAD.tokens, position_embedding_type="rope")
    return model.cuda()


def time_per_pack(model: GPTModel, mode: str, rank: int) -> float:
    """Each pack is new to the library, so its planning counts, and so does a balanced cut."""
    whole = {"tokens": torch.randint(VOCABULARY, (1, WORKLOAD.tokens), device="cuda")}
    packs = [[0, *accumulate(WORKLOAD.documents(seed))] for seed in range(PACKS)]

    def cut(offsets: list[int], layout: str) -> tuple[dict[str, Any], Any]:
        return shard_packed_batch(whole, offsets, WORKLOAD.cp_size, rank, layout=layout)

    in_zigzag = [cut(offsets, ZIGZAG) for offsets in packs]

    def step(pack: int) -> None:
        batch, params = cut(packs[pack], BALANCED) if mode == BALANCED else in_zigzag[pack]
        tokens = batch["tokens"]
        losses = model(tokens, None, None, labels=tokens, packed_seq_params=params)
        (losses * batch["loss_mask"]).sum().backward()
        model.zero_grad()

    with switch_for(mode):
        step(0)  # The switch inspects the model at its first forward.
        forget_plans()
        return milliseconds(lambda: [step(pack) for pack in range(PACKS)], lead_in=False) / PACKS


def times_on(rank: int, modes: Sequence[str]) -> dict[str, float]:
    with replayed_rank(WORKLOAD.cp_size, rank, LINK_GB_PER_S):
        parallel_state.initialize_model_parallel(
            context_parallel_size=WORKLOAD.cp_size, create_gloo_process_groups=False
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        models = {}
        for mode in modes:
            model = model_for(mode)
            try:
                time_per_pack(model, mode, rank)  # which builds its kernels
            except (AssertionError, ValueError) as error:
                if mode in OURS:
                    raise
                print(f"  TE {mode} refuses: {' '.join(str(error).split())[:200]}", flush=True)
            else:
                models[mode] = model
        rounds = [
            {mode: time_per_pack(model, mode, rank) for mode, model in models.items()}
            for _ in range(ROUNDS)
        ]
        parallel_state.destroy_model_parallel()
    return {mode: statistics.median(each[mode] for each in rounds) for mode in models}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}: a replay of {LAYERS} layers on {WORKLOAD.name}")
    slowest: dict[str, float] = {}
    for rank, modes in MODES_OF_RANK.items():
        for mode, ms in times_on(rank, modes).items():
            name = f"{'ours' if mode in OURS else 'TE'} {mode}"
            print(f"  rank {rank}  {name:14} {ms:.1f} ms", flush=True)
            slowest[mode] = max(ms, slowest.get(mode, 0))
    best = min(slowest.keys() - OURS, key=slowest.__getitem__)
    print(
        f"Balanced, the slowest rank timed: {slowest[BALANCED]:.1f} ms, "
        f"{slowest[best] / slowest[BALANCED]:.2f}x the speed of TE's {best}"
    )


if __name__ == "__main__":
    main()
