"""One rank of `test_megatron_balanced.py`. On a CPU it takes Megatron's local layers."""

import contextlib
import dataclasses

import torch
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.enums import AttnBackend

from te_cp_attention.integrations.megatron import enable
from tests.support.megatron_core import packs
from tests.support.megatron_core.gpu_launches import timed
from tests.support.megatron_core.steps import all_ours

# A document that must be spread, among short ones; and short ones alone. Neither fills the pack.
PACKS, TOTAL = ([37, 301, 5, 90, 18, 59], [83, 61, 120, 45, 99, 101]), 512
MODEL = {"num_layers": 2, "hidden_size": 256, "ffn_hidden_size": 256, "kv_channels": 128}
MODEL |= {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
LATENT = {"config_class": MLATransformerConfig, "num_query_groups": 4, "rope_type": "yarn"}
LATENT |= {"q_lora_rank": None, "kv_lora_rank": 64, "qk_head_dim": 128, "v_head_dim": 128}
LATENT |= {"qk_pos_emb_head_dim": 64}
# Every token takes both experts, since in bf16 a choice between them would flip now and then.
EXPERTS = {"num_moe_experts": 2, "moe_router_topk": 2, "moe_router_load_balancing_type": "none"}
EXPERTS |= {"moe_token_dispatcher_type": "allgather"}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
FUSED = {"apply_rope_fusion": True}

# The model, and what only the run under CP has.
CASES = {
    "fused RoPE, recompute": ({}, FUSED | RECOMPUTE),
    "wrong positions": ({}, FUSED),
    "multi-token prediction": ({"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}, {}),
    "experts": (EXPERTS, FUSED),
    "MLA, fused RoPE": (LATENT, FUSED),
    "a whole row in zigzag": ({}, FUSED | RECOMPUTE),
    "cut on the CPU and moved": ({}, FUSED),
}


def _as_a_whole_row(documents, total):
    batch = packs.cut_dense(packs.as_loaded(documents, total), use_per_sequence_balancing=True)
    return batch, packs.params_of(batch)


def _moved(documents, total):
    device = documents[0]["tokens"].device
    on_cpu = [{key: x.cpu() for key, x in document.items()} for document in documents]
    batch, params = packs.cut_by_us(on_cpu, total)
    fields = {name: x.to(device) for name, x in vars(params).items() if torch.is_tensor(x)}
    return {key: x.to(device) for key, x in batch.items()}, dataclasses.replace(params, **fields)


SLICERS = {
    "multi-token prediction": packs.cut_by_megatron,
    "a whole row in zigzag": _as_a_whole_row,
    "cut on the CPU and moved": _moved,
}


def _errors(name, device):
    model, ours = CASES[name]
    # cuDNN would build a graph for each document's length.
    stock = packs.config_for(**MODEL | model, attention_backend=AttnBackend.unfused)
    expected = packs.on_each_document(stock, PACKS, device)
    enable({"layout": "zigzag" if "zigzag" in name else "balanced", "backend": "auto"})
    config = packs.config_for(cp=2, pp=2, **MODEL | model | ours)
    chunks = packs.model_for(config, device)
    assert all_ours(*chunks)
    slicer = SLICERS.get(name, packs.cut_by_us)
    microbatches = [packs.documents_of(lengths, device) for lengths in PACKS]
    with packs.wrong_positions() if name == "wrong positions" else contextlib.nullcontext():
        found = packs.step(chunks, microbatches, lambda each, _: slicer(each, TOTAL), TOTAL)
    return packs.errors(found, expected, device)


def outcomes(device):
    return timed(CASES, lambda name: _errors(name, device))
