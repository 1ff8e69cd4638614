"""A Megatron GPT's forward and backward on packed text: one replayed rank of CP=8, ours and TE's.

python -m benchmarks.megatron_step       (needs megatron-core and TransformerEngine)
"""

import itertools
import os
import statistics
from collections.abc import Callable
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

from te_cp_attention.integrations.megatron import layer_spec
from te_cp_attention.runtime.jobs import forget_plans
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.steps import PACKS
from te_cp_attention.tools.bench.timing import milliseconds
from te_cp_attention.tools.layers import pack_arguments
from te_cp_attention.tools.workload import K, Workload

WORKLOAD = Workload("packed 64k, median 2k", 64 * K, median_document=2000)
LAYERS, VOCABULARY, RANK, LINK_GB_PER_S = 4, 32_000, 4, 350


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
        context_parallel_size=WORKLOAD.cp_size,
        cp_comm_type="p2p" if mode == "ours" else mode,
    )
    spec = get_gpt_layer_with_transformer_engine_spec()
    if mode == "ours":
        block = {"enabled": True, "cp_comm_type": "auto", "link_gb_per_s": LINK_GB_PER_S}
        spec = layer_spec(spec, {"cp_attention": block})
    return GPTModel(
        config, spec, VOCABULARY, WORKLOAD.tokens, position_embedding_type="rope"
    ).cuda()


def steps_of(model: GPTModel) -> Callable[[], None]:
    tokens = torch.randint(VOCABULARY, (1, WORKLOAD.tokens // WORKLOAD.cp_size), device="cuda")
    packs = [PackedSeqParams("thd", **pack_arguments(WORKLOAD, seed)) for seed in range(PACKS)]
    forget_plans()

    def steps() -> None:
        for pack in packs:
            model(tokens, None, None, labels=tokens, packed_seq_params=pack).mean().backward()
            model.zero_grad()

    return steps


def main() -> None:
    with replayed_rank(WORKLOAD.cp_size, RANK, LINK_GB_PER_S):
        parallel_state.initialize_model_parallel(
            context_parallel_size=WORKLOAD.cp_size, create_gloo_process_groups=False
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        models = {mode: model_for(mode) for mode in ("ours", "p2p", "a2a")}
        times: dict[str, Any] = {mode: [] for mode in models}
        for _, mode in itertools.product(range(4), models):  # The first round warms up.
            times[mode].append(milliseconds(steps_of(models[mode]), lead_in=False) / PACKS)
    print(f"{torch.cuda.get_device_name()}: a replay of {LAYERS} layers on {WORKLOAD.name}")
    for mode, found in times.items():
        print(
            f"  {mode if mode == 'ours' else f'TE {mode}':7} {statistics.median(found[1:]):.1f} ms"
        )


if __name__ == "__main__":
    main()
